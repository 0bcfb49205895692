"""Ask TensorFlow about an operation: what its attributes are, which shapes it gives, and what it computes."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.framework import op_def_registry

from porter.frameworks.tf_graph.nodes import Node
from porter.network.settings import Settings
from porter.network.steps import Edge, Foreign, TensorType, Untranslatable
from porter.support.arrays import Array

# Shapes are inferred from constants only up to this size.
_SMALL = 64
_WITHOUT_EFFECT = (
    "use_cudnn_on_gpu", "exponential_avg_factor", "validate_indices", "incompatible_shape_error", "seed", "seed2",
    "grad_a", "grad_b", "grad_x", "grad_y", "sorted",
)  # fmt: skip


def type_of(tensor: Any) -> TensorType:
    if tensor.shape.rank is None:
        raise Untranslatable("the number of axes of its result is not fixed")
    return TensorType(tensor.shape.as_list(), tensor.dtype.base_dtype.name)


def _plain(field: str | None, value: Any) -> object:
    match field:
        case "list":
            return tuple(_plain(held.name, item) for held, items in value.ListFields() for item in items)
        case "s":
            return value.decode(errors="replace")
        case "f":
            return np.float32(value)
        case "type":
            return tf.as_dtype(value).name
    return value


def described(node: Node) -> Foreign:
    definition = op_def_registry.get(node.op)
    optional = [item for item in (definition.attr if definition else ()) if item.HasField("default_value")]
    given = {item.name: item.default_value for item in optional} | dict(node.attr)
    fields = {name: value.WhichOneof("value") for name, value in given.items() if not name.startswith("_")}
    values = {name: _plain(field, getattr(given[name], field or "list")) for name, field in fields.items()}
    # The types of its tensors are no choice.
    chosen = [item.name for item in optional if given[item.name] != item.default_value and "type" not in item.type]
    settings = Settings(values, chosen)
    settings.ignore(*_WITHOUT_EFFECT)
    return Foreign(
        f"tf.{node.op}", settings, partial(_run, node) if definition and not definition.is_stateful else None
    )


def _operation(node: Node, tensors: Sequence[Any]) -> Any:
    attributes = {name: value for name, value in node.attr.items() if not name.startswith("_")}
    return tf.get_default_graph().create_op(node.op, tensors, attrs=attributes)


def types(node: Node, inputs: Sequence[Edge]) -> list[TensorType]:
    def tensor(edge: Edge) -> Any:
        is_small = edge.is_constant and edge.stored().size <= _SMALL
        return tf.constant(edge.values, edge.dtype) if is_small else tf.placeholder(edge.dtype, edge.shape)

    with tf.Graph().as_default():
        return list(map(type_of, _operation(node, list(map(tensor, inputs))).outputs))


def _run(node: Node, *inputs: Array) -> list[Array]:
    try:
        with tf.Graph().as_default(), tf.Session() as session:
            return list(session.run(_operation(node, list(map(tf.constant, inputs))).outputs))
    except (tf.errors.OpError, TypeError):
        raise NotImplementedError from None
