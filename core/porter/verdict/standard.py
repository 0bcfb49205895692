"""What "agree" means in one proof. Every threshold that can decide a verdict is a field of `Standard`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from porter.running.rounding import Precision
from porter.support.arrays import Array
from porter.support.errors import PorterError
from porter.verdict.measure import error_by_rows, fits_16_bits, why_unmeasurable
from porter.verdict.pair import Failure, Judgement, Pair
from porter.verdict.slices import worst_slice

IN_16_BITS = "It computes in 16 bits, whose rounding is as large as a fault. Compare the models in float32."
_LAST_PLACE = float(np.finfo(np.float32).eps)


@dataclass(frozen=True)
class Standard:
    """The thresholds of a proof. Errors are relative L2 errors unless a field says otherwise.

    `benchmarks/thresholds.py` measures them on small untrained models, and prints the figures that are quoted here.
    """

    #: What the JSON report calls it.
    name: ClassVar[str]

    #: The largest error of a whole tensor: of an inner layer, of a weight, and under a stated tolerance, of an output.
    #: Measured: right ports reach 3.6e-6, and a wrong epsilon at least 1.4e-3. A tanh GELU can be as small as 2.7e-5,
    #: which is why outputs are judged against their noise by default.
    tolerance: float = 1e-4
    #: Two arrays that are this close hold the same values, whatever tolerance the user states.
    #: Measured: another batch size moves an output by up to 1.8e-6, and another sample by at least 4.6e-2.
    same_values: float = 1e-4

    #: A slice of an output with an error this small agrees, whatever its noise.
    #: Measured: shallow right ports reach 2.7e-6, and the subtlest fault 5.0e-5. A deep port's 1.2e-5 needs its noise.
    negligible: float = 3e-6
    #: The absolute error with which runtimes approximate a sigmoid, however small the result.
    #: Measured against float64: onnxruntime is off by up to 1.7e-7, and TensorFlow by 1.4e-7.
    sigmoid_error: float = 2e-7
    #: The absolute error with which runtimes approximate other functions, such as GELU.
    #: Measured against float64: onnxruntime's GELU is off by up to 4.5e-7, and the tanh GELU by 4.7e-4.
    function_error: float = 1e-6
    #: The largest error that is put down to the rounding of a long sum.
    #: This is a policy: more would excuse the subtlest fault, a scale that is off by 5e-5. Measured in TensorFlow:
    #: 50,176 random terms round by 3.3e-6 and 3,136 equal ones by 2.0e-5, but 12,544 equal ones by 7.5e-5.
    most_sum_rounding: float = 5e-5
    #: The error that each of many equal terms adds to a sum, since they all round the same way.
    #: Measured: TensorFlow's mean or average pool drifts by up to 7.3e-9 a term, and this allows 7.5e-9.
    drift_per_term: float = _LAST_PLACE / 16

    #: The error that each position of a long derived input adds, since a rotary angle rounds in proportion to its size.
    #: Measured: frequencies that round otherwise add up to 4.4e-7 a position, so such a port needs its noise too. A
    #: window that is one key short adds at least 3.3e-5.
    drift_per_position: float = _LAST_PLACE / 2

    #: A slice agrees if its error is at most this many times its noise.
    #: Measured: right ports reach 3.7, or 12.0 if negligible errors count too, and the subtlest fault 136.
    noise_multiple: float = 12
    #: A slice of few values can have almost no noise by chance, so noise has a floor: this quantile of the output's.
    #: Measured: it lowers the ratio of right ports from 19.2 to 12.0, and leaves the subtlest fault's at 136.
    noise_floor_quantile: float = 0.15
    #: That floor raises a slice's own noise by at most this factor.
    #: Measured: one value's noise falls up to 12.0 times below the floor. A fault in a small channel has a ratio of 23
    #: with this limit, and would pass at 10.6 without it.
    most_noise_raised: float = 20
    #: The target's noise counts up to this many times the source's. A less stable target has a fault of its own.
    #: Measured: right ports reach 2.1, and a target that computes x as 1001x - 1000x has 8.6 to 43.
    most_relative_noise: float = 10
    #: An error of this many times the noise fails at once, with no further runs to measure the noise.
    #: Measured after one run: right ports reach 264, and a flipped kernel at least 984,167.
    hopeless_ratio: float = 3000
    #: Noise that excuses a larger error would excuse a fault as well, so the proof is then inconclusive.
    #: This is a policy. Measured: a wrong epsilon is at least 1.4e-3, but a tanh GELU at most 2.0e-4, so noise just
    #: below this limit can still hide a subtle fault.
    most_excused: float = 1e-3
    #: A source whose outputs jitter by more than this, under small steps of its input, is ill-conditioned there.
    #: Measured: a deep model jitters by up to 3.2e-6, and a norm whose input is 100 ± 0.03 by at least 3.1e-5.
    ill_conditioned: float = 1e-5
    #: Four runs can miss most of its rounding, so an error up to this many times its jitter is inconclusive.
    #: Measured on that norm: right ports reach 7.2, and a wrong epsilon at least 769.
    jitter_multiple: float = 50
    #: Two right computations in 16 bits can differ by this much.
    #: Measured against float32: float16 reaches 1.4e-2. bfloat16 reaches 1.0e-2 in shallow models, and 5.1e-2, just
    #: over this limit, in a deep one.
    rounding_16_bits: float = 5e-2

    #: Run as it is, a 16-bit target may lose this many times what a 16-bit source does.
    #: Measured: eager and fused attention in bfloat16 lose within a factor of 1.2 of each other.
    most_relative_loss: float = 4
    #: Where the source has no 16-bit loss to go by, a target that loses more than this is broken.
    #: Measured: a small bfloat16 decoder loses up to 1.7e-2, and a deep stack of norms 5.1e-2.
    broken_in_16_bits: float = 0.2

    #: A stored weight is the rounding of one that lies within this many of its steps.
    #: Measured: rounding to the nearest step stays within 0.5, and a rounding to float16 before it adds up to 0.06.
    most_steps: float = 0.6
    #: A value that is this many steps off, among others that are in place, is wrong.
    #: Measured: two exchanged rows of a 4-bit table are off by at least 7.3 steps.
    gross_steps: float = 4
    #: Integers whose steps are so coarse that a whole matrix is off by more than this resolve nothing.
    #: Measured: 4-bit blocks are off by up to 0.098. One scale for a whole tensor with outliers can give 0.4.
    most_weight_error: float = 0.5
    #: The largest error of a row of a GGUF tensor, for types of 1 to 8 bits.
    #: Measured on SmolLM2: IQ2_XXS, which counts as 1 bit, reaches 0.84. Types of 2 to 6 bits reach 0.34, 0.21, 0.17,
    #: 0.095 and 0.032, and Q8_0 0.012. Two exchanged rows of its embedding are off by at least 0.84.
    most_row_errors: tuple[float, ...] = (0.95, 0.65, 0.42, 0.28, 0.15, 0.09, 0.04, 0.02)
    #: The rows of a quantized GGUF tensor are scaled if that explains more than this share of their error.
    #: Measured on SmolLM2: right tensors reach 0.08. A scale that is 6% low gives at least 0.39 from 4 bits on.
    most_scale_share: float = 0.25
    #: Rounding that could not be taken out may move the outputs this many times as far as a simulated one does.
    #: Measured: real rounding moves them up to 1.2 times as far.
    leeway_multiple: float = 3
    #: A range that clips an activation by more than this is tested for whether it causes the loss.
    #: Measured: calibrated ranges clip by up to 1.6e-2 on other inputs, and a third of that range by 0.3.
    most_saturation: float = 0.1
    #: A target that loses this much is no port, whatever its structure. Outputs that are all zeros have an error of 1.
    #: This is a policy. Measured: a small decoder loses up to 0.4 with 4-bit weights.
    broken: float = 0.7
    #: A step of a lossy dump agrees if its error is at most this many times its simulated rounding.
    #: Measured: right steps reach 1.0, and an attention scale that is 6% low at least 2.8.
    step_multiple: float = 1.6
    #: A step whose rounding could hide a larger error than this makes the proof inconclusive.
    #: This is a policy. Measured: a block in bfloat16 can hide up to 1.4e-2.
    most_hidden: float = 0.1

    #: A value that moves this far is unstable: under a nudge, or with the other samples of its batch.
    #: Measured: right ports move by up to 9.4e-6. One batch norm in training mode moves an output by 7.5e-4 to 1.7e-2
    #: on images of noise, so this limit misses it for 7 of 10 seeds.
    unstable: float = 1e-2
    #: A difference this large is no rounding, even where the outputs do not show it.
    #: Measured: the worst value of a right port is off by 2.0e-5, and that of a flipped kernel by at least 0.3.
    gross: float = 1e-2
    #: A term that is this much smaller than its sum can be wrong without the sum showing it.
    #: This follows from `tolerance`: such a term can be 10% off, and move its sum by only 1e-4.
    drowned: float = 1e-3

    #: The largest error of a gradient. One jumps where a ReLU changes sides, and a cut path is off by its whole size.
    #: Measured on a transformer block, which has no ReLU: right ports reach 5.5e-7, and a cut branch at least 0.5.
    gradient_tolerance: float = 1e-2
    #: A gradient that is zero but for rounding, like a key bias's, is measured against this share of the largest.
    #: Measured: a key bias's share reaches 5.1e-9, and the smallest true gradient's is 1.5e-2.
    gradient_floor: float = 1e-4
    #: An output that is this close to 1 or -1 is saturated, and its gradient is all rounding.
    #: Measured: the gradient of TensorFlow's tanh is off by up to 1.6e-4 at this distance, and by 2.7e-2 at 1e-5.
    saturated: float = 1e-3

    def judge(self, pair: Pair) -> Judgement:
        if self not in pair.judgements:
            pair.judgements[self] = self._judge(pair)
        return pair.judgements[self]

    def refutes(self, pair: Pair) -> bool:
        """Whether the pair shows that the models differ."""
        return not pair.advisory and self.judge(pair).failure not in (None, Failure.INCONCLUSIVE)

    def agree(self, pairs: Sequence[Pair]) -> bool:
        """Whether none of the pairs shows that the models differ."""
        return not any(map(self.refutes, pairs))

    def _judge(self, pair: Pair) -> Judgement:
        expected, actual = pair.expected, pair.actual
        if pair.known_error is not None:
            return self._judge_whole(pair)
        if expected is None or actual is None:
            return Judgement(Failure.MISSING, f"the {'source' if expected is None else 'target'} has no such value")
        if not math.isfinite(pair.error):
            is_finite = np.isfinite(expected).all() and np.isfinite(actual).all()
            failure = Failure.DIFFERENT if is_finite or expected.shape != actual.shape else Failure.NON_FINITE
            return Judgement(failure, why_unmeasurable(expected, actual))
        # The class 46,195 is not nearly the class 46,194. Only a tolerance that the user raised says otherwise.
        are_integers = expected.dtype.kind in "biu" and actual.dtype.kind in "biu"
        if pair.error and are_integers and self.tolerance <= self.same_values:
            count = int((expected != actual).sum())
            return Judgement(Failure.DIFFERENT, f"{count:,} of its {actual.size:,} integers differ")
        return self._judge_numbers(pair, expected, actual)

    def _judge_numbers(self, pair: Pair, expected: Array, actual: Array) -> Judgement:
        """Judge two arrays of one shape whose error is finite."""
        raise NotImplementedError

    def _judge_whole(self, pair: Pair) -> Judgement:
        return Judgement(None if pair.error <= self.tolerance else Failure.DIFFERENT)

    def rounding_of_sum(self, terms: int, *, are_equal: bool) -> float:
        """The relative rounding of a float32 sum whose terms are added one after the other."""
        drift = terms * self.drift_per_term if are_equal else 0
        return min(max(math.sqrt(terms) * _LAST_PLACE, drift), self.most_sum_rounding)

    def rounding_of_derived(self, usual_noise: float, positions: int) -> float:
        """The error of a derived input that an earlier batch's relative noise, or its length, explains already."""
        by_noise = min(usual_noise * self.noise_multiple / 3, self.most_sum_rounding)
        return min(max(by_noise, positions * self.drift_per_position), self.most_excused)

    def limit_in_16_bits(self, loss_of_source: float | None) -> float:
        """How far a target may move from its own widened outputs when it runs in 16 bits."""
        if loss_of_source is None:
            return max(self.broken_in_16_bits, self.tolerance)
        return max(self.rounding_16_bits, self.most_relative_loss * loss_of_source, self.tolerance)

    def could_be_16_bit_rounding(self, outputs: Sequence[Pair]) -> bool:
        """Whether outputs that fail may differ only because one side still computes in 16 bits."""
        return False

    def hidden_errors(self, output: Pair) -> list[str]:
        """Notes on the errors of an output that this standard passes without looking at them."""
        return []

    def noise_seeds(self) -> Sequence[int]:
        """The nudges with which the target's noise is first measured. Empty if the standard needs no noise."""
        return ()

    def limit_at(self, pair: Pair) -> float:
        """The largest error that would pass at this pair."""
        return self.tolerance

    def limit_in_words(self) -> str:
        raise NotImplementedError

    def rule_in_words(self) -> str:
        return self.limit_in_words()


