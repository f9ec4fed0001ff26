"""The peer: TensorFlow's own debug server, on loopback, testing each tensor for NaN."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.trainer import ONE_THREAD, next_line
from tests.support.processes import ROOT, Lab


def start(lab: Lab) -> str:
    process = lab.python(
        "-m", __name__, env=ONE_THREAD, cwd=ROOT, stdout=subprocess.PIPE, text=True
    )
    return next_line(process)


def main() -> None:
    import grpc
    from tensorflow.core.debug import debug_service_pb2
    from tensorflow.python.debug.lib import (
        debug_data,
        debug_service_pb2_grpc,
        grpc_debug_server,
    )

    class Handler(grpc_debug_server.EventListenerBaseStreamHandler):
        def __init__(self) -> None:
            """The base class refuses to be initialised."""

        def on_core_metadata_event(self, event: Any) -> None:
            """The default reply lets the run go on."""

        def on_graph_def(self, graph_def: Any, device_name: str, wall_time: float) -> None:
            """Likewise."""

        def on_value_event(self, event: Any) -> None:
            debug_data.has_inf_or_nan(None, debug_data.load_tensor_from_event(event))

    class Servicer(grpc_debug_server.EventListenerBaseServicer):
        def SendTracebacks(self, request: Any, context: Any) -> Any:
            return debug_service_pb2.EventReply()

        SendSourceFiles = SendTracebacks

    server = grpc.server(ThreadPoolExecutor(10), options=[("grpc.max_receive_message_length", -1)])
    debug_service_pb2_grpc.add_EventListenerServicer_to_server(Servicer(0, Handler), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(f"127.0.0.1:{port}", flush=True)
    server.wait_for_termination()


if __name__ == "__main__":
    main()
