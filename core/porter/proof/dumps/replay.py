"""Run parts of a recorded model again, one operation at a time, from values that porter chooses."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from porter.running.calling import NotSupported, reporting_model_errors
from porter.running.trace import Call, Trace
from porter.support.arrays import Array
from porter.verdict.measure import relative_error


class Point(NamedTuple):
    """One output of one call."""

    call: Call
    place: int = 0

    @property
    def values(self) -> Array:
        return self.call.outputs[self.place]

    def __str__(self) -> str:
        if self.call.kind != "op" or self.call.name.endswith(self.call.label):
            return self.call.name
        return f"{self.call.name} ({self.call.label})" if self.call.name else self.call.label


def points_of(call: Call) -> list[Point]:
    return [Point(call, place) for place in range(len(call.outputs))]


def has_matrix(call: Call) -> bool:
    """Whether the call is a dense layer, a convolution or a table, as opposed to a norm or a bias."""
    return any(sum(size > 1 for size in values.shape) > 1 for values in call.weights.values())


def redone(
    call: Call, inputs: Sequence[Array], constants: Callable[[Array], Array] | None = None, **changed: object
) -> list[Array]:
    """The call's outputs for these inputs. It may also get other constants, or other arguments by name."""
    is_as_recorded = list(map(id, inputs)) == list(map(id, call.inputs))
    if is_as_recorded and not changed and not constants:
        return call.outputs
    if call.redo is None:
        raise NotSupported(f"porter cannot run {Point(call)} by itself")
    with reporting_model_errors(f"{Point(call)} failed"):
        return call.redo(inputs, constants or (lambda values: values), changed)


class Dataflow:
    """Which value each operation of a trace read."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self._makers = {id(point.values): point for call in reversed(trace.calls) for point in points_of(call)}

    def operands(self, call: Call) -> list[Point | None]:
        """None for an operand that no call made, as a layer's constant argument."""
        return [self._makers.get(id(values)) for values in call.inputs] if call.kind != "output" else []

    def behind(self, output: Call) -> Point:
        """The value that the model gave as this output, or the output itself if the trace shows none."""
        made = [point for parent in output.parents for point in points_of(parent)]
        fitting = [point for point in made if point.values.shape == output.outputs[0].shape]
        return min(fitting, key=lambda point: relative_error(point.values, output.outputs[0]), default=Point(output))

    def steps(self, ends: Iterable[Point], known: Collection[Point] = ()) -> list[Call]:
        """The calls that compute the ends from the inputs and the known values, in their order."""
        found: set[Call] = set()
        pending = [end.call for end in ends]
        while pending:
            call = pending.pop()
            if call not in found and call.kind != "input":
                found.add(call)
                pending += [point.call for point in self.operands(call) if point and point not in known]
        return sorted(found, key=self.trace.positions.__getitem__)

    def inputs_from(self, call: Call, read: Callable[[Point], Array]) -> list[Array]:
        both = zip(self.operands(call), call.inputs, strict=False)
        return [read(point) if point else recorded for point, recorded in both]
