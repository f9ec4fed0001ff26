"""What a rank's collectives say: where it waits, if its share was finite, who its peers are."""

from collections.abc import Iterable, Sequence
from threading import get_ident
from types import FrameType
from typing import TYPE_CHECKING, Any

from torch import Tensor

from stepgate.adapters.torch import _internals
from stepgate.adapters.torch.capture.entries import EntryKind
from stepgate.adapters.torch.checks.collective_mismatch import CollectiveCalls
from stepgate.adapters.torch.context import context
from stepgate.adapters.torch.devices import Number, accelerator, total
from stepgate.adapters.torch.distributed.collectives import (
    POINT_TO_POINT,
    REDUCTIONS,
    Collective,
    peers_of,
)
from stepgate.adapters.torch.distributed.groups import world_size
from stepgate.adapters.torch.distributed.shards import is_whole
from stepgate.adapters.torch.modes import Args, Kwargs
from stepgate.adapters.torch.sites import is_sharding_code
from stepgate.adapters.torch.steps.machine import Event, Phase
from stepgate.adapters.torch.tensors import storage_of
from stepgate.agent.containment import contained

if TYPE_CHECKING:
    from stepgate.adapters.torch.session import TorchSession

MAX_NOTED = 4096


class Exchanges:
    """The part of a session that follows collectives."""

    def __init__(self, session: "TorchSession") -> None:
        self._session = session
        self._syncing: list[Any] = []
        self._calls = CollectiveCalls()
        self.last: tuple[str, Iterable[int]] = ("a collective", ())
        """The last collective begun, and its ranks."""
        self.unpadded: Sequence[Tensor] = ()
        """The gradients being reduced, where their buffer is padded with unwritten memory."""

    @property
    def active(self) -> bool:
        return self._session.active

    def fail(self, error: Exception) -> None:
        self._session.fail(error)

    @contained
    def forward(self, wrapper: Any) -> None:
        """Note a training call of a DDP model."""
        syncs = wrapper.require_backward_grad_sync
        self._session.updates.replicas.forward(wrapper, syncs)
        if syncs and wrapper not in self._syncing:
            self._syncing.append(wrapper)

    def before_backward(self, root: Tensor) -> None:
        """DDP waits for its all-reduce in a callback. One queued earlier runs just before it."""
        if not self._syncing or root.grad_fn is None:
            return

        def queue(_: Any) -> None:
            handle.remove()
            _internals.after_this_backward(self._before_all_reduce)

        handle = root.grad_fn.register_prehook(_internals.hidden_from_compiler(queue))

    @contained
    def _before_all_reduce(self) -> None:
        session, wrappers, self._syncing = self._session, self._syncing, []
        if not wrappers or session.agent is None:
            return
        if any(each.gradient_as_bucket_view for each in wrappers):
            self._note_sent(None)  # These gradients are being overwritten as we look.
        else:
            weights = [weight for each in wrappers for weight in _internals.ddp_weights(each)]
            with _internals.functions_disabled():
                self._note_sent(total([g for weight in weights if (g := weight.grad) is not None]))
        group = wrappers[0].process_group
        shared = group.size() == world_size()
        session.agent.collective("all_reduce", int(shared), _internals.members_of(group))

    @contained
    def before(self, what: Collective, call: tuple[Any, Args, Kwargs], caller: FrameType) -> None:
        """Note a collective that is about to begin."""
        session, own = self._session, context.thread == get_ident()
        if accelerator.is_capturing():
            return
        if (
            own
            and what.kind == "recv"
            and session.updates.optimizers.known
            and session.agent is None
        ):
            session.block(
                Event.RECEIVE
            )  # A later stage of a pipeline waits here for its first run.
        # Only what every rank enters is counted, so that counts can be compared.
        shared = what.kind not in POINT_TO_POINT and what.group.size() == world_size()
        if session.agent is not None and (own or _internals.backward_pass() != -1):
            self._classify(what, call, caller)
        self.last = what.kind, peers_of(what, call[1])
        if session.joined is not None:
            self._calls.begin(session.joined, what, call[1], caller)
            session.joined.collective(what.kind, int(shared), self.last[1])

    def _classify(
        self, what: Collective, call: tuple[Any, Args, Kwargs], caller: FrameType
    ) -> None:
        frame, replicas = self._session.frame, self._session.updates.replicas
        phase, tape = self._session.machine.phase, frame.tape
        floats = [each for each in what.sent if each.is_floating_point() and is_whole(each)]
        large = any(
            each.numel() > 1 and each.is_floating_point() for each in what.sent + what.filled
        )
        if large and (phase is Phase.FORWARD or what.kind in POINT_TO_POINT):
            replicas.splits_model = True
            replicas.splits_batch = replicas.splits_batch or not is_sharding_code(caller)
        replicas.routes_tokens |= what.kind == "all_to_all"
        gradient_time = phase in (Phase.BACKWARD, Phase.GRADIENTS)
        for tensor in floats if what.kind == "all_reduce" else ():
            replicas.all_reduced(what.group, tensor, gradient_time=gradient_time)
        if gradient_time and what.kind in REDUCTIONS:
            if floats and (large or self._may_be_gradient(floats)):
                self._note_sent(total(self.unpadded or floats))
                if large and not frame.reduced_by and what.kind != "all_reduce":
                    frame.reduced_by = what.kind.replace("_", "-")
        elif what.kind == "send":
            gradients = [t for t in floats if not t.requires_grad and tape.made(t) is None]
            if gradients and tape.ends_in_backward and len(frame.shipped) < MAX_NOTED:
                frame.shipped.append(total(gradients))
        elif what.filled and context.entry is None and phase not in (Phase.BACKWARD, Phase.UPDATE):
            slots = [slot for t in what.filled if t.grad_fn is not None and (slot := tape.made(t))]
            if slots:  # Autograd goes on through it, so a replay must make the call again.
                method, args, kwargs = call
                entry = tape.begin(EntryKind.FUNCTION, _awaited(method), args, kwargs, caller)
                tape.wrote(entry, slots)
                entry.made = []
            else:
                tape.receive(what, caller)
                self._session.listening = True  # What is computed from it must lead back to it.
            if tape.is_heavy:
                tape.prune()

    def _may_be_gradient(self, numbers: list[Tensor]) -> bool:
        """A number that follows a reduction, such as a norm, may hold another rank's NaN."""
        frame = self._session.frame
        if not any(each.reduced for each in frame.tape.passes[-1:]):
            return True
        single = (each for each in frame.trained if each.tensor.numel() == 1)
        storages = [storage_of(gradient) for each in single for gradient in each.accumulated()]
        return any(storage_of(number) is storage for number in numbers for storage in storages)

    def _note_sent(self, value: Number | None) -> None:
        for last in self._session.frame.tape.passes[-1:]:
            last.reduced = True
            if value is None or len(last.sent) == MAX_NOTED:
                last.share_known = False
            else:
                last.sent.append(value)


def _awaited(method: Any) -> Any:
    def call(*args: Any, **kwargs: Any) -> None:
        if (work := method(*args, **kwargs)) is not None:
            work.wait()

    return call
