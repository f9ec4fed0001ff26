"""The messages of a TensorBoard event file.

They live in a private descriptor pool, so that TensorFlow can be imported beside them.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto
_PACKAGE = "stepgate.events"

# Each field is "type name number"; "*" marks a repeated one and "|" a member of the oneof.
_MESSAGES = {
    "HistogramProto": "double min 1, double max 2, double num 3, double sum 4, "
    "double sum_squares 5, *double bucket_limit 6, *double bucket 7",
    "Image": "int32 height 1, int32 width 2, int32 colorspace 3, bytes encoded_image_string 4",
    "Value": "string tag 1, |float simple_value 2, |Image image 4, |HistogramProto histo 5",
    "Summary": "*Value value 1",
    "NodeDef": "string name 1, string op 2, *string input 3",
    "GraphDef": "*NodeDef node 1",
    "Event": "double wall_time 1, int64 step 2, |string file_version 3, |bytes graph_def 4, "
    "|Summary summary 5",
}


def _build() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="events", package=_PACKAGE, syntax="proto3")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        if "|" in fields:
            message.oneof_decl.add(name="what" if message_name == "Event" else "value")
        for marked, name, number in map(str.split, fields.split(",")):
            field, kind = message.field.add(name=name, number=int(number)), marked.lstrip("*|")
            field.label = _Field.LABEL_REPEATED if marked[0] == "*" else _Field.LABEL_OPTIONAL
            if marked[0] == "|":
                field.oneof_index = 0
            if kind in _MESSAGES:
                field.type, field.type_name = _Field.TYPE_MESSAGE, f".{_PACKAGE}.{kind}"
            else:
                field.type = getattr(_Field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    messages = pool.AddSerializedFile(file.SerializeToString()).message_types_by_name
    return {name: message_factory.GetMessageClass(messages[name]) for name in _MESSAGES}


_CLASSES = _build()
Event = _CLASSES["Event"]
GraphDef = _CLASSES["GraphDef"]
HistogramProto = _CLASSES["HistogramProto"]
Summary = _CLASSES["Summary"]
Summary.Value = _CLASSES["Value"]
Summary.Image = _CLASSES["Image"]
