"""tfdbg's `DebugDumpDir`, over one run of a recording."""

import os
import re
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from stepgate_common.errors import RecordingError
from stepgate_common.frame import Array, Node
from stepgate_common.inspection.datum import DEBUG_OP, DEVICE, Datum
from stepgate_common.recording.reader import RecordingReader

RUN_FOLDER = re.compile(r"run_\d+_(\d+)")
"""A dumping session marks run n with an empty folder of this name. The data is in the recording."""


class DebugDumpDir:
    """One recorded run: that of a `run_*` folder, or else the last in a recording.

    A rank is one device, so `device_name` may only be that device's name or None.
    """

    def __init__(
        self, dump_root: str | os.PathLike[str], partition_graphs: Any = None, validate: bool = True
    ) -> None:
        folder = Path(os.path.abspath(os.path.expanduser(dump_root)))
        marked = RUN_FOLDER.fullmatch(folder.name)
        recording = RecordingReader(folder.parent if marked else folder)
        stops = [stop for job in recording.jobs() for stop in recording.stops(job)]
        stops.sort(key=lambda stop: stop.id)
        if marked:
            stops = [stop for stop in stops if stop.id == int(marked[1]) + 1]
        if not stops:
            raise RecordingError(f"{folder} holds no run. It may have been dropped to save space.")
        inspector = recording.inspect(next(iter(stops[-1].runs.values())))
        frame, self._index = inspector.frame, inspector.index
        self._sources = frame.sources
        self.t0 = int(stops[-1].time * 1e6)
        """When the run was recorded, in microseconds since 1970. Each op counts as one more."""
        self.run_fetches_info = list(frame.info.fetches)
        self.run_feed_keys_info = list(frame.info.feeds)
        self.dumped_tensor_data = [
            Datum(
                node.name,
                slot,
                frame.sizes[output.name],
                partial(frame.read, output.name),
                self.t0 + place,
                str(recording.file),
            )
            for place, node in enumerate(self._index.nodes)
            for slot, output in enumerate(node.outputs)
            if output.name in frame.sizes
        ]

    @property
    def size(self) -> int:
        return len(self.dumped_tensor_data)

    def get_tensors(
        self, node_name: str, output_slot: int, debug_op: str = DEBUG_OP, device_name: Any = None
    ) -> list[Array]:
        _check_device(device_name)
        key = f"{node_name}:{output_slot}:{debug_op}"
        if found := [d.get_tensor() for d in self.dumped_tensor_data if d.watch_key == key]:
            return found
        raise ValueError(f"{key} was not recorded. `dumped_tensor_data` lists what was.")

    def find(
        self,
        predicate: Callable[[Datum, Array], object],
        first_n: int = 0,
        device_name: str | None = None,
        exclude_node_names: str | None = None,
    ) -> list[Datum]:
        """Return the tensors that pass a filter, in the order in which they were made."""
        _check_device(device_name)
        found: list[Datum] = []
        for datum in self.dumped_tensor_data:
            excluded = exclude_node_names and re.match(exclude_node_names, datum.node_name)
            if not excluded and predicate(datum, datum.get_tensor()):
                found.append(datum)
                if len(found) == first_n:
                    break
        return found

    def devices(self) -> list[str]:
        return [DEVICE]

    def nodes(self, device_name: str | None = None) -> list[str]:
        _check_device(device_name)
        return list(self._index.by_name)

    def node_exists(self, node_name: str, device_name: str | None = None) -> bool:
        _check_device(device_name)
        return node_name in self._index.by_name

    def node_op_type(self, node_name: str, device_name: str | None = None) -> str:
        return self._node(node_name, device_name).type

    def node_attributes(self, node_name: str, device_name: str | None = None) -> dict[str, str]:
        return dict(self._node(node_name, device_name).attributes)

    def node_inputs(
        self, node_name: str, is_control: bool = False, device_name: str | None = None
    ) -> list[str]:
        node = self._node(node_name, device_name)
        if is_control:
            return list(node.control_inputs)
        return [name.removesuffix(":0") for name in node.inputs]

    def node_recipients(
        self, node_name: str, is_control: bool = False, device_name: str | None = None
    ) -> list[str]:
        self._node(node_name, device_name)
        if is_control:
            return [node.name for node in self._index.nodes if node_name in node.control_inputs]
        return [node.name for node in self._index.consumers[node_name]]

    def transitive_inputs(
        self, node_name: str, include_control: bool = True, device_name: str | None = None
    ) -> list[str]:
        return list(self._upstream(self._node(node_name, device_name), include_control))

    def find_some_path(
        self,
        src_node_name: str,
        dst_node_name: str,
        include_control: bool = True,
        device_name: str | None = None,
    ) -> list[str] | None:
        """Return the ops on a shortest way from one op to another, or None if there is none."""
        path = [self._node(src_node_name, device_name).name]
        reader = self._upstream(self._node(dst_node_name, device_name), include_control)
        while path[-1] != dst_node_name:
            if path[-1] not in reader:
                return None
            path.append(reader[path[-1]])
        return path

    def set_python_graph(self, python_graph: Any) -> None:
        """Does nothing: the recording has each op's stack already."""

    def node_traceback(self, element_name: str) -> list[tuple[str, int, str, str | None]]:
        """Return (file, line, function, text) for the user's frames, outermost first."""
        node = self._index.producer.get(element_name) or self._node(element_name, None)
        frames = []
        for file, line, function in reversed(node.stack):
            text = self._sources.get(file, [])[line - 1 : line]
            frames.append((file, line, function, text[0].strip() if text else None))
        return frames

    def _node(self, name: str, device_name: str | None) -> Node:
        _check_device(device_name)
        if name not in self._index.by_name:
            raise ValueError(f"No op is named {name!r}. `nodes()` lists them.")
        return self._index.by_name[name]

    def _upstream(self, start: Node, include_control: bool) -> dict[str, str]:
        """Return each op that `start` depends on, with the op through which it does."""
        index, queue = self._index, deque([start])
        reader: dict[str, str] = {}
        while queue:
            node = queue.popleft()
            controls = node.control_inputs if include_control else ()
            for name in [*(source.name for source in index.sources(node)), *controls]:
                if name not in reader and name != start.name and name in index.by_name:
                    reader[name] = node.name
                    queue.append(index.by_name[name])
        return reader


def _check_device(device_name: str | None) -> None:
    if device_name not in (None, DEVICE):
        raise ValueError(f"There is no device {device_name!r}, only {DEVICE}.")
