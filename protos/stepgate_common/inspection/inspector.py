"""Answer the server's queries from a frame: a live worker's, or a stored one."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np

from stepgate_common.errors import NoValueError, StepgateError, UnsupportedError
from stepgate_common.frame import Array, Attribute, Frame, Node, Output, Role
from stepgate_common.inspection.explain import explain
from stepgate_common.inspection.nodes import NodeIndex
from stepgate_common.inspection.preview import preview, preview_corners
from stepgate_common.inspection.snapshot import capture
from stepgate_common.inspection.trace import Origin, find_origin, is_bad
from stepgate_common.language.expressions import evaluate, subscripted
from stepgate_common.tensors import regions
from stepgate_common.tensors.stats import has_non_finite, summarise
from stepgate_common.transport.messages import copy_of
from stepgate_protos.v1 import inspect_pb2 as pb
from stepgate_protos.v1.finding_pb2 import Finding
from stepgate_protos.v1.tensor_pb2 import TensorStats

TensorFilter = Callable[[Node, Output, Array], bool]
NON_FINITE = "has_inf_or_nan"
BUILT_IN_FILTERS: Mapping[str, TensorFilter] = {
    NON_FINITE: lambda node, output, value: has_non_finite(value)
}
LARGE = 2**20
"""Of a tensor with more elements, only those that are shown leave its device."""


class Inspector:
    """One frame at one stop. It remembers what it has computed, until a value is changed."""

    def __init__(
        self,
        frame: Frame,
        step: int,
        source_lines: Callable[[str], Sequence[str]],
        filters: Mapping[str, TensorFilter] = BUILT_IN_FILTERS,
        stop_files: Sequence[str] = (),
    ) -> None:
        """`source_lines` is asked only for `stop_files` and for files that made an op."""
        self.frame = frame
        self._step = step
        self.source_lines = source_lines
        self._filters = filters
        self.stop_files = stop_files
        self._stats: dict[str, TensorStats] = {}
        self._changes: dict[str, list[TensorStats]] = {}

    @cached_property
    def index(self) -> NodeIndex:
        return NodeIndex(self.frame.nodes(), self.frame.info, self.frame.notes())

    def is_recorded(self, file: str) -> bool:
        """Whether one of `stop_files` belongs in a snapshot."""
        return True

    def read(self, name: str) -> Array:
        """Return a tensor's value, by any name that finds it."""
        return np.asarray(self.frame.read(self._computed(name)))

    def _computed(self, name: str) -> str:
        tensor = self.index.tensor(name).name
        node = self.index.producer[tensor]
        if not node.has_value:
            raise NoValueError(node.why_not)
        return tensor

    def stats(self, name: str) -> TensorStats:
        if name not in self._stats:
            self._stats[name] = self.summarise(name, pb.StatsQuery())
        return self._stats[name]

    def origin(self, noticed: Sequence[str]) -> Origin | None:
        """Return where the NaN or Inf in these tensors was born, if they have one."""
        return find_origin(self.index, self.stats, noticed)

    def finding(self, origin: Origin, *, is_new: bool = True) -> Finding:
        finding = explain(origin, self.index, self.stats, self._step, is_new=is_new)
        finding.evidence = "replayed" if self.frame.replayed else "observed"
        unsure = origin.unknown or Attribute.REWRITTEN in origin.node.attributes
        if unsure or not (self.frame.reproduced or origin.node.role is Role.VARIABLE):
            finding.evidence = "not_reproduced"
        at = finding.location
        if at.line and at.line <= len(lines := self.source_lines(at.file)):
            at.text = lines[at.line - 1].strip()
        return finding

    def answer(self, query: pb.Query) -> pb.Answer | Array:
        """Return the value that a ReadQuery asks for, or else an Answer, which may be an error."""
        try:
            if query.HasField("read"):
                return self._whole(query.read)
            answer = self._answer(query)
        except NoValueError as error:
            answer = pb.Answer(error=f"That tensor has no value here: {error}")
        except StepgateError as error:
            answer = pb.Answer(error=str(error), unsupported=isinstance(error, UnsupportedError))
        answer.id = query.id
        return answer

    def _answer(self, query: pb.Query) -> pb.Answer:
        match query.WhichOneof("kind"):
            case "graph":
                return pb.Answer(graph=self.index.to_proto())
            case "stats":
                found = [self.summarise(name, query.stats) for name in query.stats.tensors]
                return pb.Answer(stats=pb.StatsList(tensors=found))
            case "match":
                return pb.Answer(matches=pb.NameList(names=self._match(query.match.filter)))
            case "preview":
                return pb.Answer(preview=self._preview(query.preview))
            case "trace":
                origin = self.origin([self.index.tensor(query.trace.tensor).name])
                return pb.Answer(trace=self.finding(origin, is_new=False) if origin else Finding())
            case "source":
                return pb.Answer(source=pb.Source(lines=self._source(query.source.file)))
            case "profile":
                return pb.Answer(profile=pb.Profile(seconds=self.frame.profile()))
            case "snapshot":
                return pb.Answer(snapshot=capture(self, query.snapshot.max_bytes))
            case "write":
                return pb.Answer(stats=pb.StatsList(tensors=self._write(query.write)))
        raise UnsupportedError("This worker cannot answer that.")

    def summarise(self, name: str, query: pb.StatsQuery) -> TensorStats:
        tensor = self.index.tensor(name).name
        try:
            stats = copy_of(self.frame.summary(self._computed(tensor)))
        except NoValueError as error:
            return TensorStats(name=tensor, unavailable=str(error))
        if query.bins or (query.fingerprint and not stats.fingerprint):
            with suppress(NoValueError):
                wanted = {"bins": query.bins, "span": query.span, "fingerprint": query.fingerprint}
                more = summarise(tensor, self.read(tensor), **wanted)  # type: ignore[arg-type]
                stats.MergeFrom(TensorStats(fingerprint=more.fingerprint, histogram=more.histogram))
        return stats

    def _whole(self, query: pb.ReadQuery) -> Array:
        if query.reproduction:
            return np.frombuffer(self.frame.save(), np.uint8)
        if query.HasField("region"):
            tensor = self._computed(query.region.tensor)
            held, _ = regions.locate(self.stats(tensor).shard, regions.from_proto(query.region))
            return self.frame.take(tensor, held)
        return self._value(query.expression)

    def _is_name(self, expression: str) -> bool:
        return expression in self.index.producer or expression in self.index.by_name

    def _value(self, expression: str) -> Array:
        if self._is_name(expression):
            return self.read(expression)
        if (cut := subscripted(expression)) and cut[1] and (stats := self._large(cut[0])):
            picked = regions.select(stats.shape, cut[1])
            if picked and 0 < math.prod(picked.shape) <= LARGE:
                return self._take(stats.name, picked.axes).reshape(picked.shape)
        return evaluate(expression, self.read)

    def _large(self, name: str) -> TensorStats | None:
        output = self.index.tensor(name)
        if math.prod(length or 0 for length in output.shape or ()) <= LARGE:
            return None
        return stats if (stats := self.stats(output.name)).HasField("min") else None

    def _take(self, tensor: str, axes: regions.Axes) -> Array:
        return self.frame.take(tensor, regions.indices(axes))

    def _preview(self, query: pb.PreviewQuery) -> pb.Preview:
        try:
            plain = self._is_name(query.expression) and not query.ranges
            if plain and (stats := self._large(query.expression)) and stats.count > LARGE:
                corners = self._take(stats.name, regions.corners(stats.shape))
                return preview_corners(stats, corners, query)
            return preview(query.expression, self._value(query.expression), query)
        except NoValueError as error:
            return pb.Preview(stats=TensorStats(name=query.expression, unavailable=str(error)))

    def _match(self, name: str) -> list[str]:
        test = find_filter(self._filters, name)
        if self._filters[name] is BUILT_IN_FILTERS[NON_FINITE]:
            return [tensor for tensor in self.index.producer if is_bad(self.stats(tensor))]
        passed = []
        for node in self.index.nodes:
            for output in node.outputs:
                try:
                    if test(node, output, self.read(output.name)):
                        passed.append(output.name)
                except NoValueError:
                    continue
        return passed

    def _source(self, file: str) -> Sequence[str]:
        made_ops = any(frame.file == file for node in self.index.nodes for frame in node.stack)
        if not made_ops and file not in self.stop_files:
            raise StepgateError(f"{file} made no op. `ls` lists the files that can be shown.")
        if lines := self.source_lines(file):
            return lines
        raise StepgateError(f"The text of {file} is not available: it is missing or too large.")

    def _write(self, query: pb.WriteQuery) -> list[TensorStats]:
        if query.change_id in self._changes:
            return self._changes[query.change_id]
        tensor = self.index.tensor(query.tensor).name
        old = self.read(tensor)
        new = _fit(self._value(query.expression), old, tensor)
        both = [summarise(tensor, value, fingerprint=True) for value in (old, new)]
        self.frame.write(tensor, new, dry_run=query.dry_run)
        if not query.dry_run:
            self._changes[query.change_id] = both
            self._stats.clear()
        return both

    def forget(self) -> None:
        """The frame's variables have been replaced."""
        vars(self).pop("index", None)
        self._stats.clear()


