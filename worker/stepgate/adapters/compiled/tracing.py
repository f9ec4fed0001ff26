"""Write a step that runs as a whole to a trace: what goes in, its loss, and its new weights."""

import re
from contextlib import suppress

import numpy as np

from stepgate.adapters.compiled.frame import CompiledFrame
from stepgate.agent.interface import Sentinels
from stepgate.agent.trace_writer import TraceWriter
from stepgate.agent.usercode import user_stack
from stepgate_common.errors import NoValueError
from stepgate_common.frame import Role
from stepgate_common.traces.sketch import epsilon_of, sketch_array
from stepgate_protos.v1 import trace_pb2 as pb

_RANDOM = re.compile(r"(^|[/._])(rngs?|keys?|seed)([/._]|$)")
_OF_THE_MODEL = re.compile(r"moving_|running_|batch_stats|/(mean|var)$")
_NO_OPS = "A compiled step is traced as a whole: its inputs, its loss and its weights."


class WholeStepWriter:
    """It is made before the step runs, since that may free or overwrite what it was given."""

    def __init__(self, writer: TraceWriter, frame: CompiledFrame) -> None:
        self._writer, self._frame, self._stack = writer, frame, user_stack()
        self._before = [(node, self._sketch(node.name)) for node in frame.sources()]
        self._settings = frame.optimizer_settings()
        self._epsilon = max(map(epsilon_of, frame.dtypes()), default=0.0)
        writer.note(_NO_OPS)

    def _sketch(self, name: str) -> pb.Sketch | None:
        with suppress(NoValueError):
            return self._frame.sketch(name)
        return None

    def finish(self, sentinels: Sentinels) -> None:
        """The step is over."""
        writer, weights = self._writer, self._frame.weight_names()
        trained, given = set(weights), []
        for node, sketch in self._before:
            role = (
                pb.TENSOR_ROLE_BUFFER if _OF_THE_MODEL.search(node.name) else pb.TENSOR_ROLE_STATE
            )
            role = pb.TENSOR_ROLE_WEIGHT if node.name in trained else role
            role = pb.TENSOR_ROLE_INPUT if node.role is Role.INPUT else role
            is_random = bool(sketch and "int" in sketch.dtype and _RANDOM.search(node.name))
            role = pb.TENSOR_ROLE_INPUT if is_random else role
            number = writer.add(role, node.name, sketch, random=is_random, stack=self._stack)
            given += [number] * (role != pb.TENSOR_ROLE_STATE)
        whole = {"stack": self._stack, "opaque": True, "epsilon": self._epsilon}
        if sentinels.known_loss is not None:
            loss = sketch_array(np.array(sentinels.loss, np.float32))
            given.append(
                writer.add(pb.TENSOR_ROLE_LOSS, "loss", loss, inputs=given, op="step", **whole)  # type: ignore[arg-type]
            )
        unseen = writer.add(pb.TENSOR_ROLE_BACKWARD, "gradients", inputs=given, op="step", **whole)  # type: ignore[arg-type]
        for name in weights:
            writer.add(
                pb.TENSOR_ROLE_UPDATED,
                name,
                self._sketch(name),
                inputs=[unseen],
                stack=self._stack,
                settings=self._settings,
                op="step",
                opaque=True,
            )
