"""What a rank's collectives say: where it waits, if its share was finite, who its peers are."""

from math import nan
from threading import get_ident
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from stepgate.adapters.torch.containment import contained
from stepgate.adapters.torch.focus import focus
from stepgate.adapters.torch.groups import world_size
from stepgate.adapters.torch.modes import hidden_from_compiler
from stepgate.adapters.torch.tensors import is_whole, total

if TYPE_CHECKING:
    from stepgate.adapters.torch.session import Session

MAX_NOTED = 4096
_POINT_TO_POINT = ("send", "recv")


class Exchanges:
    """The part of a session that follows collectives."""

    def __init__(self, session: "Session") -> None:
        self._session = session
        self._syncing: list[Any] = []

    @property
    def ended(self) -> bool:
        return self._session.ended

    def fail(self, error: Exception) -> None:
        self._session.fail(error)

    @contained
    def forward(self, wrapper: Any) -> None:
        """Note a training call of a DDP model."""
        syncs = wrapper.require_backward_grad_sync
        self._session.steps.replicas.forward(wrapper, syncs)
        if syncs and wrapper not in self._syncing:
            self._syncing.append(wrapper)

    def before_backward(self, root: Tensor) -> None:
        """DDP waits for its all-reduce in a callback. One queued earlier runs just before it."""
        if not self._syncing or root.grad_fn is None:
            return

        def queue(_: Any) -> None:
            handle.remove()
            torch.autograd.Variable._execution_engine.queue_callback(self._before_all_reduce)

        handle = root.grad_fn.register_prehook(hidden_from_compiler(queue))

    @contained
    def _before_all_reduce(self) -> None:
        session, wrappers, self._syncing = self._session, self._syncing, []
        if not wrappers or session.agent is None:
            return
        if any(each.gradient_as_bucket_view for each in wrappers):
            self._note_sent(nan)  # These gradients are being overwritten as we look.
        else:
            weights = [weight for each in wrappers for weight in each._module_parameters]
            self._note_sent(total([g for weight in weights if (g := weight.grad) is not None]))
        session.follow()
        shared = wrappers[0].process_group.size() == world_size()
        session.agent.collective("all_reduce", count=int(shared))

    @contained
    def before(self, group: Any, name: str, tensors: list[Tensor]) -> None:
        """Note a collective that is about to begin."""
        session, own = self._session, focus.thread == get_ident()
        if session.agent is None and own and session.steps.updates.known and name == "recv":
            session.start()  # A later stage of a pipeline waits here, before its first run.
        # Only what every rank enters is counted, so that counts can be compared.
        shared = name not in _POINT_TO_POINT and group.size() == world_size()
        if session.agent is None:
            session.early_collectives += shared
            return
        if own or session.in_backward:
            session.follow()
            self._classify(group, name, tensors)
        session.agent.collective(name, count=int(shared))

    def _classify(self, group: Any, name: str, tensors: list[Tensor]) -> None:
        session, replicas = self._session, self._session.steps.replicas
        floats = [tensor for tensor in tensors if tensor.is_floating_point() and is_whole(tensor)]
        gradient_time = session.in_backward or (session.awaits_update and not session.in_forward)
        large = any(tensor.numel() > 1 for tensor in floats)
        if large and (session.in_forward or name in _POINT_TO_POINT):
            replicas.splits_model = True
        if name == "all_reduce":
            for tensor in floats:
                replicas.all_reduced(group, tensor, gradient_time=gradient_time)
        if not gradient_time:
            if name != "send":
                session.frame.tape.receive(tensors)
        elif floats and name in ("all_reduce", "reduce", "reduce_scatter"):
            self._note_sent(total(floats[1:] if name == "reduce_scatter" else floats))

    def _note_sent(self, value: Any) -> None:
        if len(sent := self._session.frame.sent) < MAX_NOTED:
            sent.append(value)
