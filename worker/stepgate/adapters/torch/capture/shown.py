"""One trace, live or replayed, as a stop shows it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from stepgate.adapters.torch.capture.graph import OpGraph
from stepgate.adapters.torch.capture.trace import Trace
from stepgate.adapters.torch.tensors import is_finite


@dataclass(eq=False)
class Shown:
    trace: Trace
    micro_batch: int | None = None
    obstacle: str = ""
    """Why the replay stopped short, if it did."""
    differs: bool = False
    """Whether the replay came to another loss than the step did."""
    error: Exception | None = None
    stood_in: bool = False
    """Whether copies of this rank's shards took the place of those of ranks that had gone on."""
    _graph: OpGraph | None = field(default=None, init=False)

    @property
    def replayed(self) -> bool:
        return self.trace.records.replayed

    def graph(self) -> OpGraph:
        if self._graph is None:
            self._graph = OpGraph(self.trace.records.ops, self._bad_now(), self.replayed)
        return self._graph

    def _bad_now(self) -> Callable[[str], bool]:
        known: dict[str, bool] = {}
        variables = self.trace.records.variables

        def test(name: str) -> bool:
            if name not in known:
                part = variables[name].value()
                known[name] = part is not None and not is_finite(part.values)
            return known[name]

        return test

    def gradient_parts(self, weight: str) -> list[str]:
        """Return the tensors that the backward pass gave a weight on this rank."""
        return self.graph().names_of(self.trace.records.gradients.get(weight, ()))
