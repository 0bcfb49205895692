"""Align two traces of operations by their values, working back from where they differ."""

import bisect
import collections
import re
from collections.abc import Callable, Collection, Iterator
from functools import cache, cached_property

import numpy as np

from porter.proof import views
from porter.running.operations import plain_name
from porter.running.trace import Call, Trace
from porter.support.arrays import MASKED, Array

_SYNONYMS = {
    "add": "biasadd",
    "mul": "multiply",
    "div": "realdiv|truediv",
    "cat": "concat",
    "stack": "pack",
    "matmul": "mm|bmm|addmm|baddbmm|gemm|batchmatmul|einsum|fusedmatmul",
    "convolution": r"conv\d?d?|depthwiseconv2dnative",
    "softmax": "safesoftmax",
    "mean": "reducemean",
    "sum": "reducesum",
    "pad": r"constantpadnd|mirrorpad|re(flec|plica)tionpad\dd",
    "gather": "embedding|resourcegather|indexselect",
    "where": "maskedfill",
}
#: The cause to report when an operation gets the same operands on both sides but differs in these arguments.
_KINDS_OF_ARGUMENTS = {
    "norm-epsilon": "eps|epsilon",
    "activation": "use_gelu|approximate|negative_slope|activations",
    "resize": "align_corners|half_pixel_centers|coordinate_transformation_mode|nearest_mode|antialias",
    "dilation": "dilations?",
    "stride": "strides?",
    "recurrence": "linear_before_reset|direction|batch_first|reverse",
    "attention": "num_heads?|is_causal",
}
_SHOWN = 3
_UNNAMED = re.compile(r"\d+|self|other|exponent")
# Operations that only change how values are stored.
_SILENT = ("clone", "expand", "broadcastto", "alias", "detach", "identity", "update", "contiguous")


def common_name(call: Call) -> str:
    """Return a name for the operation that is the same in every framework, if it is a common one."""
    name = plain_name(call.label)
    return next((common for common, others in _SYNONYMS.items() if re.fullmatch(others, name)), name)


def differing_arguments(first: Call, second: Call) -> set[str]:
    names = {*first.arguments, *second.arguments}
    return {name for name in names if first.arguments.get(name) != second.arguments.get(name)}


def kind_of_difference(first: Call, second: Call) -> str:
    """The cause to report when two calls of one operation give different results on the same operands."""
    differing = differing_arguments(first, second)
    if differing and first.conventions.name == second.conventions.name:
        for kind, pattern in _KINDS_OF_ARGUMENTS.items():
            if all(re.fullmatch(pattern, name) for name in differing):
                return kind
    return "padding" if common_name(second) == "pad" else "operation"


def as_text(call: Call, shown: Collection[str] | None = None) -> str:
    chosen = {name: value for name, value in call.arguments.items() if shown is None or name in shown}
    words = [f"{value}" if _UNNAMED.fullmatch(name) else f"{name}={value}" for name, value in chosen.items()]
    return f"{call.label}({', '.join(words[:_SHOWN])})" if words else call.label


def where(call: Call) -> str:
    return f" at {call.line}" if call.line else f" in {call.name}" if call.name else ""


def described(calls: list[Call]) -> str:
    more = ", …" if len(calls) > _SHOWN else ""
    return f"{', '.join(map(as_text, calls[:_SHOWN]))}{more}{where(calls[0])}"


def _norm(values: Array) -> float:
    return float(np.linalg.norm(np.abs(values[np.isfinite(values)]).astype(np.float64)))


def only_moves(call: Call) -> bool:
    """Whether the operation only rearranges its input's values."""
    if common_name(call) in _SILENT or not call.outputs[0].size:
        return True
    if call.weights or not call.inputs or sum(values.size for values in call.outputs) != call.inputs[0].size:
        return False
    return views.same_values(call.inputs[0], np.concatenate([values.ravel() for values in call.outputs]))


def has_makers(call: Call) -> bool:
    """Whether the trace shows where each operand came from. A runner may record its layers alone."""
    made = [values for parent in call.parents for values in parent.outputs]
    return all(any(operand is values for values in made) for operand in call.inputs)


