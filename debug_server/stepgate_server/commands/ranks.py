"""Put one question to many ranks, and group their answers."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from typing import TypeVar

from stepgate_common.errors import StepgateError
from stepgate_common.wording import name_ranks
from stepgate_server.commands.blocks import Block, text
from stepgate_server.core.worker import Worker

MAX_REASONS = 4
_Answer = TypeVar("_Answer")


async def ask_all(
    workers: Sequence[Worker], ask: Callable[[Worker], Awaitable[_Answer]]
) -> tuple[dict[int, _Answer], dict[int, str]]:
    """Return the answers by rank, and why each of the other ranks gave none."""
    answers: dict[int, _Answer] = {}
    failures: dict[int, str] = {}

    async def one(worker: Worker) -> None:
        try:
            answers[worker.rank] = await ask(worker)
        except StepgateError as error:
            failures[worker.rank] = str(error).replace(f"Rank {worker.rank} ", "it ")

    await asyncio.gather(*map(one, workers))
    return answers, failures


def grouped(keys: Mapping[int, Hashable]) -> list[list[int]]:
    """Return the ranks that have equal keys. The rarest come first: they are the news."""
    groups: dict[Hashable, list[int]] = {}
    for rank in sorted(keys):
        groups.setdefault(keys[rank], []).append(rank)
    return sorted(groups.values(), key=len)


def left_out(reasons: Mapping[int, str]) -> list[Block]:
    groups = grouped(reasons)[::-1]
    lines = [f"Left out {name_ranks(ranks)}: {reasons[ranks[0]]}" for ranks in groups[:MAX_REASONS]]
    if rest := [rank for ranks in groups[MAX_REASONS:] for rank in ranks]:
        lines.append(f"Left out {name_ranks(rest)}, for other reasons.")
    return [text("\n".join(lines), "left_out")] if lines else []
