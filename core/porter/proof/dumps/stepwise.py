"""Judge a lossy dump step by step. Each step of the model gets the dump's own input for it, so errors do not add up."""

import collections
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from porter.proof.dumps.pairing import DumpPairing, Located
from porter.proof.dumps.replay import Point, has_matrix, points_of, redone
from porter.running.rounding import Precision
from porter.running.trace import Call
from porter.support.arrays import Array
from porter.verdict.measure import error_by_rows, relative_error
from porter.verdict.pair import Pair
from porter.verdict.standard import WithinRounding

# An array was really used by the runtime if starting from it shrinks the next array's error by this factor.
_HELPS = 0.9
_FEWEST_LEVELS = 7


@dataclass(frozen=True)
class ReplayedStep:
    located: Located
    #: What the model's step gives for the dump's input, beside the dump's array, with the step's rounding as noise.
    pair: Pair

    @property
    def error(self) -> float:
        assert self.pair.expected is not None and self.pair.actual is not None
        return error_by_rows(self.pair.expected, self.pair.actual - self.pair.expected)


def _rounded_outputs(call: Call, inputs: Sequence[Array], precision: Precision) -> list[Array]:
    """A 16-bit runtime may round after any operation. A quantized one rounds around its matrix products."""
    if precision is Precision.QUANTIZED:
        if not has_matrix(call):
            return redone(call, inputs)
        inputs = [precision.rounded(values) for values in inputs]

    def rounded_constant(values: Array) -> Array:
        return precision.rounded(values) if precision is not Precision.QUANTIZED or values.ndim > 1 else values

    return [precision.rounded(values) for values in redone(call, inputs, rounded_constant)]


def _replayed(
    pairing: DumpPairing, located: Sequence[Located], precision: Precision, unused: Collection[Located] = ()
) -> dict[Located, ReplayedStep]:
    """Run the model twice side by side, once with rounding. Both go on from each array of the dump but the `unused`."""
    flow, at, steps = pairing.flow, collections.defaultdict(list), {}
    for found in located:
        at[found.point].append(found)
    inputs = [call for call in pairing.model.calls if call.kind == "input"]
    calls = flow.steps(at)
    readers = collections.Counter(point for call in calls for point in flow.operands(call))
    exact: dict[Point, Array] = {}
    rounded: dict[Point, Array] = {}
    for call in [*inputs, *calls]:
        if call.kind == "input":
            results = [(values, precision.rounded(values)) for values in call.outputs]
        else:
            plain = redone(call, flow.inputs_from(call, exact.__getitem__))
            results = list(
                zip(plain, _rounded_outputs(call, flow.inputs_from(call, rounded.__getitem__), precision), strict=True)
            )
        for point, (values, with_rounding) in zip(points_of(call), results, strict=True):
            # Both runs make the same choices, such as of experts, since another choice is no rounding.
            exact[point], rounded[point] = values, with_rounding if values.dtype.kind == "f" else values
            for found in at.get(point, ()):
                steps[found] = _step(found, values, with_rounding, precision)
                if found not in unused and values.shape == found.point.values.shape:
                    exact[point] = rounded[point] = np.asarray(steps[found].pair.actual, values.dtype)
        readers.subtract(flow.operands(call))
        for operand in filter(None, [*flow.operands(call), *points_of(call)]):
            if not readers[operand]:
                exact.pop(operand, None)
                rounded.pop(operand, None)
    return steps


def _step(located: Located, exact: Array, rounded: Array, precision: Precision) -> ReplayedStep:
    dumped, noise = located.read(), np.zeros(exact.shape, np.float32)
    if exact.dtype.kind == "f" and rounded.shape == exact.shape:
        with np.errstate(all="ignore"):
            noise = np.nan_to_num(np.abs(precision.rounded(rounded) - exact), posinf=0)
        levels = np.unique(dumped) if precision is Precision.QUANTIZED else ()
        # A range that was calibrated on other inputs has wider steps than this one needs, and the array shows them.
        if len(levels) > _FEWEST_LEVELS:
            noise = np.hypot(noise, np.diff(levels).min() / math.sqrt(12))
    name = located.name
    pair = Pair(name, str(located.point), name, exact, dumped, output=located.is_output, noise=noise)
    return ReplayedStep(located, pair)


def judged_steps(pairing: DumpPairing, standard: WithinRounding) -> list[ReplayedStep]:
    """Arrays that only resemble the model's values, such as scores less their maximum, are left out."""

    def passes(step: ReplayedStep) -> bool:
        return standard.judge(step.pair).passed

    located = pairing.located
    steps = _replayed(pairing, located, standard.precision)
    failing = [found for found in located if not found.is_output and not passes(steps[found])]
    if not failing:
        return [steps[found] for found in located]
    without, following = _replayed(pairing, located, standard.precision, set(failing)), pairing.next_after(located)

    def is_stray(found: Located) -> bool:
        if passes(without[found]):
            return False  # it only failed because it started from a stray
        if not _can_be_compared(steps[found]):
            return all(passes(without[later]) for later in following[found])
        after = [later for later in following[found] if _can_be_compared(steps[later], without[later])]
        if any(steps[later].error < _HELPS * without[later].error for later in after):
            return False
        # If the next arrays fail with it and without it, it is as likely to be the fault as they are.
        return all(passes(without[later]) or without[later].error < _HELPS * steps[later].error for later in after)

    strays = set(filter(is_stray, failing))
    if strays:
        located = [found for found in located if found not in strays]
        steps = _replayed(pairing, located, standard.precision)
    return [steps[found] for found in located]


def _can_be_compared(*steps: ReplayedStep) -> bool:
    return all(np.isfinite(step.pair.error) for step in steps)


def is_faithful(pairing: DumpPairing, calls: Sequence[Call], tolerance: float) -> bool:
    """Whether these operations, computed again from their recorded inputs, give what they gave."""
    for call in calls:
        again = redone(call, [values.copy() for values in call.inputs])
        for recorded, values in zip(call.outputs, again, strict=True):
            if not np.array_equal(recorded, values, equal_nan=True) and relative_error(recorded, values) > tolerance:
                return False
    return True