def maker(call: Call, operand: Array) -> Call:
    return next(parent for parent in call.parents if any(values is operand for values in parent.outputs))


class _Values:
    """An index of every array that one side computed, for looking up by value."""

    def __init__(self, trace: Trace, tolerance: float) -> None:
        self._tolerance = tolerance
        self._by_size: dict[int, list[Array]] = collections.defaultdict(list)
        for call in trace.calls:
            for values in call.outputs:
                self._by_size[values.size].append(values)
        self._by_norm = cache(self._sorted)

    def _sorted(self, size: int) -> list[tuple[float, Array]]:
        return sorted(((_norm(values), values) for values in self._by_size[size]), key=lambda entry: entry[0])

    def near(self, values: Array) -> Iterator[Array]:
        norm, entries = _norm(values), self._by_norm(values.size)
        slack = (self._tolerance + 1e-6) * norm
        start = bisect.bisect_left(entries, norm - slack, key=lambda entry: entry[0])
        stop = bisect.bisect_right(entries, norm + slack, key=lambda entry: entry[0])
        return (found for _, found in entries[start:stop])


class Stretch:
    """The operations of one side that lead up to a value that differs."""

    def __init__(self, trace: Trace, other: Trace, end: Call, tolerance: float) -> None:
        self.trace = trace
        self.end = end
        self._other = _Values(other, tolerance)
        self._tolerance = tolerance
        #: Whether the other side computes a call's output too, in one of the usual layouts.
        self.has_twin = cache(self._has_twin)
        #: Whether the other side computes the same values, in any order.
        self.has_counterpart = cache(self._has_counterpart)

    def _has_twin(self, call: Call) -> bool:
        values = call.outputs[0]
        return views.closest(self._other.near(values), [values]).error <= self._tolerance

    def _has_counterpart(self, call: Call) -> bool:
        values = call.outputs[0]
        return any(views.same_values(other, values, self._tolerance) for other in self._other.near(values))

    def in_order(self, calls: Iterator[Call] | list[Call]) -> list[Call]:
        return sorted(calls, key=self.trace.positions.__getitem__)

    def _back_until(self, end: Call, is_explained: Callable[[Call], bool]) -> list[Call]:
        def goes_on(call: Call) -> bool:
            return call.kind != "input" and not is_explained(call)

        found = [end, *end.ancestors(goes_on)] if goes_on(end) else []
        return self.in_order([call for call in found if goes_on(call) and call.kind != "output"])

    @cached_property
    def steps(self) -> list[Call]:
        """The operations since the last values that both sides share."""
        return self.steps_before(self.end)

    def steps_before(self, end: Call) -> list[Call]:
        return self._back_until(end, self.has_twin)

    @cached_property
    def starts(self) -> list[Call]:
        """The last operations whose values both sides share."""
        before = {parent for step in self.steps for parent in step.parents} - set(self.steps)
        return self.in_order(list(before)) or [self.end]

    def unexplained(self, end: Call) -> list[Call]:
        """List the operations up to `end` that compute values which the other side never does."""
        return [call for call in self._back_until(end, self.has_counterpart) if not only_moves(call)]

    def following(self, start: Call) -> Iterator[Call]:
        return self.trace.following(start)


def hide_masked(trace: Trace) -> None:
    """Set a mask's huge negative values to -inf in place, so that they neither hide the scores nor differ."""
    for call in trace.calls:
        for values in call.outputs:
            if values.dtype.kind == "f" and values.size and values.min() < MASKED:
                masked = values < MASKED
                if np.abs(values[~masked]).max(initial=0) < -MASKED / 10:
                    values[masked] = -np.inf


def locate(trace: Trace, values: Array) -> Call | None:
    """Find the first operation that outputs these values, allowing for the different rounding of unfused kernels."""
    sized = [call for call in trace.calls if any(found.size == values.size for found in call.outputs)]
    errors = [views.closest(call.outputs, [values]).error for call in sized]
    if not np.isfinite(values).all():
        alike = (call for call in sized if np.array_equal(call.outputs[0], values, equal_nan=True))
        return next(alike, None)
    best = min(errors, default=np.inf)
    return sized[errors.index(best)] if best <= 10 * views.ROUNDING else None
