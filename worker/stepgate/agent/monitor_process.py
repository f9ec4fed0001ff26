"""The monitor's program. It loads nothing but a little of Python until its worker has died."""

import ctypes
import json
import os
import signal
import struct
import sys
import time
from contextlib import suppress
from typing import Any

STEP, THREAD, DISMISSED, SLOTS = range(4)
EXIT_SECONDS, REPORT_SECONDS = 5.0, 10.0
_PIDFD_OPEN = 434
"""The system call's number. A Python built for old systems has no `os.pidfd_open`."""
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT, _PIDFD_INFO = 0xC040FF0B, 8, struct.Struct("Q52xi")
_MAX_DUMP_BYTES = 2**20


def main() -> None:
    orders = json.load(sys.stdin)
    handle = ctypes.CDLL(None).syscall(_PIDFD_OPEN, orders["pid"], 0)
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2"):
        signal.signal(getattr(signal, name), signal.SIG_IGN)  # A scheduler signals every process.
    if os.fork():  # It is no child of the worker's, for the script to find or wait for.
        return
    dump = b""
    while text := os.read(orders["pipe"], _MAX_DUMP_BYTES):
        dump = (dump + text)[:_MAX_DUMP_BYTES]
        with suppress(OSError):
            os.write(2, text)
    os.dup2(1, 2)
    counters = memoryview(os.pread(orders["page"], 8 * SLOTS, 0)).cast("Q")
    if not counters[DISMISSED]:
        _report(orders, _wait_status(orders["pid"], handle), dump, counters)


def _wait_status(pid: int, handle: int) -> int | None:
    """Return it as `wait` would; None if the parent took it first, on Linux before 6.15."""
    import fcntl

    deadline = time.monotonic() + EXIT_SECONDS
    while time.monotonic() < deadline:
        try:
            with open(f"/proc/{pid}/stat", "rb") as file:
                state, *_, status = file.read().rpartition(b")")[2].split()
        except (OSError, ValueError):
            break
        if state == b"Z":
            # It reads as 0 where it may not be seen, so that is believed only from the handle.
            if int(status):
                return int(status)
            if time.monotonic() > deadline - EXIT_SECONDS + 0.5:
                return None
        time.sleep(0.001)
    else:
        sys.exit()  # It has become another program.
    info = bytearray(_PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
    with suppress(OSError, ValueError):  # The handle is -1 if the system gave none.
        fcntl.ioctl(handle, _PIDFD_GET_INFO, info)
        given, code = _PIDFD_INFO.unpack(info)
        if given & _PIDFD_INFO_EXIT and info != _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0):
            return int(code)
    return None


def _report(orders: dict[str, Any], status: int | None, dump: bytes, counters: Any) -> None:
    sys.path += orders["path"]
    import grpc
    from google.protobuf.message import DecodeError

    from stepgate.agent.collective_log import SHARED_BYTES, left_behind
    from stepgate.agent.dumps import read_dump
    from stepgate.agent.usercode import is_user_file
    from stepgate_common.transport.address import parse_address
    from stepgate_common.transport.channels import open_channel
    from stepgate_protos.v1.worker_pb2 import Death, ReportDeathRequest
    from stepgate_protos.v1.worker_pb2_grpc import WorkerServiceStub

    death = Death(step=counters[STEP], signal=_signal_name(status, dump))
    if status is not None and os.WIFEXITED(status):
        death.exit_status = os.WEXITSTATUS(status)
    with suppress(DecodeError):  # It may have died in the middle of a write.
        death.collectives.CopyFrom(left_behind(os.pread(orders["page"], SHARED_BYTES, 8 * SLOTS)))
    if dump:
        script, thread = orders["script"], counters[THREAD]
        death.stack.CopyFrom(read_dump(dump, thread, lambda f: f == script or is_user_file(f)))
    request = ReportDeathRequest(incarnation=orders["incarnation"], death=death)
    for address in map(parse_address, orders["addresses"]):
        with suppress(grpc.RpcError), open_channel(address, as_worker=True) as channel:
            WorkerServiceStub(channel).ReportDeath(request, timeout=REPORT_SECONDS)


def _signal_name(status: int | None, dump: bytes) -> str:
    if status is not None and os.WIFSIGNALED(status):
        names = {each.value: each.name for each in signal.Signals}
        return names.get(number := os.WTERMSIG(status), f"signal {number}")
    words = {b"Segm": "SIGSEGV", b"Bus ": "SIGBUS", b"Abor": "SIGABRT", b"Floa": "SIGFPE"}
    return {**words, b"Ille": "SIGILL"}.get(dump.removeprefix(b"Fatal Python error: ")[:4], "")


if __name__ == "__main__":
    main()
