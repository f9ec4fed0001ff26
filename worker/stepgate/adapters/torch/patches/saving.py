"""Patches on what writes a checkpoint, and on what prepares to read one."""

from functools import partial
from typing import Any

import wrapt
from torch import nn
from torch.compiler import is_dynamo_compiling

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch.modes import hide_frames
from stepgate.adapters.torch.patches.following import enter, leave, session, untaped
from stepgate.adapters.torch.patches.wrapping import Function, wrap

_SAVERS = {
    "torch": ["save"],
    "safetensors.torch": ["save_file"],
    "torch.distributed.checkpoint": ["save", "async_save"],
}


def install() -> None:
    for module, names in _SAVERS.items():
        wrapt.register_post_import_hook(partial(_patch, names, _saving), module)
    wrap(nn.Module, "state_dict", partial(_saving, writes=False))
    module, name = _internals.STATE_MAKER
    wrapt.register_post_import_hook(partial(_patch, [name], _making_state), module)


def _patch(names: list[str], make: Any, module: Any) -> None:
    for name in filter(partial(hasattr, module), names):
        wrap(module, name, make)


def _saving(original: Function, *, writes: bool = True) -> Function:
    def save(*args: Any, **kwargs: Any) -> Any:
        # A module gives each of its children a `destination`.
        if not is_dynamo_compiling() and "destination" not in kwargs and enter():
            try:
                session.before_save(writes=writes)
            finally:
                leave()
        try:
            return original(*args, **kwargs)
        except BaseException as error:
            hide_frames(error)
            raise

    return save


def _making_state(original: Function) -> Function:
    quiet = untaped(original)

    def make(optimizer: Any) -> None:
        if not optimizer.state:
            session.updates.optimizers.primed.add(id(optimizer))
        quiet(optimizer)

    return make
