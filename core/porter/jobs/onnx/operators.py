"""Insert standard operators and set attributes, by the schemas of the model's own opset."""

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from porter.jobs.onnx import edits
from porter.jobs.onnx.edited_graph import EditedGraph, label
from porter.jobs.onnx.rewiring import hand_over
from porter.support.errors import PorterError, unknown

_TYPES = ir.AttributeType


def _schema(draft: EditedGraph, op: str) -> Any:
    try:
        return onnx.defs.get_schema(op, draft.opset)
    except onnx.defs.SchemaError:
        schemas = onnx.defs.get_all_schemas_with_history()
        known = sorted({entry.name for entry in schemas if not entry.domain and entry.since_version <= draft.opset})
        raise unknown(f"operator in opset {draft.opset}:", op, known) from None


def _attribute(schema: Any, name: str, value: Any) -> ir.Attr:
    """Make an attribute of the type that the operator wants, since TOML's `1` may mean 1.0."""
    if name not in schema.attributes:
        raise unknown(f"attribute of {schema.name}:", name, sorted(schema.attributes))
    kind = _TYPES(int(schema.attributes[name].type))
    if kind == _TYPES.INT and isinstance(value, str) and name in ("to", "dtype"):
        value = int(ir.DataType.from_numpy(np.dtype(value.lower())))
    element = {_TYPES.INT: int, _TYPES.INTS: int, _TYPES.FLOAT: float, _TYPES.FLOATS: float}.get(kind, str)
    several = kind.name.endswith("S")
    items = value if several and isinstance(value, list | tuple) else [value]
    allowed = (int, float) if element is float else element
    if kind != _TYPES.TENSOR and not all(isinstance(item, allowed) for item in items):
        raise PorterError(f"the attribute {name} of {schema.name} takes {kind.name.lower()}, not {value!r}.")
    if kind == _TYPES.TENSOR:
        values = np.asarray(value)
        return ir.AttrTensor(name, ir.tensor(values.astype(np.float32) if values.dtype.kind == "f" else values))
    return ir.Attr(name, kind, [element(item) for item in items] if several else element(value))


def set_attribute(draft: EditedGraph, edit: edits.SetAttribute) -> None:
    node = draft.node(edit.node)
    if node.domain not in ("", "ai.onnx"):
        node.attributes[edit.name] = ir.convenience.convert_attribute(edit.name, edit.value)
    else:
        node.attributes[edit.name] = _attribute(_schema(draft, node.op_type), edit.name, edit.value)
    draft.changed.update(node.outputs)


def _constant(schema: Any, position: int, tensor_position: int, value: Any, dtype: ir.DataType | None) -> Any:
    """Cast a constant to the tensor's dtype if the operator requires that, or else to the first dtype it allows."""
    formal, own = (schema.inputs[min(at, len(schema.inputs) - 1)] for at in (position, tensor_position))
    values = np.asarray(value)
    if values.dtype.kind not in "biuf":
        raise PorterError(f"the constant {value!r} of {schema.name} is not a number or a list of numbers.")
    usual = {
        "tensor(float)": np.float32,
        "tensor(int64)": np.int64,
        "tensor(bool)": np.bool_,
        "tensor(int32)": np.int32,
    }
    allowed = [kind for name, kind in usual.items() if name in formal.types]
    wanted = dtype.numpy() if dtype and formal.type_str == own.type_str else np.dtype(next(iter(allowed), values.dtype))
    if wanted.kind in "biu" and not np.array_equal(values.astype(wanted), values):
        raise PorterError(f"the input {formal.name} of {schema.name} takes {wanted}, not {value!r}.")
    return values.astype(wanted)


def insert(draft: EditedGraph, edit: edits.Insert) -> None:
    schema, old = _schema(draft, edit.op), draft.tensor(edit.before or edit.after or "")
    count, graph = len(edit.constants) + 1, old.graph or draft.graph
    if not schema.min_input <= count <= schema.max_input or edit.position >= count:
        formal = ", ".join(parameter.name for parameter in schema.inputs)
        raise PorterError(f"{edit.op} takes the inputs {formal}: the tensor, and the others as `constants`.")
    base = edit.name or f"{old.name}_{edit.op.lower()}"
    inputs: list[ir.Value | None] = []
    for value in edit.constants:
        position = len(inputs) + (len(inputs) >= edit.position)
        absent = isinstance(value, str) and not value
        inputs.append(
            None
            if absent
            else draft.constant(f"{base}_{position}", _constant(schema, position, edit.position, value, old.dtype))
        )
    inputs.insert(edit.position, old)
    attributes = {name: _attribute(schema, name, value) for name, value in edit.attributes.items()}
    new, public = draft.add(graph, edit.op, inputs, base, attributes), old.is_graph_output()
    node = new.producer()
    assert node
    draft.set_name(node, edit.name or node.name)
    if schema.min_output > 1:
        raise PorterError(f"cannot insert {label(node)}: it has several outputs.")
    hand_over(draft, old, new, spare=node)
    if edit.before and not public and old.producer() is not None:
        name = old.name
        draft.set_name(old, draft.fresh(f"{name}_before"))
        draft.set_name(new, name)
    new.type = old.type if schema.outputs[0].type_str == schema.inputs[0].type_str else new.type
    draft.changed.add(new)
