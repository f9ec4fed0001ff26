"""An inspector to which the script's own tensors are known too, beside those of the ops."""

from typing import Any

from stepgate.agent.activity import Activity
from stepgate.agent.script.expressions import FrameReader, Readable
from stepgate.agent.script.frames import chosen_frame
from stepgate.agent.script.libraries import MAX_ELEMENTS, ArrayLibrary, library_of
from stepgate.agent.script.objects import type_name
from stepgate.agent.usercode import is_user_file
from stepgate_common.errors import NoValueError, StepgateError
from stepgate_common.frame import Array
from stepgate_common.inspection.inspector import Inspector
from stepgate_common.language.python import ScriptTensor, parse_python
from stepgate_common.tensors.stats import summarise
from stepgate_protos.v1.inspect_pb2 import ScriptQuery, StatsQuery
from stepgate_protos.v1.tensor_pb2 import TensorStats


def _find_tensor(activity: Activity, wanted: ScriptTensor) -> tuple[ArrayLibrary, Any]:
    frame = chosen_frame(activity, ScriptQuery(frame=wanted.frame, libraries=wanted.libraries))
    activity.lines_changed = True
    value = FrameReader(frame, Readable.ALL).value(parse_python(wanted.expression))
    if (library := library_of(value)) is None or library.form(value).dtype == "object":
        raise StepgateError(f"{wanted.expression} is a {type_name(value)}, no tensor. Use `p`.")
    if library.form(value).size > MAX_ELEMENTS:
        raise StepgateError(f"{wanted.expression} has over {MAX_ELEMENTS:,} elements. Slice it.")
    return library, value


class ScriptInspector(Inspector):
    """A name that is a ScriptTensor's needs no op, and so no replay."""

    def __init__(self, activity: Activity, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._activity = activity

    def is_recorded(self, file: str) -> bool:
        return is_user_file(file)

    def read(self, name: str) -> Array:
        if (wanted := ScriptTensor.named(name)) is None:
            return super().read(name)
        library, value = _find_tensor(self._activity, wanted)
        return library.values(value)

    def summarise(self, name: str, query: StatsQuery) -> TensorStats:
        if (wanted := ScriptTensor.named(name)) is None:
            return super().summarise(name, query)
        try:
            return summarise(wanted.expression, self.read(name), bins=query.bins)
        except NoValueError as error:
            return TensorStats(name=wanted.expression, unavailable=str(error))

    def _is_name(self, expression: str) -> bool:
        if "`$" in expression:
            return False
        return ScriptTensor.named(expression) is not None or super()._is_name(expression)

    def _large(self, name: str) -> TensorStats | None:
        return None if ScriptTensor.named(name) else super()._large(name)
