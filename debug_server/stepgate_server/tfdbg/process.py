"""Find the Python process behind a loopback connection.

The protocol names no process, and never says that one has ended.
"""

import os
from dataclasses import dataclass

import psutil

from stepgate_common.transport.address import Address


@dataclass(frozen=True)
class LocalProcess:
    handle: psutil.Process
    program: str

    @property
    def alive(self) -> bool:
        try:
            return self.handle.is_running() and self.handle.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False


def process_at(peer: Address) -> LocalProcess | None:
    """Return None where the system does not tell, or where a tunnel or a proxy is in between."""
    if not peer.is_loopback:
        return None
    port = peer.port
    try:
        owners = {
            each.pid
            for each in psutil.net_connections("tcp")
            if each.status == psutil.CONN_ESTABLISHED and each.laddr and each.laddr.port == port
        }
        pid = owners.pop() if len(owners) == 1 else None
        if pid is None or pid == os.getpid():
            return None
        handle = psutil.Process(pid)
        if "python" not in os.path.basename(handle.exe()).lower():
            return None
        script = next((word for word in handle.cmdline() if word.endswith(".py")), "")
        return LocalProcess(handle, os.path.basename(script).encode(errors="replace").decode())
    except (psutil.Error, OSError):
        return None
