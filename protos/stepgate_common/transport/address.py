"""Where a debug server is, in all the ways that people write it."""

import ipaddress
import re
from dataclasses import dataclass

from stepgate_common.errors import AddressError, quoted

DEFAULT_PORT = 6064
DEFAULT_HOST = "127.0.0.1"
MAX_PORT = 65535
MAX_ADDRESS_LENGTH = 300

_FORMS = (
    f"Write HOST:PORT, grpc://HOST:PORT, [::1]:PORT, a bare HOST (for port {DEFAULT_PORT}) "
    "or a bare PORT (for this machine)."
)
_HOST_NAME = re.compile(r"(?:(?!-)[\w-]{1,63}(?<!-)(?:\.|\Z))+", re.ASCII)
_BRACKETED = re.compile(r"\[([^\]]*)\](?::(.*))?")


@dataclass(frozen=True, slots=True)
class Address:
    """A host and a port. An IPv6 host is kept without its brackets."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        """Whether only this machine can reach it. No name is looked up."""
        try:
            ip = ipaddress.ip_address(self.host)
        except ValueError:
            return self.host.lower() in ("localhost", "localhost.")
        return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback


def parse_address(text: str | int, *, listening: bool = False) -> Address:
    """Read an address. Port 0, for any free port, is valid only when `listening`."""
    try:
        host, port = _split(text)
        return Address(host, DEFAULT_PORT if port is None else _port(port, listening))
    except ValueError as error:
        raise AddressError(f"{quoted(str(text))} is not an address: {error}. {_FORMS}") from None


def _split(given: object) -> tuple[str, str | None]:
    if isinstance(given, bool) or not isinstance(given, str | int):
        raise ValueError(f"it is a {type(given).__name__}, not text")
    text = str(given).lstrip("\ufeff").strip()
    if len(text) > MAX_ADDRESS_LENGTH:
        raise ValueError(f"it is longer than {MAX_ADDRESS_LENGTH} characters")
    if "://" in text:
        scheme, text = text.split("://", 1)
        if scheme.lower() != "grpc":
            raise ValueError("the only scheme is grpc://")
    text = text.rstrip("/")
    if not text:
        raise ValueError("it is empty")
    if re.fullmatch(r"-?[0-9]+", text):
        return DEFAULT_HOST, text
    if bracketed := _BRACKETED.fullmatch(text):
        return _ipv6(bracketed[1]), bracketed[2]
    if text.count(":") > 1:
        return _ipv6(text), None
    host, colon, port = text.partition(":")
    return _host(host) if host else DEFAULT_HOST, port if colon else None


def _ipv6(text: str) -> str:
    if re.fullmatch(r"[0-9A-Fa-f:.]+(%[\w.-]+)?", text, re.ASCII):
        try:
            return str(ipaddress.IPv6Address(text))
        except ValueError:
            pass
    raise ValueError("its host is neither a name nor an IPv6 address")


def _host(text: str) -> str:
    if re.fullmatch(r"[0-9.]+", text):
        try:
            return str(ipaddress.IPv4Address(text))
        except ValueError:
            raise ValueError("an IPv4 address is four numbers from 0 to 255") from None
    if not _HOST_NAME.fullmatch(text):
        raise ValueError("a host name is letters, digits and hyphens, joined by dots")
    return text.lower()


def _port(text: str, listening: bool) -> int:
    lowest = 0 if listening else 1
    if not (text.isascii() and text.isdigit() and lowest <= int(text) <= MAX_PORT):
        raise ValueError(f"the port must be a number from {lowest} to {MAX_PORT}")
    return int(text)
