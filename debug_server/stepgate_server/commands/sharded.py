"""Put a sharded tensor together from the ranks that are held. They run no collective for it."""

import asyncio
import math
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing

import numpy as np

from stepgate_common.errors import StepgateError
from stepgate_common.frame import Attribute, Role
from stepgate_common.inspection.preview import preview, preview_corners
from stepgate_common.inspection.trace import is_bad
from stepgate_common.language.expressions import evaluate, subscripted, tensor_names
from stepgate_common.tensors import regions
from stepgate_common.tensors.arrays import Array, DType, held_as, numeric_dtype, widened
from stepgate_common.tensors.codec import decode, encode
from stepgate_common.tensors.stats import join, summarise
from stepgate_protos.v1.inspect_pb2 import Preview, PreviewQuery, Query, ReadQuery, StatsQuery
from stepgate_protos.v1.tensor_pb2 import Shard, TensorChunk, TensorStats
from stepgate_server.core.job import Job
from stepgate_server.core.worker import State, Worker

SMALL = 2**16
"""Up to this many elements, a tensor is fetched whole to be shown; past it, only its corners."""
Parts = list[tuple[Worker, TensorStats]]


def part_key(shard: Shard) -> tuple[object, ...]:
    """Ranks with the same key should hold the same values."""
    return shard.term, *(tuple(spans.bounds) for spans in shard.axes)


