"""Measure how far rounding moves each side's values. It takes a run, so it is done only while a probe is in doubt."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from porter.running.runner import CANNOT_RUN
from porter.support.arrays import Array
from porter.verdict.measure import TOLERANCE, relative_error
from porter.verdict.standard import Pair, judge

#: Runs one side again, nudged with this seed or not at all with 0, and gives its values by probe.
Rerun = Callable[[int], dict[tuple[str, str], Array | None]]

TARGET_SEEDS, _SOURCE_SEEDS = (1, 2), (3, 4)
# No further run would excuse it.
_HOPELESS = 3000
# A target may be this much less stable than its source. More is a fault of its own, and no excuse.
_MOST_LESS_STABLE = 10


class _Meter:
    """One side's noise: the furthest that each value has moved."""

    def __init__(self, rerun: Rerun, values: dict[tuple[str, str], Array | None]) -> None:
        self._rerun = rerun
        self._values = {key: found for key, found in values.items() if found is not None}
        self._is_random: bool | None = None
        self.noise: dict[tuple[str, str], Array] = {}

    def measure(self, seed: int) -> None:
        with suppress(*CANNOT_RUN), np.errstate(all="ignore"):
            again = self._rerun(seed)
            for key, values in self._values.items():
                if (moved := again.get(key)) is not None and moved.shape == values.shape:
                    gap = np.nan_to_num(np.abs(np.subtract(moved, values, dtype=np.result_type(values, 1.0))), posinf=0)
                    self.noise[key] = np.maximum(gap, self.noise.get(key, 0))
            if self._is_random is None and any(map(self.is_loud, self.noise)):
                self._is_random = self._differs(self._rerun(0))
        if self._is_random:
            self.noise.clear()

    def _differs(self, again: dict[tuple[str, str], Array | None]) -> bool:
        """Randomness is not rounding, and excuses nothing."""
        both = [(values, again.get(key)) for key, values in self._values.items()]
        return any(second is not None and relative_error(first, second) > TOLERANCE for first, second in both)

    def size(self, key: tuple[str, str]) -> float:
        return float(np.linalg.norm(self.noise[key])) if key in self.noise else 0.0

    def is_loud(self, key: tuple[str, str]) -> bool:
        values = self._values[key]
        return self.size(key) > TOLERANCE * float(np.linalg.norm(values[np.isfinite(values)]))


def with_noise(pairs: Sequence[Pair], tolerance: float, target: Rerun, source: Rerun | None) -> list[Pair]:
    """The pairs, with the noise of those that were in doubt. `source` is None for a recording."""
    doubtful = [pair for pair in pairs if judge(pair, tolerance).may_be_noise]
    if not doubtful:
        return list(pairs)
    ours = _Meter(target, {pair.key: pair.actual for pair in doubtful})
    theirs = _Meter(source, {pair.key: pair.expected for pair in doubtful}) if source else None
    # A recording cannot run again, so the target takes its turns. In only two runs, some value stays put by chance.
    runs = [(ours, seed) for seed in TARGET_SEEDS] + [(theirs or ours, seed) for seed in _SOURCE_SEEDS]
    measured: dict[tuple[str, str], Pair] = {}
    for meter, seed in runs:
        meter.measure(seed)
        measured = {pair.key: replace(pair, noise=_joint(pair, ours, theirs, meter is theirs)) for pair in doubtful}
        if _is_settled(list(measured.values()), tolerance) and not (
            meter is ours and any(map(ours.is_loud, ours.noise))
        ):
            break
    return [measured.get(pair.key, pair) for pair in pairs]


def _joint(pair: Pair, ours: _Meter, theirs: _Meter | None, source_ran: bool) -> Array:
    assert pair.actual is not None
    noise = ours.noise.get(pair.key, np.zeros(pair.actual.shape))
    if not theirs or not source_ran:
        return noise
    if pair.key in ours.noise and ours.is_loud(pair.key) and theirs.size(pair.key):
        noise = noise * min(1, _MOST_LESS_STABLE * theirs.size(pair.key) / ours.size(pair.key))
    return np.asarray(np.maximum(noise, theirs.noise.get(pair.key, 0)))


def _is_settled(pairs: list[Pair], tolerance: float) -> bool:
    """A pass on no noise at all is only the last resort."""
    if any(pair.noise is None or not pair.noise.any() for pair in pairs):
        return False
    failed = [(pair, judgement) for pair in pairs if (judgement := judge(pair, tolerance)).may_be_noise]
    # A value that stayed put by chance makes even a tiny error look hopeless.
    return all((judgement.ratio or 0) > _HOPELESS and pair.error > TOLERANCE for pair, judgement in failed)
