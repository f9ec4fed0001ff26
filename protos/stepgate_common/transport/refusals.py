"""Words for a connection that failed for want of the right token or certificate."""

import re

import grpc

from stepgate_common.transport.access import TLS_CA, TLS_CERT, TLS_KEY, AccessError
from stepgate_common.transport.address import Address
from stepgate_common.transport.channels import credentials_for

_DENIED = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)
# gRPC gives these causes only as text.
_WRONG_NAME = re.compile(r"Hostname Verification|not in peer certificate", re.I)
_UNTRUSTED = re.compile(r"CERTIFICATE_VERIFY_FAILED")
_NOT_TLS = re.compile(r"WRONG_VERSION_NUMBER")
_HUNG_UP = re.compile(
    r"handshake failed|handshake read|Socket closed|reset by peer|Broken pipe|End of TCP", re.I
)


def explain_refusal(
    address: Address, code: grpc.StatusCode, details: str, *, reached: bool
) -> str | None:
    """Say what a failed call shows about access, or return None if it shows nothing.

    A server that was `reached` before, and now hangs up, is taken to be going away.
    """
    if code in _DENIED:
        return details
    if code != grpc.StatusCode.UNAVAILABLE or "failed to connect" not in details:
        return None
    try:
        tls = credentials_for(address).tls
    except AccessError as error:
        return str(error)
    if _WRONG_NAME.search(details):
        return f"Its certificate is not for {address.host}. Dial it by a name that it lists."
    if _UNTRUSTED.search(details):
        return f"Its certificate has expired, or is not signed by the authority in {TLS_CA}."
    if _NOT_TLS.search(details):
        return f"It does not use TLS. Give it a certificate, or unset {TLS_CA} here."
    if reached or not _HUNG_UP.search(details):
        return None
    if tls is None:
        return f"It closed the connection. If it uses TLS, set {TLS_CA}."
    return (
        "It closed the connection. If it uses mutual TLS, set "
        f"{TLS_CERT} and {TLS_KEY} to a certificate that it trusts."
    )
