"""What each process group has issued and completed, and how long it may wait.

The agent calls this on its link's thread, so it works wherever the training thread stands.
"""

from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch.distributed.collectives import kind_of
from stepgate.agent.interface import GroupCounts

HELD_TIMEOUT = timedelta(days=7)


class GroupWaits:
    """The job's own groups: those of a replay are not listed with them."""

    def __init__(self) -> None:
        self.forming: timedelta | None = None
        """The timeout of a group that this rank is waiting to make."""
        self._checkers: dict[Any, Any] = {}
        self._own: dict[Any, timedelta] = {}
        self._some_are_fixed = False
        self._unfinished: tuple[object, dict[str, list[Any]]] = (None, {})

    def add_checker(self, backend: Any, checker: Any) -> None:
        """Note the hidden backend at which TORCH_DISTRIBUTED_DEBUG=DETAIL has ranks wait first."""
        self._checkers = {**self._checkers, backend: checker}

    def counts(self) -> list[GroupCounts]:
        found = []
        for name, group, backend in _backends():
            sequence, ranks = _internals.sequence_of(backend), _internals.group_ranks(group)
            issued = completed = sequence
            pending, waits_at = "", 0
            if isinstance(backend, dist.ProcessGroupGloo):
                if entries := self._unfinished_on_host().get(group.group_name):
                    completed, waits_at, pending = entries[0]
                    issued = completed + len(entries)
            elif (status := _internals.device_counts(backend)) and status[0] != status[1]:
                # Sends and receives have numbers of their own, so either count may be the lower.
                completed = min(max(status[1], 0), max(status[0] - 1, 0))
                issued, waits_at = max(status[0], 1), completed + 1
            counts = issued, completed, kind_of(pending) or pending, sequence, waits_at
            found.append(GroupCounts(name, ranks, *counts, self._own_timeout(backend)))
        return found

    def sequences(self) -> dict[str, int]:
        named = {name: backend for name, _, backend in _backends()}
        named |= {f"checker {id(checker)}": checker for checker in self._checkers.values()}
        return {name: _internals.sequence_of(backend) for name, backend in named.items()}

    def timeouts(self) -> list[float]:
        backends = [backend for _, _, backend in _backends()]
        if self._checkers and self.forming is None:  # Let go of those that were destroyed.
            self._checkers = {key: each for key, each in self._checkers.items() if key in backends}
        forming = self.forming.total_seconds() if self.forming else 0.0
        return list(filter(None, [*map(self._own_timeout, backends), forming]))

    def extend_timeouts(self, extended: bool) -> None:
        if not extended:
            while self._own:
                holder, own = self._own.popitem()
                if _internals.timeout_of(holder) == HELD_TIMEOUT:  # Or the job has set another.
                    _internals.set_timeout(holder, own)
            return
        # NCCL waits at the store until every rank has come to a group's first collective.
        stores = [_internals.default_store()] if dist.is_initialized() else []
        checkers = self._checkers.values()
        for holder in (*(backend for _, _, backend in _backends()), *checkers, *stores):
            if _internals.has_fixed_timeout(holder):
                self._some_are_fixed = True
            elif (present := _internals.timeout_of(holder)) and present < HELD_TIMEOUT:
                self._own[holder] = present
                _internals.set_timeout(holder, HELD_TIMEOUT)

    def may_wait_unextended(self, *, moved: bool) -> bool:
        if self._some_are_fixed:
            return True
        checked = self._checked()
        unreached = any(each not in self._checkers for each in checked)
        return self.forming is not None or unreached or (bool(checked) and not moved)

    def _own_timeout(self, backend: Any) -> float:
        present = _internals.timeout_of(backend)
        own = self._own.get(backend) if present == HELD_TIMEOUT else present
        return own.total_seconds() if own else 0.0

    def _checked(self) -> list[Any]:
        backends = (each for group in _groups() for each in _internals.backends_of(group))
        return [inner for each in backends if (inner := _internals.unwrapped(each)) is not each]

    def _unfinished_on_host(self) -> dict[str, list[Any]]:
        """Gloo completes collectives in any order, so only its list of them tells which are not."""
        status = _internals.host_counts()
        if status != self._unfinished[0]:
            settled = all(issued == completed for issued, completed in status.values())
            self._unfinished = status, {} if settled else _internals.unfinished_on_host()
        return self._unfinished[1]


def _groups() -> list[Any]:
    return list(_internals.all_groups()) if dist.is_available() else []


def _backends() -> list[tuple[str, Any, Any]]:
    """Return each backend once, with its group and a name that all of its ranks agree on."""
    found = {}
    for group in _groups():
        with suppress(RuntimeError):  # It is being destroyed.
            for backend in map(_internals.unwrapped, _internals.backends_of(group)):
                name = f"{group.group_name}:{type(backend).__name__.removeprefix('ProcessGroup')}"
                found[name] = name, group, backend
    return list(found.values())
