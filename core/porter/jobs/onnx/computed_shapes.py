"""Find the shapes that ONNX's inference misses because the graph computes them, as traced exports do."""

import contextlib
import math

import numpy as np
import onnx
import onnx_ir as ir

from porter.jobs.onnx.edited_graph import EditedGraph, bodies, small_constant
from porter.support.arrays import Array

# Lists of sizes, axes and pads are no longer than this.
_LONGEST = 64
_ARITHMETIC = {
    "Add", "Sub", "Mul", "Div", "Mod", "Neg", "Floor", "Ceil", "Min", "Max", "Equal", "Where", "Cast", "Identity",
    "Concat", "Gather", "Slice", "Squeeze", "Unsqueeze", "Reshape", "Transpose", "ReduceProd", "ConstantOfShape",
    "Not", "And", "Or", "Less", "Greater", "Size",
}  # fmt: skip


def complete_shapes(draft: EditedGraph) -> dict[ir.Value, Array]:
    """Fill in shapes by evaluating the graph's arithmetic on sizes, node by node. The nodes stay as they are.

    Return the values that were computed.
    """
    known: dict[ir.Value, Array] = {}
    has_gaps = not all(_is_static(value) for node in draft.graph for value in node.outputs if value.name)
    if has_gaps or any(list(bodies(node)) for node in draft.graph):
        _complete(draft, draft.graph, known)
    return known


def _complete_bodies(draft: EditedGraph, node: ir.Node, known: dict[ir.Value, Array]) -> None:
    condition = node.inputs[0] if node.op_type == "If" else None
    decided = None if condition is None else _values(condition, known)
    if condition is None or decided is None:
        for body in bodies(node):
            _complete(draft, body, known)
        return
    known[condition] = decided
    taken = node.attributes["then_branch" if decided.all() else "else_branch"].as_graph()
    _complete(draft, taken, known)
    for value, result in zip(node.outputs, taken.outputs, strict=False):
        if _is_static(result):
            value.shape = result.shape


def _complete(draft: EditedGraph, graph: ir.Graph, known: dict[ir.Value, Array]) -> None:
    for node in graph:
        if node.domain:
            continue
        if list(bodies(node)):
            _complete_bodies(draft, node, known)
            continue
        inputs = [value for value in node.inputs if value is not None]
        given = {value.name or "": values for value in inputs if (values := _values(value, known)) is not None}
        if not all(map(_is_static, node.outputs)) and all(value.type for value in inputs):
            _infer(draft, node, given)
        result = node.outputs[0]
        if node.op_type == "Shape" and _is_static(inputs[0]):
            part = slice(node.attributes.get_int("start"), node.attributes.get_int("end"))
            known[result] = np.array(list(inputs[0].shape or ()), np.int64)[part]
        elif node.op_type in _ARITHMETIC and _is_short(result) and all(value.name in given for value in inputs):
            # ONNX's reference evaluator lacks some old operators, and the shapes after those stay unknown.
            with contextlib.suppress(RuntimeError, TypeError, ValueError, IndexError):
                known[result] = _evaluate(draft, node, given)


def _is_static(value: ir.Value) -> bool:
    return value.shape is not None and value.shape.is_static()


def _is_short(value: ir.Value) -> bool:
    return value.shape is not None and value.shape.is_static() and math.prod(value.shape.numpy()) <= _LONGEST


def _values(value: ir.Value, known: dict[ir.Value, Array]) -> Array | None:
    if value in known:
        return known[value]
    return small_constant(value) if _is_short(value) else None


def _infer(draft: EditedGraph, node: ir.Node, given: dict[str, Array]) -> None:
    types = {value.name or "": ir.serde.serialize_value(value).type for value in node.inputs if value is not None}
    data = {name: onnx.numpy_helper.from_array(values, name) for name, values in given.items()}
    with contextlib.suppress(onnx.defs.SchemaError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        schema = onnx.defs.get_schema(node.op_type, draft.opset)
        found = onnx.shape_inference.infer_node_outputs(schema, ir.serde.serialize_node(node), types, data)
        for value in node.outputs:
            shape = ir.serde.deserialize_type_proto_for_shape(found[value.name]) if value.name in found else None
            if shape is not None and (value.shape is None or _fixed_sizes(shape) > _fixed_sizes(value.shape)):
                value.shape = shape


def _fixed_sizes(shape: ir.Shape) -> int:
    return sum(isinstance(size, int) for size in shape)


def _evaluate(draft: EditedGraph, node: ir.Node, given: dict[str, Array]) -> Array:
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(_as_graph(node, list(given)), opsets={"": draft.opset})
    return np.asarray(next(iter(evaluator.run(None, given))))


def _as_graph(node: ir.Node, inputs: list[str]) -> onnx.GraphProto:
    """Wrap a node in a graph, since the evaluator would run a bare node by the newest opset's rules."""
    fed, results = ([onnx.ValueInfoProto(name=name) for name in names] for names in (inputs, [node.outputs[0].name]))
    return onnx.helper.make_graph([ir.serde.serialize_node(node)], "alone", fed, results)
