"""Run the model's operations before a wrong array under each convention, and see which reproduces that array."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from porter.diagnosis.dumps.conventions import Change, Convention, only_moves
from porter.proof.dumps.pairing import DumpPairing, Located
from porter.proof.dumps.replay import Point, points_of, redone
from porter.proof.locating import ValueIndex, every_order
from porter.running.calling import CANNOT_RUN
from porter.running.trace import Call
from porter.support.arrays import Array
from porter.verdict.measure import error_by_rows

# All the experiments together may touch this many values and weights. Each operation counts as at least so many.
_MOST_WORK, _LEAST_WORK = 2e10, 4e5
# A convention is tuned if it leaves no more than this share of the error.
_PROMISING = 0.9
_TUNING_STEPS, _TUNING_PROBE = 6, 0.02


@dataclass(frozen=True)
class WrongArray:
    located: Located
    values: Array
    #: Its error by rows as the model stands, and the most that rounding explains.
    error: float
    limit: float


class Reproduction(NamedTuple):
    convention: Convention
    wrong: WrongArray
    #: Where the changed run comes nearest to the array, what it gives there less the array, and that error by rows.
    point: Point
    gap: Array
    error: float

    @property
    def reproduces(self) -> bool:
        return self.error <= self.wrong.limit


def everywhere(conventions: Iterable[Convention]) -> Iterator[Convention]:
    """A runtime has one kernel for all its layers of a kind, so try each convention on all, and then on each."""
    alike: dict[tuple[str, str, str], list[Convention]] = {}
    for convention in conventions:
        alike.setdefault((convention.kind, convention.model, convention.runtime), []).append(convention)
    for group in alike.values():
        calls = [call for convention in group for call in convention.changes]
        if len(group) > 1 and len(set(calls)) == len(calls):
            yield _joined(group)
        else:
            yield from group[:1]
    for group in alike.values():
        calls = [call for convention in group for call in convention.changes]
        yield from group[0 if len(group) > 1 and len(set(calls)) == len(calls) else 1 :]


def _joined(group: Sequence[Convention]) -> Convention:
    def with_number(number: float) -> Convention:
        return _joined([convention.with_number(number) for convention in group if convention.with_number])

    changes = {call: change for convention in group for call, change in convention.changes.items()}
    return replace(group[0], changes=changes, with_number=with_number if group[0].with_number else None)


class Laboratory:
    def __init__(self, pairing: DumpPairing, known: Mapping[Point, Array], ends: Sequence[Point]) -> None:
        """The operations between the `known` values and the `ends` are the ones that can be changed."""
        self._pairing, self._known = pairing, known
        self._flow = flow = pairing.flow
        self._inputs = [call for call in flow.trace.calls if call.kind == "input"]
        self._work = 0.0
        self._usual = dict(known)
        for call in flow.steps(ends, known):
            outputs = redone(call, flow.inputs_from(call, self._read_usual))
            self._usual = dict(zip(points_of(call), outputs, strict=True)) | self._usual

    def _read_usual(self, point: Point) -> Array:
        return self._usual.get(point, point.values)

    def calls_for(self, ends: Sequence[Point]) -> list[Call]:
        return [*self._inputs, *self._flow.steps(ends, self._known)]

    def changed_values(self, calls: Sequence[Call], changes: Mapping[Call, Change]) -> dict[Point, Array]:
        """The values that follow from these changes. Empty if the model does not run with them."""
        changed: dict[Point, Array] = {}

        def read(point: Point) -> Array:
            return changed[point] if point in changed else self._read_usual(point)

        with suppress(*CANNOT_RUN), np.errstate(all="ignore"):
            for call in calls:
                if call in changes or any(point in changed for point in self._flow.operands(call)):
                    inputs = self._flow.inputs_from(call, read)
                    outputs = changes[call](call, inputs, read) if call in changes else redone(call, inputs)
                    changed |= {
                        point: values
                        for point, values in zip(points_of(call), outputs, strict=False)
                        if point not in self._known
                    }
                    self._work += max(_LEAST_WORK, sum(values.size for values in [*outputs, *call.weights.values()]))
            return changed
        return {}

    def attempts(
        self, conventions: Iterable[Convention], calls: Sequence[Call], wrong: Sequence[WrongArray]
    ) -> Iterator[Reproduction]:
        """Try each convention that changes one of these calls. Then tune the number of the most promising ones."""
        index = ValueIndex({0: wrong[0].values.size}, lambda _: wrong[0].values, every_order)
        attempt, own = partial(self._attempt, calls, wrong, index), set(calls)
        promising: dict[tuple[str, ...], Reproduction] = {}
        for convention in conventions:
            if self._work < _MOST_WORK and not own.isdisjoint(convention.changes) and (tried := attempt(convention)):
                yield tried
                family = convention.kind, convention.model, *sorted(map(str, map(id, convention.changes)))
                best = promising[family].error if family in promising else _PROMISING * tried.wrong.error
                if convention.with_number and tried.error < best:
                    promising[family] = tried
        for tried in sorted(promising.values(), key=lambda found: found.error / found.wrong.error)[:3]:
            for _ in range(_TUNING_STEPS):
                assert tried.convention.with_number
                number, with_number = tried.convention.number, tried.convention.with_number
                probe = attempt(with_number(number * math.exp(_TUNING_PROBE)))
                better = attempt(with_number(number * math.exp(_newton_step(tried, probe)))) if probe else None
                if better is None or not better.error < tried.error:
                    break
                tried = better
            yield tried

    def _attempt(
        self, calls: Sequence[Call], wrong: Sequence[WrongArray], index: ValueIndex[int], convention: Convention
    ) -> Reproduction | None:
        changed = self.changed_values(calls, convention.changes)
        readings = [(array, array.located.point, array.values) for array in wrong if array.located.point in changed]
        # A grossly wrong array may have been taken for a neighbour of its real counterpart.
        for point, values in changed.items():
            if point != wrong[0].located.point and not only_moves(point.call):
                found = next(index.ranked(values, lambda rank: [tuple(range(rank))]), None)
                if found and found.likeness > _PROMISING:
                    readings.append((wrong[0], point, found.as_own(wrong[0].values, values.shape)))
        attempts = []
        for array, point, dumped in readings:
            if changed[point].shape == dumped.shape:
                dumped = self._pairing.with_padding_of(changed[point], dumped)
                gap = np.where(changed[point] == dumped, 0, np.subtract(changed[point], dumped, dtype=np.float64))
                error = error_by_rows(changed[point] if changed[point].any() else dumped + 1, gap)
                attempts.append(
                    Reproduction(convention, array, point, gap, error if np.isfinite(gap).all() else math.inf)
                )
        return min(
            attempts, key=lambda tried: (not tried.reproduces, tried.wrong is not wrong[0], tried.error), default=None
        )


def _newton_step(tried: Reproduction, probe: Reproduction) -> float:
    """The change of the number's logarithm that would make the gap smallest, if the gap were linear in it."""
    if probe.gap.shape != tried.gap.shape:
        return 0.0
    slope = (probe.gap - tried.gap).ravel() / _TUNING_PROBE
    step = -float(slope @ tried.gap.ravel()) / float(slope @ slope) if slope.any() else 0.0
    return float(np.clip(np.nan_to_num(step), -1, 1))
