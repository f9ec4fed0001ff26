"""Find a job's processes from any one of them, and tell its ranks from their loader workers."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

from stepgate_client.stacks.sampling import NoRightError, Sampled
from stepgate_common.errors import StepgateError

MAX_PROCESSES = 1024
_RANKS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_OF_THE_JOB = ("MASTER_PORT", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID", "SLURM_STEP_ID")
_LAUNCHERS = ("torch/distributed/elastic/", "deepspeed/launcher/", "accelerate/commands/")
LOADER = "torch/utils/data/_utils/worker.py"


@dataclass
class OutsideJob:
    ranks: dict[int, Sampled] = field(default_factory=dict)
    loaders: dict[int, list[Sampled]] = field(default_factory=dict)
    size: int = 0
    """How many ranks it has, on all machines; 0 if unknown."""
    notes: list[str] = field(default_factory=list)


def _environment(process: psutil.Process) -> Mapping[str, str]:
    with suppress(psutil.Error):
        return process.environ()
    return {}


def _rank_of(process: psutil.Process) -> tuple[int, int] | None:
    """Return its rank and the job's size, as its launcher gave them."""
    variables = _environment(process)
    for rank, size in _RANKS:
        # A batch script has a SLURM_PROCID too, but only srun's tasks have a step.
        if (rank != "SLURM_PROCID" or size in variables) and variables.get(rank, "").isdecimal():
            total = variables.get(size, "")
            return int(variables[rank][:9]), int(total[:9]) if total.isdecimal() else 0
    return None


def _job_of(process: psutil.Process) -> list[str | None]:
    return list(map(_environment(process).get, _OF_THE_JOB))


def _is_python(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        names = (process.exe(), *process.cmdline()[:1], process.name())
        alive = process.status() != psutil.STATUS_ZOMBIE
        return alive and any(os.path.basename(name).startswith("python") for name in names)
    return False


def _is_spawned(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        parent = process.parent()
        forked = parent is not None and parent.cmdline() == process.cmdline()
        return forked or "--multiprocessing-fork" in process.cmdline()
    return False


def python_processes(pid: int) -> list[psutil.Process]:
    """Return those of the job that this process launched, or is a part of, parents first."""
    try:
        root = psutil.Process(pid)
        root.environ()  # This is where a lack of rights shows.
        job = _job_of(root)
        is_rank, own = _rank_of(root) is not None, root.children(recursive=True)
        while (_rank_of(root) is not None or _is_spawned(root)) and (parent := root.parent()):
            root = parent
        family = [root, *root.children(recursive=True)]
    except psutil.AccessDenied:
        raise NoRightError(pid) from None
    except (psutil.Error, ValueError, OverflowError):
        raise StepgateError(f"There is no process {pid}. `pgrep -af python` lists some.") from None
    found = [each for each in family if each.pid != os.getpid() and _is_python(each)]
    if is_rank:  # What started it may be a shell that has other jobs too.
        alike = (e for e in found if e in own or _job_of(e) == job)
        found = [root] * (root in found) + [e for e in alike if e != root and _rank_of(e)]
    if not found:
        raise StepgateError(
            f"Process {pid} is not Python, and has started none. Give the pid of the launcher, or "
            "of a worker, on the machine where it runs."
        )
    if len(found) > MAX_PROCESSES:
        raise StepgateError(f"It has over {MAX_PROCESSES:,} Python processes. Give one job's pid.")
    return found


def identify_ranks(sampled: Sequence[Sampled]) -> OutsideJob:
    job, parents = OutsideJob(), {}
    for each in sampled:
        with suppress(psutil.Error):
            parents[each.process.pid] = [parent.pid for parent in each.process.parents()]
    seen = [each for each in sampled if each.stacks and each.process.pid in parents]
    loaders = [each for each in seen if each.has(LOADER)]
    others = [e for e in seen if e not in loaders and not any(map(e.has, _LAUNCHERS))]
    for each in others:
        if (found := _rank_of(each.process)) is None:
            continue
        if (first := job.ranks.setdefault(found[0], each)) is each:
            job.size = max(job.size, found[1])
        elif first.process.pid not in parents[each.process.pid]:
            raise StepgateError(
                f"Processes {first.process.pid} and {each.process.pid} are both rank {found[0]}, "
                "so there are several jobs here. Give the pid of one job's launcher."
            )
    spawned = [e for e in others if e.has("multiprocessing/process.py") and not _is_in_pool(e)]
    if len(spawned) > 1 and len(job.ranks) < 2:
        job.ranks = dict(enumerate(sorted(spawned, key=lambda each: each.process.pid)))
        job.notes.append("No launcher gave the ranks, so they are numbered by their pids.")
    elif others and others[0] not in job.ranks.values() and 0 not in job.ranks and not job.size:
        job.ranks[0] = others[0]  # A lone script, or one that starts its other ranks itself.
    for rank, each in job.ranks.items():
        job.loaders[rank] = [e for e in loaders if each.process.pid in parents[e.process.pid]]
    unread = [each for each in sampled if not each.stacks]
    job.notes += [f"Process {e.process.pid} could not be read: {e.trouble}" for e in unread[:8]]
    return job


def _is_in_pool(sampled: Sampled) -> bool:
    return any(map(sampled.has, ("multiprocessing/pool.py", "concurrent/futures/", "managers.py")))
