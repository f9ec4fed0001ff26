"""Patches on what clips gradients, whose norms are wanted from before that."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import wrapt
from torch.compiler import is_dynamo_compiling

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch.features import Feature
from stepgate.adapters.torch.modes import hide_frames
from stepgate.adapters.torch.patches.following import enter, leave, session
from stepgate.adapters.torch.patches.wrapping import Function, wrap
from stepgate.adapters.torch.steps.machine import Phase

_FSDP1 = "torch.distributed.fsdp.fully_sharded_data_parallel"


def install() -> None:
    """`clip_grad_norm_` may have been imported by name already, so what it calls is wrapped."""
    utils = torch.nn.utils
    if not _internals.missing(Feature.CLIPPING):
        wrap(utils.clip_grad, _internals.CLIP_BY_NORM, partial(_clip, "norm", "max_norm"))
        wrap(utils.clip_grad, _internals.TOTAL_NORM, _total_norm)
        utils.get_total_norm = getattr(utils.clip_grad, _internals.TOTAL_NORM)
        utils.clip_grads_with_norm_ = getattr(utils.clip_grad, _internals.CLIP_BY_NORM)
    wrap(utils, "clip_grad_value_", partial(_clip, "value", "clip_value"))
    wrapt.register_post_import_hook(_patch_fsdp1, _FSDP1)


def _patch_fsdp1(module: Any) -> None:
    wrap(module.FullyShardedDataParallel, "clip_grad_norm_", partial(_clip, "norm", "max_norm"))


def _total_norm(original: Function) -> Function:
    """Its calls, one or more for each weight, are no part of a replay."""

    def total_norm(tensors: Any, norm_type: Any = 2.0, *args: Any, **kwargs: Any) -> Any:
        followed = (
            not is_dynamo_compiling() and session.machine.phase is Phase.GRADIENTS and enter()
        )
        try:
            norm = original(tensors, norm_type, *args, **kwargs)
            if followed and type(tensors) is list and norm_type == 2:
                session.norm_taken(tensors, norm)
            return norm
        except BaseException as error:
            hide_frames(error)
            raise
        finally:
            if followed:
                leave()

    return total_norm


def _clip(by: str, argument: str, original: Function) -> Callable[..., Any]:
    def clip(*args: Any, **kwargs: Any) -> Any:
        followed = not is_dynamo_compiling() and enter()
        try:
            if followed:
                limit = args[1] if len(args) > 1 else kwargs.get(argument)
                session.before_clip(by, limit, args[0] if args else None, sys._getframe(1))
            return original(*args, **kwargs)
        except BaseException as error:
            hide_frames(error)
            raise
        finally:
            if followed:
                leave()

    return clip
