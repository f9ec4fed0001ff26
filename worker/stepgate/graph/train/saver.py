"""Saving and restoring variables."""

import os
import pathlib
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stepgate.graph.app import logging
from stepgate.graph.base import errors
from stepgate.graph.base.dtypes import as_dtype
from stepgate.graph.base.namespace import unsupported
from stepgate.graph.framework.default_graph import GraphKeys, get_default_graph
from stepgate.graph.framework.graph import Graph
from stepgate.graph.train import checkpoint_file, checkpoint_state
from stepgate.graph.train.checkpoint_state import StrPath
from stepgate.graph.train.global_step import global_step as read_step
from stepgate.graph.variables.variables import Variable, global_variables, variable_of

_SECONDS_PER_HOUR = 3600


class Saver:
    """Writes variables to checkpoints and reads them back. It adds no op and makes no run."""

    def __init__(
        self,
        var_list: Sequence[Any] | Mapping[str, Any] | None = None,
        reshape: bool = False,
        sharded: bool = False,
        max_to_keep: int | None = 5,
        keep_checkpoint_every_n_hours: float = 10000.0,
        name: str | None = None,
        restore_sequentially: bool = False,
        saver_def: Any = None,
        builder: Any = None,
        defer_build: bool = False,
        allow_empty: bool = False,
        write_version: int = 2,
        pad_step_number: bool = False,
        save_relative_paths: bool = False,
        filename: str | None = None,
    ) -> None:
        unsupported("tf.train.Saver", saver_def=saver_def, builder=builder, filename=filename)
        if write_version != 2:
            unsupported("tf.train.Saver", write_version=write_version)
        self._var_list, self._allow_empty, self._reshape = var_list, allow_empty, reshape
        self._max_to_keep, self._pad = max_to_keep, pad_step_number
        self._keep_every = keep_checkpoint_every_n_hours * _SECONDS_PER_HOUR
        self._next_keep = time.time() + self._keep_every
        self._kept: dict[str, float] = {}
        self._lock = threading.Lock()  # A Supervisor's thread saves beside the script.
        self._variables: dict[str, Variable] | None = None
        if not defer_build:
            self.build()

    def build(self) -> None:
        """Settle which variables are saved."""
        if self._variables is None:
            variables = _by_name(global_variables() if self._var_list is None else self._var_list)
            if not variables and not self._allow_empty:
                raise ValueError("No variables to save")
            self._variables = variables

    def _built(self, sess: Any) -> dict[str, Variable]:
        if self._variables is None:
            raise RuntimeError("`build()` should be called before save if defer_build==True")
        if not hasattr(sess, "state"):
            raise TypeError(f"'sess' must be a Session; {sess}")
        for variable in self._variables.values():
            sess.graph.as_graph_element(variable)
        return self._variables

    @property
    def last_checkpoints(self) -> list[str]:
        """The checkpoints not yet deleted, oldest first."""
        return list(self._kept)

    def recover_last_checkpoints(self, checkpoint_paths: Sequence[str]) -> None:
        """Take over these checkpoints, so that `max_to_keep` covers them too."""
        files = {path: path + checkpoint_file.SUFFIX for path in checkpoint_paths}
        self._kept = {p: os.path.getmtime(f) for p, f in files.items() if os.path.isfile(f)}

    def save(
        self,
        sess: Any,
        save_path: StrPath,
        global_step: Any = None,
        latest_filename: str | None = None,
        meta_graph_suffix: str = "meta",
        write_meta_graph: bool = True,
        write_state: bool = True,
    ) -> str | None:
        """Write a checkpoint and return its prefix. No meta graph is ever written."""
        variables, prefix = self._built(sess), os.fspath(save_path)
        if meta_graph_suffix != "meta":
            unsupported("Saver.save", meta_graph_suffix=meta_graph_suffix)
        if os.path.dirname(latest_filename or ""):
            raise ValueError("'latest_filename' must not contain path components")
        if global_step is not None:
            is_number = isinstance(global_step, int | np.integer | np.ndarray)
            step = int(global_step) if is_number else read_step(sess, global_step)
            prefix += f"-{step:08d}" if self._pad else f"-{step}"
        if not variables:
            return None
        values = {}
        for name, variable in variables.items():
            cell = sess.state.cell(variable.op)
            with cell.lock:
                values[name] = np.array(cell.read(), variable.dtype.np)
        folder = os.path.dirname(prefix)
        try:
            pathlib.Path(folder).mkdir(exist_ok=True)
        except FileNotFoundError:
            raise ValueError(f"Parent directory of {prefix} doesn't exist, can't save.") from None
        with self._lock:
            checkpoint_file.write(prefix, values)
            if write_state:
                expired = self._record(prefix)
                checkpoint_state.update_checkpoint_state(
                    folder, prefix, self.last_checkpoints, latest_filename
                )
                for old in expired:
                    checkpoint_state.remove_checkpoint(old)
        return prefix

    def _record(self, prefix: str) -> list[str]:
        """Note a new checkpoint, and return those that it pushes out."""
        target = os.path.abspath(prefix)
        self._kept = {p: t for p, t in self._kept.items() if os.path.abspath(p) != target}
        self._kept[prefix] = time.time()
        expired = []
        while self._max_to_keep and len(self._kept) > self._max_to_keep:
            oldest = next(iter(self._kept))
            if self._kept.pop(oldest) > self._next_keep:
                self._next_keep += self._keep_every
            else:
                expired.append(oldest)
        return expired

    def restore(self, sess: Any, save_path: StrPath | None) -> None:
        """Set every variable from a checkpoint, or, on any error, none."""
        variables = self._built(sess)
        if not variables:
            return
        if save_path is None:
            raise ValueError("Can't load save_path when it is None.")
        if not checkpoint_state.checkpoint_exists(save_path):
            raise ValueError(
                f"The passed save_path is not a valid checkpoint: {save_path}. Pass the prefix "
                "that save() or tf.train.latest_checkpoint() returned."
            )
        logging.info("Restoring parameters from %s", save_path)
        stored = checkpoint_file.CheckpointReader(save_path).read(list(variables))
        fitted = [
            (variable, fit_to(variable, value, self._reshape))
            for variable, value in zip(variables.values(), stored, strict=True)
        ]
        for variable, value in fitted:
            sess.state.cell(variable.op).write(value)


