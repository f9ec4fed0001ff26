"""gRPC's own health and reflection services, which come with the `server` extra.

A plain install leaves them out, since pip would upgrade a training job's protobuf for them.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.util import find_spec

import grpc

HEALTH = "grpc.health.v1.Health"
MISSING = (
    "gRPC's health check and reflection are off. For them, in a clone of Stepgate: "
    "pip install '.[server]'"
)
_OURS = ("stepgate.v1.WorkerService", "stepgate.v1.ConsoleService", "stepgate.v1.JobService")


def are_installed() -> bool:
    return bool(find_spec("grpc_health") and find_spec("grpc_reflection"))


@asynccontextmanager
async def standard_services(server: grpc.aio.Server) -> AsyncIterator[None]:
    """Add them to a server that has yet to start. It counts as healthy while the block lasts."""
    if not are_installed():
        yield
        return
    from grpc_health.v1 import health, health_pb2, health_pb2_grpc
    from grpc_reflection.v1alpha import reflection

    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    for name in _OURS:
        await checks.set(name, health_pb2.HealthCheckResponse.SERVING)
    reflection.enable_server_reflection([*_OURS, HEALTH, reflection.SERVICE_NAME], server)
    yield
    await checks.enter_graceful_shutdown()
