"""Rewrite each place where the exporter hard-coded the old batch size."""

from functools import cached_property, partial
from typing import Any

import numpy as np
import onnx_ir as ir

from porter.jobs.onnx.batch.search import SIZES_AT, Flow
from porter.jobs.onnx.batch.steps import Lookup
from porter.jobs.onnx.edited_graph import EditedGraph, Place, label
from porter.jobs.onnx.sizes import entries_of, measured_for, sizes_of
from porter.support.errors import PorterError


class BatchRewriter:
    def __init__(self, draft: EditedGraph, flow: Flow, size: int | str) -> None:
        self._draft, self._flow, self._size = draft, flow, size

    def run(self) -> None:
        for node, step in self._flow.steps.items():
            for position, repeated in step.repeated.items():
                self._repeat(node, position, repeated)
            if step.lookup:
                self._offset_indices(node, step.lookup)
            place = step.places[0] if step.places else None
            is_told_sizes = SIZES_AT.get(node.op_type, len(node.inputs)) < len(node.inputs)
            if place and is_told_sizes and node.domain in ("", "ai.onnx"):
                self._resize(node, SIZES_AT[node.op_type], place)

    def _add(self, op: str, inputs: list[Any], attributes: Any = None, graph: ir.Graph | None = None) -> ir.Value:
        """Add a node, turning lists into constants. A node that reads a body's tensors must go in that `graph`."""
        values: list[ir.Value | None] = [
            self._draft.constant("batch/sizes", np.array(given, np.int64)) if isinstance(given, list) else given
            for given in inputs
        ]
        return self._draft.add(
            self._draft.graph if graph is None else graph, op, values, f"batch/{op.lower()}", attributes
        )

    @cached_property
    def _count(self) -> ir.Value:
        """The new batch size, as a vector of one element."""
        return self._add("Gather", [self._add("Shape", [self._flow.lead]), [self._flow.axis]])

    def _sizes(self, sizes: list[int], axis: int, each: int) -> ir.Value:
        """Return `sizes` as a tensor, with `each` times the new batch size on `axis`."""
        if isinstance(self._size, int):
            sizes = [*sizes[:axis], each * self._size, *sizes[axis + 1 :]]
            return self._draft.constant("batch/sizes", np.array(sizes, np.int64))
        count = self._count if each == 1 else self._add("Mul", [self._count, [each]])
        parts = [sizes[:axis], count, sizes[axis + 1 :]]
        return self._add("Concat", [part for part in parts if part is count or part], {"axis": 0})

    def _repeat(self, node: ir.Node, position: int, place: Place) -> None:
        """Repeat the first sample of a constant input, such as a zero state, for each sample of the new batch."""
        value, old = node.inputs[position], self._flow.size
        shape = sizes_of(value)
        size = shape[place.axis] if shape else old
        each = size // old if isinstance(size, int) else 1
        inner = max(1, each // place.outer)
        first = [[[block * old * inner + item for item in range(inner)]] for block in range(place.outer)]
        repeated = self._add("Tile", [first, self._sizes([1, 1, 1], 1, 1)])
        indices = self._add("Reshape", [repeated, [-1]])
        node.replace_input_with(position, self._add("Gather", [value, indices], {"axis": place.axis}, node.graph))

    def _offset_indices(self, node: ir.Node, lookup: Lookup) -> None:
        """Offset the indices so that they point into each sample. They may be negative, or be offset already."""
        add = partial(self._add, graph=node.graph)
        zero, length = (self._draft.constant("batch/index", np.int64(number)) for number in (0, lookup.length))
        end = add("Mul", [add("Gather", [self._count, zero]), length])
        spread = [-1 if axis == lookup.axis else 1 for axis in range(len(sizes_of(node.inputs[1]) or ()))]
        starts = add("Reshape", [add("Range", [zero, end, length]), spread])
        given = add("Cast", [node.inputs[1]], {"to": ir.DataType.INT64})
        indices = add("Add", [add("Mod", [given, length]), starts])
        if lookup.coordinate:
            others = add("Mul", [given, [1 - flag for flag in lookup.coordinate]])
            indices = add("Add", [others, add("Mul", [indices, list(lookup.coordinate)])])
        node.replace_input_with(1, indices)

    def _follows_batch(self, sizes: ir.Value | None) -> bool:
        """Whether these sizes are computed from those of a tensor that has the batch."""
        return any(value in self._flow.places for value in measured_for(sizes))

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
        if written is None and axis >= 0 and not self._follows_batch(target):
            after = sizes_of(node.outputs[0])
            written = size if after and isinstance(size := after[place.axis], int) else None
        if written is None or written <= 0 or (node.op_type == "Expand" and written == 1):
            return
        if written % self._flow.size:
            raise PorterError(f"cannot change the batch size: {label(node)} resizes the batch axis.")
        each, sizes = written // self._flow.size, [size or 0 for size in entries]
        if None in entries:
            kept = [int(number != axis) for number in range(len(sizes))]
            others = self._add("Mul", [target, kept], graph=node.graph)
            new = self._add("Add", [others, self._sizes([0] * len(sizes), axis, each)], graph=node.graph)
        elif node.op_type == "Reshape" and (free := self._free(node, sizes, axis)) is not None:
            sizes[axis] = free
            node.attributes.pop("allowzero", None)
            new = self._draft.constant(f"{node.outputs[0].name}_shape", np.array(sizes, np.int64))
        else:
            new = self._sizes(sizes, axis, each)
        node.replace_input_with(position, new)

    def _free(self, reshape: ir.Node, sizes: list[int], axis: int) -> int | None:
        """Return a Reshape size that leaves the axis open, if one works: 0 copies the input's, and -1 infers it."""
        data = reshape.inputs[0]
        before, source = sizes_of(data), self._flow.places.get(data) if data else None
        if 0 in sizes and reshape.attributes.get_int("allowzero"):
            return None
        if source and source.axis == axis and before and before[axis] == sizes[axis]:
            return 0
        return None if -1 in sizes else -1
