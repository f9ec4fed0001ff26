"""A TCP proxy on loopback that a test can cut, stall and restore."""

import socket
import threading
from contextlib import suppress

from stepgate_common.transport.address import parse_address


class Proxy:
    def __init__(self, target):
        self.target = target
        """Where new connections go. A restarted server has a new port."""
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets, self._is_cut = [], False
        self._lock, self._flowing = threading.Lock(), threading.Event()
        self._flowing.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        """End every connection, and each new one at once."""
        with self._lock:
            self._is_cut = True
            while self._sockets:
                _hang_up(self._sockets.pop())

    def stall(self):
        """Keep connections open and pass nothing, as a network that loses every packet does."""
        self._flowing.clear()

    def restore(self):
        self._is_cut = False
        self._flowing.set()

    def close(self):
        _hang_up(self._listener)
        self.cut()
        self._flowing.set()

    def _accept(self):
        with suppress(OSError):
            while True:
                self._connect(self._listener.accept()[0])

    def _connect(self, near):
        with self._lock:
            far = None
            with suppress(OSError):
                if not self._is_cut:
                    far = socket.create_connection(("127.0.0.1", parse_address(self.target).port))
            if far is None:
                near.close()
                return
            self._sockets += [near, far]
            for ends in ((near, far), (far, near)):
                ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink):
        with suppress(OSError):
            while (data := source.recv(1 << 16)) and self._flowing.wait():
                sink.sendall(data)
        self._flowing.wait()
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


def _hang_up(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()