def fit_to(variable: Variable, value: Any, reshape: bool = False) -> Any:
    """Return a stored value for `variable`, or say why it cannot be one."""
    if reshape and variable.shape.num_elements() == value.size:
        value = value.reshape(variable.shape.as_list())
    if as_dtype(value.dtype) is not variable.dtype or not variable.shape.admits(value.shape):
        raise errors.InvalidArgumentError.of(
            f"Restoring from checkpoint failed: {variable.op.name} is {variable.dtype.name} of "
            f"shape {variable.shape}, but the checkpoint holds {as_dtype(value.dtype).name} of "
            f"shape {value.shape}. No variable was changed. Restore the graph that was saved, "
            "or use another directory."
        )
    return value


def _by_name(var_list: Sequence[Any] | Mapping[str, Any]) -> dict[str, Variable]:
    pairs = var_list.items() if isinstance(var_list, Mapping) else ((None, v) for v in var_list)
    named: dict[str, Variable] = {}
    for name, item in pairs:
        variable = variable_of(item)
        if variable is None:
            raise TypeError(f"Variable to save is not a Variable: {item!r}")
        named[name or variable.op.name] = variable
    return named


def default_saver(graph: Graph | None = None) -> Saver:
    """Return the graph's own saver, making one if its collection has none."""
    graph = graph or get_default_graph()
    savers: list[Saver] = graph.get_collection_ref(GraphKeys.SAVERS)
    if not savers:
        savers.append(Saver(graph.get_collection(GraphKeys.GLOBAL_VARIABLES), allow_empty=True))
    return savers[0]
