"""The `checkpoint` file, in TensorFlow's text layout, which lists a directory's checkpoints."""

import codecs
import contextlib
import dataclasses
import os
import re
from collections.abc import Sequence
from typing import Any

from stepgate.graph.app import logging
from stepgate.graph.base import errors
from stepgate.graph.train import checkpoint_file
from stepgate.graph.train.checkpoint_file import CheckpointReader
from stepgate_common.files import atomic_write

StrPath = str | os.PathLike[str]
MAX_STATE_BYTES = 64 << 20

_FIELD = re.compile(rb'^\s*(model_checkpoint_path|all_model_checkpoint_paths)\s*:\s*"(.*)"', re.M)


@dataclasses.dataclass
class CheckpointState:
    """The newest checkpoint of a directory, and all that are kept, oldest first."""

    model_checkpoint_path: str
    all_model_checkpoint_paths: list[str]


def update_checkpoint_state(
    save_dir: StrPath,
    model_checkpoint_path: str,
    all_model_checkpoint_paths: Sequence[str] | None = None,
    latest_filename: str | None = None,
) -> None:
    """Record the checkpoints relative to their directory, so that it can be moved."""
    folder = os.fspath(save_dir) or os.curdir
    kept = [path for path in all_model_checkpoint_paths or () if path != model_checkpoint_path]
    fields = [("model_checkpoint_path", model_checkpoint_path)]
    fields += [("all_model_checkpoint_paths", path) for path in (*kept, model_checkpoint_path)]
    state_path = os.path.join(folder, latest_filename or "checkpoint")
    with atomic_write(state_path, mode=checkpoint_file.MODE) as file:
        for field, path in fields:
            escaped = codecs.escape_encode(os.fsencode(os.path.relpath(path, folder)))[0]
            file.write(b'%s: "%s"\n' % (field.encode(), escaped.replace(b'"', b'\\"')))


def get_checkpoint_state(
    checkpoint_dir: StrPath, latest_filename: str | None = None
) -> CheckpointState | None:
    """Return what a directory's state file says, or None if it has none."""
    state_path = os.path.join(checkpoint_dir, latest_filename or "checkpoint")
    if not os.path.isfile(state_path):
        return None
    with open(state_path, "rb") as file:
        text = file.read(MAX_STATE_BYTES).removeprefix(codecs.BOM_UTF8)
    state = CheckpointState("", [])
    for field, escaped in _FIELD.findall(text):
        with contextlib.suppress(ValueError):
            name: Any = codecs.escape_decode(escaped)[0]
            path = os.path.join(checkpoint_dir, os.fsdecode(name))
            if field == b"model_checkpoint_path":
                state.model_checkpoint_path = path
            else:
                state.all_model_checkpoint_paths.append(path)
    if not state.model_checkpoint_path:
        # Answering "no checkpoint" would start training afresh and overwrite the saved work.
        raise errors.DataLossError(
            None,
            None,
            f"{state_path} names no checkpoint: it is truncated or foreign. Delete it to start "
            'afresh, or give it the line model_checkpoint_path: "NAME".',
        )
    return state


def checkpoint_exists(checkpoint_prefix: StrPath) -> bool:
    return checkpoint_file.exists(os.fspath(checkpoint_prefix))


def remove_checkpoint(checkpoint_prefix: StrPath) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(os.fspath(checkpoint_prefix) + checkpoint_file.SUFFIX)


def latest_checkpoint(checkpoint_dir: StrPath, latest_filename: str | None = None) -> str | None:
    """Return the prefix of a directory's newest checkpoint, or None."""
    state = get_checkpoint_state(checkpoint_dir, latest_filename)
    if state is None:
        return None
    if checkpoint_exists(state.model_checkpoint_path):
        return state.model_checkpoint_path
    logging.error("The newest checkpoint, %s, is missing.", state.model_checkpoint_path)
    return None


def load_checkpoint(ckpt_dir_or_file: StrPath) -> CheckpointReader:
    """Open a checkpoint, or the newest one of a directory."""
    if not os.path.isdir(ckpt_dir_or_file):
        return CheckpointReader(ckpt_dir_or_file)
    latest = latest_checkpoint(ckpt_dir_or_file)
    if latest is None:
        raise ValueError(f"Couldn't find a checkpoint in the directory {ckpt_dir_or_file}.")
    return CheckpointReader(latest)


def load_variable(ckpt_dir_or_file: StrPath, name: str) -> Any:
    return load_checkpoint(ckpt_dir_or_file).get_tensor(name.removesuffix(":0"))


def list_variables(ckpt_dir_or_file: StrPath) -> list[tuple[str, list[int]]]:
    return sorted(load_checkpoint(ckpt_dir_or_file).get_variable_to_shape_map().items())
