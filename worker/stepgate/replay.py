"""`python -m stepgate.replay FILE`: compute a saved step again, with no job and no server.

Exits with 0 if the file was replayed, whatever it showed, and with 2 if it could not be.
"""

import argparse
import importlib
import signal
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from stepgate.adapters.bundle import Bundle, damaged, read_bundle
from stepgate.agent import faults
from stepgate_common.errors import StepgateError
from stepgate_common.frame import Role
from stepgate_common.inspection.inspector import Inspector
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_protos.v1.tensor_pb2 import TensorStats

_READERS = {"graph": "graph.bundle", "torch": "torch.capture.bundle"}
MAX_PATH_SHOWN = 8


def _open(bundle: Bundle) -> Any:
    """Return the frame of a bundle. Its `error` and `failed_node`, if set, tell of a failed op."""
    try:
        if bundle.framework in _READERS:
            module = importlib.import_module(f"stepgate.adapters.{_READERS[bundle.framework]}")
            return module.load(bundle)
        reason = "this Stepgate does not know it"
    except ImportError as error:
        reason = str(error)
    raise StepgateError(f"Cannot replay a step of {bundle.framework!r} here: {reason}.")


def _fault(inspector: Inspector, step: int) -> Finding | None:
    frame: Any = inspector.frame
    if (error := getattr(frame, "error", None)) is not None:
        return faults.exception(error, step, getattr(frame, "failed_node", None), inspector)
    index = inspector.index
    watched = (Role.BACKWARD, Role.COLLECTIVE, Role.UPDATE, Role.VARIABLE)
    ends = [
        name
        for node in index.nodes
        if node.role in watched
        for name in (node.inputs if node.role is Role.UPDATE else [o.name for o in node.outputs])
    ]
    origin = inspector.origin([index.info.loss, *index.info.fetches, *ends])
    return None if origin is None or origin.deliberate else inspector.finding(origin)


def _summary(stats: TensorStats) -> str:
    if stats.unavailable:
        return f"{stats.name}: {stats.unavailable}"
    text = f"{stats.name} {stats.dtype}{list(stats.shape)}"
    bad = stats.nan + stats.pos_inf + stats.neg_inf
    if stats.count > bad and stats.dtype not in ("bytes", "str"):
        text += (
            f" = {stats.min:.6g}" if stats.count == 1 else f" {stats.min:.6g} to {stats.max:.6g}"
        )
    return text + (f", {bad} not finite" if bad else "")


def report(path: str) -> Iterator[str]:
    """Replay a file, and yield the lines that say what happened."""
    bundle = read_bundle(path)
    try:
        inspector = Inspector(_open(bundle), bundle.step, bundle.source_lines)
        ran = sum(not node.why_not for node in inspector.index.nodes)
        finding = _fault(inspector, bundle.step)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise damaged(path, error) from None
    yield f"Replayed {ran} ops, saved at step {bundle.step}."
    if loss := inspector.index.info.loss:
        yield f"loss: {_summary(inspector.stats(loss))}"
    if finding is None:
        yield "No op failed, and none made a NaN or an Inf that reached the loss or a gradient."
        return
    yield f"{finding.kind} at op {finding.op}: {finding.message}"
    if (at := finding.location).line:
        lines = bundle.source_lines(at.file)
        yield f"  {at.file}:{at.line}: {''.join(lines[at.line - 1 : at.line])}"
    yield from (f"  input {_summary(stats)}" for stats in finding.inputs)
    if len(finding.path) > 1:
        more = ["..."] if len(finding.path) > MAX_PATH_SHOWN else []
        yield "  path " + " -> ".join([*finding.path[:MAX_PATH_SHOWN], *more])


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="stepgate replay", description="Compute a saved step again."
    )
    parser.add_argument("file", help="what `save` wrote at a stop")
    try:
        for line in report(parser.parse_args(arguments).file):
            # The text comes from the file, so escape codes in it must stay text.
            print("".join(c if c.isprintable() else repr(c)[1:-1] for c in line))
    except StepgateError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # End quietly under `| head`.
    sys.exit(main())
