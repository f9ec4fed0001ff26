"""Which processes are one job, from the identities that real agents work out."""

import socket

import psutil
import pytest

from stepgate.agent.agent import Agent
from stepgate.agent.identity import discover
from stepgate_common.transport.address import parse_address
from tests.support.processes import eventually

OWN = [
    each.address
    for addresses in psutil.net_if_addrs().values()
    for each in addresses
    if each.family == socket.AF_INET and not each.address.startswith(("127.", "169.254."))
]


@pytest.fixture
def join(address, console, lab):
    def join(rank=0, **env):
        env = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_PORT": "29500", **env}
        agent = lab.own(Agent([parse_address(address)], discover(env), "toy"))
        agent.join()
        eventually(lambda: agent._protocol.link.is_up)
        return agent

    return join


def shape(console):
    return [(job["workers"], job["attempts"]) for job in console("jobs")["jobs"]]


@pytest.mark.parametrize("other", ["127.0.0.1", "0.0.0.0", "LOCALHOST ", *OWN[:1]])
@pytest.mark.parametrize("order", [1, -1])
def test_one_host_spelled_in_two_ways_is_one_job(join, console, other, order):
    for rank, spelling in [(0, "localhost"), (1, other)][::order]:
        join(rank, MASTER_ADDR=spelling)
    assert shape(console) == [(2, 1)]


def test_two_hosts_with_one_port_are_two_jobs(join, console):
    join(0, MASTER_ADDR="localhost")
    join(1, MASTER_ADDR="192.0.2.7")
    assert shape(console) == [(1, 1), (1, 1)]


@pytest.mark.parametrize(("count", "expected"), [("1", [(1, 2)]), ("0", [(1, 1), (1, 1)])])
def test_a_job_that_slurm_requeues_is_the_same_job(join, console, count, expected):
    slurm = {"SLURM_JOB_ID": "77", "MASTER_ADDR": "localhost"}
    join(**slurm).close()
    eventually(lambda: console("jobs")["jobs"][0]["state"] == "ended")
    join(**slurm, SLURM_RESTART_COUNT=count)
    assert shape(console) == expected


def test_ranks_that_never_attach_or_switch_off_are_unseen(join, console):
    join(MASTER_ADDR="localhost").fail(ValueError("planted"))
    eventually(lambda: console("jobs")["jobs"][0]["state"] == "ended")
    off, missing = console("jobs")["jobs"][0]["unseen"]
    assert off == "Rank 0 went undebugged from step 0: ValueError('planted')."
    assert missing.startswith("Rank 1 did not attach.")
