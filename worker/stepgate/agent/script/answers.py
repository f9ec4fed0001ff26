"""Answer questions about the script's values, and sum up those of a frame that failed."""

import re
from collections.abc import Iterator
from types import FrameType
from typing import Any

from stepgate.agent.activity import Activity
from stepgate.agent.script import objects
from stepgate.agent.script.describing import MAX_CHILDREN, Description, is_data, is_number
from stepgate.agent.script.expressions import FrameReader, Readable, UndefinedError
from stepgate.agent.script.frames import chosen_frame, frames_of, is_shown
from stepgate.agent.script.libraries import MAX_ELEMENTS, library_of
from stepgate.agent.threads import variables_in
from stepgate.agent.usercode import locals_of, with_text
from stepgate_common.language.python import parse_python
from stepgate_protos.v1.finding_pb2 import FrameVariables
from stepgate_protos.v1.inspect_pb2 import ScriptAnswer, ScriptQuery

KEPT_FRAMES, KEPT_VARIABLES, KEPT_NAME = 4, 16, 60
KEEPING_SECONDS = 0.25
_KEPT_ITEMS = 8


def describe_values(activity: Activity, query: ScriptQuery, readable: Readable) -> ScriptAnswer:
    frame = chosen_frame(activity, query)
    activity.lines_changed = True
    description = Description(readable, exact=query.HasField("within"))
    if not query.HasField("expression"):
        variables = _variables(list(variables_in(frame).items()))
        description.add_each(sorted(variables, key=lambda pair: pair[0]), len(variables), 0)
        return ScriptAnswer(values=description.lines)
    try:
        value = FrameReader(frame, readable).value(parse_python(query.expression))
    except UndefinedError as error:
        return ScriptAnswer(unknown=str(error))
    description.add(query.expression, value, query.depth, whole=True)
    answer = ScriptAnswer(values=description.lines, fingerprint=description.fingerprint)
    if (library := library_of(value)) is not None:
        answer.graph_tensor, form = library.graph_name(value), library.form(value)
        answer.is_tensor = form.size <= MAX_ELEMENTS and form.dtype != "object"
    return answer


def _variables(found: list[tuple[Any, Any]]) -> list[tuple[str, Any]]:
    named = ((name, value) for name, value in found if type(name) is str)
    return [
        (name, v) for name, v in named if name.isidentifier() and name[:2] != "__" and is_data(v)
    ]


def failing_frames(
    error: BaseException, activity: Activity, readable: Readable
) -> list[FrameVariables]:
    """Only numbers and tensors are kept, since any string may be a secret."""
    frames = [e for e in frames_of(error) if is_shown(e.frame, activity, libraries=False)]
    description, kept = Description(readable, KEEPING_SECONDS), []
    for each in frames[:KEPT_FRAMES]:
        location, first = with_text(each.location), len(description.lines)
        on_line = set(re.findall(r"\w+", location.text))
        found = sorted(
            _numbers_and_tensors(each.frame),
            key=lambda pair: (pair[0].partition("[")[0] not in on_line, is_number(pair[1])),
        )
        for name, value in found[:KEPT_VARIABLES]:
            description.add(name[:KEPT_NAME], value, 0)
        kept.append(FrameVariables(location=location, variables=description.lines[first:]))
    return kept


def _numbers_and_tensors(frame: FrameType) -> Iterator[tuple[str, Any]]:
    for name, value in _variables(locals_of(frame))[: 10 * MAX_CHILDREN]:
        if is_number(value) or _is_numeric(value):
            yield name, value
        elif objects.base_of(held := objects.unwrapped(value)) is not None:
            for key, each in objects.entries(held, _KEPT_ITEMS):
                is_name = type(key) is int or (type(key) is str and key.isidentifier())
                if is_name and _is_numeric(each):
                    yield f"{name}[{key!r}]", each


def _is_numeric(value: Any) -> bool:
    library = library_of(value)
    return library is not None and not library.form(value).dtype.startswith(("str", "bytes", "obj"))