@dataclass(frozen=True)
class WithinNoise(Standard):
    """Each sample, position and channel of an output must agree as closely as float32 rounding allows."""

    name = "noise"

    def _judge_numbers(self, pair: Pair, expected: Array, actual: Array) -> Judgement:
        if pair.advisory or (not pair.output and pair.error <= self.tolerance):
            return self._judge_whole(pair)
        if np.array_equal(expected, actual):
            return Judgement()
        worst = worst_slice(expected, actual, pair.noise, pair.rounding, self, pair.kernel_gap) if pair.output else None
        ratio = worst.ratio if worst else _error_over_noise(expected, actual, pair.noise)
        if not ratio:
            return Judgement()
        narrow = [fits_16_bits(values) for values in (expected, actual)]
        if all(narrow) and pair.error <= self.rounding_16_bits:
            return Judgement(Failure.INCONCLUSIVE, f"{pair.target} is off by {pair.error:.1e}. {IN_16_BITS}")
        measured = ratio if math.isfinite(ratio) else None
        is_ill_conditioned = pair.jitter > self.ill_conditioned and pair.error <= self.jitter_multiple * pair.jitter
        if (ratio > self.noise_multiple and not is_ill_conditioned) or any(narrow):
            note = str(worst) if worst and pair.error <= self.tolerance else ""
            return Judgement(Failure.DIFFERENT if any(narrow) else Failure.ABOVE_NOISE, note, measured)
        if pair.error > self.most_excused or ratio > self.noise_multiple:
            note = (
                f"{pair.target} is off by {pair.error:.1e}, but rounding alone moves it as far, so a fault would not "
                "show. Compare the models on other inputs, or a part at a time."
            )
            return Judgement(Failure.INCONCLUSIVE, note, measured)
        return Judgement(ratio=measured)

    def could_be_16_bit_rounding(self, outputs: Sequence[Pair]) -> bool:
        if any(pair.error > self.rounding_16_bits for pair in outputs):
            return False
        sides = [values for pair in outputs for values in (pair.expected, pair.actual)]
        return any(values is not None and fits_16_bits(values) for values in sides)

    def noise_seeds(self) -> Sequence[int]:
        return 1, 2

    def limit_in_words(self) -> str:
        return "float32 rounding"

    def limit_at(self, pair: Pair) -> float:
        judgement = self.judge(pair)
        if judgement.ratio and math.isfinite(pair.error):
            return min(pair.error * self.noise_multiple / judgement.ratio, self.most_excused)
        if pair.advisory or not pair.output:
            return self.tolerance
        return max(self.negligible, pair.rounding, pair.error if judgement.passed else 0)

    def rule_in_words(self) -> str:
        outputs = f"{self.negligible:g} or {self.noise_multiple:g} times its float32 noise for each slice of an output"
        return f"{outputs}, and {self.tolerance:g} for an inner layer"


