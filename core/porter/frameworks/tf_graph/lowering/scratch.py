"""Ask TensorFlow what shape a step gives, and what it computes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.eager import context, execute

from porter.network.steps import Edge, Step
from porter.support.arrays import Array

#: An operation in the scratch graph.
Operation = Any
# Shapes are inferred from constants only up to this size.
_SMALL = 64


def constant(values: object, name: str = "") -> Edge:
    array = np.asarray(values)
    return Edge(array.shape, "string" if array.dtype.kind in "OS" else array.dtype.name, name, array)


def edge_for(tensor: Any, name: str = "") -> Edge:
    shape = () if tensor.shape.rank is None else tuple(tensor.shape.as_list())
    return Edge(shape, tensor.dtype.base_dtype.name, name)


def run(operation: Operation, inputs: Sequence[Array]) -> list[Array]:
    attributes = [
        item for attribute in operation.op_def.attr for item in (attribute.name, operation.get_attr(attribute.name))
    ]
    tensors = [
        tf.convert_to_tensor(values, given.dtype) for values, given in zip(inputs, operation.inputs, strict=True)
    ]
    results = execute.execute(
        operation.type.encode(), len(operation.outputs), tensors, tuple(attributes), context.context()
    )
    return [np.asarray(result) for result in results]


class Scratch:
    """A graph for shape inference, which is never run. It mirrors each step, with placeholders for the weights."""

    def __init__(self) -> None:
        self._graph = tf.Graph()
        self._tensors: dict[Edge, Any] = {}
        self._made: dict[Edge, tuple[Step, Operation]] = {}

    def _tensor(self, edge: Edge) -> Any:
        if edge not in self._tensors:
            is_small = edge.values is not None and edge.is_constant and edge.values.size <= _SMALL
            with self._graph.as_default():
                self._tensors[edge] = (
                    tf.constant(edge.values, edge.dtype) if is_small else tf.placeholder(edge.dtype, edge.shape)
                )
        return self._tensors[edge]

    def operation(self, kind: str, attributes: Mapping[str, Any], inputs: Sequence[Edge]) -> Operation:
        """Add an operation to the graph. Raises ValueError if the shapes do not fit."""
        own = {name: value for name, value in attributes.items() if not name.startswith("_")}
        return self._graph.create_op(kind, [self._tensor(edge) for edge in inputs], attrs=own)

    def keep(self, step: Step, operation: Operation) -> None:
        for edge, tensor in zip(step.outputs, operation.outputs, strict=True):
            self._tensors[edge], self._made[edge] = tensor, (step, operation)

    def behind(self, edges: Sequence[Edge], stops: Sequence[Edge], most: int) -> list[Edge] | None:
        """List these tensors and their ancestors, back to `stops`.

        Return None if there are more than `most`, or if they depend on any other input.
        """
        found = list(dict.fromkeys(edges))
        for edge in found:
            if edge in self._made and edge not in stops:
                found += [source for source in dict.fromkeys(self._made[edge][0].inputs) if source not in found]
            elif edge.values is None and edge not in stops:
                return None
            if len(found) > most:
                return None
        return found

    def maker(self, edge: Edge) -> Step | None:
        return self._made[edge][0] if edge in self._made else None

    def evaluate(self, edge: Edge, given: dict[Edge, Array]) -> Array:
        """Compute a tensor that `behind` can follow. Intermediate results are added to `given`."""
        if edge not in given and edge.values is not None:
            return edge.values
        if edge not in given:
            step, operation = self._made[edge]
            results = run(operation, [self.evaluate(source, given) for source in step.inputs])
            given.update(zip(step.outputs, results, strict=True))
        return given[edge]
