"""Leave a loopback server's token where its own user's programs look for it."""

import asyncio
import errno
import socket
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from stepgate_common.transport.address import DEFAULT_HOST, Address
from stepgate_common.transport.private_servers import Offer, OfferFile

RENEW_SECONDS = 5.0


@contextmanager
def offering(address: Address, offer: Offer) -> Iterator[Path]:
    """Offer the token under each name that leads to this server alone, and yield its file."""
    with ExitStack() as stack:
        hosts = [address.host]
        if address.host == "localhost":
            hosts.append(DEFAULT_HOST)
        elif address.host == DEFAULT_HOST and _reserve_ipv6(address.port, stack):
            hosts.append("localhost")
        files = [
            stack.enter_context(closing(OfferFile(Address(host, address.port), offer)))
            for host in hosts
        ]
        stack.callback(asyncio.create_task(_renew(files)).cancel)
        yield files[0].path


def _reserve_ipv6(port: int, stack: ExitStack) -> bool:
    """`localhost` is dialled at ::1 first, so nobody else may listen there on our port."""
    try:
        stack.enter_context(socket.socket(socket.AF_INET6)).bind(("::1", port))
    except OSError as error:
        return error.errno != errno.EADDRINUSE
    return True


async def _renew(files: list[OfferFile]) -> None:
    while True:
        await asyncio.sleep(RENEW_SECONDS)
        for file in files:
            file.renew()
