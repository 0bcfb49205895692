"""Whether the two sides agree at one probe."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from porter.declare.tolerance import TOLERANCE, is_stated
from porter.support.arrays import Array
from porter.verdict.measure import fits_16_bits, output_error, relative_error, why_unmeasurable
from porter.verdict.slices import NOISE_MULTIPLE, Slice, worst_slice

# Noise that excuses a larger error would excuse a fault as well.
_MOST_EXCUSED = 1e-3
#: What two right computations in 16 bits may differ by.
ROUNDING_16_BITS = 5e-2
IN_16_BITS = "It computes in 16 bits, whose rounding is as large as a fault. Compare the models in float32."


@dataclass(frozen=True)
class Pair:
    """One probe's values on both sides, in one layout. None is a value that a side did not give."""

    name: str
    source: str
    target: str
    expected: Array | None
    actual: Array | None
    output: bool = False
    #: It only locates a difference that others decide on.
    advisory: bool = False
    #: How far each value moves when the inputs and weights move by one unit in the last place.
    noise: Array | None = None
    #: The relative rounding that the source is known to have, though no nudge shows it.
    rounding: float = 0.0

    @property
    def key(self) -> tuple[str, str]:
        return self.name, self.source

    @cached_property
    def error(self) -> float:
        if self.expected is None or self.actual is None:
            return math.inf
        return (output_error if self.output else relative_error)(self.expected, self.actual)

    @cached_property
    def worst_slice(self) -> Slice:
        assert self.expected is not None and self.actual is not None
        return worst_slice(self.expected, self.actual, self.noise, self.rounding)


@dataclass(frozen=True)
class Judgement:
    passed: bool
    note: str = ""
    #: The error over the noise, where that was measured.
    ratio: float | None = None
    #: It may be a fault, and it may be rounding.
    is_inconclusive: bool = False
    #: Measuring the noise, or measuring it again, may yet excuse it.
    may_be_noise: bool = False


def judge(pair: Pair, tolerance: float) -> Judgement:
    expected, actual = pair.expected, pair.actual
    if expected is None or actual is None:
        return Judgement(False, f"the {'source' if expected is None else 'target'} has no such value")
    if not math.isfinite(pair.error):
        return Judgement(False, why_unmeasurable(expected, actual))
    # The class 46,195 is not nearly the class 46,194. Only a tolerance that the user raised says otherwise.
    if pair.error and tolerance <= TOLERANCE and expected.dtype.kind in "biu" and actual.dtype.kind in "biu":
        return Judgement(False, f"{int((expected != actual).sum()):,} of its {actual.size:,} integers differ")
    if is_stated(tolerance) or pair.advisory or (not pair.output and pair.error <= tolerance):
        return Judgement(pair.error <= tolerance)
    if np.array_equal(expected, actual):
        return Judgement(True)
    return _against_noise(pair, expected, actual)


def _against_noise(pair: Pair, expected: Array, actual: Array) -> Judgement:
    ratio = pair.worst_slice.ratio if pair.output else _whole_ratio(pair, expected, actual)
    if not ratio:
        return Judgement(True)
    narrow = [fits_16_bits(values) for values in (expected, actual)]
    if all(narrow) and pair.error <= ROUNDING_16_BITS:
        return Judgement(False, f"{pair.target} is off by {pair.error:.1e}. {IN_16_BITS}", is_inconclusive=True)
    measured = ratio if math.isfinite(ratio) else None
    if ratio > NOISE_MULTIPLE or any(narrow):
        note = str(pair.worst_slice) if pair.output and pair.error <= TOLERANCE else ""
        return Judgement(False, note, measured, may_be_noise=not any(narrow))
    if pair.error > _MOST_EXCUSED:
        note = (
            f"{pair.target} is off by {pair.error:.1e}, but rounding alone moves it as far, so a fault would not show. "
            "Compare the models in float64, on other inputs, or a part at a time."
        )
        return Judgement(False, note, measured, is_inconclusive=True)
    return Judgement(True, ratio=measured)


def _whole_ratio(pair: Pair, expected: Array, actual: Array) -> float:
    if pair.noise is None or not pair.noise.any():
        return math.inf
    finite = np.isfinite(expected)
    return float(np.linalg.norm(expected[finite] - actual[finite]) / np.linalg.norm(pair.noise))


def outputs_agree(expected: Array, actual: Array) -> bool:
    """For two runs in one library, whose noise is not measured."""
    pair = Pair("output", "", "", expected, actual, output=True, noise=np.zeros(expected.shape))
    return judge(pair, TOLERANCE).passed
