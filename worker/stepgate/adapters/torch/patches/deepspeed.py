"""Patches on DeepSpeed's engine, which steps its optimizer once for each flat partition."""

import sys
from typing import Any

import wrapt
from torch import Tensor

from stepgate.adapters.torch.checks.non_finite import Update
from stepgate.adapters.torch.modes import hide_frames
from stepgate.adapters.torch.names import parameters_in
from stepgate.adapters.torch.patches.following import enter, leave, session
from stepgate.adapters.torch.patches.optimizers import Stepping, scale_of
from stepgate.adapters.torch.patches.wrapping import Function, wrap
from stepgate_common.errors import UnsupportedError


def install() -> None:
    wrapt.register_post_import_hook(_patch, "deepspeed.runtime.engine")
    wrapt.register_post_import_hook(_patch_stage3, "deepspeed.runtime.zero.stage3")


def _patch(module: Any) -> None:
    if not hasattr(module.DeepSpeedEngine, "_take_model_step"):
        words = "This DeepSpeed has no _take_model_step, so its jobs train undebugged."
        session.fail(UnsupportedError(words))
        return
    wrap(module.DeepSpeedEngine, "__init__", _made)
    wrap(module.DeepSpeedEngine, "backward", _backward)
    wrap(module.DeepSpeedEngine, "_take_model_step", _step)


def _patch_stage3(module: Any) -> None:
    if hasattr(module, "reduce_scatter_coalesced"):
        wrap(module, "reduce_scatter_coalesced", _reduce_scatter)


def _reduce_scatter(original: Function) -> Function:
    """It pads with `torch.empty`, so a NaN in what it sends need be no gradient's."""

    def reduce_scatter(tensors: list[Tensor], *args: Any, **kwargs: Any) -> Any:
        session.exchanges.unpadded = tensors
        try:
            return original(tensors, *args, **kwargs)
        except BaseException as error:
            hide_frames(error)
            raise
        finally:
            session.exchanges.unpadded = ()

    return reduce_scatter


def _adopt(engine: Any) -> None:
    """Have the engine stand for the optimizers inside it."""
    outer = vars(engine).get("optimizer")
    if outer is not None and id(engine) not in session.updates.optimizers.known:
        inner = [getattr(outer, name, None) for name in ("optimizer", "backup_optimizer")]
        session.optimizer_made(engine, [outer, *inner])


def _made(original: Function) -> Function:
    def init(self: Any, /, *args: Any, **kwargs: Any) -> None:
        followed = enter(claims=True)
        try:
            original(self, *args, **kwargs)
            if followed and hasattr(vars(self).get("optimizer"), "param_groups"):
                _adopt(self)
        except BaseException as error:
            hide_frames(error)
            raise
        finally:
            if followed:
                leave()

    return init


def _backward(original: Function) -> Function:
    def backward(self: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
        if enter():
            if _scale(self) != 1:
                session.scaling(loss)
            leave()
        try:
            return original(self, loss, *args, **kwargs)
        except BaseException as error:
            hide_frames(error)
            raise

    return backward


def _step(original: Function) -> Function:
    def step(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not enter(claims=True):
            return original(self, *args, **kwargs)
        _adopt(self)
        gradients, session.listening = _gradients(self), False
        if limit := self.gradient_clipping():
            session.before_clip("norm", limit, None, sys._getframe(1))
        scale = _scale(self)
        leave()

        def describe() -> Update:
            taken, gradients[:] = gradients[:], []  # DeepSpeed frees them as it goes.
            return Update(scale=scale, gradients=taken, still_scaled=True)

        update = Stepping.current = Stepping(self, sys._getframe(), describe)
        try:
            result = original(self, *args, **kwargs)
        except BaseException as error:
            hide_frames(error)
            raise
        finally:
            Stepping.current = None
        if enter():
            try:
                scaler = vars(self).get("torch_autocast_z0_gradscaler")
                update.finish(
                    sys._getframe(1), Update(True, scale_of(scaler) if scaler else _scale(self))
                )
            finally:
                leave()
        return result

    return step


def _scale(engine: Any) -> float:
    scale = getattr(engine.optimizer, "cur_scale", None) or getattr(
        engine.optimizer, "loss_scale", 1
    )
    return float(scale) if isinstance(scale, int | float) else 1.0


def _gradients(engine: Any) -> list[Tensor]:
    """Return this rank's gradients, wherever its stage keeps them."""
    own = vars(engine.optimizer)
    partitions = [
        t for group in (own.get("averaged_gradients") or {}).values() for t in group or ()
    ]
    found = partitions or own.get("fp32_groups_gradients_flat")
    found = found or [weight.grad for weight in parameters_in(engine.module)]
    return [each for each in found if isinstance(each, Tensor)]
