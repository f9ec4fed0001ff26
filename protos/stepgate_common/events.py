"""The messages and the records of a TensorBoard event file.

The messages live in a private descriptor pool, so that TensorFlow can be imported beside them.
"""

import functools
import struct
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto
FILE_VERSION = "brain.Event:2"
_CASTAGNOLI = 0x82F63B78
_MASK_DELTA = 0xA282EAD8
_ALL_BITS = 0xFFFFFFFF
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


@functools.cache
def _crc_table() -> list[int]:
    table = list(range(256))
    for _ in range(8):
        table = [crc >> 1 ^ (_CASTAGNOLI if crc & 1 else 0) for crc in table]
    return table


def checksum(data: bytes) -> bytes:
    """Return the masked CRC-32C that follows each part of a record."""
    crc, table = _ALL_BITS, _crc_table()
    for byte in data:
        crc = table[(crc ^ byte) & 0xFF] ^ crc >> 8
    crc ^= _ALL_BITS
    return struct.pack("<I", (crc >> 15 | crc << 17) + _MASK_DELTA & _ALL_BITS)


def as_record(event: Any) -> bytes:
    """Return an event as a file holds it."""
    data = event.SerializeToString()
    length = struct.pack("<Q", len(data))
    return bytes(length + checksum(length) + data + checksum(data))
