"""A reading is a set of conventions that reproduces one side's values. Several may fit the same values."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

Reading = TypeVar("Reading", bound=tuple[object, ...])


class ConventionDifference(NamedTuple):
    fields: list[str]
    source: str
    target: str


def nearest_two(theirs: Sequence[Reading], ours: Sequence[Reading]) -> tuple[Reading, Reading] | None:
    """Return the two readings that differ least, or None if a side has none or one reading fits both."""
    if not theirs or not ours or set(theirs) & set(ours):
        return None
    return min(itertools.product(theirs, ours), key=lambda pair: sum(a != b for a, b in zip(*pair, strict=True)))


def difference(
    theirs: Sequence[Reading], ours: Sequence[Reading], words: Callable[[Reading], Mapping[str, str]]
) -> ConventionDifference | None:
    """Describe the fields in which the two sides' closest readings differ."""
    if (nearest := nearest_two(theirs, ours)) is None:
        return None
    source, target = map(words, nearest)
    fields = [field for field in source if source[field] != target[field]]
    return (
        ConventionDifference(fields, *(" and ".join(side[field] for field in fields) for side in (source, target)))
        if fields
        else None
    )
