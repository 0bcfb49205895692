"""Cut a fused layer into the parts that the other model has as layers of their own."""

import collections
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from porter.matching.unit import Unit
from porter.running.trace import Call

# Beyond these, the subsets and the orders are too many to try.
_MOST_SIBLINGS = 12
_MOST_PARTS_IN_BOTH = 3


class Cut(NamedTuple):
    """How the parts lie in a fused layer's outputs."""

    order: tuple[int, ...]
    #: Into how many runs each part is dealt, as when each head has its own q, k and v side by side.
    runs: int = 1


def siblings(units: Iterable[Unit]) -> list[list[Unit]]:
    """The sets of layers that could be fused: of one kind, and reading the same units."""
    found = collections.defaultdict(list)
    for unit in units:
        if unit.kind in ("dense", "conv") and all(slot.roles != ("direction",) for slot in unit.slots):
            found[frozenset(unit.parents), unit.kind, unit.shape[1:]].append(unit)
    return list(found.values())


def _sizes(family: Sequence[Unit]) -> list[int]:
    return [unit.shape[0] for unit in family]


def _total(family: Sequence[Unit]) -> Hashable:
    return family[0].kind, family[0].shape[1:], sum(_sizes(family))


def _seen_parts(unit: Unit, consumers: Mapping[Call, list[Call]]) -> list[int]:
    """The sizes into which the model itself splits the layer's outputs."""
    size, width = unit.shape[:2]
    seen = [values.shape[-1] for call in consumers[unit.call] for values in call.outputs if values.ndim]
    if sum(seen) == size and 1 < len(seen) <= _MOST_PARTS_IN_BOTH:
        return seen
    return [width] * 3 if size == 3 * width else []


def _cut_to_fit(family: Sequence[Unit], wanted: list[int]) -> None:
    spare = collections.Counter(wanted) - collections.Counter(_sizes(family))
    extra = collections.Counter(_sizes(family)) - collections.Counter(wanted)
    for unit in reversed(family):
        size = unit.shape[0]
        if not extra[size] or unit.prefix:
            continue
        pool = list(spare.elements())[:_MOST_SIBLINGS]
        subsets = (subset for count in range(2, len(pool) + 1) for subset in itertools.combinations(pool, count))
        if sizes := next((subset for subset in subsets if sum(subset) == size), None):
            _cut(unit, sizes)
            spare -= collections.Counter(sizes)
            extra[size] -= 1


def _cut(unit: Unit, sizes: Sequence[int]) -> None:
    unit.parts = [
        Unit(f"{unit.name} (part {number})", unit.kind, unit.call, unit.slots, whole=unit, rows=np.arange(size))
        for number, size in enumerate(sizes, 1)
    ]
    arrange(unit, Cut(tuple(range(len(sizes)))))


def cut_fused(source: list[Unit], target: list[Unit], consumers: Mapping[Call, list[Call]]) -> None:
    """Gives each fused unit its parts. Where both models fuse alike, both are cut, as their orders may differ."""
    waiting = collections.defaultdict[Hashable, list[list[Unit]]](list)
    for family in siblings(source):
        waiting[_total(family)].append(family)
    for ours in siblings(target):
        if not waiting[_total(ours)]:
            continue
        theirs = waiting[_total(ours)].pop(0)
        _cut_to_fit(ours, _sizes(theirs))
        _cut_to_fit(theirs, _sizes(ours))
        if len(ours) == len(theirs) == 1 and ours[0].kind == "dense" and not ours[0].prefix + theirs[0].prefix:
            # Only a split that is seen tells a fused layer from a wide one.
            both = [_seen_parts(unit, consumers) for unit in (theirs[0], ours[0])]
            if both[0] and sorted(both[0]) == sorted(both[1]):
                _cut(theirs[0], both[0])
                _cut(ours[0], both[1])


def arrange(whole: Unit, cut: Cut) -> None:
    table = np.arange(whole.shape[0]).reshape(cut.runs, -1)
    start = 0
    for number in cut.order:
        part = whole.parts[number]
        stop = start + part.shape[0] // cut.runs
        part.rows, start = table[:, start:stop].ravel(), stop


def orders(whole: Unit) -> Iterator[tuple[int, ...]]:
    """Parts of one size keep their order, since exchanging them is a matter of pairing."""
    sizes, seen = _sizes(whole.parts), set()
    for order in itertools.islice(itertools.permutations(range(len(sizes))), math.factorial(6)):
        if (key := tuple(sizes[number] for number in order)) not in seen:
            seen.add(key)
            yield order


def run_counts(whole: Unit) -> list[int]:
    common = math.gcd(*_sizes(whole.parts))
    return [count for count in range(2, common + 1) if common % count == 0]