@dataclass(frozen=True)
class WithinTolerance(Standard):
    """Each whole tensor must be within a relative L2 error that the user or a plugin stated."""

    name = "tolerance"

    def _judge_numbers(self, pair: Pair, expected: Array, actual: Array) -> Judgement:
        return self._judge_whole(pair)

    def hidden_errors(self, output: Pair) -> list[str]:
        """A score beside boxes in pixels can be far off, and yet leave the whole tensor within the tolerance."""
        expected, actual = output.expected, output.actual
        if expected is None or actual is None or actual.dtype.kind != "f" or expected.ndim < 2:
            return []
        for axis in sorted({1, expected.ndim - 1}):
            others = tuple(other for other in range(expected.ndim) if other != axis)
            gaps, sizes = np.abs(expected - actual).max(others), np.abs(expected).max(others)
            off = np.flatnonzero(gaps > np.maximum(100 * self.tolerance * sizes, self.most_excused))
            if off.size:
                return [
                    f"Check {output.target}: at index {off[0]} of axis {axis} it is off by up to {gaps[off[0]]:.2g}, "
                    "which its larger values hide from the tolerance."
                ]
        return []

    def limit_in_words(self) -> str:
        return f"the tolerance of {self.tolerance:g}"


@dataclass(frozen=True)
class WithinRounding(Standard):
    """Each step must agree as closely as its own rounding allows. A pair's noise is that rounding, simulated."""

    name = "rounding"
    precision: Precision = Precision.BFLOAT16

    def _noise_of(self, pair: Pair) -> Array:
        """A step whose simulation happens to be exact may still round its result."""
        assert pair.expected is not None and pair.noise is not None
        unit = 2.0**-11 if self.precision is Precision.FLOAT16 else 2.0**-8
        return np.asarray(np.maximum(pair.noise, np.nan_to_num(np.abs(pair.expected), posinf=0) * (unit / 8)))

    def _multiple_for(self, values: Array) -> float:
        """Two roundings of a few values can differ widely in size."""
        return self.step_multiple * (1 + 3 / math.sqrt(values.size))

    def largest_hidden_error(self, pair: Pair) -> float:
        assert pair.expected is not None
        return self._multiple_for(pair.expected) * error_by_rows(pair.expected, self._noise_of(pair))

    def _judge_numbers(self, pair: Pair, expected: Array, actual: Array) -> Judgement:
        if pair.noise is None or pair.error <= self.negligible:
            return self._judge_whole(pair)
        noise = self._noise_of(pair)
        with np.errstate(invalid="ignore"):
            ratio = error_by_rows(expected, actual - expected) / max(error_by_rows(expected, noise), self.negligible)
        if ratio > self._multiple_for(expected):
            times = f"{ratio:,.0f}" if ratio > 10 else f"{ratio:.1f}"
            note = f"its step is off by {pair.error:.1e}, {times} times as far as rounding moves it"
            return Judgement(Failure.DIFFERENT, note, ratio)
        # The logarithms of probabilities would show only that small ones are flushed to zero.
        worst = worst_slice(-expected, -actual, noise, 0, self)
        if worst.ratio > self.noise_multiple:
            return Judgement(Failure.DIFFERENT, str(worst), worst.ratio)
        return Judgement(ratio=ratio)

    def limit_in_words(self) -> str:
        return f"their step's {self.precision.rounding_in_words}"

    def limit_at(self, pair: Pair) -> float:
        if pair.noise is None or pair.expected is None:
            return self.tolerance
        ratio = self.judge(pair).ratio
        is_by_ratio = ratio and math.isfinite(pair.error) and self.judge(pair).passed
        return (
            pair.error * self._multiple_for(pair.expected) / ratio
            if ratio and is_by_ratio
            else self.largest_hidden_error(pair)
        )

    def rule_in_words(self) -> str:
        return f"{self.step_multiple:g} times what {self.precision.rounding_in_words} does to that step alone"


def standard_for(tolerance: float | None, default: float | None = None) -> Standard:
    """The standard for the user's tolerance, or else for a plugin's `default`. With neither, the noise decides."""
    stated = default if tolerance is None else tolerance
    if stated is None:
        return WithinNoise()
    if not 0 <= stated < math.inf:
        raise PorterError(f"the tolerance must be a number of at least 0, such as 1e-4, not {stated}.")
    return WithinTolerance(stated)


def _error_over_noise(expected: Array, actual: Array, noise: Array | None) -> float:
    if noise is None or not noise.any():
        return math.inf
    finite = np.isfinite(expected)
    return float(np.linalg.norm(expected[finite] - actual[finite]) / np.linalg.norm(noise))
