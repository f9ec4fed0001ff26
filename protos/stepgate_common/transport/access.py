"""Tokens and certificates: what a process shows to the other end, and where it finds them."""

import hashlib
import hmac
import os
import secrets
import ssl
from dataclasses import dataclass, field

from stepgate_common.errors import StepgateError, quoted

TOKEN = "STEPGATE_TOKEN"
TOKEN_FILE = "STEPGATE_TOKEN_FILE"
TLS_CA = "STEPGATE_TLS_CA"
TLS_CERT = "STEPGATE_TLS_CERT"
TLS_KEY = "STEPGATE_TLS_KEY"
TLS_CLIENT_CA = "STEPGATE_TLS_CLIENT_CA"
ALLOW_PYTHON = "STEPGATE_ALLOW_PYTHON"
WHILE_OWN = "own:"
"""Before an address in that variable: only while the server there is this user's own."""

TOKEN_HEADER = "authorization"
TOKEN_SCHEME = "Bearer"
MAX_TOKEN_LENGTH = 1024
MAX_FILE_BYTES = 1 << 20
_WORKER_PREFIX = "sgworker_"


class AccessError(StepgateError):
    """A token or a certificate cannot be used. The message never holds a secret."""


@dataclass(frozen=True)
class Tls:
    """One end's side of TLS, as PEM."""

    authority: bytes | None = field(default=None, repr=False)
    """Who must have signed the other end's certificate."""
    certificate: bytes | None = field(default=None, repr=False)
    key: bytes | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Credentials:
    """All that one end shows and demands. With neither part, the link is open and unencrypted."""

    token: str | None = field(default=None, repr=False)
    tls: Tls | None = None


def new_token() -> str:
    """Return a fresh console token."""
    return f"sgconsole_{secrets.token_hex(32)}"


def is_worker_token(token: str) -> bool:
    return token.startswith(_WORKER_PREFIX)


def worker_token(token: str) -> str:
    """Return the workers' token for a console token. It cannot be turned back into that."""
    if is_worker_token(token):
        return token
    return _WORKER_PREFIX + hmac.new(token.encode(), b"stepgate worker", hashlib.sha256).hexdigest()


def find_token(file: str | None = None) -> str | None:
    """Return the token in `file`, or else the one that the environment gives, if any."""
    if file is None and (text := _variable(TOKEN)):
        return _checked_token(text, TOKEN)
    if (file := _variable(TOKEN_FILE) if file is None else file) is None:
        return None
    # A token put where its file's name belongs must not be echoed into a log.
    shown = "the token file"
    if os.sep in file or "." in file:
        shown += f" {quoted(file, 200)}"
    return _checked_token(_read(file, shown).decode("utf-8-sig", errors="replace"), shown)


def find_tls(
    authority: str | None = None,
    certificate: str | None = None,
    key: str | None = None,
    *,
    serving: bool = False,
) -> Tls | None:
    """Load these files, or those that the environment names. Half a set-up is an error."""
    if authority is None:
        authority = _variable(TLS_CLIENT_CA if serving else TLS_CA)
    certificate = _variable(TLS_CERT) if certificate is None else certificate
    key = _variable(TLS_KEY) if key is None else key
    if authority is None and certificate is None and key is None:
        return None
    if (certificate is None) != (key is None) or (serving and certificate is None):
        raise AccessError(
            f"TLS needs both a certificate and its key. Set {TLS_CERT} and {TLS_KEY}, "
            "or give --tls-cert and --tls-key."
        )
    trusted = None if authority is None else _read_authority(authority)
    if certificate is None or key is None:
        return Tls(trusted)
    return Tls(trusted, *_read_identity(certificate, key))


def _variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def _checked_token(text: str, source: str) -> str:
    token = text.lstrip("\ufeff").strip()
    if not (0 < len(token) <= MAX_TOKEN_LENGTH and token.isascii() and token.isprintable()):
        raise AccessError(
            f"There is no usable token in {source}: a token is one line of 1 to "
            f"{MAX_TOKEN_LENGTH} ASCII characters. `stepgate token` makes one."
        )
    return token


def _read(path: str, shown: str) -> bytes:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or "its name is not valid"
        raise AccessError(f"Cannot read {shown}: {reason}. Check the path.") from None
    if len(content) > MAX_FILE_BYTES:
        raise AccessError(f"Cannot read {shown}: it is over 1 MiB. Check the path.")
    return content


def _read_pem(path: str, what: str) -> bytes:
    if "-----BEGIN" in path:
        raise AccessError(f"Give the path of the TLS {what}'s file, and not its contents.")
    return _read(path, f"the TLS {what} {quoted(path, 200)}")


# gRPC takes any bytes and fails later with no reason, so the standard library judges them first.


def _read_authority(path: str) -> bytes:
    pem = _read_pem(path, "authority")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(os.path.expanduser(path))
    except OSError:
        raise AccessError(
            f"{quoted(path, 200)} holds no PEM certificate. Give the authority's certificate."
        ) from None
    return pem


def _read_identity(certificate: str, key: str) -> tuple[bytes, bytes]:
    pems = _read_pem(certificate, "certificate"), _read_pem(key, "key")
    try:
        # Without a password, an encrypted key would make OpenSSL prompt on the terminal.
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_cert_chain(
            os.path.expanduser(certificate), os.path.expanduser(key), password=""
        )
    except OSError:
        raise AccessError(
            f"{quoted(certificate, 200)} and {quoted(key, 200)} are not a certificate and its key. "
            "Both must be PEM, and the key must have no passphrase."
        ) from None
    return pems
