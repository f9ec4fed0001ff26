"""Tell from a stack whether a thread is at work that may rightly take long."""

import dis
import os
import re
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from types import CodeType, FrameType

import psutil

from stepgate.agent.activity import Activity
from stepgate_common.run_queue import queued_seconds

_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_SAVING, _COMPILING = "saving or loading a checkpoint", "compiling"
_MODULES = {
    _SAVING: ("torch.serialization", "torch.distributed.checkpoint", "safetensors", "orbax",
              "keras.src.saving", "stepgate.graph.train.saver"),
    _COMPILING: ("torch._dynamo.convert_frame", "torch._inductor.compile_fx",
                 "torch.utils.cpp_extension", "triton.compiler", "jax._src.compiler"),
}  # fmt: skip
_SAVES = re.compile(r"save|checkpoint|ckpt|snapshot|upload|export", re.IGNORECASE)
_CHECKPOINT = re.compile(r"checkpoint|ckpt|\.(pt|pth|bin|safetensors|distcp|npz|h5|keras|pkl)\b")
_LOG = re.compile(r"\.(log|txt|out|err|csv|jsonl|wandb)$|tfevents")
_PROMPTS = ("pdb", "code", "IPython.core.debugger", "matplotlib.pyplot", "getpass", "debugpy")
_MAX_FILES = 1024


def long_task(frames: Sequence[FrameType], activity: Activity, *, loading: bool) -> str:
    for task, modules in _MODULES.items():
        if _calls(frames, modules):
            return task
    # Inside a step, "checkpoint" is a way to spare memory.
    called = () if activity.in_step else (f.f_code for f in frames if f.f_code not in activity.loop)
    just_saved = activity.saved_after_run == activity.run and not (activity.in_step or loading)
    if just_saved or any(_SAVES.search(code.co_name) for code in called):
        return _SAVING
    names = map(os.path.basename, _files_being_written())
    return _SAVING * any(_CHECKPOINT.search(name) and not _LOG.search(name) for name in names)


def other_work(frames: Sequence[FrameType], line: str, activity: Activity) -> str:
    """Say what a thread is doing in place of training, if it has no reason to train now."""
    if activity.in_step:
        return ""
    # A forked process has its parent's frames too, and never returns to them.
    own = takewhile(lambda frame: not _calls([frame], ["multiprocessing.process"]), frames)
    if not any(_is_in_loop(frame, activity.loop) for frame in own):
        return "done with training"
    return "waiting for another program" * (_calls(frames, ["subprocess"]) or "os.system(" in line)


def _is_in_loop(frame: FrameType, loop: Mapping[CodeType, int]) -> bool:
    """Whether a jump still to come can take this frame back to where it trained."""
    if (trained_at := loop.get(frame.f_code)) is None:
        return False
    ahead = (each for each in dis.get_instructions(frame.f_code) if each.offset >= frame.f_lasti)
    return any(each.opcode in _JUMPS and each.argval <= trained_at for each in ahead)


def waits_for_a_person(frames: Sequence[FrameType], line: str) -> bool:
    return _calls(frames, _PROMPTS) or bool(re.search(r"\binput\(|\bstdin\b", line))


def work_done() -> tuple[float, int]:
    """Return the processor time used or awaited, and the bytes written, children included."""
    seconds, written, own = 0.0, 0, psutil.Process()
    for process in (own, *own.children(recursive=True)):
        with suppress(psutil.Error, AttributeError):
            seconds += sum(process.cpu_times()[:4]) + queued_seconds(process.pid, process.pid)
            written += process.io_counters().write_chars
    return seconds, written


def _calls(frames: Sequence[FrameType], modules: Sequence[str]) -> bool:
    prefixes = tuple(f"{module}." for module in modules)
    return any(f"{frame.f_globals.get('__name__')}.".startswith(prefixes) for frame in frames)


def _files_being_written() -> Iterator[str]:
    """No file itself is touched, since the storage may be what hangs."""
    with suppress(OSError):
        for entry in list(os.scandir("/proc/self/fd"))[:_MAX_FILES]:
            with suppress(OSError):
                if entry.stat(follow_symlinks=False).st_mode & stat.S_IWUSR:
                    yield os.readlink(entry.path)
