"""Names that no two nodes of a step share."""

from collections import Counter
from collections.abc import Iterable


class UniqueNames:
    """Hands out `mul`, `mul_1`, `mul_2` and so on."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._taken = set(reserved)
        self._counts: Counter[str] = Counter()

    def unique(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._counts[wanted] += 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._taken.add(name)
        return name