def find_filter(filters: Mapping[str, TensorFilter], name: str) -> TensorFilter:
    """Return the named filter, made safe: it sees read-only values, and raises only our error."""
    if name not in filters:
        raise StepgateError(f"No tensor filter is named {name!r}. There are: {', '.join(filters)}.")

    def test(node: Node, output: Output, value: Array) -> bool:
        view = np.asarray(value).view()
        view.flags.writeable = False
        try:
            return bool(filters[name](node, output, view))
        except Exception as error:
            raise StepgateError(f"The filter {name} raised {error!r} on {output.name}.") from error

    return test


def _fit(value: Array, old: Array, name: str) -> Array:
    """Return `value` with the dtype and shape of `old`, refusing a cast that would change it."""
    try:
        with np.errstate(all="ignore"):
            fitted = np.broadcast_to(value, old.shape).astype(old.dtype)
        lossy = old.dtype.kind in "biu" and not np.all(fitted == value)
    except (ValueError, TypeError):
        lossy = True
    if lossy or (old.dtype.kind in "OSU") != (value.dtype.kind in "OSU"):
        raise StepgateError(
            f"{name} is {old.dtype}{list(old.shape)}, and this {value.dtype}{list(value.shape)} "
            "value does not fit it. Nothing was changed."
        )
    return fitted
