"""Give a model another batch size, in its inputs and wherever the exporter wrote the old one down."""

from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from porter.onnx import batch_axes, batch_search, edits, folding, storage
from porter.onnx.batch_axes import entries_of, sizes_of
from porter.onnx.batch_search import SIZES_AT, Flow
from porter.onnx.draft import Draft, Place, label
from porter.support.errors import PorterError


def batch(draft: Draft, edit: edits.Batch) -> None:
    if not any(value.shape for value in draft.inputs()):
        raise PorterError("cannot set the batch size: no input has a first axis.")
    if _has_size(draft, edit.size):
        return
    draft.prune()
    if draft.changed or draft.preprocessing or draft.rebatched:
        storage.refresh_shapes(draft.model, draft.moving(), rebatched=draft.rebatched)
    free = _free_axes(draft)
    flow = None
    if not free:
        folding.complete_shapes(draft)
        flow = batch_search.follow(draft)
    if flow is None:
        places = free
    else:
        places = {value: place for value, place in flow.places.items() if place}
        places |= _lost_outputs(draft, flow)
        _Rewriter(draft, flow, edit.size).run()
    for value in dict.fromkeys([*draft.inputs(), *draft.graph.outputs]):
        if value in places and (shape := sizes_of(value)):
            axis = places[value].axis
            shape[axis] = _resized(shape[axis], flow.size, edit.size) if flow else edit.size
            value.shape = ir.Shape(shape)
    if not draft.rebatched:
        draft.old_batch = flow.size if flow else None
        draft.batch_places = {draft.origin(value): place for value, place in places.items()}
    draft.rebatched = True
    draft.prune()


def _resized(size: int | str | None, old: int, new: int | str) -> int | str | None:
    if not isinstance(size, int):
        return new
    if isinstance(new, int):
        return size // old * new
    return new if size == old else f"{size // old}*{new}"


def _has_size(draft: Draft, size: int | str) -> bool:
    """Such a model needs no search, which might refuse it. A sequence's first axis may be its steps, though."""
    if isinstance(size, str) or any(node.op_type in batch_axes.RECURRENT for node in draft.graph):
        return False
    return all(value.shape[0] == size for value in draft.inputs() if value.shape)


def _free_axes(draft: Draft) -> dict[ir.Value, Place]:
    """Where the batch is dynamic already, its name tells the axes. Empty if it is fixed."""
    shapes = {value: shape for value in [*draft.inputs(), *draft.graph.outputs] if (shape := sizes_of(value))}
    inputs = sorted((value for value in draft.inputs() if value in shapes), key=lambda value: -len(shapes[value]))
    lead, axis = inputs[0], 0
    if draft.rebatched and (known := [value for value in inputs if draft.origin(value) in draft.batch_places]):
        lead, axis = known[0], draft.batch_places[draft.origin(known[0])].axis
    elif any(node.op_type in batch_axes.RECURRENT and node.inputs[0] in inputs for node in draft.graph):
        node = next(node for node in draft.graph if node.op_type in batch_axes.RECURRENT and node.inputs[0] in inputs)
        lead = next(value for value in inputs if value is node.inputs[0])
        axis = 0 if node.attributes.get_int("layout") else 1
    elif _is_fixed(shapes[lead][0]):
        # A state may have more axes than the signal, and share the name of its first.
        lead = next((value for value in inputs if _is_shared(shapes[value][0], shapes[lead])), lead)
    name = shapes[lead][axis]
    if _is_fixed(name):
        return {}
    places = {}
    for value, shape in shapes.items():
        if isinstance(name, str) and name in shape:
            places[value] = Place(shape.index(name))
        elif not _is_fixed(shape[0]) and (value in inputs or shape[0] == name):
            places[value] = Place(axis if value is lead else 0)
    return places | {lead: Place(axis)}


def _is_fixed(size: int | str | None) -> bool:
    return isinstance(size, int) and size > 0


def _is_shared(size: int | str | None, shape: list[int | str | None]) -> bool:
    return isinstance(size, str) and size in shape


def _lost_outputs(draft: Draft, flow: Flow) -> dict[ir.Value, Place]:
    """Behind operators that have no rule, the batch is taken to come first. The proof tests that."""
    places = {}
    for value in draft.graph.outputs:
        if value in flow.places and flow.places[value] is None:
            shape = sizes_of(value)
            if shape == [] or (shape and isinstance(shape[0], int) and shape[0] != flow.size):
                raise PorterError(
                    f"cannot tell which axis of {value.name} has the batch. "
                    "Cut the graph before it, or export the model again with a dynamic batch."
                )
            if shape and shape[0] == flow.size:
                places[value] = Place(0)
    return places


