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

from stepgate.agent.launch_names import launcher_names, master_names
from stepgate.agent.log import warn

MAX_NAME = 200


@dataclass(frozen=True)
class Identity:
    """Who a worker is. Workers are in one job only if both `job` and `launch` agree."""

    job: str
    launch: str
    rank: int = 0
    world_size: int = 1
    program: str = ""
    master: tuple[str, ...] = ()
    master_aliases: tuple[str, ...] = ()
    launchers: tuple[str, ...] = ()
    restarts: tuple[str, ...] = ()
    """These four are as in the protocol's `Hello`."""
    incarnation: str = field(default_factory=lambda: secrets.token_hex(16))


class Launch(NamedTuple):
    rank: int
    world_size: int
    key: str
    master: str = ""
    """The rendezvous host as this process spells it, if `key` is unique only on that host."""


def discover(env: Mapping[str, str] = os.environ, group: Launch | None = None) -> Identity:
    """Return this process's identity. With no launcher in sight, it is a job of its own.

    `group` is what the framework's process group was told, which outranks any variable.
    """
    program = os.path.basename(sys.argv[0] if sys.argv else "") or "python"
    named = env.get("STEPGATE_JOB", "").strip()[:MAX_NAME]
    launch = _find_launch(env, coupled=bool(named or group)) or Launch(0, 1, "")
    if group is not None and (group[:2] != launch[:2] or not launch.key):
        launch = group
    if launch.world_size == 1:
        launch = Launch(0, 1, f"{socket.gethostname()}:{os.getpid()}")
    digest = _digest(launch.key or named or _parent())
    job = named or f"{os.path.splitext(program)[0].lstrip('-')[:MAX_NAME]}-{digest[:4]}"
    lists = (*master_names(launch.master), *launcher_names(env, alone=launch.world_size == 1))
    master, aliases, launchers, restarts = (tuple(map(_digest, names)) for names in lists)
    rank, size, program = launch.rank, launch.world_size, program[:MAX_NAME]
    return Identity(job, digest, rank, size, program, master, aliases, launchers, restarts)


def rendezvous(rank: int, world_size: int, env: Mapping[str, str]) -> Launch:
    """Describe a launch by its MASTER_ADDR and MASTER_PORT."""
    host, run = env.get("MASTER_ADDR", "").strip(), env.get("TORCHELASTIC_RUN_ID", "")
    return Launch(
        rank, world_size, f"{run}@{env.get('MASTER_PORT', '').strip()}" * bool(host), host
    )


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]


def _find_launch(env: Mapping[str, str], *, coupled: bool) -> Launch | None:
    # The nearest launcher comes first: torchrun may itself have been started by srun, or in a pod
    # that has a STEPGATE_RANK.
    readers: list[Callable[[Mapping[str, str]], Launch | None]]
    readers = [_torch, _explicit] if "TORCHELASTIC_RUN_ID" in env else [_explicit, _torch]
    for reader in [*readers, _mpi, _slurm, _tf_config]:
        try:
            launch = reader(env)
            if launch and not 0 <= launch.rank < launch.world_size:
                raise ValueError(f"rank {launch.rank} is not below the size {launch.world_size}")
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            warn(f"cannot read this worker's rank ({error}). Set STEPGATE_RANK and "
                 "STEPGATE_WORLD_SIZE to whole numbers.")  # fmt: skip
            continue
        # `srun` also starts tasks that have nothing to do with each other, as in a sweep.
        if launch and (coupled or not launch.key.startswith("slurm:") or _has_communicator()):
            return launch
    return None


def _has_communicator() -> bool:
    jax = sys.modules.get("jax.distributed")
    in_use = ("mpi4py.MPI", "horovod")
    return any(name in sys.modules for name in in_use) or bool(jax and jax.is_initialized())


def _explicit(env: Mapping[str, str]) -> Launch | None:
    if "STEPGATE_RANK" not in env:
        return None
    return rendezvous(int(env["STEPGATE_RANK"]), int(env["STEPGATE_WORLD_SIZE"]), env)


def _torch(env: Mapping[str, str]) -> Launch | None:
    if "RANK" not in env or "WORLD_SIZE" not in env:
        return None
    return rendezvous(int(env["RANK"]), int(env["WORLD_SIZE"]), env)


def _mpi(env: Mapping[str, str]) -> Launch | None:
    if "OMPI_COMM_WORLD_RANK" in env:
        key = env.get("PMIX_NAMESPACE") or env.get("OMPI_MCA_ess_base_jobid", "")
        return Launch(int(env["OMPI_COMM_WORLD_RANK"]), int(env["OMPI_COMM_WORLD_SIZE"]), key)
    if "PMI_RANK" in env and "PMI_SIZE" in env:
        key = _hydra_control_port() or _slurm_step(env)
        return Launch(int(env["PMI_RANK"]), int(env["PMI_SIZE"]), key)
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


def _slurm(env: Mapping[str, str]) -> Launch | None:
    # A batch script has SLURM_PROCID too, but only srun's tasks have a step.
    if "SLURM_PROCID" not in env or "SLURM_STEP_ID" not in env:
        return None
    size = env.get("SLURM_STEP_NUM_TASKS") or env["SLURM_NTASKS"]
    return Launch(int(env["SLURM_PROCID"]), int(size), _slurm_step(env))


def _slurm_step(env: Mapping[str, str]) -> str:
    if "SLURM_JOB_ID" not in env:
        return ""
    return f"slurm:{env['SLURM_JOB_ID']}.{env.get('SLURM_STEP_ID', '')}"


def _tf_config(env: Mapping[str, str]) -> Launch | None:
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
    return Launch(trainers.index(me), len(trainers), json.dumps(cluster, sort_keys=True))


def _parent() -> str:
    """Ranks with no launcher and no name can share only the process that started them."""
    return f"{socket.gethostname()}:{os.getppid()}"
