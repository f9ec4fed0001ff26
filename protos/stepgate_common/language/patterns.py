"""Matching names: globs, regular expressions, and "did you mean"."""

import difflib
import fnmatch
import heapq
import math
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable

from stepgate_common.errors import ExpressionError, quoted

MAX_PATTERN_LENGTH = 1024
MAX_REGEX_SIZE = 100_000
"""The limit on a regular expression's length times all of its least repeat counts."""
REGEX_SECONDS = 0.5
"""The processor time that one compiled regular expression may spend, over all names."""

# Each name earns a little time back, so a quick pattern can be used for ever.
_SECONDS_PER_NAME = 50e-6
# Recursion needs unbounded memory, and verbose mode could hide a repeat count.
_UNBOUNDED = re.compile(r"(?<!\\)(?:\\\\)*\(\?(?:[R&+0-9]|-[0-9]|P[>&]|[\w-]*x)")

_SHORTLIST = 24
_COMPARED_LENGTH = 80
_MAX_FRAGMENTS = 24
_MIN_LIKENESS = 0.6


def compile_glob(text: str) -> Callable[[str], bool]:
    """Match whole names. `*` is any text, `?` is one character, and brackets are literal."""
    _check_length(text)
    # fnmatch makes each `*` an atomic group, so nothing backtracks.
    match = re.compile(fnmatch.translate(text.replace("[", "[[]"))).match
    return lambda name: match(name) is not None


def compile_regex(text: str) -> Callable[[str], bool]:
    """Search names. The result raises ExpressionError once it has used REGEX_SECONDS."""
    import regex  # Unlike `re` it takes a timeout, but it is slow to import.

    _check_length(text)
    _check_cost(text)
    try:
        search = regex.compile(text, cache_pattern=False).search
    except Exception as error:  # Malformed patterns raise much besides regex.error.
        hint = " For any text, write .* and not *." if text.startswith("*") else ""
        raise ExpressionError(
            f"{quoted(text)} is not a regular expression: {error}.{hint} "
            "Put \\ before a character to match it as it is."
        ) from None
    seconds_left = REGEX_SECONDS

    def matches(name: str) -> bool:
        nonlocal seconds_left
        started = time.thread_time()
        try:
            if seconds_left <= 0:
                raise TimeoutError
            found = search(name, timeout=seconds_left) is not None
        except (TimeoutError, MemoryError, RuntimeError):
            seconds_left = 0
            raise ExpressionError(
                f"Matching {quoted(text)} takes over {REGEX_SECONDS} s. Use a simpler pattern."
            ) from None
        spent = time.thread_time() - started
        seconds_left = min(REGEX_SECONDS, seconds_left - spent + _SECONDS_PER_NAME)
        return found

    return matches


def _check_length(text: str) -> None:
    if len(text) > MAX_PATTERN_LENGTH:
        raise ExpressionError(
            f"The pattern has {len(text):,} characters. Use at most {MAX_PATTERN_LENGTH:,}."
        )


def _check_cost(text: str) -> None:
    """Refuse what is costly to compile: `regex` unrolls repeats, and no timeout covers that."""
    if _UNBOUNDED.search(text):
        raise ExpressionError(f"{quoted(text)} uses recursion or (?x). Write it without.")
    counts = [int(count) + 1 for count in re.findall(r"\{([0-9]+)", text)]
    if len(text) * math.prod(counts) * 2 ** text.count(")+") > MAX_REGEX_SIZE:
        raise ExpressionError(f"{quoted(text)} repeats too much. Use fewer or smaller repeats.")


def near_names(word: str, names: Iterable[str], limit: int = 3) -> list[str]:
    """Return the names that `word` may have been meant for, likeliest first."""
    word = _folded(word)
    if not word:
        return []
    distinct = list(dict.fromkeys(names))
    folded = [_folded(name) for name in distinct]
    matcher = difflib.SequenceMatcher(b=word, autojunk=False)
    scored = sorted(
        (-_likeness(word, folded[index], matcher), len(folded[index]), index)
        for index in _shortlist(word, folded, max(limit, _SHORTLIST))
    )
    return [distinct[index] for score, _, index in scored[:limit] if -score >= _MIN_LIKENESS]


def _folded(name: str) -> str:
    return name.removesuffix(":0")[-_COMPARED_LENGTH:].lower()


def _shortlist(word: str, names: list[str], size: int) -> Iterable[int]:
    """Pick the names that share most fragments with the word, as difflib is too slow for all."""
    if len(names) <= 4 * size and len(word) < 16:
        return range(len(names))
    width = 1 if len(word) < 4 else 2 if len(word) < 12 else 4
    stride = math.ceil(len(word) / _MAX_FRAGMENTS)
    fragments = {word[i : i + width] for i in range(len(word) - width, -1, -stride)}
    if len(word) < 6:  # Swapping two letters can leave a short word no pair in common.
        fragments |= {fragment[::-1] for fragment in fragments} | set(word)
    shared: Counter[int] = Counter()
    for fragment in fragments | {word}:
        shared.update([index for index, name in enumerate(names) if fragment in name])
    shared.update([index for index, name in enumerate(names) if name.endswith(word)])
    return heapq.nsmallest(size, shared, key=lambda index: (-shared[index], len(names[index])))


def _likeness(word: str, name: str, matcher: "difflib.SequenceMatcher[str]") -> float:
    parts = word.count("/") + word.count(".") + 1
    tail = name[-len("/".join(name.replace(".", "/").split("/")[-parts:])) :]
    best = 0.7 if len(word) > 2 and word in name else 0.0
    # The whole name comes last, so that its weight stands when it is its own tail.
    for form, weight in {tail: 0.95, name: 1.0}.items():
        matcher.set_seq1(form)
        if matcher.real_quick_ratio() >= _MIN_LIKENESS:
            swapped = sorted(form) == sorted(word)
            best = max(best, weight * max(matcher.ratio(), 0.8 if swapped else 0.0))
    return best
