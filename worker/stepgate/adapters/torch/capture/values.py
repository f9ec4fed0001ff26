"""The few values that a trace keeps beside its summaries. Any other takes another replay."""

from torch import Tensor

from stepgate.adapters.torch.capture.records import Value

RECENT_BYTES = 2**24
EVIDENCE_BYTES = 2**24


class Values:
    """Keeps the latest that fit. If one is `wanted`, it keeps that, and those just after it."""

    keeps_all = False

    def __init__(self, wanted: str = "", room: int = RECENT_BYTES) -> None:
        self._wanted = wanted
        self._recent: dict[Value, Tensor] = {}
        self._pinned: dict[Value, Tensor] = {}
        self._limit = self._room = room
        self._evidence_room = EVIDENCE_BYTES
        self._found = False

    def get(self, value: Value) -> Tensor | None:
        return self._pinned.get(value, self._recent.get(value))

    def offer(self, value: Value, tensor: Tensor) -> None:
        if self._wanted and value.name == self._wanted:
            self._pinned[value], self._found = tensor.to("cpu", copy=True), True
            self._recent, self._room = {}, self._limit
        elif (size := tensor.nbytes) <= (self._room if self._found else self._limit // 2):
            self._recent[value], self._room = tensor.clone(), self._room - size
            while self._room < 0:
                self._room += self._recent.pop(next(iter(self._recent))).nbytes

    def pin(self, value: Value, tensor: Tensor) -> None:
        """Keep a value that shows a fault, whatever comes after it."""
        if value not in self._pinned and tensor.nbytes <= self._evidence_room:
            self._pinned[value] = tensor.to("cpu", copy=True)
            self._evidence_room -= tensor.nbytes

    def refer(self, value: Value, tensor: Tensor) -> None:
        """Keep a tensor that will not change, and that is alive anyway."""
        self._pinned[value] = tensor
