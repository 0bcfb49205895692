"""How a lossy model rounds, and the same model with its rounding taken out."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from enum import Enum
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from porter.formats import dtypes
from porter.running.calling import NotSupported
from porter.running.trace import Call, Trace
from porter.support.arrays import Array, Inputs
from porter.support.errors import unknown

if TYPE_CHECKING:
    from porter.running.runner import Runner

FLOAT16_MAX = 65504.0
# Converters to float16 raise anything smaller than this to the smallest value that they keep.
_FLOAT16_FLOOR = 2.4e-7
_SAMPLE = 4096
_MOST_CLIPPED = 0.01
# Fewer distinct fractions than this may fit 16 bits by chance, as 0.5 and 0.25 do.
_FEWEST_TELLING = 8
# Block-wise schemes share one scale among at least this many weights, which span at least this many steps.
_BLOCK, _FEWEST_STEPS = 32, 7


class Precision(Enum):
    """The ways in which a model can be meant to be lossy, from the finest to the coarsest."""

    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    QUANTIZED = "quantized"

    @classmethod
    def named(cls, name: str) -> "Precision":
        known = {precision.value: precision for precision in cls}
        if name not in known:
            raise unknown("precision", name, known)
        return known[name]

    def is_coarser_than(self, other: "Precision") -> bool:
        return list(Precision).index(self) > list(Precision).index(other)

    @property
    def rounding_in_words(self) -> str:
        return "quantization" if self is Precision.QUANTIZED else f"{self.value} rounding"

    def rounded(self, values: Array) -> Array:
        """The values as this precision would hold them, with no overflow. Many 8-bit kernels use only 7 bits."""
        if values.dtype.kind != "f" or not values.size:
            return values
        with np.errstate(all="ignore"):
            if self is Precision.QUANTIZED:
                step = (max(values.max(), 0) - min(values.min(), 0)) / 127
                narrow = np.rint(values / step) * step
            else:
                narrow = values.astype(dtypes.named(self.value)).astype(values.dtype)
        return np.where(np.isfinite(narrow), narrow, values)


def coarsest(precisions: Iterable[Precision | None]) -> Precision | None:
    return max(filter(None, precisions), key=list(Precision).index, default=None)


def sixteen_bits_of(values: Array) -> Precision | None:
    """The 16-bit type that the values were rounded to, if they have enough fractions to show that."""
    if values.dtype.kind != "f":
        return None
    sample = np.asarray(values.flat[:: 1 + values.size // _SAMPLE], np.float32)
    with np.errstate(all="ignore"):
        fractions = sample[np.isfinite(sample) & (4 * sample != np.rint(4 * sample))]
    if np.unique(fractions).size < _FEWEST_TELLING:
        return None
    fitting = (Precision.BFLOAT16, Precision.FLOAT16)
    return next((precision for precision in fitting if np.array_equal(precision.rounded(fractions), fractions)), None)


@dataclass(frozen=True)
class RoundedWeight:
    """A stored tensor, as the real numbers that it stands for."""

    name: str
    #: The model's name for the layer that reads it.
    at: str
    values: Array
    #: How far apart the values are that it could have held. It broadcasts against `values`.
    steps: Array
    #: For integers, 1 or -1 where a value is at an end of its grid, and so may have been clipped.
    ends: Array | None = None

    @classmethod
    def of_floats(cls, name: str, at: str, values: Array, dtype: str) -> "RoundedWeight":
        """A step is two units in the last place, so that a converter which cuts the last bits off counts too."""
        limits = dtypes.limits(dtypes.named(dtype))
        floor = _FLOAT16_FLOOR if dtype == "float16" else float(limits.smallest_subnormal)
        values = np.asarray(values, np.float32)
        return cls(name, at, values, np.nan_to_num(np.abs(values), posinf=0) * (2 * float(limits.eps)) + floor)

    @classmethod
    def of_levels(cls, name: str, at: str, levels: Array, scale: Array, zero: Array) -> "RoundedWeight":
        """`scale` and `zero` broadcast against the `levels`."""
        if dtypes.is_float(levels.dtype):
            unscaled = cls.of_floats(name, at, levels, levels.dtype.name)
            return cls(name, at, np.asarray(unscaled.values * scale, np.float32), unscaled.steps * np.abs(scale))
        is_narrow, levels = levels.itemsize == 1, levels.astype(np.int32)
        values = np.asarray((levels - zero.astype(np.int32)).astype(np.float32) * scale, np.float32)
        ends = None
        if is_narrow and levels.size and np.ptp(levels) >= _FEWEST_STEPS:
            ends = ((levels == levels.max()).astype(np.int8) - (levels == levels.min())) * np.sign(scale).astype("i1")
        # The steps of 32-bit integers can be finer than float32's own.
        floor = 0 if is_narrow else 4e-6 * np.abs(values).max(initial=0)
        return cls(name, at, values, np.maximum(np.abs(scale), floor).astype(np.float32), ends)

    @classmethod
    def of_grid(cls, name: str, at: str, values: Array) -> "RoundedWeight":
        """For floats that may have been quantized before they were stored. Their smallest gaps show the steps."""
        rows = values.reshape(len(values), -1)
        steps = np.maximum(_smallest_gaps(rows), _smallest_gaps(rows.T).T)
        return cls(name, at, values, steps.reshape(values.shape))

    def steps_from(self, original: Array) -> Array:
        """How many steps each value lies from this supposed original. One that was mildly clipped counts as 0."""
        with np.errstate(all="ignore"):
            gaps = np.where(original == self.values, 0, original - self.values)
            steps = np.where(gaps == 0, 0, np.abs(gaps) / self.steps)
            if self.ends is None:
                return steps
            clipped = (gaps * self.ends > 0) & (steps > 0.5)
            # A quantizer clips a few outliers, or as much as it gains by finer steps.
            is_mild = clipped.mean() <= _MOST_CLIPPED or np.square(steps[clipped]).sum() <= steps.size / 3
            return np.where(clipped & is_mild, 0, steps)


def _smallest_gaps(rows: Array) -> Array:
    blocks = rows.reshape(-1, _BLOCK) if rows.shape[1] % _BLOCK == 0 else rows
    gaps = np.diff(np.sort(blocks))
    smallest = np.where(gaps > 0, gaps, np.inf).min(1, initial=np.inf)
    steps = np.minimum(smallest, np.ptp(blocks, axis=1) / _FEWEST_STEPS)
    return np.repeat(steps, blocks.shape[1]).reshape(rows.shape)


class ValueRange(NamedTuple):
    """The values that a model can store for one layer's output."""

    low: float
    high: float
    #: 0 for a float type, which overflows where integers saturate.
    step: float = 0.0

    @classmethod
    def of_integers(cls, dtype: np.dtype[np.generic], scale: Array, zero: Array) -> "ValueRange":
        limits = dtypes.limits(dtype)
        low, high = ((float(end) - zero.astype(np.float64)) * scale for end in (limits.min, limits.max))
        return cls(float(np.min(low)), float(np.max(high)), float(np.max(scale)))

    @property
    def implied_clamp(self) -> tuple[float, float]:
        """The bounds of the ReLU that it may stand for. No calibration ends at exactly 6 without a ReLU6."""
        if self.low != 0:
            return -math.inf, math.inf
        return 0, 6 if math.isclose(self.high, 6, rel_tol=1e-5) else math.inf


