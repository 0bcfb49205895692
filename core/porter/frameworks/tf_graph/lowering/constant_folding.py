"""Fold what is known before the model runs: constants, the fixed parts of shapes, and dropout with a rate of 0."""

from collections.abc import Sequence

import numpy as np

from porter.frameworks.tf_graph.lowering import scratch
from porter.frameworks.tf_graph.lowering.scratch import Operation
from porter.network.steps import Edge
from porter.support.arrays import Array

_UNKNOWN = -(2**30)
#: Operations that only rearrange values, with the number of leading inputs that hold those (None for all).
_MOVES = {"StridedSlice": 1, "Slice": 1, "GatherV2": 1, "Unpack": 1, "Reshape": 1, "Pack": None, "ConcatV2": None}
_NEUTRAL = {"Mul": 1, "RealDiv": 1, "Add": 0, "AddV2": 0, "Sub": 0}
_COMMUTING = ("Mul", "Add", "AddV2")


def _is_number(edge: Edge, number: float) -> bool:
    return edge.values is not None and edge.is_constant and edge.shape == () and bool(edge.values == number)


class ConstantFolder:
    def __init__(self) -> None:
        #: Shapes and slices of shapes, with `_UNKNOWN` for each size that is not fixed.
        self._partial: dict[Edge, Array] = {}
        #: The lower bound of each tensor of uniform random numbers. Its upper bound is 1 more.
        self._uniform: dict[Edge, float] = {}

        self._at_least: dict[Edge, list[Edge]] = {}

    def fold(self, operation: Operation, inputs: Sequence[Edge], outputs: Sequence[Edge]) -> list[Edge] | None:
        """Return edges that replace the operation's outputs, or None if it has to run."""
        kind = operation.type
        if same := self._unchanged(kind, inputs) or self._constant_result(kind, inputs, outputs[0]):
            return [same]
        if inputs and all(edge.is_constant for edge in inputs) and not operation.op_def.is_stateful:
            results = scratch.run(operation, [edge.values for edge in inputs if edge.values is not None])
            return [scratch.constant(values, edge.name) for values, edge in zip(results, outputs, strict=True)]
        pieces = self._partial_shapes(operation, inputs)
        if pieces is None:
            return None
        if not any((values == _UNKNOWN).any() for values in pieces):
            return [scratch.constant(values) for values in pieces]
        self._partial.update(zip(outputs, pieces, strict=True))
        return None

    def _partial_shapes(self, operation: Operation, inputs: Sequence[Edge]) -> list[Array] | None:
        kind = operation.type
        if kind in ("Shape", "Rank", "Size") and operation.inputs[0].shape.rank is not None:
            sizes = [_UNKNOWN if size is None else size for size in inputs[0].shape]
            count = _UNKNOWN if _UNKNOWN in sizes else np.prod(sizes)
            return [
                np.array({"Shape": sizes, "Rank": len(sizes), "Size": count}[kind], operation.outputs[0].dtype.name)
            ]
        if kind not in _MOVES:
            return None
        moved = inputs[: _MOVES[kind]]
        known = [
            edge.values if edge.is_constant else self._partial.get(edge) if edge in moved else None for edge in inputs
        ]
        if any(values is None for values in known):
            return None
        return scratch.run(operation, [values for values in known if values is not None])

    def _unchanged(self, kind: str, inputs: Sequence[Edge]) -> Edge | None:
        if kind in _NEUTRAL and _is_number(inputs[1], _NEUTRAL[kind]):
            return inputs[0]
        if kind in _COMMUTING and _is_number(inputs[0], _NEUTRAL[kind]):
            return inputs[1]
        if kind == "SelectV2" and _is_number(inputs[0], True) and len(inputs[1].shape) >= len(inputs[2].shape):
            return inputs[1]
        return None

    def _clipped_constant(self, inputs: Sequence[Edge]) -> Edge | None:
        """Return the constant of `minimum(maximum(x, c), c)`, or None for any other minimum."""
        floors = [floor.values for edge in inputs for floor in self._at_least.get(edge, ())]
        return next(
            (edge for edge in inputs if edge.is_constant and any(floor == edge.values for floor in floors)), None
        )

    def _constant_result(self, kind: str, inputs: Sequence[Edge], output: Edge) -> Edge | None:
        """Return a constant for a result that cannot vary, such as the mask of a dropout whose rate is 0."""
        lowest = next((self._uniform[edge] for edge in inputs if edge in self._uniform), None)
        if kind == "RandomUniform":
            self._uniform[output] = 0
        elif kind in ("Add", "AddV2") and lowest == 0 and any(_is_number(edge, 1) for edge in inputs):
            self._uniform[output] = 1
        elif kind == "Maximum":
            self._at_least[output] = [edge for edge in inputs if edge.is_constant]
        elif kind == "Minimum" and not output.shape:
            return self._clipped_constant(inputs)
        elif kind == "Floor" and lowest == 1:
            return scratch.constant(np.ones((), output.dtype))
        elif kind == "GreaterEqual" and lowest == 0 and _is_number(inputs[1], 0):
            return scratch.constant(True)
        return None