class Shards:
    """Answers as the rank in focus would, if it had the whole of each tensor that it shares."""

    def __init__(self, job: Job, worker: Worker) -> None:
        self._job, self._worker = job, worker
        self._parts: dict[str, Parts] = {}

    async def stats(self, names: Sequence[str], bins: int = 0) -> list[TensorStats]:
        own = await _stats(self._worker, StatsQuery(tensors=names, bins=bins))
        await self._find_parts([each for each in own if each.shard.axes or each.shard.terms])
        return [await self._joined(each, bins) for each in own]

    async def rank_with_bad_part(self, name: str) -> int | None:
        """Return a rank whose part of a sharded tensor has a NaN or an Inf, if one has."""
        await self.stats([name])
        return next((each.rank for each, part in self._parts.get(name, ()) if is_bad(part)), None)

    async def are_in(self, expression: str) -> bool:
        """Whether an expression reads any sharded tensor."""
        try:
            names = await self._names(expression)
        except StepgateError:
            return False  # The worker will say what is wrong with it.
        index = await self._worker.index()
        marked = [name for name in names if Attribute.PLACEMENT in index.node(name).attributes]
        if marked:
            await self.stats(marked)
        return bool(self._parts)

    async def preview(self, query: PreviewQuery) -> Preview:
        name, keys = await self._cut(query.expression)
        if name in self._parts and not keys:
            (stats,) = await self.stats([name])
            if stats.count > SMALL and not (query.ranges or query.whole or stats.shard.unseen):
                corners = await self._region(name, regions.corners(stats.shape))
                return preview_corners(stats, corners, query)
            shown = await asyncio.to_thread(preview, name, await self._whole(name), query)
            shown.stats.shard.CopyFrom(stats.shard)
            return shown
        value = await self._value(query.expression)
        return await asyncio.to_thread(preview, query.expression, value, query)

    async def read(self, expression: str) -> AsyncGenerator[TensorChunk, None]:
        """Yield a value. A whole tensor of any size is put together a slab at a time."""
        name, keys = await self._cut(expression)
        if name not in self._parts or keys:
            for chunk in encode(await self._value(expression)):
                yield chunk
            return
        first = self._parts[name][0][1]
        shape, dtype = tuple(first.shard.shape), _dtype(first.dtype)
        head = next(encode(np.broadcast_to(np.zeros((), dtype), shape), 1))
        yield TensorChunk(header=head.header)
        for slab in _slabs(shape):
            for chunk in encode(await self._region(name, slab)):
                yield TensorChunk(data=chunk.data)

    async def _names(self, expression: str) -> list[str]:
        index = await self._worker.index()
        plain = expression in index.producer or expression in index.by_name
        names = [expression] if plain else tensor_names(expression)
        return [index.tensor(name).name for name in names]

    async def _cut(self, expression: str) -> tuple[str, list[object]]:
        """Return the one tensor that an expression subscripts, and the keys; else ""."""
        index = await self._worker.index()
        plain = expression in index.producer or expression in index.by_name
        cut = (expression, []) if plain else subscripted(expression)
        return (index.tensor(cut[0]).name, cut[1]) if cut else ("", [])

    async def _value(self, expression: str) -> Array:
        name, keys = await self._cut(expression)
        if name in self._parts and (picked := regions.select(self._shape(name), keys)):
            return (await self._region(name, picked.axes)).reshape(picked.shape)
        index = await self._worker.index()
        values = {name: await self._whole(name) for name in await self._names(expression)}
        return await asyncio.to_thread(evaluate, expression, lambda n: values[index.tensor(n).name])

    def _shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._parts[name][0][1].shard.shape)

    async def _whole(self, name: str) -> Array:
        if name in self._parts:
            return await self._region(name, [[range(length)] for length in self._shape(name)])
        if math.prod(n or 1 for n in (await self._worker.index()).tensor(name).shape or ()) > (
            regions.MAX_ELEMENTS
        ):
            raise StepgateError(f"{name} is too large to combine with a sharded tensor.")
        return await _read(self._worker, ReadQuery(expression=name))

    async def _find_parts(self, sharded: list[TensorStats]) -> None:
        """Find one rank for each distinct part of these tensors."""
        sharded = [each for each in sharded if each.name not in self._parts]
        if not sharded:
            return
        at, asked = self._worker.status.position, dict[Worker, list[TensorStats]]()
        index = await self._worker.index()
        found = {each.name: {part_key(each.shard): (self._worker, each)} for each in sharded}
        for each in sharded:
            for rank in each.shard.ranks:
                peer = self._job.workers.get(rank, self._worker)
                if peer is not self._worker and peer.state is State.HELD:
                    there = peer.status.position
                    stored = index.producer[each.name].role is Role.VARIABLE
                    if there.step == at.step and (stored or there.run == at.run):
                        asked.setdefault(peer, []).append(each)

        async def ask(peer: Worker, wanted: list[TensorStats]) -> None:
            has = (await peer.index()).producer
            own = [each for each in wanted if each.name in has]
            answers = await _stats(peer, StatsQuery(tensors=[each.name for each in own]))
            for mine, theirs in zip(own, answers, strict=True):
                if (theirs.shard.shape, theirs.shard.ranks) == (mine.shard.shape, mine.shard.ranks):
                    found[mine.name].setdefault(part_key(theirs.shard), (peer, theirs))

        await asyncio.gather(*(ask(*each) for each in asked.items()), return_exceptions=True)
        self._parts |= {name: list(parts.values()) for name, parts in found.items()}

    async def _joined(self, own: TensorStats, bins: int) -> TensorStats:
        if (parts := self._parts.get(own.name)) is None:
            return own
        shard, size = own.shard, math.prod(own.shard.shape)
        seen = sum(stats.count for _, stats in parts)
        if shard.terms:  # The terms' figures say nothing of their sum's.
            if seen < size * shard.terms or size > regions.MAX_ELEMENTS:
                return own
            value = await self._whole(own.name)
            whole = await asyncio.to_thread(summarise, own.name, value, bins=bins)
        else:
            whole = join(own.name, own.dtype, shard.shape, [stats for _, stats in parts])
            if bins and whole.HasField("min"):
                query = StatsQuery(tensors=[own.name], bins=bins, span=[whole.min, whole.max])
                counted = await asyncio.gather(*(_stats(worker, query) for worker, _ in parts))
                whole = join(own.name, own.dtype, shard.shape, [each for (each,) in counted])
        whole.shard.MergeFrom(
            Shard(shape=shard.shape, placement=shard.placement, ranks=shard.ranks, joined=True)
        )
        whole.shard.unseen = size - whole.count
        return whole

    async def _region(self, name: str, axes: regions.Axes) -> Array:
        parts = self._parts[name]
        first, shape = parts[0][1], regions.lengths(axes)
        places = await asyncio.to_thread(
            lambda: [regions.locate(stats.shard, axes)[1] for _, stats in parts]
        )
        terms = first.shard.terms
        if sum(math.prod(map(len, each)) for each in places) < math.prod(shape) * (terms or 1):
            raise StepgateError(
                f"{name} is sharded, and some of the ranks that hold those elements are not held "
                "here. `step` holds them all at one gate; `workers` shows where they are."
            )
        dtype = _dtype(first.dtype)
        result = np.zeros(math.prod(shape) if first.shard.flat else shape, dtype)
        result = widened(result) if terms else result
        query = ReadQuery(region=regions.to_proto(name, axes))

        async def fetch(worker: Worker, place: list[Array]) -> None:
            if all(map(len, place)):
                value, grid = await _read(worker, query), np.ix_(*place)
                with np.errstate(all="ignore"):
                    result[grid] = result[grid] + widened(value) if terms else value

        await asyncio.gather(*(fetch(w, at) for (w, _), at in zip(parts, places, strict=True)))
        mean = result / terms if first.shard.averaged else result
        return np.asarray(mean).astype(dtype, copy=False).reshape(shape)


async def _stats(worker: Worker, query: StatsQuery) -> list[TensorStats]:
    return list((await worker.ask(Query(stats=query))).stats.tensors) if query.tensors else []


async def _read(worker: Worker, read: ReadQuery) -> Array:
    query = Query(stop=worker.status.stop.number, read=read)
    async with aclosing(worker.reach().read(query)) as chunks:
        return decode([chunk async for chunk in chunks])


def _slabs(shape: Sequence[int]) -> Iterator[regions.Axes]:
    """Cut a tensor into regions that are small enough, in the order of its elements."""
    if math.prod(shape) <= regions.MAX_ELEMENTS // 4:
        yield [[range(length)] for length in shape]
        return
    rows = max(1, regions.MAX_ELEMENTS // 4 // math.prod(shape[1:]))
    for start in range(0, shape[0], rows):
        for rest in _slabs(shape[1:]):
            yield [[range(start, min(start + rows, shape[0]))], *rest]


def _dtype(name: str) -> DType:
    return numeric_dtype(name) if (dtype := held_as(name)) is None else dtype
