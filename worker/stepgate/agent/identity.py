"""Find a worker's rank and job from what its launcher left in the environment.

No collective is used: one would hang a job in which only some ranks are being debugged.
"""

import hashlib
import json
import os
import secrets
import socket
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from stepgate.agent.log import warn

MAX_NAME = 200
_LOOPBACK = ("127.", "localhost", "::1")


@dataclass(frozen=True)
class Identity:
    """Who a worker is. Workers are in one job only if both `job` and `launch` agree."""

    job: str
    launch: str
    rank: int = 0
    world_size: int = 1
    program: str = ""
    incarnation: str = field(default_factory=lambda: secrets.token_hex(16))


class _Launch(NamedTuple):
    rank: int
    world_size: int
    key: str


def discover(env: Mapping[str, str] = os.environ) -> Identity:
    """Return this process's identity. With no launcher in sight, it is a job of its own."""
    program = os.path.basename(sys.argv[0] if sys.argv else "") or "python"
    named = env.get("STEPGATE_JOB", "").strip()[:MAX_NAME]
    launch = _find_launch(env) or _Launch(0, 1, "")
    if launch.world_size == 1:
        key = f"{socket.gethostname()}:{os.getpid()}"
    else:
        key = launch.key or named or _parent()
    digest = hashlib.sha256(key.encode(errors="replace")).hexdigest()
    job = named or f"{os.path.splitext(program)[0].lstrip('-')[:MAX_NAME]}-{digest[:4]}"
    return Identity(job, digest[:32], launch.rank, launch.world_size, program[:MAX_NAME])


def _find_launch(env: Mapping[str, str]) -> _Launch | None:
    # The nearest launcher comes first: torchrun may itself have been started by srun.
    readers: list[Callable[[Mapping[str, str]], _Launch | None]]
    readers = [_explicit, _torch, _mpi, _slurm, _tf_config]
    for reader in readers:
        try:
            launch = reader(env)
            if launch and not 0 <= launch.rank < launch.world_size:
                raise ValueError(f"rank {launch.rank} is not below the size {launch.world_size}")
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            warn(f"cannot read this worker's rank ({error}). Set STEPGATE_RANK and "
                 "STEPGATE_WORLD_SIZE to whole numbers.")  # fmt: skip
            continue
        if launch:
            return launch
    return None


def _explicit(env: Mapping[str, str]) -> _Launch | None:
    if "STEPGATE_RANK" not in env:
        return None
    return _Launch(int(env["STEPGATE_RANK"]), int(env["STEPGATE_WORLD_SIZE"]), _rendezvous(env))


def _torch(env: Mapping[str, str]) -> _Launch | None:
    if "RANK" not in env or "WORLD_SIZE" not in env:
        return None
    return _Launch(int(env["RANK"]), int(env["WORLD_SIZE"]), _rendezvous(env))


def _rendezvous(env: Mapping[str, str]) -> str:
    if not (host := env.get("MASTER_ADDR", "")):
        return ""
    if host.startswith(_LOOPBACK):
        host = socket.gethostname()
    return f"{env.get('TORCHELASTIC_RUN_ID', '')}@{host}:{env.get('MASTER_PORT', '')}"


def _mpi(env: Mapping[str, str]) -> _Launch | None:
    if "OMPI_COMM_WORLD_RANK" in env:
        key = env.get("PMIX_NAMESPACE") or env.get("OMPI_MCA_ess_base_jobid", "")
        return _Launch(int(env["OMPI_COMM_WORLD_RANK"]), int(env["OMPI_COMM_WORLD_SIZE"]), key)
    if "PMI_RANK" in env and "PMI_SIZE" in env:
        key = _hydra_control_port() or _slurm_step(env)
        return _Launch(int(env["PMI_RANK"]), int(env["PMI_SIZE"]), key)
    return None


def _hydra_control_port() -> str:
    """MPICH and Intel MPI start each node's ranks under a proxy that names the one mpiexec."""
    import psutil

    try:
        for parent in psutil.Process().parents():
            words = parent.cmdline()
            flags = dict(zip(words, words[1:], strict=False))  # noqa: RUF007
            if "--control-port" in flags:
                return flags["--control-port"]
            if "--upstream-port" in flags:
                return f"{flags.get('--upstream-host')}:{flags['--upstream-port']}"
    except psutil.Error:
        pass
    return ""


def _slurm(env: Mapping[str, str]) -> _Launch | None:
    # A batch script has SLURM_PROCID too, but only srun's tasks have a step.
    if "SLURM_PROCID" not in env or "SLURM_STEP_ID" not in env:
        return None
    size = env.get("SLURM_STEP_NUM_TASKS") or env["SLURM_NTASKS"]
    return _Launch(int(env["SLURM_PROCID"]), int(size), _slurm_step(env))


def _slurm_step(env: Mapping[str, str]) -> str:
    if "SLURM_JOB_ID" not in env:
        return ""
    return f"slurm:{env['SLURM_JOB_ID']}.{env.get('SLURM_STEP_ID', '')}"


def _tf_config(env: Mapping[str, str]) -> _Launch | None:
    config = json.loads(env.get("TF_CONFIG") or "{}")
    cluster, task = config.get("cluster", {}), config.get("task", {})
    trainers = [
        (kind, place)
        for kind in ("chief", "master", "worker")
        for place in range(len(cluster.get(kind, ())))
    ]
    me = (task.get("type"), int(task.get("index", 0)))
    if me not in trainers:
        return None
    return _Launch(trainers.index(me), len(trainers), json.dumps(cluster, sort_keys=True))


def _parent() -> str:
    """Ranks with no launcher and no name can share only the process that started them."""
    return f"{socket.gethostname()}:{os.getppid()}"
