"""Prometheus metrics. They are counts alone: the port has no token, so no name is a label."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Any, get_args

from stepgate_common.errors import StepgateError
from stepgate_common.transport.address import Address
from stepgate_server.commands.views import job_state
from stepgate_server.core.events import EventKind, JobEvent
from stepgate_server.core.hub import Hub
from stepgate_server.core.worker import State
from stepgate_server.logs import log_event

SCRAPE_SECONDS = 5.0
_JOB_STATES = ("running", "held", "hung", "ended")


@asynccontextmanager
async def serving_metrics(
    address: Address | None, hub: Hub, refused: Counter[str]
) -> AsyncIterator[None]:
    """Answer scrapes at `address`, if there is one, while the block lasts."""
    if address is None:
        yield
        return
    try:
        from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
    except ImportError:
        raise StepgateError(
            "Metrics need prometheus-client. In a clone of Stepgate: pip install '.[metrics]'"
        ) from None
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_HubCollector(hub, refused))
    try:
        server, _ = start_http_server(address.port, address.host, registry)
    except OSError as error:
        raise StepgateError(
            f"Cannot serve metrics on {address}: {error.strerror}. Choose another --metrics."
        ) from None
    log_event("metrics", address=str(Address(address.host, server.server_port)))
    try:
        yield
    finally:
        await asyncio.to_thread(server.shutdown)
        server.server_close()


class _HubCollector:
    def __init__(self, hub: Hub, refused: Counter[str]) -> None:
        self._hub, self._refused = hub, refused
        self._loop = asyncio.get_running_loop()
        self._events = Counter(dict.fromkeys(get_args(EventKind), 0))
        hub.listeners.append(self._count)

    def _count(self, event: JobEvent) -> None:
        self._events[event.kind] += 1

    def collect(self) -> Iterable[Any]:
        """Called on the HTTP server's thread. The hub is only ever read on its own loop."""
        return asyncio.run_coroutine_threadsafe(self._read(), self._loop).result(SCRAPE_SECONDS)

    async def _read(self) -> list[Any]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        def labelled(kind: Any, name: str, meaning: str, label: str, counts: Counter[str]) -> Any:
            family = kind(f"stepgate_{name}", meaning, labels=[label])
            for value, count in counts.items():
                family.add_metric([value], count)
            return family

        jobs = Counter(dict.fromkeys(_JOB_STATES, 0))
        workers = Counter({state.value: 0 for state in State})
        dropped = 0
        for job in self._hub.jobs.values():
            jobs[job_state(job)] += 1
            if not job.ended:
                workers.update(job.states())
                dropped += sum(worker.status.dropped for worker in job.workers.values())
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        return [
            labelled(gauge, "jobs", "Jobs known.", "state", jobs),
            labelled(gauge, "workers", "Workers of jobs that have not ended.", "state", workers),
            gauge("stepgate_consoles", "Console calls in progress.", self._hub.consoles),
            gauge("stepgate_dropped_summaries", "Summaries that those workers dropped.", dropped),
            labelled(counter, "events", "Things that happened to jobs.", "event", self._events),
            labelled(counter, "refusals", "Calls refused for a token.", "reason", self._refused),
        ]
