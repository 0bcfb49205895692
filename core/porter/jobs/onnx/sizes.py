"""Read the sizes that a graph states without running it."""

import math

import onnx_ir as ir

from porter.jobs.onnx.edited_graph import small_constant


def sizes_of(value: ir.Value | None) -> list[int | str | None] | None:
    if value is None or value.shape is None:
        return None
    return [size if isinstance(size, int) else size.value for size in value.shape]


def entries_of(target: ir.Value | None) -> list[int | None] | None:
    """Read a shape tensor as a list of sizes, with None for each that is computed at run time."""
    values = small_constant(target)
    if values is not None:
        return [int(size) for size in values.ravel()]
    node = target.producer() if target else None
    if node is not None and node.op_type in ("Concat", "Unsqueeze", "Cast", "Identity"):
        parts = [entries_of(part) for part in (node.inputs if node.op_type == "Concat" else node.inputs[:1])]
        if None not in parts:
            return [size for part in parts for size in part or ()]
    shape = sizes_of(target)
    if shape is None or not all(isinstance(size, int) for size in shape):
        return None
    return [None] * math.prod(size for size in shape if isinstance(size, int))


def measured_for(value: ir.Value | None) -> list[ir.Value]:
    """List the tensors from whose shapes this value is computed."""
    seen, pending, measured = set[ir.Node](), [value] if value else [], list[ir.Value]()
    while pending:
        node = pending.pop().producer()
        if node is not None and node not in seen:
            seen.add(node)
            (measured if node.op_type in ("Shape", "Size") else pending).extend(filter(None, node.inputs))
    return measured
