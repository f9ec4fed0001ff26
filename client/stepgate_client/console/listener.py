"""A subscription that lasts through server restarts."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from stepgate_client.api.connection import Connection, Subscription
from stepgate_client.api.results import Notice
from stepgate_common.errors import StepgateError

REDIAL_SECONDS = 0.25
# Events of the console's own, beside those that the server sends.
SERVER_LOST = "server lost"
SERVER_BACK = "server back"


@contextmanager
def attached(address: str, on_notice: Callable[[Notice], None]) -> Iterator[Connection]:
    """Connects, and counts as an attached console. `on_notice` is called from another thread."""
    connection = Connection(address)
    leaving = threading.Event()

    def listen(subscription: Subscription | None) -> None:
        while not leaving.is_set():
            # gRPC raises ValueError for a call that races with the closing of its channel.
            with suppress(StepgateError, ValueError):
                if subscription is None:
                    subscription = connection.subscribe()
                    on_notice(Notice("", SERVER_BACK))
                for notice in subscription:
                    on_notice(notice)
            if subscription is not None and not leaving.is_set():
                on_notice(Notice("", SERVER_LOST))
            subscription = None
            leaving.wait(REDIAL_SECONDS)

    try:
        threading.Thread(target=listen, args=[connection.subscribe()], daemon=True).start()
        yield connection
    finally:
        leaving.set()
        connection.close()
