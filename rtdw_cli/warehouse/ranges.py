"""The key ranges of base files, as SQL that says which range a row is in."""

from collections.abc import Sequence
from typing import NamedTuple

Key = Sequence[str]  # SQL, for each column of a key


class Ranges(NamedTuple):
    """Slot 0 is below the first cut, slot 1 from there up to the second, and so on."""

    key: Key
    cuts: Sequence[str]  # rising, each as the condition that a row is below it

    def slot(self, first: int = 0, last: int | None = None) -> str:
        """A binary search, written as nested CASEs."""
        last = len(self.cuts) if last is None else last
        if first == last:
            return str(first)
        middle = (first + last) // 2
        lower, upper = self.slot(first, middle), self.slot(middle + 1, last)
        return f"CASE WHEN {self.cuts[middle]} THEN {lower} ELSE {upper} END"

    def within(self, first: int, last: int) -> str:
        """The condition that a row is in one of a run of slots."""
        above = [f"NOT ({self.cuts[first - 1]})"] if first else []
        return " AND ".join([*above, *self.cuts[last : last + 1]]) or "true"


def below(key: Key, bound: Key, inclusive: bool = False) -> str:
    """Compares keys column by column, in a form that lets a scan skip row groups by the first."""
    if len(key) == 1:
        return f"{key[0]} {'<=' if inclusive else '<'} {bound[0]}"
    return f"{key[0]} <= {bound[0]} AND ({key[0]} < {bound[0]} OR ({below(key[1:], bound[1:], inclusive)}))"
