"""The patches on a DataLoader's iterator, and on its workers."""

import sys
from contextlib import suppress
from mmap import mmap
from threading import get_ident
from time import perf_counter
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.utils.data import get_worker_info

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch.checks.worker_generators import FirstBatch
from stepgate.adapters.torch.context import context
from stepgate.adapters.torch.features import Feature
from stepgate.adapters.torch.loader_stacks import offer_stack
from stepgate.adapters.torch.modes import hide_frames
from stepgate.adapters.torch.patches.following import enter, leave, session
from stepgate.adapters.torch.patches.wrapping import Function, wrap
from stepgate.adapters.torch.rows.errors import index_being_read
from stepgate.agent.script_values import as_rows

_INDEX = "stepgate_index"


def install() -> None:
    if _internals.has(Feature.LOADERS):
        wrap(_internals.LoaderIterator, "__next__", _fetch)
    if not _internals.missing(Feature.LOADERS) and _internals.has(Feature.ROWS):
        wrap(_internals.LoaderIterator, _internals.DRAW, _draw)
        wrap(_internals.WorkersIterator, _internals.RECEIVE, _receive)
        wrap(_internals.WorkersIterator, "__init__", _start_workers)
        wrap(_internals.WorkerError, "__init__", _worker_failed)
        wrap(_internals.WorkerError, "reraise", _reraise)
    if _internals.has(Feature.LOADER_STACKS):
        module, name = _internals.LOADER_WORKER
        wrap(sys.modules[module], name, _worker)


def _worker(original: Function) -> Function:
    def work(*args: Any, **kwargs: Any) -> Any:
        offer_stack()
        if (page := session.checks.data.page) is not None:  # It was forked, and so shares that.
            _note_first_batch(page)
        return original(*args, **kwargs)

    return work


def _start_workers(original: Function) -> Function:
    def init(self: Any, /, *args: Any, **kwargs: Any) -> None:
        try:
            if session.active:
                session.checks.data.starting_workers(self)
            original(self, *args, **kwargs)
        except BaseException as error:
            hide_frames(error)
            raise

    return init


def _note_first_batch(page: mmap) -> None:
    original = _internals.MapFetcher.fetch

    def fetch(self: Any, indices: Any) -> Any:
        _internals.MapFetcher.fetch = original
        first = FirstBatch(self.dataset, get_worker_info().id, page)
        batch = original(self, indices)
        first.done()
        return batch

    _internals.MapFetcher.fetch = fetch


def _fetch(original: Function) -> Function:
    def fetch(self: Any) -> Any:
        if is_dynamo_compiling():
            return original(self)
        followed = enter()
        try:
            if followed:
                session.before_fetch()
                session.fetching, began = self, perf_counter()
            elif context.entry is not None and get_ident() == context.thread:
                context.entry.fetches = True
            batch = original(self)
            if followed:
                session.after_fetch(self, batch, perf_counter() - began)
            session.rows_fetched(self, batch, sys._getframe(1))
            return batch
        except BaseException as error:
            if not isinstance(error, StopIteration):
                session.fetch_failed(self, error, _index_behind(error))
            elif followed:
                session.after_fetch(self, None, None)
            hide_frames(error)
            raise
        finally:
            if followed:
                session.fetching = None
                leave()

    return fetch


def _draw(original: Function) -> Function:
    def draw(self: Any) -> Any:
        try:
            indices = original(self)
        except BaseException as error:
            hide_frames(error)
            raise
        if not is_dynamo_compiling():
            session.rows_drawn(self, indices)
        return indices

    return draw


def _receive(original: Function) -> Function:
    def receive(self: Any) -> Any:
        try:
            found = original(self)
        except BaseException as error:
            hide_frames(error)
            raise
        if type(found) is tuple and found:
            session.frame.rows.fetched.received(self, found[0])
        return found

    return receive


def _worker_failed(original: Function) -> Function:
    """A worker sends the text of its error, and so the index goes with that."""

    def init(self: Any, /, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        with suppress(Exception):
            if rows := as_rows(index_being_read(sys.exc_info()[2])):
                setattr(self, _INDEX, list(rows))

    return init


def _reraise(original: Function) -> Function:
    def reraise(self: Any) -> Any:
        try:
            return original(self)
        except BaseException as error:
            session.worker_index = getattr(self, _INDEX, None)
            hide_frames(error)
            raise

    return reraise


@_internals.hidden_from_compiler
def _index_behind(error: BaseException) -> Any:
    index, session.worker_index = session.worker_index, None
    return index or index_being_read(error.__traceback__)