class _Rewriter:
    def __init__(self, draft: Draft, flow: Flow, size: int | str) -> None:
        self._draft, self._flow, self._size = draft, flow, size

    def run(self) -> None:
        for node, step in self._flow.steps.items():
            place = step.places[0] if step.places else None
            if place is None:
                continue
            for position, axis in step.repeated.items():
                self._repeat(node, position, Place(axis, place.outer))
            if node.domain in ("", "ai.onnx") and SIZES_AT.get(node.op_type, len(node.inputs)) < len(node.inputs):
                self._resize(node, SIZES_AT[node.op_type], place)

    def _add(self, op: str, inputs: list[Any], attributes: Any = None) -> ir.Value:
        """Lists among the inputs become constants."""
        values: list[ir.Value | None] = [
            self._draft.constant("batch/sizes", np.array(given, np.int64)) if isinstance(given, list) else given
            for given in inputs
        ]
        return self._draft.add(self._draft.graph, op, values, f"batch/{op.lower()}", attributes)

    @cached_property
    def _count(self) -> ir.Value:
        """The new batch size, as a vector of one element."""
        return self._add("Gather", [self._add("Shape", [self._flow.lead]), [self._flow.axis]])

    def _sizes(self, sizes: list[int], axis: int, each: int) -> ir.Value:
        """These sizes, with `each` for every sample on one axis."""
        if isinstance(self._size, int):
            sizes = [*sizes[:axis], each * self._size, *sizes[axis + 1 :]]
            return self._draft.constant("batch/sizes", np.array(sizes, np.int64))
        count = self._count if each == 1 else self._add("Mul", [self._count, [each]])
        parts = [sizes[:axis], count, sizes[axis + 1 :]]
        return self._add("Concat", [part for part in parts if part is count or part], {"axis": 0})

    def _repeat(self, node: ir.Node, position: int, place: Place) -> None:
        """The first sample's share of a constant, such as a zero state, once for each sample."""
        value, old = node.inputs[position], self._flow.size
        shape = sizes_of(value)
        size = shape[place.axis] if shape else old
        each = size // old if isinstance(size, int) else 1
        inner = max(1, each // place.outer)
        first = [[[block * old * inner + item for item in range(inner)]] for block in range(place.outer)]
        repeated = self._add("Tile", [first, self._sizes([1, 1, 1], 1, 1)])
        indices = self._add("Reshape", [repeated, [-1]])
        node.replace_input_with(position, self._add("Gather", [value, indices], {"axis": place.axis}))

    def _resize(self, node: ir.Node, position: int, place: Place) -> None:
        target, before = node.inputs[position], sizes_of(node.inputs[0]) or []
        entries, axis = entries_of(target), place.axis
        if not entries:
            return
        if node.op_type == "Expand":
            axis -= len(sizes_of(node.outputs[0]) or entries) - len(entries)
        elif "axes" in node.attributes:
            axes = [listed % (len(before) or 1) for listed in node.attributes["axes"].as_ints()]
            axis = axes.index(axis) if axis in axes else -1
        written = entries[axis] if axis >= 0 else None
        if written is None or written <= 0 or (node.op_type == "Expand" and written == 1):
            return
        if written % self._flow.size:
            raise PorterError(f"cannot change the batch size: {label(node)} resizes the batch axis.")
        each, sizes = written // self._flow.size, [size or 0 for size in entries]
        if None in entries:
            others = self._add("Mul", [target, [int(number != axis) for number in range(len(sizes))]])
            new = self._add("Add", [others, self._sizes([0] * len(sizes), axis, each)])
        elif node.op_type == "Reshape" and (free := self._free(node, sizes, axis)) is not None:
            sizes[axis] = free
            node.attributes.pop("allowzero", None)
            new = self._draft.constant(f"{node.outputs[0].name}_shape", np.array(sizes, np.int64))
        else:
            new = self._sizes(sizes, axis, each)
        node.replace_input_with(position, new)

    def _free(self, reshape: ir.Node, sizes: list[int], axis: int) -> int | None:
        """Reshape's own ways to leave a size open: -1 for what is left, and 0 for as the input has it."""
        data = reshape.inputs[0]
        before, source = sizes_of(data), self._flow.places.get(data) if data else None
        if 0 in sizes and reshape.attributes.get_int("allowzero"):
            return None
        if source and source.axis == axis and before and before[axis] == sizes[axis]:
            return 0
        return None if -1 in sizes else -1
