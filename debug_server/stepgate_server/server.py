"""The debug server: the hub and the gRPC services, on an event loop of their own."""

import asyncio
import errno
import socket
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Self

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from stepgate_protos.address import DEFAULT_PORT, Address
from stepgate_protos.channels import server_options
from stepgate_protos.errors import StepgateError
from stepgate_protos.v1 import console_pb2_grpc, worker_pb2_grpc
from stepgate_server.core.hub import LOST_SECONDS, Hub
from stepgate_server.rules import HANG_SECONDS, diagnose
from stepgate_server.services.console_service import ConsoleService
from stepgate_server.services.event_listener import EventListener
from stepgate_server.services.worker_service import WorkerService

GRACE_SECONDS = 0.5
STOP_SECONDS = 10.0
_SERVICES = ("stepgate.v1.WorkerService", "stepgate.v1.ConsoleService")


@dataclass(frozen=True)
class Settings:
    listen: Address = Address("127.0.0.1", DEFAULT_PORT)  # noqa: RUF009
    hold: bool = True
    """Whether each new job is held before its first run, and at a fault, with no console there."""
    insecure: bool = False
    """Whether anyone who can reach the port may read tensors and move jobs."""
    lost_seconds: float = LOST_SECONDS
    """How long a worker may be silent before it counts as lost."""
    hang_seconds: float = HANG_SECONDS
    """How long ranks may wait for one another before the job counts as hung."""
    unattended: bool = False
    """Whether consoles only read, so that nothing is held for their sake. It overrides `hold`."""


class DebugServer:
    """Serves on a background thread while its `with` block lasts, then releases every worker."""

    def __init__(self, settings: Settings) -> None:
        self.address = settings.listen
        self._settings = settings
        self._started: Future[asyncio.AbstractEventLoop] = Future()
        self._stopping = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="stepgate-server", daemon=True)

    def __enter__(self) -> Self:
        if not self.address.is_loopback and not self._settings.insecure:
            raise StepgateError(
                f"Anyone who can reach {self.address} could read tensors and stop jobs. "
                "Listen on 127.0.0.1, or add --insecure on a network that you trust."
            )
        self._thread.start()
        self._started.result()
        return self

    def __exit__(self, *exception: object) -> None:
        self._started.result().call_soon_threadsafe(self._stopping.set)
        self._thread.join(STOP_SECONDS)

    def _run(self) -> None:
        try:
            asyncio.run(self._serve())
        except BaseException as error:
            if self._started.done():
                raise
            self._started.set_exception(error)

    async def _serve(self) -> None:
        hub = Hub(
            partial(diagnose, hang_seconds=self._settings.hang_seconds),
            hold=self._settings.hold,
            lost_seconds=self._settings.lost_seconds,
            unattended=self._settings.unattended,
        )
        server = grpc.aio.server(options=server_options())
        worker_pb2_grpc.add_WorkerServiceServicer_to_server(WorkerService(hub), server)
        console_pb2_grpc.add_ConsoleServiceServicer_to_server(ConsoleService(hub), server)
        stock = EventListener(hub)
        if self._settings.insecure or self.address.is_loopback:  # Its protocol has no token.
            stock.add_to(server)
        checks = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(checks, server)
        for name in _SERVICES:
            await checks.set(name, health_pb2.HealthCheckResponse.SERVING)
        names = [*_SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, server)
        self.address = Address(self.address.host, _bind(server, self.address))
        await server.start()
        clock = asyncio.create_task(hub.keep_time())
        self._started.set_result(asyncio.get_running_loop())
        await self._stopping.wait()
        clock.cancel()
        hub.release_all()
        await stock.drain()
        await checks.enter_graceful_shutdown()
        await server.stop(GRACE_SECONDS)


def _bind(server: grpc.aio.Server, address: Address) -> int:
    """Try the address with plain sockets first: gRPC gives no reason, and is content with half."""
    try:
        for family, kind, _, _, where in socket.getaddrinfo(
            address.host, address.port, type=socket.SOCK_STREAM
        ):
            _probe(family, kind, where, optional=address.host == "localhost")
        return server.add_insecure_port(str(address))
    except (OSError, RuntimeError) as error:
        reason = getattr(error, "strerror", None) or "it cannot be bound"
        raise StepgateError(
            f"Cannot listen on port {address.port} of {address.host}: {reason}. If a server is "
            f"there already, `stepgate attach {address}`; or choose another with --listen."
        ) from None


def _probe(family: int, kind: int, where: tuple[object, ...], *, optional: bool) -> None:
    try:
        with socket.socket(family, kind) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(where)
    except OSError as error:
        # `localhost` may name ::1 on a machine that has no IPv6.
        if not optional or error.errno == errno.EADDRINUSE:
            raise
