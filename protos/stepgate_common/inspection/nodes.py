"""A run's ops, looked up by the names that people type, and their form on the wire."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

from stepgate_common.errors import StepgateError
from stepgate_common.frame import Attribute, Location, Node, Output, Role, RunInfo
from stepgate_common.language.patterns import compile_glob, near_names
from stepgate_protos.v1 import finding_pb2, inspect_pb2

_ROLES = {role.value: role for role in Role}
_NTH_INPUT = re.compile(r"input(?:_(\d{1,4}))?")
CANNOT_STOP = (
    "runs inside torch.compile, where nothing can stop it. Stop at `*compiled` and look with `lt` "
    "and `pt`, or start the job with TORCH_COMPILE_DISABLE=1"
)


class NodeIndex:
    """The ops of one run, by name and by connection."""

    def __init__(self, nodes: Sequence[Node], info: RunInfo, notes: Sequence[str] = ()) -> None:
        self.nodes = nodes
        self.info = info
        self.notes = notes
        self.by_name = {node.name: node for node in nodes}
        self.producer = {output.name: node for node in nodes for output in node.outputs}

    @cached_property
    def order(self) -> Mapping[str, int]:
        """Each op's place in the run."""
        return {node.name: place for place, node in enumerate(self.nodes)}

    @cached_property
    def consumers(self) -> Mapping[str, list[Node]]:
        """The ops that read each op's tensors, by the name of the op read."""
        found: dict[str, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for source in self.sources(node):
                found[source.name].append(node)
        return found

    def sources(self, node: Node) -> list[Node]:
        """Return the ops whose tensors `node` reads, each once."""
        made = (self.producer.get(name) for name in node.inputs)
        return list({source.name: source for source in made if source}.values())

    def node(self, name: str) -> Node:
        """Find an op by its name or a tensor's; failing that, by a spelling that only it fits."""
        if exact := self.by_name.get(name) or self.producer.get(name):
            return exact
        folded = name.casefold()
        if folded == "loss" and self.info.loss in self.producer:
            return self.producer[self.info.loss]
        names = {**self.producer, **self.by_name}
        for fits in (folded.__eq__, lambda other: other.endswith("/" + folded)):
            found = {node.name: node for other, node in names.items() if fits(other.casefold())}
            if len(found) == 1:
                return next(iter(found.values()))
        if nth := _NTH_INPUT.fullmatch(folded):
            fed = [self.producer[feed] for feed in self.info.feeds if feed in self.producer]
            if int(nth[1] or 0) < len(fed):
                return fed[int(nth[1] or 0)]
        raise StepgateError(f"No op or tensor is named {name!r}. {self.suggest(name)}")

    def tensor(self, name: str) -> Output:
        """Find a tensor by its name, or by its op's."""
        node = self.producer.get(name) or self.node(name)
        if not node.outputs:
            raise StepgateError(f"{node.name} makes no tensor. `ni {node.name}` describes it.")
        named = (output for output in node.outputs if output.name.casefold() == name.casefold())
        return next(named, node.outputs[0])

    def suggest(self, name: str) -> str:
        """Say what to try in place of a name that matches nothing."""
        near = near_names(name, list(self.by_name))
        return f"Did you mean {', '.join(near)}?" if near else "`lt` lists the tensors."

    def to_proto(self) -> inspect_pb2.Graph:
        info = self.info
        graph = inspect_pb2.Graph(
            fetches=info.fetches,
            feeds=info.feeds,
            loss=info.loss,
            training=info.training,
            steps_per_epoch=info.steps_per_epoch,
            notes=self.notes,
            partial=info.partial,
            micro_batch=info.micro_batch,
            micro_batches=info.micro_batches,
        )
        stacks: dict[tuple[Location, ...], int] = {}
        for node in self.nodes:
            added = graph.nodes.add(
                name=node.name,
                type=node.type,
                role=node.role.value,
                inputs=node.inputs,
                control_inputs=node.control_inputs,
                stack=stacks.setdefault(node.stack, len(stacks)),
                attributes=node.attributes or None,
                why_not=node.why_not,
                run_count=node.run_count,
                fills=node.fills,
            )
            for name, dtype, shape in node.outputs:
                lengths = [-1 if length is None else length for length in shape or ()]
                added.outputs.add(name=name, dtype=dtype, shape=lengths, unknown_rank=shape is None)
        for stack in stacks:
            graph.stacks.add(frames=[location_to_proto(frame) for frame in stack])
        return graph

    @classmethod
    def from_proto(cls, graph: inspect_pb2.Graph) -> "NodeIndex":
        stacks = {
            place: tuple(Location(at.file, at.line, at.function) for at in stack.frames)
            for place, stack in enumerate(graph.stacks)
        }
        nodes = [
            Node(
                node.name,
                node.type,
                _ROLES.get(node.role, Role.FORWARD),
                node.inputs[:],
                [_output(output) for output in node.outputs],
                node.control_inputs,
                stacks.get(node.stack, ()),
                node.attributes,
                node.why_not,
                node.run_count,
                node.fills,
            )
            for node in graph.nodes
        ]
        info = RunInfo(
            graph.fetches[:], graph.feeds[:], graph.training, graph.loss, graph.steps_per_epoch
        )
        info.partial, info.micro_batches = graph.partial, graph.micro_batches
        info.micro_batch = graph.micro_batch if graph.HasField("micro_batch") else None
        return cls(nodes, info, graph.notes[:])


def _output(output: inspect_pb2.Output) -> Output:
    shape = tuple([None if length < 0 else length for length in output.shape])
    return Output(output.name, output.dtype, None if output.unknown_rank else shape)


def location_to_proto(location: Location, text: str = "") -> finding_pb2.Location:
    return finding_pb2.Location(
        file=location.file, line=location.line, function=location.function, text=text
    )


def glob_test(glob: str) -> Callable[[Node], bool]:
    """Return a test for whether a glob matches an op's name, or one of its tensors'."""
    matches = compile_glob(glob)

    def test(node: Node) -> bool:
        names = (node.name, node.repeats, *(output.name for output in node.outputs))
        return any(matches(name) for name in names if name)

    return test


def are_compiled(nodes: Sequence[Node]) -> bool:
    """Whether there are ops, and all of them run inside compiled code."""
    return bool(nodes) and all(Attribute.COMPILED in node.attributes for node in nodes)


def made_at(node: Node, file: str, line: int) -> bool:
    """Whether FILE:LINE is anywhere in an op's stack. FILE may be the last parts of a path."""
    return any(frame.line == line and same_file(frame.file, file) for frame in node.stack)


def same_file(path: str, typed: str) -> bool:
    """Whether `typed` is `path`, or its last parts."""
    path, typed = path.replace("\\", "/"), typed.replace("\\", "/").removeprefix("./")
    return path == typed or path.endswith("/" + typed)
