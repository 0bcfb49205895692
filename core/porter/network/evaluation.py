"""Compute steps in numpy, to fold constants and to find out what a group of steps does."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from porter.network import sizes
from porter.network.sizes import Free, Size
from porter.network.steps import Edge, Operator, Step
from porter.support.arrays import Array

#: What computing a step raises if numpy has no code for it, or if the values do not fit it.
NOT_COMPUTED = (NotImplementedError, ValueError, IndexError, KeyError)


def results(operator: Operator, inputs: Sequence[Array]) -> list[Array]:
    with np.errstate(all="ignore"):
        found = operator.compute(*inputs)
    return [np.asarray(values) for values in (found if isinstance(found, list) else [found])]


def with_sizes(operator: Operator, change: Callable[[Free], Size]) -> Operator:
    """Replace each free size among the operator's settings."""

    def changed(value: Any) -> Any:
        if isinstance(value, tuple):
            parts = map(changed, value)
            return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
        return change(value) if isinstance(value, Free) else value

    if next(operator.sizes(), None) is None:
        return operator
    return dataclasses.replace(operator, **{name: changed(value) for name, value in vars(operator).items()})


def evaluate(steps: Sequence[Step], given: Mapping[Edge, Array]) -> dict[Edge, Array]:
    """Run the steps in order, and give every tensor. Those that are `given` are not computed."""
    values, lengths = dict(given), dict[Size, int]()

    def measure(edges: Collection[Edge]) -> None:
        for edge in edges:
            both = zip(edge.axes, values[edge].shape, strict=False)
            lengths.update((size, length) for size, length in both if isinstance(size, Free))
            if values[edge].dtype.kind == "i" and values[edge].size <= 8:
                elements = enumerate(values[edge].flat)
                lengths.update((Free.of(sizes.Element(edge, place)), int(item)) for place, item in elements)

    measure(given)
    for step in steps:
        if not all(edge in given for edge in step.outputs):
            if step.extras or step.weights:
                raise NotImplementedError
            operator = with_sizes(step.operator, lambda size: sizes.computed(size, lengths))
            inputs = [
                values[edge] if edge.values is None else values.setdefault(edge, edge.values) for edge in step.inputs
            ]
            values.update(zip(step.outputs, results(operator, inputs), strict=True))
            measure(step.outputs)
    return values