class Expansion:
    """A lossy model in float32: with its weights as real numbers, and with no rounding or clipping of activations."""

    #: The coarsest precision that the model uses.
    precision: Precision
    #: Whether its tensors have such types. Otherwise they are float32, and only their values or the user say so.
    is_evident = True
    #: By the names of the expanded model's calls.
    ranges: Mapping[str, ValueRange] = MappingProxyType({})
    #: The operators whose rounding is still there.
    unexpanded: Sequence[str] = ()

    def weights(self) -> Iterator[RoundedWeight]:
        """The rounded tensors as they are stored, one at a time."""
        raise NotImplementedError

    def put(self, name: str, values: Array) -> None:
        """From now on, use these float32 values in place of a rounded tensor."""
        raise NotImplementedError

    def clip(self, name: str, low: float, high: float) -> None:
        """From now on, clip the output that has this range. Infinite bounds undo that."""
        raise NotImplementedError

    def applied(self) -> AbstractContextManager[None]:
        """Within this context, the runner that made the expansion runs it in place of the model."""
        raise NotImplementedError

    def rounded_outputs(self, inputs: Inputs, expanded: Trace) -> dict[Call, Array]:
        """What the model itself gives for an expanded run's calls, as real numbers. Call this outside `applied`."""
        raise NotImplementedError


def by_same_calls(expanded: Trace, rounded: Trace) -> dict[Call, Array]:
    """Pair the calls of two runs by their names, their kinds of operation and their order."""

    def key(call: Call) -> tuple[str, str]:
        return call.name, "" if call.is_layer else call.label

    outputs: dict[tuple[str, str], list[Array]] = {}
    for call in reversed(rounded.calls):
        if call.kind != "output":
            outputs.setdefault(key(call), []).append(call.outputs[0])
    return {call: outputs[key(call)].pop() for call in expanded.calls if outputs.get(key(call))}


class AssignedExpansion(Expansion):
    """For a lossy model of any framework that can widen it and assign its weights."""

    def __init__(self, runner: "Runner", precision: Precision) -> None:
        self.precision = precision
        self._runner = runner
        self._exact: dict[str, Array] = {}

    @classmethod
    def of(cls, runner: "Runner", stated: Precision | None) -> "AssignedExpansion | None":
        weights = runner.weights()
        if any(values.ndim > 1 and values.itemsize == 1 for values in weights.values()):
            raise NotSupported(f"porter cannot expand the quantized weights of a {runner.conventions.name} model")
        if next(runner.quantized_weights(), None):
            return cls(runner, Precision.QUANTIZED)
        precision = coarsest(map(sixteen_bits_of, weights.values())) or stated
        if precision is None or precision is Precision.QUANTIZED:
            return None
        expansion = cls(runner, precision)
        expansion.is_evident = any("16" in variable.dtype for variable in runner.variables().values())
        return expansion

    def weights(self) -> Iterator[RoundedWeight]:
        # They are not listed earlier, since only a run shows which tensors stack several layers.
        floats = {name: values for name, values in self._runner.weights().items() if values.dtype.kind == "f"}
        is_quantized = self.precision is Precision.QUANTIZED
        narrow = coarsest(map(sixteen_bits_of, floats.values())) if is_quantized else self.precision
        for name, values in floats.items():
            if narrow and np.array_equal(narrow.rounded(values), values):
                yield RoundedWeight.of_floats(name, name.rpartition("/")[0] or name, values, narrow.value)
        for name, values, steps in self._runner.quantized_weights():
            yield RoundedWeight(name, name.rpartition(".")[0], values, steps)

    def put(self, name: str, values: Array) -> None:
        self._exact[name] = values

    @contextmanager
    def applied(self) -> Iterator[None]:
        with self._runner.dequantized(), self._runner.widened(32):
            before = self._runner.weights_named(list(self._exact))
            try:
                self._runner.assign(self._exact)
                yield
            finally:
                self._runner.assign(before)

    def rounded_outputs(self, inputs: Inputs, expanded: Trace) -> dict[Call, Array]:
        return by_same_calls(expanded, self._runner.trace(inputs))
