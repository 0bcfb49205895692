"""Build preprocessing into a model's input."""

import numpy as np
import onnx_ir as ir

from porter.jobs.onnx import edits
from porter.jobs.onnx.edited_graph import EditedGraph
from porter.support.arrays import Array
from porter.support.errors import PorterError, some, unknown

# Before this opset, operators did not broadcast.
_OLDEST_OPSET = 7


def _is_image(value: ir.Value) -> bool:
    shape = list(value.shape or ())
    return len(shape) == 4 and (not isinstance(shape[1], int) or shape[1] in (1, 3, 4) or shape[3] in (1, 3, 4))


def _input(draft: EditedGraph, edit: edits.Preprocess) -> ir.Value:
    name = edit.input
    inputs = {value.name or "": value for value in draft.inputs()}
    if name and name not in inputs:
        raise unknown("input", name, inputs)
    floats = [
        key for key, value in inputs.items() if value.dtype and value.dtype.is_floating_point() and name in (None, key)
    ]
    if not isinstance(edit, edits.PreprocessByFlags):
        floats = [key for key in floats if _is_image(inputs[key])] or floats
    if len(floats) != 1:
        problem = (
            f"{some(floats)} all are. Name one with --preprocess INPUT, or in a recipe with `input`"
            if floats
            else f"{name or some(list(inputs))} is not"
        )
        raise PorterError(f"preprocessing needs one input of floats, and {problem}.")
    if inputs[floats[0]].is_graph_output():
        raise PorterError(f"cannot preprocess {floats[0]}: it is an output too.")
    return inputs[floats[0]]


def _channel_axis(value: ir.Value, edit: edits.Preprocess) -> int | None:
    """Return the channel axis in the model's own layout, or None if the edit does nothing per channel."""
    counts = {len(numbers) for numbers in (edit.mean, edit.std) if numbers and len(numbers) > 1}
    if not counts and not edit.swap_rb and not edit.input_layout:
        return None
    shape = list(value.shape or ())
    wanted = counts or ({3, 4} if edit.swap_rb else {1, 2, 3, 4})
    axes = [
        axis
        for axis in (1, len(shape) - 1)
        if len(shape) > 1 and isinstance(shape[axis], int) and shape[axis] in wanted
    ]
    if not axes and len(shape) > 1 and (not isinstance(shape[1], int) or not (counts or edit.swap_rb)):
        axes = [1]
    if len(counts) > 1 or not axes or (edit.swap_rb and counts - {3, 4}):
        raise PorterError(f"{value.name} has the shape {value.shape}, with no axis of {min(wanted)} channels.")
    if edit.input_layout and (len(shape) != 4 or axes[0] != 1):
        raise PorterError(f"{value.name} has the shape {value.shape}, which is not NCHW. Leave the layout as it is.")
    return axes[0]


def preprocess(draft: EditedGraph, edit: edits.Preprocess) -> None:
    if draft.opset < _OLDEST_OPSET:
        raise PorterError(
            f"preprocessing needs opset {_OLDEST_OPSET}, not {draft.opset}. Use onnx.version_converter first."
        )
    old = _input(draft, edit)
    assert old.dtype
    axis, dtype, shape = _channel_axis(old, edit), old.dtype.numpy(), old.shape
    rank = len(shape or ())
    order = [2, 1, 0, 3][: 4 if shape and axis and shape[axis] == 4 else 3]

    def spread(numbers: list[float]) -> Array:
        return np.array(numbers).reshape([-1 if at == axis else 1 for at in range(rank)] if len(numbers) > 1 else [])

    raw_shape = ir.Shape([shape[at] for at in (0, 2, 3, 1)]) if shape and edit.input_layout else shape
    x = raw = ir.val(draft.fresh("raw"), ir.DataType.UINT8 if edit.input_dtype else old.dtype, raw_shape)
    if edit.input_dtype:
        x = draft.add(draft.graph, "Cast", [x], "preprocess/cast", {"to": int(old.dtype)})
    if edit.input_layout:
        x = draft.add(draft.graph, "Transpose", [x], "preprocess/nchw", {"perm": [0, 3, 1, 2]})
    if edit.swap_rb:
        x = draft.add(
            draft.graph,
            "Gather",
            [x, draft.constant("preprocess/order", np.array(order, np.int64))],
            "preprocess/swapped",
            {"axis": axis},
        )
    for op, word, numbers in (("Sub", "mean", edit.mean), ("Div", "std", edit.std)):
        if numbers:
            constant = draft.constant(f"preprocess/{word}", spread(numbers).astype(dtype))
            x = draft.add(draft.graph, op, [x, constant], f"preprocess/after_{word}")
    # The new nodes read the new input, so rewiring the old one's readers cannot touch them.
    old.replace_all_uses_with(x)
    draft.replace_input(old, raw)
    raw.doc_string, x.type, x.shape = old.doc_string, old.type, old.shape
    origin = draft.stand_ins[raw] = draft.stand_ins.get(old) or draft.origins[old]

    def by_hand(values: Array) -> Array:
        """Do the same preprocessing in numpy, for the proof."""
        values = values.astype(dtype)
        values = np.moveaxis(values, 3, 1) if edit.input_layout else values
        values = np.take(values, order, axis) if edit.swap_rb else values
        return np.asarray((values - spread(edit.mean or [0]).astype(dtype)) / spread(edit.std or [1]).astype(dtype))

    draft.preprocessing.setdefault(origin, []).insert(0, by_hand)
