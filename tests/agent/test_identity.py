import json
import sys

import pytest

from stepgate.agent.identity import Launch, discover

TORCH = {"RANK": "2", "WORLD_SIZE": "4", "MASTER_ADDR": "node0", "MASTER_PORT": "29500"}
SLURM = {"SLURM_PROCID": "3", "SLURM_NTASKS": "8", "SLURM_JOB_ID": "77", "SLURM_STEP_ID": "0"}
POD = {"STEPGATE_RANK": "1", "STEPGATE_WORLD_SIZE": "2"}
CLUSTER = {"chief": ["a:1"], "worker": ["b:1", "c:1"], "ps": ["d:1"]}


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, (0, 1)),
        (TORCH, (2, 4)),
        ({**SLURM, "STEPGATE_JOB": "named"}, (3, 8)),
        ({**TORCH, **POD, "TORCHELASTIC_RUN_ID": "none"}, (2, 4)),
        ({**SLURM, **TORCH}, (2, 4)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, (0, 1)),
        ({"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"}, (1, 2)),
        ({"PMI_RANK": "1", "PMI_SIZE": "3"}, (1, 3)),
        ({**TORCH, "STEPGATE_RANK": " 5 ", "STEPGATE_WORLD_SIZE": "6"}, (5, 6)),
        (
            {"TF_CONFIG": json.dumps({"cluster": CLUSTER, "task": {"type": "worker", "index": 1}})},
            (2, 3),
        ),
    ],
)
def test_the_rank_comes_from_the_nearest_launcher(env, expected):
    who = discover(env)
    assert (who.rank, who.world_size) == expected


@pytest.mark.parametrize(
    "env", [{"RANK": "x", "WORLD_SIZE": "2"}, {"RANK": "2", "WORLD_SIZE": "2"}, {"TF_CONFIG": "["}]
)
def test_a_bad_rank_warns_and_the_process_is_a_job_of_its_own(env, caplog):
    assert discover(env).world_size == 1
    assert "STEPGATE_RANK" in caplog.text


def test_ranks_share_a_launch_and_two_launches_differ_even_under_one_name():
    named = {**TORCH, "STEPGATE_JOB": "nightly"}
    first, peer = discover(named), discover({**named, "RANK": "0"})
    other = discover({**named, "MASTER_PORT": "29501"})
    assert first.job == peer.job == other.job == "nightly"
    assert first.launch == peer.launch != other.launch


@pytest.mark.parametrize("env", [SLURM, {**SLURM, "PMI_RANK": "3", "PMI_SIZE": "8"}])
def test_the_tasks_of_srun_are_one_job_only_if_they_communicate(env, monkeypatch):
    monkeypatch.delitem(sys.modules, "mpi4py.MPI", raising=False)
    assert discover(env).world_size == 1
    assert discover(env, Launch(3, 8, "file:/store")).world_size == 8


def test_the_process_group_outranks_every_variable():
    who = discover(POD, Launch(5, 16, "@29500", "localhost"))
    assert (who.rank, who.world_size) == (5, 16)
