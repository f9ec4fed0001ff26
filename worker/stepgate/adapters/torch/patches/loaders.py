"""The patches on a DataLoader's iterator, and on its workers."""

import sys
from threading import get_ident
from time import perf_counter
from typing import Any

from torch.compiler import is_dynamo_compiling

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch.context import context
from stepgate.adapters.torch.features import Feature
from stepgate.adapters.torch.loader_stacks import offer_stack
from stepgate.adapters.torch.modes import hide_frames
from stepgate.adapters.torch.patches.following import enter, leave, session
from stepgate.adapters.torch.patches.wrapping import Function, wrap


def install() -> None:
    if _internals.has(Feature.LOADERS):
        wrap(_internals.LoaderIterator, "__next__", _fetch)
    if _internals.has(Feature.LOADER_STACKS):
        module, name = _internals.LOADER_WORKER
        wrap(sys.modules[module], name, _worker)


def _worker(original: Function) -> Function:
    def work(*args: Any, **kwargs: Any) -> Any:
        offer_stack()
        return original(*args, **kwargs)

    return work


def _fetch(original: Function) -> Function:
    def fetch(self: Any) -> Any:
        followed = not is_dynamo_compiling() and enter()
        try:
            if not followed:
                if context.entry is not None and get_ident() == context.thread:
                    context.entry.fetches = True
                return original(self)
            session.before_fetch()
            session.fetching, began = self, perf_counter()
            batch = original(self)
            session.after_fetch(self, batch, perf_counter() - began)
            return batch
        except BaseException as error:
            if followed and isinstance(error, StopIteration):
                session.after_fetch(self, None, None)
            hide_frames(error)
            raise
        finally:
            if followed:
                session.fetching = None
                leave()

    return fetch
