"""Words for sets of ranks."""

from collections.abc import Collection, Iterable
from itertools import groupby

MAX_RANGES = 8


def name_ranks(ranks: Iterable[int]) -> str:
    """Return "rank 3", or "ranks 0-2, 5"."""
    ordered = sorted(set(ranks))
    runs = groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0])
    spans = [[rank for _, rank in run] for _, run in runs]
    words = [f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans]
    if len(words) > MAX_RANGES:
        words[MAX_RANGES:] = [f"... ({len(ordered)} in all)"]
    return f"rank{'s' * (len(ordered) > 1)} {', '.join(words)}"


def agree(ranks: Collection[int], one: str, several: str) -> str:
    """Return ranks with their verb: "rank 3 waits", or "ranks 0-2 wait"."""
    return f"{name_ranks(ranks)} {one if len(ranks) == 1 else several}"


def sentence(words: str) -> str:
    return f"{words[:1].upper()}{words[1:]}."
