"""The ranges in which a lossy model stores its activations: which stand for a clamp, and which are too small."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from porter.proof.dumps.replay import Point, points_of, redone
from porter.proof.locating import ValueIndex
from porter.running.calling import CANNOT_RUN
from porter.running.rounding import ValueRange
from porter.running.trace import Call, Trace
from porter.support.arrays import Array
from porter.verdict.measure import relative_error

_SURE = 0.8
_HUGE = 1e4
_FEW_STEPS = 3


class Bounds(NamedTuple):
    low: float = -math.inf
    high: float = math.inf


class Excess(NamedTuple):
    """The values of one call that lie outside its range."""

    call: Call
    range: ValueRange
    share: float
    #: The relative L2 error of clipping them.
    error: float
    largest: float


def _bounds_of(point: Point, consumers: Mapping[Call, list[Call]]) -> Bounds:
    """Find what an operation clips to, by giving it huge inputs. A clamp may be a lower and an upper one in a row."""
    call, values = point.call, point.values
    with suppress(*CANNOT_RUN):
        if len(call.inputs) == 1 and call.inputs[0].size > 1 and not call.weights:
            huge = np.resize(np.array([-_HUGE, _HUGE], call.inputs[0].dtype), call.inputs[0].shape)
            values = redone(call, [huge])[point.place]
            while len(after := consumers[call]) == 1 and after[0].kind == "op" and len(after[0].inputs) == 1:
                if not np.array_equal(after[0].outputs[0], point.values):
                    break
                call, values = after[0], redone(after[0], [values])[0]
    least, largest = float(values.min()), float(values.max())
    return Bounds(0 if least == 0 else -math.inf, largest if largest.is_integer() and largest < _HUGE else math.inf)


def evident(stored: ValueRange, call: Call) -> Bounds:
    """What a range that starts at 0 suggests by itself."""
    if not call.weights and not any(earlier.weights for earlier in call.ancestors()):
        return Bounds()
    return Bounds(*stored.implied_clamp)


class Clamps:
    """A quantizer whose range starts at 0 does the work of a ReLU or a ReLU6, so converters remove those."""

    def __init__(self, operations: Trace) -> None:
        """`operations` are those of the model that does not round."""
        points = [point for call in operations.calls for point in points_of(call) if point.values.dtype.kind == "f"]
        self._index = ValueIndex({point: point.values.size for point in points}, lambda point: point.values)
        self._bounds_of = cache(partial(_bounds_of, consumers=operations.consumers()))

    def behind(self, ranges: Mapping[str, ValueRange], expanded: Trace) -> dict[str, Bounds]:
        """The clamps that such ranges stand for. A range whose values have no counterpart is left out."""
        found = {}
        for call in expanded.calls:
            stored = ranges.get(call.name)
            if stored is None or stored.low != 0 or call.kind in ("input", "output"):
                continue
            nearest = next(self._index.ranked(np.maximum(call.outputs[0], 0)), None)
            if nearest and nearest.likeness > _SURE:
                low, high = self._bounds_of(nearest.name)
                own = evident(stored, call)
                # GELU dips below 0 by less than a step of a wide range. What goes further meets a ReLU of the target's.
                is_cut_off = own.low == 0 and nearest.name.values.min() < -_FEW_STEPS * stored.step
                high = high if high >= stored.high - stored.step else math.inf
                found[call.name] = Bounds(0 if is_cut_off else low, min(high, own.high))
        return found


def excesses(ranges: Mapping[str, ValueRange], bounds: Mapping[str, Bounds], expanded: Trace) -> Iterator[Excess]:
    for call in expanded.calls:
        stored = ranges.get(call.name)
        if stored is None or call.kind == "output" or call.outputs[0].dtype.kind != "f" or not call.outputs[0].size:
            continue
        values: Array = np.clip(call.outputs[0], *bounds.get(call.name, Bounds()))
        outside = (values < stored.low - stored.step) | (values > stored.high + stored.step)
        if outside.any():
            error = relative_error(values, np.clip(values, stored.low, stored.high))
            yield Excess(
                call,
                stored,
                float(outside.mean()),
                error,
                float(max(values[outside].min(), values[outside].max(), key=abs)),
            )
