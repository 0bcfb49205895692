"""The ranges in which a lossy model stores its activations: which stand for a clamp, and which are too small."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from porter.proof.locating import ValueIndex
from porter.running.rounding import ValueRange
from porter.running.trace import Call, Trace
from porter.support.arrays import Array
from porter.verdict.measure import relative_error

_SURE = 0.8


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


def clamps(ranges: Mapping[str, ValueRange], lossy: Trace, exact: Trace) -> dict[str, Bounds]:
    """A quantizer whose range starts at 0 does the work of a ReLU or a ReLU6, so converters remove those.

    Give the bounds that the `exact` model's operations show for such ranges. One with no counterpart is left out.
    """
    arrays = [values for call in exact.calls for values in call.outputs if values.dtype.kind == "f"]
    index = ValueIndex({place: values.size for place, values in enumerate(arrays)}, arrays.__getitem__)
    found = {}
    for call in lossy.calls:
        stored = ranges.get(call.name)
        if stored is None or stored.low != 0 or call.kind in ("input", "output"):
            continue
        nearest = next(index.ranked(np.clip(call.outputs[0], stored.low, stored.high)), None)
        if nearest and nearest.likeness > _SURE:
            least, largest = float(arrays[nearest.name].min()), float(arrays[nearest.name].max())
            is_clamp = largest.is_integer() and largest >= stored.high - stored.step
            found[call.name] = Bounds(0 if least == 0 else -math.inf, largest if is_clamp else math.inf)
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
            yield Excess(call, stored, float(outside.mean()), error, float(np.abs(values[outside]).max()))
