"""The flags for tokens and TLS. A token itself is never a flag: others can read a command line."""

from __future__ import annotations

from typing import Annotated

import typer

from stepgate_common.transport import access
from stepgate_common.transport.address import parse_address
from stepgate_common.transport.private_servers import find_offer


def _file(flag: str, meaning: str, variable: str) -> object:
    return typer.Option(flag, metavar="FILE", help=f"{meaning} Default: {variable}.")


TokenFile = Annotated[
    str | None,
    _file("--token-file", "The console token.", f"{access.TOKEN}, or {access.TOKEN_FILE}"),
]
TlsCert = Annotated[str | None, _file("--tls-cert", "This end's certificate.", access.TLS_CERT)]
TlsKey = Annotated[str | None, _file("--tls-key", "That certificate's key.", access.TLS_KEY)]
TlsCa = Annotated[
    str | None, _file("--tls-ca", "Use TLS, and trust this authority.", access.TLS_CA)
]
TlsClientCa = Annotated[
    str | None,
    _file("--tls-client-ca", "Admit only certificates that this signed.", access.TLS_CLIENT_CA),
]


def dial_with(
    address: str, token_file: str | None, ca: str | None, cert: str | None, key: str | None
) -> None:
    """Makes this process's connections to `address` obey the flags, if any were given."""
    from stepgate_common.transport.channels import use_credentials

    if (token_file, ca, cert, key) != (None,) * 4:
        server = parse_address(address)
        token = access.find_token(token_file) if token_file or not find_offer(server) else None
        use_credentials(server, access.Credentials(token, access.find_tls(ca, cert, key)))
