"""The names by which a server can tell that two processes, or two attempts, are one job."""

import ipaddress
import socket
from collections.abc import Mapping
from contextlib import suppress

import psutil

MAX_NAMES = 60


def master_names(host: str) -> tuple[list[str], list[str]]:
    """Return what the rendezvous host is, however it is spelled, and its aliases if it is here.

    One machine may say `localhost`, a second a name and a third an address.
    """
    if not host:
        return [], []
    try:
        found = {str(each[4][0]) for each in socket.getaddrinfo(host.strip("[]"), None)}
    except (OSError, UnicodeError):
        return [host.lower()], []
    interfaces = (each for all_ in psutil.net_if_addrs().values() for each in all_)
    own = _public({i.address for i in interfaces if i.family in (socket.AF_INET, socket.AF_INET6)})
    public, here = _public(found), socket.gethostname()
    if public and set(public).isdisjoint(own):
        return public, []
    return public or [here], [here, *own]


def _public(addresses: set[str]) -> list[str]:
    parsed = map(ipaddress.ip_address, addresses)
    shared = (a for a in parsed if not (a.is_loopback or a.is_unspecified or a.is_link_local))
    return sorted(map(str, shared))[:MAX_NAMES]


def launcher_names(env: Mapping[str, str], *, alone: bool) -> tuple[list[str], list[str]]:
    """Return the launchers that may start this job again, and those whose restart this is."""
    launchers = _elastic_agent() if "TORCHELASTIC_RUN_ID" in env else []
    restarts = list(launchers)
    count = env.get("SLURM_RESTART_COUNT", "0")
    if "SLURM_JOB_ID" in env and count.isdecimal():
        job = f"slurm:{env['SLURM_JOB_ID']}:{env.get('SLURM_PROCID', '') * alone}"
        launchers.append(f"{job}#{int(count)}")
        restarts += [f"{job}#{int(count) - 1}"] * bool(int(count))
    return launchers, restarts


def _elastic_agent() -> list[str]:
    """Name the torchrun above this process: the nearest that was not itself given a run id."""
    with suppress(psutil.Error):
        for parent in psutil.Process().parents():
            if "TORCHELASTIC_RUN_ID" not in parent.environ():
                # The time since the boot, unlike the date, stays as it is when the clock is set.
                started = round(100 * (parent.create_time() - psutil.boot_time()))
                return [f"torchrun:{socket.gethostname()}:{parent.pid}:{started}"]
    return []
