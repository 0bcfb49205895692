"""Cut a fused layer into the parts that the other model has as layers of their own."""

import collections
import itertools
import math
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from porter.jobs.match.unit import WeightUnit
from porter.running.trace import Call

# Beyond these, the subsets and the orders are too many to try.
_MOST_SIBLINGS = 12
_MOST_SEEN_PARTS = 4
_RESHAPING = re.compile(r"(?i)view|reshape|flatten|permute|transpose|contiguous|rearrange")


class FusedCut(NamedTuple):
    """How the parts are arranged in a fused layer's outputs."""

    order: tuple[int, ...]
    #: How many times the parts alternate. It is the number of heads if each has its q, k and v side by side.
    runs: int = 1


def siblings(units: Iterable[WeightUnit]) -> list[list[WeightUnit]]:
    """Group the layers that could be fused: those of one kind that read the same units."""
    found = collections.defaultdict(list)
    for unit in units:
        if unit.kind in ("dense", "conv") and all(slot.roles != ("direction",) for slot in unit.slots):
            found[frozenset(unit.parents), unit.kind, unit.shape[1:]].append(unit)
    return list(found.values())


def _sizes(family: Sequence[WeightUnit]) -> list[int]:
    return [unit.shape[0] for unit in family]


def _total(family: Sequence[WeightUnit]) -> Hashable:
    return family[0].kind, family[0].shape[1:], sum(_sizes(family))


def _split_sizes(unit: WeightUnit, consumers: Mapping[Call, list[Call]]) -> list[int]:
    """Return the sizes into which the model itself splits the layer's outputs, perhaps after reshaping them."""
    size, total = unit.shape[0], unit.call.outputs[0].size
    after = consumers[unit.call]
    while len(after) == 1 and len(after[0].outputs) == 1 and _RESHAPING.search(after[0].label):
        after = consumers[after[0]]
    seen = [values.size * size // total for call in after for values in call.outputs if total]
    is_split = sum(seen) == size and 1 < len(seen) <= _MOST_SEEN_PARTS and all(seen)
    return seen if is_split and unit.kind == "dense" and not unit.prefix else [size]


def _cut_at_splits(theirs: list[WeightUnit], ours: list[WeightUnit], consumers: Mapping[Call, list[Call]]) -> bool:
    """Cut the layers where the models split them, if that gives both sides the same parts. Return whether it did."""
    seen = {unit: _split_sizes(unit, consumers) for unit in (*theirs, *ours)}
    their_sizes, our_sizes = (sorted(size for unit in family for size in seen[unit]) for family in (theirs, ours))
    if their_sizes != our_sizes:
        return False
    for unit, sizes in seen.items():
        if len(sizes) > 1:
            _cut(unit, sizes)
    return True


def _cut_to_fit(family: Sequence[WeightUnit], wanted: list[int]) -> None:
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


def _cut(unit: WeightUnit, sizes: Sequence[int]) -> None:
    unit.parts = [
        WeightUnit(f"{unit.name} (part {number})", unit.kind, unit.call, unit.slots, whole=unit, rows=np.arange(size))
        for number, size in enumerate(sizes, 1)
    ]
    arrange(unit, FusedCut(tuple(range(len(sizes)))))


def cut_fused(source: list[WeightUnit], target: list[WeightUnit], consumers: Mapping[Call, list[Call]]) -> None:
    """Set the `parts` of each fused unit. If both models fuse a layer, both are cut, as their orders may differ."""
    waiting = collections.defaultdict[Hashable, list[list[WeightUnit]]](list)
    for family in siblings(source):
        waiting[_total(family)].append(family)
    for ours in siblings(target):
        if not waiting[_total(ours)]:
            continue
        theirs = waiting[_total(ours)].pop(0)
        if not _cut_at_splits(theirs, ours, consumers):
            _cut_to_fit(ours, _sizes(theirs))
            _cut_to_fit(theirs, _sizes(ours))


def arrange(whole: WeightUnit, cut: FusedCut) -> None:
    table = np.arange(whole.shape[0]).reshape(cut.runs, -1)
    whole.runs, start = cut.runs, 0
    for number in cut.order:
        part = whole.parts[number]
        stop = start + part.shape[0] // cut.runs
        part.rows, start = table[:, start:stop].ravel(), stop


def orders(whole: WeightUnit) -> Iterator[tuple[int, ...]]:
    """Yield the orders of the parts. Parts of equal size keep their order, since pairing decides between them."""
    sizes, seen = _sizes(whole.parts), set()
    for order in itertools.islice(itertools.permutations(range(len(sizes))), math.factorial(6)):
        if (key := tuple(sizes[number] for number in order)) not in seen:
            seen.add(key)
            yield order


def run_counts(whole: WeightUnit) -> list[int]:
    common = math.gcd(*_sizes(whole.parts))
    return [count for count in range(2, common + 1) if common % count == 0]
