"""Reading text files: their lines, and the fields of CSV lines."""

import codecs
import csv
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from stepgate.graph.base import dtypes, errors, nest
from stepgate.graph.base.namespace import unsupported
from stepgate.graph.data.dataset import Dataset
from stepgate.graph.data.elements import Component, Position, Stream
from stepgate.graph.data.functions import Pipeline
from stepgate.graph.framework.building import NO_GRADIENT
from stepgate.graph.framework.constants import convert_to_tensor
from stepgate.graph.framework.graph import Tensor
from stepgate.graph.registry import defop


def TextLineDataset(
    filenames: Any, compression_type: str | None = None, buffer_size: int | None = None
) -> Dataset:
    """Return the lines of text files, without their line ends."""
    unsupported("tf.data.TextLineDataset", compression_type=compression_type or None)
    paths = nest.map_structure(
        lambda name: os.fspath(name) if isinstance(name, os.PathLike) else name, filenames
    )
    names = convert_to_tensor(paths, dtypes.string, "filenames")

    def stream(run: Pipeline) -> Stream:
        for name in np.ravel(run[names]):
            if not os.path.isfile(name):
                raise errors.NotFoundError.of(f"{os.fsdecode(name)}; No such file")
            with open(name, "rb") as file:
                for number, line in enumerate(file):
                    line = line if number else line.removeprefix(codecs.BOM_UTF8)
                    yield [np.array(line.rstrip(b"\r\n"), object)], Position()

    return Dataset(Component(dtypes.string, ()), [names], stream)


def _field(text: str, default: Any, index: int, missing: str) -> Any:
    if text in ("", missing):
        if not default.size:
            raise errors.InvalidArgumentError.of(f"Field {index} is required but missing in record")
        return default.flat[0]
    if default.dtype == object:
        return text.encode("latin-1")
    try:
        return default.dtype.type(text)
    except (ValueError, OverflowError):
        raise errors.InvalidArgumentError.of(
            f"Field {index} in record is not a valid {default.dtype}: {text}"
        ) from None


def _decode(records: Any, *defaults: Any, dialect: Any, missing: str, chosen: Any) -> list[Any]:
    table = []
    for record in np.ravel(records):
        # Latin-1 maps each byte to one character and back, whatever the file's encoding.
        fields = next(csv.reader([record.decode("latin-1")], **dialect)) or [""]
        if chosen is not None:
            fields = [fields[index] for index in chosen if index < len(fields)]
        if len(fields) != len(defaults):
            raise errors.InvalidArgumentError.of(
                f"Expect {len(defaults)} fields but have {len(fields)} in record {record!r}"
            )
        table.append(fields)
    return [
        np.array([_field(row[i], d, i, missing) for row in table], d.dtype).reshape(records.shape)
        for i, d in enumerate(defaults)
    ]


_DECODE_CSV = defop(
    "DecodeCSV",
    kernel=_decode,
    infer=lambda records, *defaults, **attrs: [(d.dtype, records.shape) for d in defaults],
    grad=NO_GRADIENT,
)


def decode_csv(
    records: Any,
    record_defaults: Sequence[Any],
    field_delim: str = ",",
    use_quote_delim: bool = True,
    name: str | None = None,
    na_value: str = "",
    select_cols: Sequence[int] | None = None,
) -> list[Tensor]:
    """Return a tensor for each column. A default gives its type; an empty one requires it."""
    quoting = csv.QUOTE_MINIMAL if use_quote_delim else csv.QUOTE_NONE
    return _DECODE_CSV.op(
        convert_to_tensor(records, dtypes.string),
        *record_defaults,
        name=name,
        dialect={"delimiter": field_delim, "quoting": quoting},
        missing=na_value,
        chosen=select_cols,
    ).outputs
