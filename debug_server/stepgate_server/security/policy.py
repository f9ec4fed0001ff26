"""The ways into a server that `stepgate serve` starts, and what it tells its user of them."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto

import grpc

from stepgate_common.transport.access import Credentials, Tls, find_tls, new_token
from stepgate_common.transport.address import Address
from stepgate_common.transport.channels import start_grpc_quietly
from stepgate_server.security.tokens import TokenFiles, console_token, make_token_files

SHORT_TOKEN = 16


class Audience(Enum):
    """Whom a server that has a token lets in."""

    TOKEN_HOLDERS = auto()
    """Workers and consoles that were given it."""
    OWN_CONSOLES = auto()
    """Any worker, and the consoles of the server's user, who is offered the token."""
    OWN_USER = auto()
    """The workers and consoles of the server's user alone."""


@dataclass(frozen=True)
class AccessPolicy:
    """What a server demands of its callers."""

    credentials: Credentials
    generated: TokenFiles | None = None
    audience: Audience = Audience.TOKEN_HOLDERS

    @classmethod
    def private(cls) -> "AccessPolicy":
        """For an embedded server. The environment's settings are meant for some other server."""
        return cls(Credentials(new_token()), audience=Audience.OWN_USER)

    @classmethod
    def choose(
        cls,
        token_file: str | None,
        tls_files: tuple[str | None, str | None, str | None],
        *,
        needs_token: bool,
        insecure: bool = False,
    ) -> "AccessPolicy":
        """A token that is given is required of all, and one that all need is made and kept.

        Otherwise consoles alone need one, unless `insecure`, and it lasts as long as the server.
        """
        tls, token = find_tls(*tls_files, serving=True), console_token(token_file)
        if tls:
            start_grpc_quietly()
        if token is None and needs_token:
            files = make_token_files()
            return cls(Credentials(files.read(), tls), files)
        if token is None and not insecure:
            return cls(Credentials(new_token(), tls), audience=Audience.OWN_CONSOLES)
        return cls(Credentials(token, tls))

    @property
    def encryption(self) -> str:
        tls = self.credentials.tls
        return "none" if tls is None else "mutual TLS" if tls.authority else "TLS"

    def advice(self, address: Address) -> list[str]:
        """What the person who starts the server should know. It never holds a token."""
        token, lines = self.credentials.token, []
        if self.generated:
            lines += ["A token is required.", *str(self.generated).splitlines()]
        elif token and len(token) < SHORT_TOKEN:
            lines.append("The token is short enough to guess. `stepgate token` makes a good one.")
        if self.credentials.tls is not None:
            lines.append(f"Connections must use {self.encryption}.")
        elif not address.is_loopback:
            lines.append("Traffic is not encrypted. To encrypt it: --tls-cert and --tls-key.")
        if token is None and self.encryption != "mutual TLS":
            lines.append("Anyone who can reach this port can read tensors and stop jobs.")
        return lines


@contextmanager
def private_socket(wanted: bool) -> Iterator[str | None]:
    """Yield the address of a socket that only this user can reach.

    Under TLS the server's own console needs one: it has no certificate, and no name to dial.
    """
    if not wanted:
        yield None
        return
    # A socket's path has at most 107 bytes, which a scheduler's TMPDIR can pass.
    with tempfile.TemporaryDirectory(dir="/tmp" if os.access("/tmp", os.W_OK) else None) as folder:
        yield f"unix:{folder}/console"


def add_port(server: grpc.aio.Server, address: Address, tls: Tls | None) -> int:
    if tls is None:
        return server.add_insecure_port(str(address))
    assert tls.key and tls.certificate
    mutual = tls.authority is not None
    credentials = grpc.ssl_server_credentials([(tls.key, tls.certificate)], tls.authority, mutual)
    return server.add_secure_port(str(address), credentials)
