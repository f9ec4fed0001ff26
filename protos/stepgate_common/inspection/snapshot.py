"""Copy a run out of a frame, within a budget, keeping first what explains a fault."""

import io
import math
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from stepgate_common.errors import StepgateError
from stepgate_common.frame import Node, Role
from stepgate_common.inspection.nodes import NodeIndex
from stepgate_common.tensors.codec import save_npy
from stepgate_common.tensors.stats import fingerprint_of
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_protos.v1.inspect_pb2 import Snapshot

if TYPE_CHECKING:
    from stepgate_common.inspection.inspector import Inspector

CAPTURE_SECONDS = 5.0
MAX_SOURCE_FILES = 50
MAX_FINGERPRINTED = 2**25
"""A tensor with more elements is only summarised, and stays on its device."""
_FIRST = (Role.INPUT, Role.VARIABLE)


def capture(
    inspector: "Inspector",
    max_bytes: int,
    finding: Finding | None = None,
    *,
    wanted: Callable[[Node], bool] = lambda node: True,
    seconds: float = CAPTURE_SECONDS,
) -> Snapshot:
    """Return the run's ops and source, a summary of each tensor, and the values that fit.

    With no `finding`, the fault is taken to be whatever is wrong with the loss.
    """
    index = inspector.index
    snapshot = Snapshot(graph=index.to_proto())
    deadline = time.monotonic() + seconds
    if finding is None and (origin := inspector.origin([index.info.loss])):
        finding = inspector.finding(origin)
    for name in dict.fromkeys(_by_importance(index, finding or Finding())):
        if time.monotonic() > deadline:
            break
        if name not in index.producer or not wanted(index.producer[name]):
            continue
        if (stats := inspector.stats(name)).unavailable:
            continue
        saved = snapshot.tensors.add(stats=stats)
        if stats.count > max(MAX_FINGERPRINTED, max_bytes) or not inspector.frame.is_kept(name):
            continue
        with suppress(StepgateError):
            value = inspector.read(name)
            saved.stats.fingerprint = fingerprint_of(value)
            if value.nbytes <= max_bytes:
                save_npy(file := io.BytesIO(), value)
                if file.tell() <= max_bytes:
                    saved.npy = file.getvalue()
                    max_bytes -= file.tell()
    made_ops = (at.file for stack in snapshot.graph.stacks for at in stack.frames)
    own = [file for file in inspector.stop_files if inspector.is_recorded(file)]
    for path in list(dict.fromkeys([*own, *made_ops]))[:MAX_SOURCE_FILES]:
        snapshot.sources[path].lines.extend(inspector.source_lines(path))
    snapshot.replayed = inspector.frame.replayed
    return snapshot


def _by_importance(index: NodeIndex, finding: Finding) -> Iterator[str]:
    yield from (stats.name for stats in finding.inputs)
    yield from finding.path
    yield index.info.loss

    def order(node: Node) -> tuple[int, float]:
        shape = node.outputs[0].shape if node.outputs else ()
        size = math.prod(length or 1 for length in shape or ())
        return _FIRST.index(node.role) if node.role in _FIRST else len(_FIRST), size

    for node in sorted(index.nodes, key=order):
        yield from (output.name for output in node.outputs)
