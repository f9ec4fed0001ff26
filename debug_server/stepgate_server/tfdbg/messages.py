"""The fields of `tensorflow.EventListener`'s messages that the server uses.

They live in a private descriptor pool, under names of our own, so that they cannot clash with
TensorFlow's in a process that imports both. Only numbers and types are on the wire.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from stepgate_common.errors import StepgateError

Message = Any
"""A message of a class that is made at run time."""

_PACKAGE = "stepgate.tfdbg"
# Each field is "NUMBER TYPE NAME". A star means repeated, and a question mark that it may be unset.
# A map is a repeated entry on the wire, and an enum an int32.
_SCHEMA = {
    "Event": "1 double wall_time, 4 bytes? graph_def, 5 Summary summary, 6 Log log_message",
    "Log": "2 string message",
    "Summary": "1 Value* values",
    "Value": "7 string watch, 8 Tensor tensor, 9 Metadata metadata",
    "Metadata": "1 Plugin plugin",
    "Plugin": "2 bytes content",
    "Tensor": "1 int32 dtype, 2 Shape shape, 4 bytes content, 8 bytes* strings",
    "Shape": "2 Axis* axes",
    "Axis": "1 int64 size",
    "Reply": "1 Change* changes",
    "Change": "1 int32 state, 2 string node, 3 int32 slot, 4 string debug_op",
    "Graph": "1 Op* ops",
    "Op": "1 string name, 2 string type, 3 string* inputs, 4 string device, 5 Entry* attributes",
    "Entry": "1 string key, 2 Attribute value",
    "Attribute": "2 bytes? text, 3 int64? integer, 4 float? real, 5 bool? flag, 6 int32? dtype",
    "Tracebacks": "3 bytes call_stack, 4 Word* call_words, 5 OpLog op_log",
    "OpLog": "1 OpStack* stacks, 2 Word* words",
    "OpStack": "1 string op, 4 bytes stack",
    "Word": "1 int64 id, 2 string text",
    "Stack": "1 StackFrame* frames",
    "StackFrame": "2 int32 line, 6 int64 file, 7 int64 function",
    "Sources": "1 Source* files",
    "Source": "2 string path, 5 string* lines",
}


class ProtocolError(StepgateError):
    """A message is not what TensorFlow's debug wrappers send, or is past a limit."""


def _build_pool() -> descriptor_pool.DescriptorPool:
    fields = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="tfdbg.proto", package=_PACKAGE, syntax="proto3")
    for message_name, listing in _SCHEMA.items():
        message = file.message_type.add(name=message_name)
        for number, spelled, name in map(str.split, listing.split(",")):
            kind = spelled.rstrip("*?")
            label = fields.LABEL_REPEATED if spelled.endswith("*") else fields.LABEL_OPTIONAL
            field = message.field.add(name=name, number=int(number), label=label)
            if kind in _SCHEMA:
                field.type, field.type_name = fields.TYPE_MESSAGE, f".{_PACKAGE}.{kind}"
            else:
                field.type = fields.Type.Value(f"TYPE_{kind.upper()}")
            if spelled.endswith("?"):
                field.proto3_optional, field.oneof_index = True, len(message.oneof_decl)
                message.oneof_decl.add(name=f"_{name}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


_POOL = _build_pool()
_CLASSES = {
    name: message_factory.GetMessageClass(_POOL.FindMessageTypeByName(f"{_PACKAGE}.{name}"))
    for name in _SCHEMA
}


def make(kind: str, **fields: object) -> Message:
    """Return a new message of one of the kinds above."""
    return _CLASSES[kind](**fields)


def parse(kind: str, data: bytes) -> Message:
    try:
        return _CLASSES[kind].FromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise ProtocolError(f"A message is damaged: it is no valid {kind}.") from None
