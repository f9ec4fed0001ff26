"""Ops whose value is a serialized `Summary`, for a FileWriter."""

import functools
import re
import struct
import sys
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from stepgate.graph.base import dtypes
from stepgate.graph.base.errors import InvalidArgumentError
from stepgate.graph.framework.building import NO_GRADIENT
from stepgate.graph.framework.constants import as_bytes_array, convert_to_tensor
from stepgate.graph.framework.default_graph import (
    GraphKeys,
    add_to_collections,
    get_collection,
    get_collection_ref,
    name_scope,
)
from stepgate.graph.framework.graph import Tensor
from stepgate.graph.registry import OpDef, defop
from stepgate_common.events import HistogramProto, Summary

_PNG_COLOR_TYPES = {1: 0, 3: 2, 4: 6}


def scalars(values: Mapping[str, Any]) -> Any:
    """Return a `Summary` of named numbers."""
    return Summary(value=[{"tag": tag, "simple_value": float(v)} for tag, v in values.items()])


def _scalar(value: Any, *, tag: str) -> Any:
    if np.ndim(value):
        raise InvalidArgumentError.of(f"The summary {tag} needs a scalar, not shape {value.shape}")
    return scalars({tag: value})


@functools.cache
def _bucket_limits() -> Any:
    """TensorBoard's usual buckets, each a tenth wider than the last."""
    positive = np.append(1e-12 * 1.1 ** np.arange(774), sys.float_info.max)
    return np.concatenate([-positive[::-1], [0.0], positive])


def _histogram(values: Any, *, tag: str) -> Any:
    flat, limits = np.ravel(values).astype(np.float64), _bucket_limits()
    if not np.isfinite(flat).all():
        kind = "Nan" if np.isnan(flat).any() else "Infinity"
        raise InvalidArgumentError.of(f"{kind} in summary histogram for: {tag}")
    counts = np.bincount(np.searchsorted(limits[:-1], flat, "right"), minlength=len(limits))
    # A run of empty buckets is stored as one.
    kept = (counts > 0) | np.append(counts[1:] > 0, True)
    histogram = HistogramProto(
        min=flat.min(initial=limits[-1]),
        max=flat.max(initial=limits[0]),
        num=flat.size,
        sum=flat.sum(),
        sum_squares=flat @ flat,
        bucket_limit=limits[kept],
        bucket=counts[kept].astype(float),
    )
    return Summary(value=[{"tag": tag, "histo": histogram}])


def _png(pixels: Any) -> bytes:
    height, width, depth = pixels.shape
    if pixels.dtype != np.uint8:
        finite = np.where(np.isfinite(pixels), pixels, 0)
        span, offset = (127, 128) if finite.min() < 0 else (255, 0)
        pixels = (finite * (span / (np.abs(finite).max() or 1)) + offset).astype(np.uint8)
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, _PNG_COLOR_TYPES[depth], 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels)),
        b"IEND",
    ]
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def _images(batch: Any, *, tag: str, limit: int) -> Any:
    if batch.ndim != 4 or batch.shape[3] not in _PNG_COLOR_TYPES:
        raise InvalidArgumentError.of(
            f"Tensor must be 4-D with last dim 1, 3, or 4, not {list(batch.shape)}"
        )
    summary = Summary()
    sizes = dict(zip(("height", "width", "colorspace"), batch.shape[1:], strict=True))
    for index, pixels in enumerate(batch[:limit]):
        name = f"{tag}/image/{index}" if limit > 1 else f"{tag}/image"
        summary.value.add(tag=name, image={**sizes, "encoded_image_string": _png(pixels)})
    return summary


def _merge(*parts: Any) -> Any:
    merged = Summary.FromString(b"".join(item for part in parts for item in np.ravel(part)))
    tags = [value.tag for value in merged.value]
    if len(set(tags)) < len(tags):
        repeated = next(tag for tag in tags if tags.count(tag) > 1)
        raise InvalidArgumentError.of(f"Duplicate tag {repeated} found in summary inputs")
    return merged


def _summary_op(type: str, build: Callable[..., Any]) -> OpDef:
    return defop(
        type,
        kernel=lambda *args, **attrs: as_bytes_array(build(*args, **attrs).SerializeToString()),
        infer=lambda *inputs, **attrs: (dtypes.string, ()),
        grad=NO_GRADIENT,
        foldable=False,
    )


_SCALAR = _summary_op("ScalarSummary", _scalar)
_HISTOGRAM = _summary_op("HistogramSummary", _histogram)
_IMAGE = _summary_op("ImageSummary", _images)
_MERGE = _summary_op("MergeSummary", _merge)

Keys = Iterable[str] | None


def _record(
    op_def: OpDef, name: str, value: Any, collections: Keys, family: str | None, **attrs: Any
) -> Tensor:
    cleaned = re.sub(r"[^-/\w.]", "_", name, flags=re.ASCII).lstrip("/")
    prefix = f"{family}/" if family else ""
    with name_scope(prefix + cleaned, values=[value]) as scope:
        result = op_def(convert_to_tensor(value), name=scope, tag=prefix + scope[:-1], **attrs)
        add_to_collections([GraphKeys.SUMMARIES] if collections is None else collections, result)
        return result


def scalar(name: str, tensor: Any, collections: Keys = None, family: str | None = None) -> Tensor:
    return _record(_SCALAR, name, tensor, collections, family)


def ensure_scalar(tag: str, tensor: Any) -> None:
    """Record a scalar under exactly this tag, unless the graph already records one."""
    summaries = get_collection_ref(GraphKeys.SUMMARIES)
    if not any(summary.op.attrs.get("tag") == tag for summary in summaries):
        summaries.append(_SCALAR(tensor, name=f"{tag}_summary", tag=tag))


def histogram(
    name: str, values: Any, collections: Keys = None, family: str | None = None
) -> Tensor:
    return _record(_HISTOGRAM, name, values, collections, family)


def image(
    name: str,
    tensor: Any,
    max_outputs: int = 3,
    collections: Keys = None,
    family: str | None = None,
) -> Tensor:
    return _record(_IMAGE, name, tensor, collections, family, limit=max_outputs)


def merge(inputs: Sequence[Any], collections: Keys = None, name: str | None = None) -> Tensor:
    with name_scope(name, "Merge", inputs):
        result = _MERGE(*inputs)
        add_to_collections(collections or [], result)
        return result


def merge_all(
    key: str = GraphKeys.SUMMARIES, scope: str | None = None, name: str | None = None
) -> Tensor | None:
    """Merge the summaries of a collection; None if it has none."""
    summaries = get_collection(key, scope)
    return merge(summaries, name=name) if summaries else None
