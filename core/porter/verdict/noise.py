"""Measure how far rounding moves each side's values. That takes runs, so it is done only while a probe is in doubt."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from porter.support.arrays import Array
from porter.verdict.measure import relative_error
from porter.verdict.pair import Failure, Key, Pair
from porter.verdict.standard import Standard

#: One side's values, by the key of their pair.
ByPair = Mapping[Key, Array | None]
#: Runs one side again, nudged with this seed, or as it is with 0. It gives None if the side rejects that run.
Rerun = Callable[[int], ByPair | None]

_FURTHER_SEEDS = (3, 4)


@dataclass(frozen=True)
class UsualNoise:
    """One output's measured noise, kept so that it need not be measured again for every derived input."""

    #: Of the whole output's size.
    share: float
    #: For each value of a sample, as a share of the sample's size.
    by_value: Array

    @classmethod
    def of(cls, pair: Pair) -> "UsualNoise":
        assert pair.noise is not None and pair.expected is not None
        sizes = _sample_sizes(pair.expected)
        relative = np.divide(
            np.atleast_1d(pair.noise), sizes, out=np.zeros(np.atleast_1d(pair.noise).shape), where=sizes > 0
        )
        size = float(np.linalg.norm(pair.expected[np.isfinite(pair.expected)]))
        return cls(float(np.linalg.norm(pair.noise)) / size if size else 0, np.sqrt(np.square(relative).mean(0)))

    def carried_to(self, pair: Pair) -> Array | None:
        """The noise of other samples of the same shape, in proportion to their sizes."""
        if pair.expected is None or not pair.expected.ndim or pair.expected.shape[1:] != self.by_value.shape:
            return None
        return np.asarray(self.by_value * _sample_sizes(pair.expected)) if self.by_value.any() else None


def _sample_sizes(values: Array) -> Array:
    sizes = np.nan_to_num(np.abs(np.atleast_1d(values)).astype(np.float64), posinf=0)
    return np.asarray(np.sqrt(np.square(sizes).mean(tuple(range(1, sizes.ndim)), keepdims=True)))


class _Meter:
    """One side's noise: the furthest that each value has moved."""

    def __init__(self, rerun: Rerun, values: ByPair, standard: Standard) -> None:
        self._rerun = rerun
        self._values = {key: found for key, found in values.items() if found is not None}
        self._standard = standard
        self._is_random: bool | None = None
        self.noise: dict[Key, Array] = {}

    def measure(self, seed: int) -> None:
        again = self._rerun(seed) or {}
        with np.errstate(all="ignore"):
            for key, values in self._values.items():
                moved = again.get(key)
                if moved is not None and moved.shape == values.shape:
                    gap = np.nan_to_num(np.abs(np.subtract(moved, values, dtype=np.result_type(values, 1.0))), posinf=0)
                    self.noise[key] = np.maximum(gap, self.noise.get(key, 0))
            if self._is_random is None and self.has_large_noise():
                self._is_random = self._moves_without_a_nudge()
        # Randomness is not rounding, and excuses nothing.
        if self._is_random:
            self.noise.clear()

    def _moves_without_a_nudge(self) -> bool:
        again = self._rerun(0) or {}
        both = [(values, again.get(key)) for key, values in self._values.items()]
        limit = self._standard.same_values
        return any(second is not None and relative_error(first, second) > limit for first, second in both)

    def size(self, key: Key) -> float:
        return float(np.linalg.norm(self.noise[key])) if key in self.noise else 0.0

    def is_large(self, key: Key) -> bool:
        values = self._values[key]
        return self.size(key) > self._standard.same_values * float(np.linalg.norm(values[np.isfinite(values)]))

    def has_large_noise(self) -> bool:
        return any(map(self.is_large, self.noise))


def with_noise(pairs: Sequence[Pair], standard: Standard, *, source: Rerun | None, target: Rerun | None) -> list[Pair]:
    """Give the pairs back, with the noise of those that are in doubt. A side that is a recording is None."""
    doubtful = [pair for pair in pairs if standard.judge(pair).failure is Failure.ABOVE_NOISE]
    of_target = _Meter(target, {pair.key: pair.actual for pair in doubtful}, standard) if target else None
    of_source = _Meter(source, {pair.key: pair.expected for pair in doubtful}, standard) if source else None
    first, second = of_target or of_source, of_source or of_target
    if not doubtful or first is None or second is None:
        return list(pairs)
    # A recording cannot run again, so the other side takes its turns. In only two runs, some value stays put by chance.
    runs = [(first, seed) for seed in standard.noise_seeds()] + [(second, seed) for seed in _FURTHER_SEEDS]
    measured: dict[Key, Pair] = {}
    for meter, seed in runs:
        meter.measure(seed)
        other = None if meter is first else second
        measured = {pair.key: replace(pair, noise=_joint_noise(pair, first, other, standard)) for pair in doubtful}
        # Large noise in the target counts only once the source has shown some too.
        awaits_source = meter is first and first.has_large_noise()
        if not awaits_source and _is_settled(list(measured.values()), standard):
            break
    return [measured.get(pair.key, pair) for pair in pairs]


def _joint_noise(pair: Pair, target: _Meter, source: _Meter | None, standard: Standard) -> Array:
    assert pair.actual is not None
    key = pair.key
    noise = target.noise.get(key, np.zeros(pair.actual.shape))
    if source is None:
        return noise
    if key in target.noise and target.is_large(key) and source.size(key):
        noise = noise * min(1, standard.most_relative_noise * source.size(key) / target.size(key))
    return np.asarray(np.maximum(noise, source.noise.get(key, 0)))


def _is_settled(pairs: list[Pair], standard: Standard) -> bool:
    """Whether further runs could no longer change the judgement of any pair."""
    if any(pair.noise is None or not pair.noise.any() for pair in pairs):
        return False
    for pair in pairs:
        judgement = standard.judge(pair)
        # A value that stayed put by chance makes even a tiny error look hopeless.
        is_hopeless = (judgement.ratio or 0) > standard.hopeless_ratio and pair.error > standard.same_values
        if judgement.failure is Failure.ABOVE_NOISE and not is_hopeless:
            return False
    return True


def with_jitter(pair: Pair, runs: Sequence[Array | None], standard: Standard) -> Pair:
    """Give the pair back with the rounding in four runs of the source, whose inputs lie on a line in small steps.

    Their third difference takes out the slope and the curvature, and leaves the rounding of all four.
    """
    assert pair.expected is not None
    values = [run for run in runs if run is not None and run.shape == pair.expected.shape]
    size = float(np.linalg.norm(pair.expected[np.isfinite(pair.expected)]))
    if len(values) < len(runs) or pair.expected.dtype.kind != "f" or not size:
        return pair
    with np.errstate(all="ignore"):
        third_difference = np.diff(np.stack(values).astype(np.float64), 3, 0)[0]
    rounding = np.nan_to_num(np.abs(third_difference), posinf=0) / math.sqrt(20)
    jitter = float(np.linalg.norm(rounding)) / size
    # A larger movement may be a jump, such as another choice of an argmax. A smaller one may be the kinks of ReLUs.
    if not standard.negligible < jitter <= standard.most_excused:
        return replace(pair, jitter=jitter)
    # In so few runs, no value of some samples rounds otherwise, so the samples share what was seen.
    shared = np.broadcast_to(np.sqrt(np.square(np.atleast_1d(rounding)).mean(0)), rounding.shape)
    return replace(pair, jitter=jitter, noise=shared if pair.noise is None else np.maximum(shared, pair.noise))
