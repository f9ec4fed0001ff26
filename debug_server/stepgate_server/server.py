"""The debug server: the hub and the gRPC services, on an event loop of their own."""

import asyncio
import errno
import socket
import threading
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass

import grpc
from typing_extensions import Self

from stepgate_common.control.gate import HANG_SECONDS
from stepgate_common.errors import StepgateError
from stepgate_common.language.ignores import Ignore
from stepgate_common.transport.access import Credentials, Tls
from stepgate_common.transport.address import DEFAULT_PORT, Address
from stepgate_common.transport.channels import server_options
from stepgate_common.transport.private_servers import Offer
from stepgate_protos.v1 import console_pb2_grpc, jobs_pb2_grpc
from stepgate_protos.v1.worker_pb2 import StandingOrders
from stepgate_server.core.holds import Unattended
from stepgate_server.core.hub import Hub
from stepgate_server.logs import log_job_event
from stepgate_server.operations.background import BackgroundSettings, running_background
from stepgate_server.operations.metrics import serving_metrics
from stepgate_server.rules.diagnosis import Diagnoser
from stepgate_server.security.interceptor import FOR_WORKERS, TokenInterceptor
from stepgate_server.security.offers import offering
from stepgate_server.security.policy import Audience, add_port
from stepgate_server.services.console_service import ConsoleService
from stepgate_server.services.event_listener import EventListener
from stepgate_server.services.job_service import JobService
from stepgate_server.services.standard import HEALTH, standard_services
from stepgate_server.services.worker_service import WorkerService

GRACE_SECONDS = 0.5
SAVING_SECONDS = 5.0
STOP_SECONDS = 20.0


@dataclass(frozen=True)
class ServerSettings:
    listen: Address = Address("127.0.0.1", DEFAULT_PORT)  # noqa: RUF009
    unattended: Unattended = Unattended.START_AND_FAULTS
    """What holds a job while no console is attached."""
    insecure: bool = False
    """Whether callers with no token are served beyond loopback: all, or stock TensorFlow alone."""
    hang_seconds: float = HANG_SECONDS
    """How long ranks may wait for one another before the job counts as hung."""
    every_op: bool = False
    orders: StandingOrders | None = None
    """What every job's workers do by themselves."""
    ignores: Sequence[Ignore] = ()
    """Findings that this server's one user leaves out, so that they must hide no others."""
    background: BackgroundSettings = BackgroundSettings()  # noqa: RUF009
    credentials: Credentials = Credentials()  # noqa: RUF009
    """The console token that callers need, and the server's side of TLS."""
    audience: Audience = Audience.TOKEN_HOLDERS
    private_socket: str | None = None
    """A private gRPC address at which to listen too, with the token and without TLS."""
    metrics: Address | None = None
    """Where Prometheus may scrape."""


class DebugServer:
    """Serves on a background thread while its `with` block lasts, then releases every worker."""

    def __init__(self, settings: ServerSettings) -> None:
        self.address = settings.listen
        self._settings = settings
        self._started: Future[asyncio.AbstractEventLoop] = Future()
        self._stopping = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="stepgate-server", daemon=True)

    def __enter__(self) -> Self:
        guarded = self._settings.credentials.token is not None
        if not (self.address.is_loopback or guarded or self._settings.insecure):
            raise StepgateError(
                f"Anyone who can reach {self.address} could read tensors and stop jobs. "
                "Give the server a token, or add --insecure on a network that you trust."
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
        diagnoser = Diagnoser(self._settings.hang_seconds, self._settings.ignores)
        settings = self._settings
        hub = Hub(
            diagnoser, settings.unattended, every_op=settings.every_op, orders=settings.orders
        )
        hub.listeners.append(log_job_event)
        token, refused = self._settings.credentials.token, Counter[str]()
        any_worker = self._settings.audience is Audience.OWN_CONSOLES
        # Probes cannot show a token. Nor can stock TensorFlow, which is not always served.
        open_to_all = (HEALTH, "tensorflow.EventListener", *FOR_WORKERS * any_worker)
        guard = TokenInterceptor(token, open_to_all, refused) if token else None
        hub.requires_token = guard is not None
        server = grpc.aio.server(options=server_options(), interceptors=[guard] if guard else [])
        WorkerService(hub, guard).add_to(server)
        console_pb2_grpc.add_ConsoleServiceServicer_to_server(ConsoleService(hub), server)
        jobs_pb2_grpc.add_JobServiceServicer_to_server(JobService(hub), server)
        stock = EventListener(hub)
        if self._settings.insecure or any_worker or not token:
            stock.add_to(server)
        metrics = serving_metrics(self._settings.metrics, hub, refused)
        async with standard_services(server), metrics:
            port = _bind(server, self.address, self._settings.credentials.tls)
            self.address = Address(self.address.host, port)
            if self._settings.private_socket:
                server.add_insecure_port(self._settings.private_socket)
            with ExitStack() as stack:
                # The offer must stand before the first call, and go before the port is free.
                if token and guard and self._settings.audience is not Audience.TOKEN_HOLDERS:
                    offer = Offer(token, private=not any_worker)
                    guard.token_file = stack.enter_context(offering(self.address, offer))
                stack.enter_context(running_background(hub, self._settings.background))
                await server.start()
                self._started.set_result(asyncio.get_running_loop())
                await self._stopping.wait()
                jobs = hub.jobs.values()
                await hub.until(lambda: not any(job.saving for job in jobs), SAVING_SECONDS)
                await hub.release_all()
        await stock.drain()
        await server.stop(GRACE_SECONDS)


def _bind(server: grpc.aio.Server, address: Address, tls: Tls | None) -> int:
    """Try the address with plain sockets first: gRPC gives no reason, and is content with half."""
    try:
        for family, kind, _, _, where in socket.getaddrinfo(
            address.host, address.port, type=socket.SOCK_STREAM
        ):
            _probe(family, kind, where, optional=address.host == "localhost")
        return add_port(server, address, tls)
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
