"""A hand-made stock worker. Like TensorFlow, it counts replies and reads only while it waits."""

import json
import queue
import threading

import grpc
import numpy as np

from stepgate_server.tfdbg.events import DTYPES
from stepgate_server.tfdbg.messages import make, parse
from stepgate_server.tfdbg.switches import DISABLED, READ_WRITE
from tests.support.processes import DEADLINE

CHUNK = 4_096_000
CODES = {name: code for code, name in DTYPES.items()}
SOURCE = ["x = placeholder()", "w = Variable(2.0)", "h = x * w", "loss = log(h)", "minimize(loss)"]
# name, type, inputs, dtype, line
OPS = [
    ("_arg_x_0_0", "_Arg", [], "float32", 0),
    ("w", "VarHandleOp", [], "resource", 2),
    ("read", "ReadVariableOp", ["w"], "float32", 3),
    ("h", "Mul", ["_arg_x_0_0", "read"], "float32", 3),
    ("loss", "Log", ["h"], "float32", 4),
    ("gradients/loss_grad/Reciprocal", "Reciprocal", ["h"], "float32", 5),
    ("update", "ResourceApplyGradientDescent", ["w", "gradients/loss_grad/Reciprocal"], None, 5),
]


def graph_def(ops=OPS, gated=True):
    graph = make("Graph")
    for name, kind, inputs, dtype, _ in ops:
        graph.ops.add(name=name, type=kind, inputs=[f"__copy_{each}_0" for each in inputs])
        if dtype:
            graph.ops.add(name=f"__copy_{name}_0", type="Copy", inputs=[name])
            debug = graph.ops.add(name=f"__dbg_{name}:0_0_DebugIdentity", type="DebugIdentity")
            debug.attributes.add(key="tensor_name").value.text = f"{name}:0".encode()
            debug.attributes.add(key="gated_grpc").value.flag = gated
            debug.attributes.add(key="T").value.dtype = CODES[dtype]
    return graph.SerializeToString()


def graph_events(data, size=CHUNK):
    parts = [data[start : start + size] for start in range(0, len(data), size)]
    for index, part in enumerate(parts):
        header = f"7,/device:CPU:0,1|{index}|{len(parts)}|".encode()
        yield make("Event", graph_def=header + part).SerializeToString()


def metadata_event(index, path="", fetches=("loss:0",)):
    about = {"session_run_index": index, "grpc_path": path, "input_names": ["x:0"]}
    about.update(output_names=fetches, target_nodes=["update"])
    return make("Event", log_message={"message": json.dumps(about)}).SerializeToString()


def tensor_events(node, value, size=CHUNK):
    value = np.asarray(value)
    data = value.tobytes()
    starts = range(0, len(data) or 1, size)
    for index, start in enumerate(starts):
        event = make("Event", wall_time=1)
        sent = event.summary.values.add(watch=f"{node}:0:DebugIdentity")
        about = {"numChunks": len(starts), "chunkIndex": index}
        sent.metadata.plugin.content = json.dumps(about).encode()
        sent.tensor.dtype, sent.tensor.content = CODES[value.dtype.name], data[start : start + size]
        for length in value.shape:
            sent.tensor.shape.axes.add(size=length)
        yield event.SerializeToString()


def tracebacks(extra_ops=0):
    message = make("Tracebacks")
    for number, word in enumerate(["/job/train.py", "/lib/tensorflow/python/ops.py", "main"]):
        message.op_log.words.add(id=number, text=word)
    stacks = {}
    for line in range(1, len(SOURCE) + 1):
        frames = [{"file": 0, "line": line, "function": 2}] + [{"file": 1, "line": 900}] * 600
        stacks[line] = make("Stack", frames=frames).SerializeToString()
    lines = [(name, line) for name, *_, line in OPS if line]
    for name, line in lines + [(f"extra_{number}", 1) for number in range(extra_ops)]:
        message.op_log.stacks.add(op=name, stack=stacks[line])
    return message.SerializeToString()


def sources():
    return make("Sources", files=[{"path": "/job/train.py", "lines": SOURCE}]).SerializeToString()


class FakeWorker:
    """Trains on a thread, one run for each input, and records all that a test may ask about."""

    def __init__(
        self,
        address,
        inputs,
        path="",
        *,
        gated=True,
        deaf=False,
        extra_ops=0,
        graph=True,
        states=(),
    ):
        """A `deaf` worker ignores states, as TensorFlow does under an address with a path."""
        self._deaf = deaf
        self.states = dict(states)
        self.sent = []
        """The nodes whose tensors were sent, a list for each run."""
        self.ran = []
        self.updates = 0
        self.spare = 0
        """Empty replies that were left over at the end of a run."""
        self.errors = []
        self._inputs, self._path, self._gated = inputs, path, gated
        self._extra_ops, self._graph = extra_ops, graph
        self._channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
        self._thread = threading.Thread(target=self._train, daemon=True)
        self._thread.start()

    def finish(self):
        self._thread.join(DEADLINE)
        assert not self._thread.is_alive()
        assert not self.errors

    def close(self):
        self._channel.close()
        self._thread.join(DEADLINE)

    def _call(self, method, request):
        self._channel.unary_unary(f"/tensorflow.EventListener/{method}")(request, timeout=DEADLINE)

    def _train(self):
        try:
            if self._graph and not self._path:
                self._call("SendTracebacks", tracebacks(self._extra_ops))
                self._call("SendSourceFiles", sources())
            for index, x in enumerate(self._inputs):
                events = queue.SimpleQueue()
                try:
                    self._run(index, np.asarray(x, np.float32), events)
                finally:
                    events.put(None)
        except (grpc.RpcError, StopIteration, ValueError) as error:
            self.errors.append(error)

    def _run(self, index, x, events):
        call = self._channel.stream_stream("/tensorflow.EventListener/SendEvents")
        replies = call(iter(events.get, None))

        def send(*chunks, wait):
            for chunk in chunks:
                events.put(chunk)
            if wait:
                self._apply(next(replies))

        if not index and self._graph:
            send(*graph_events(graph_def(gated=self._gated), size=300), wait=True)
        send(metadata_event(index, self._path), wait=True)
        self.sent.append([])
        self.ran = []
        w = np.float32(2 + self.updates)
        with np.errstate(all="ignore"):
            values = [x, None, w, x * w, np.log(x * w).sum(), 1 / (x * w), None]
        for (name, *_), value in zip(OPS, values, strict=True):
            self.ran.append(name)
            if value is not None and (name in self.states or not self._gated):
                self.sent[-1].append(name)
                waits = self.states.get(name) == READ_WRITE
                send(*tensor_events(name, value), wait=waits)
        self.updates += 1
        events.put(None)
        for reply in replies:
            self.spare += not reply
            self._apply(reply)

    def _apply(self, reply):
        for change in parse("Reply", reply).changes:
            if self._deaf:
                continue
            if change.state != DISABLED:
                self.states[change.node] = change.state
            elif self.states.pop(change.node, None) is None:
                self.errors.append(f"{change.node} was disabled, and had not been enabled")
