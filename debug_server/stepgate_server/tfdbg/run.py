"""One run of a stock worker as a Frame: its program, and the tensors that have come."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Sequence

from stepgate_common.errors import NoValueError, UnsupportedError
from stepgate_common.frame import Array, Attribute, Frame, Node, Output, Role
from stepgate_common.tensors.stats import has_non_finite
from stepgate_server.tfdbg.code import Code
from stepgate_server.tfdbg.events import NO_ROOM
from stepgate_server.tfdbg.limits import MAX_RUN_BYTES, Allowance
from stepgate_server.tfdbg.partitions import op_of
from stepgate_server.tfdbg.program import StockProgram, forward_op

_ELSEWHERE = "not part of this run: no fetch needs it, or TensorFlow folded it into another op"
_NOT_ASKED = "not fetched from the worker: `run` or `step` fetches every tensor"
_TEXT = "a string, which is fetched only for a breakpoint or a watch on its op"


class StockRun(Frame):
    def __init__(self, program: StockProgram, code: Code, step: int, allowance: Allowance) -> None:
        self.info = program.info
        self.program = program
        self.code = code
        self.step = step
        self.finished = False
        self.updating = False
        """Whether a gradient has been let through to its update."""
        self.bad: list[str] = []
        """The sentinels that have tripped."""
        self.judged = False
        self.obstacle = ""
        """Why tensors that are asked for may not come, and what to do about it."""
        self.remarks: Sequence[str] = ()
        self._asked: set[str] = set()
        self._asked_late: set[str] = set()
        self._allowance = allowance
        self._values: dict[str, Array | str] = {}
        self._charged: Counter[str] = Counter()
        self._size = 0
        self._arrivals: Counter[str] = Counter()

    def ask_for(self, tensors: Collection[str]) -> None:
        if self._arrivals:
            self._asked_late.update(name for name in tensors if name not in self._asked)
        self._asked.update(tensors)

    def keep(self, tensor: str, value: Array | str) -> list[Node]:
        """Store a tensor, and return the ops whose values are now complete."""
        self._values[tensor] = value if self._has_room(tensor, value) else NO_ROOM
        node = self.program.nodes[op_of(tensor)]
        self._arrivals[node.name] += 1
        watches = self.program.watches
        expected = sum(
            name in self._asked or not watches[name].gated for name in self.program.carriers(node)
        )
        # A Switch sends only the branch that it took.
        done = node.type.endswith("Switch") or not self._arrivals[node.name] % max(1, expected)
        variable = self.program.read_of.get(tensor)
        if variable is None or variable.name in self._arrivals:
            return [node] * done
        self._arrivals[variable.name] = 1
        self._values[variable.outputs[0].name] = self._values[tensor]
        return [variable, *[node] * done]

    @property
    def muted(self) -> bool:
        """Whether the obstacle kept back every tensor."""
        return bool(self.obstacle and self.finished and self._asked and not self._arrivals)

    def has(self, tensor: str) -> bool:
        return not isinstance(self._values.get(tensor, ""), str)

    def is_bad(self, tensor: str) -> bool:
        return self.has(tensor) and has_non_finite(self.read(tensor))

    def loss(self) -> float | None:
        """Return the loss, if known. A guess that proves to be no real scalar is withdrawn."""
        if self.has(self.info.loss):
            value = self.read(self.info.loss)
            if value.size == 1 and "float" in value.dtype.name:
                return float(value.item())
            self.info.loss = ""
        return None

    def read(self, tensor: str) -> Array:
        value = self._values.get(tensor)
        if value is None:
            node = self.program.nodes.get(op_of(tensor))
            raise NoValueError(self._why_not(node) if node else _ELSEWHERE)
        if isinstance(value, str):
            raise NoValueError(value)
        return value

    def nodes(self) -> Sequence[Node]:
        known = self.program.nodes
        ran = dict.fromkeys(list(self._arrivals))
        shown = [self._shown(known[name], name in ran) for name in {**ran, **known}]
        for name, stack in self.code.stacks.items():
            if name not in known:
                forward = self.code.stacks.get(forward_op(name))
                node = Node(name, "", outputs=[Output(f"{name}:0", "", None)], why_not=_ELSEWHERE)
                node.role = Role.BACKWARD if forward else Role.FORWARD
                node.stack = forward or stack
                shown.append(node)
        return shown

    def notes(self) -> Sequence[str]:
        notes = list(self.remarks)
        if not self.program.nodes:
            notes.append(
                "This run's graph is unknown: it went to an earlier server, or is past this "
                "one's limits. TensorFlow sends a graph once, so restart the worker."
            )
        elif self.muted:
            notes.append(self.obstacle)
        elif not self._values:
            notes.append("No tensor has been fetched from this run. `run` or `step` fetches them.")
        elif self.info.training:
            notes.append("A variable shows the value that this run read, before its update.")
        return notes

    def profile(self) -> dict[str, float]:
        raise UnsupportedError("Stock TensorFlow sends no timings. Use its own profiler.")

    def _has_room(self, tensor: str, value: Array | str) -> bool:
        """A loop sends one tensor many times, and only its largest value is charged for."""
        if isinstance(value, str):
            return True
        size = value.nbytes + (sum(map(len, value.flat)) if value.dtype == object else 0)
        more = size - self._charged[tensor]
        if more > 0:
            if self._size + more > MAX_RUN_BYTES or not self._allowance.take(self, more):
                return False
            self._size += more
            self._charged[tensor] = size
        return True

    def _shown(self, node: Node, ran: bool) -> Node:
        outputs = [
            out._replace(shape=self.read(out.name).shape) if self.has(out.name) else out
            for out in node.outputs
        ]
        why_not = "" if ran or (self.finished and not outputs) else self._why_not(node)
        count = self.program.run_count
        shown = dataclasses.replace(node, outputs=outputs, why_not=why_not, run_count=count)
        if why_not.startswith(("not sent", "not fetched")):
            shown.attributes = {**node.attributes, Attribute.UNSEEN: "it may have run"}
        return shown

    def _why_not(self, node: Node) -> str:
        if self.muted:
            return f"not sent. {self.obstacle}"
        program = self.program
        carriers = program.carriers(node)
        if node.outputs and not carriers:
            return "a handle, or a variable that this run does not read"
        if carriers and not any(t in self._asked or not program.watches[t].gated for t in carriers):
            return _NOT_ASKED if any(map(program.is_safe, carriers)) else _TEXT
        if self._asked_late.intersection(carriers):
            return "not sent since it was asked for, part way through this run: `step` once more"
        if self.finished:
            return "not computed: it is on a branch that was not taken, or the run failed"
        return "not run yet: `stepi`, `until` or `run` goes on"
