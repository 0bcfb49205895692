"""The one way in which readers make a network. It works out each step's shapes, and folds what it can."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from porter.formats import dtypes
from porter.network import folding, sizes
from porter.network.operators.arithmetic import Cast, MatMul, Pointwise, Reduce, broadcast
from porter.network.operators.arrangement import (
    WHOLE,
    Concatenate,
    Counting,
    Expand,
    Gather,
    Index,
    Indexing,
    Interval,
    Lengths,
    Pad,
    Reshape,
    Split,
    Stacking,
    Transpose,
)
from porter.network.reading import Needs
from porter.network.settings import Settings
from porter.network.sizes import Element, Free, Size
from porter.network.steps import (
    Axes,
    Edge,
    Foreign,
    ModulePath,
    Operator,
    Owner,
    Step,
    TensorType,
    Untranslatable,
    constant,
    free_edges,
    needed,
)
from porter.support.arrays import Array

#: The dtype of a tensor that comes from a step which could not be read.
VAGUE = "unknown"
# Exporters write the largest integer for a slice that runs to the end.
_ENDLESS = 10**9


class Builder:
    def __init__(self, needs: Needs, batch: Free | None = None, outer: "Builder | None" = None) -> None:
        """`batch` is the batch size, if the source was saved for one sample and is read for any number."""
        self.needs, self.batch, self._outer = needs, batch, outer
        self.steps: list[Step] = []
        #: What the next steps are called, and where they lie in the source.
        self.name: str = outer.name if outer else ""
        self.owners: tuple[Owner, ...] = ()
        self.path: ModulePath = ()
        #: What the reader took for granted.
        self.assumptions: list[str] = outer.assumptions if outer else []
        #: What only training uses and is not carried over, with the layers that have it.
        self.left_behind: dict[str, list[str]] = {}
        self._makers: dict[Edge, Step] = {}
        #: For each free length, the first tensor that has it.
        self._holders: dict[Size, Edge] = {}

    def inner(self) -> "Builder":
        """Start the body of a loop or a branch. It may use any tensor of this network."""
        return Builder(self.needs, self.batch, self)

    @property
    def is_inner(self) -> bool:
        return self._outer is not None

    def given(self, edge: Edge) -> Edge:
        """Declare an input."""
        for size in edge.axes:
            self._holders.setdefault(size, edge)
        return edge

    def maker(self, edge: Edge) -> Step | None:
        return self._makers.get(edge)

    def is_from_inputs(self, edge: Edge) -> bool:
        return edge.values is None and bool(free_edges(needed(self.steps, [edge]), [edge]))

    # Steps

    def add(self, operator: Operator, /, *inputs: Edge, **named: Edge | None) -> Edge:
        return self.add_many(operator, *inputs, **named)[0]

    def add_many(self, operator: Operator, /, *inputs: Edge, **named: Edge | None) -> list[Edge]:
        extras = {role: edge for role, edge in named.items() if edge is not None}
        found = operator.types(*inputs, **extras)
        types = found if isinstance(found, list) else [found]
        if not extras and (known := folding.folded(self, operator, inputs, types)):
            return known
        step = self.append(operator, inputs, types, extras)
        return step.outputs

    def append(
        self, operator: Operator, inputs: Sequence[Edge], types: Iterable[TensorType], extras: Mapping[str, Edge] = {}
    ) -> Step:
        """Add a step as it is, with results of these types."""
        outputs = [Edge(*result, label=self.name) for result in types]
        step = Step(operator, self.name, list(inputs), outputs, dict(extras), owners=self.owners, path=self.path)
        own = {size for edge in step.operands for size in edge.axes}
        unknowns = [part for size in operator.sizes() for part in sizes.unknowns(size, own.__contains__)]
        step.measured = list(dict.fromkeys(self._holder(size) for size in unknowns if size not in own))
        for edge in outputs[:1]:
            edge.bounds = folding.bounds(operator, inputs)
        self.keep(step)
        return step

    def keep(self, step: Step) -> None:
        self.steps.append(step)
        for edge in step.outputs:
            self._makers[self.given(edge)] = step

    def _holder(self, size: Free) -> Edge:
        ((part, _),) = size.parts
        if isinstance(part, Element):
            return part.edge
        if size not in self._holders and self._outer is None:
            raise Untranslatable("it needs a length that only the inside of a loop or a branch has")
        return self._holders[size] if size in self._holders or not self._outer else self._outer._holder(size)

    def read(
        self,
        source: Foreign,
        inputs: Sequence[Edge],
        count: int,
        reader: Callable[[], Any] | None,
        types: Callable[[], list[TensorType]],
    ) -> list[Any]:
        """Read one operation of the source, which has `count` results.

        `reader` adds porter's own steps for it, and gives one result or a list. `types` asks the source's library.
        """
        is_plugins = source.name in self.needs.kinds
        reason = "" if reader or is_plugins else "it has no translator"
        if any(edge.dtype == VAGUE for edge in inputs):
            return self.refuse(source.name, inputs, count, reason)
        try:
            if is_plugins and self.needs.accepts(step := self.append(source, inputs, types())):
                return step.outputs
            if reader is None:
                raise Untranslatable("it has no translator")
            found = reader()
            if isinstance(source.settings, Settings):
                source.settings.require_all_read()
        except Untranslatable as refusal:
            reason = str(refusal)
        except (ValueError, IndexError, KeyError, TypeError) as error:
            reason = f"its inputs or attributes are not as its specification has them ({error})"
        else:
            results = found if isinstance(found, list) else [found]
            lacking = max(count - len(results), 0)
            reason = "porter translates only its first results"
            return [*results, *(self.refuse(source.name, inputs, lacking, reason) if lacking else ())]
        return folding.computed(source, inputs) or self.refuse(source.name, inputs, count, reason)

    def refuse(self, kind: str, inputs: Sequence[Edge], count: int, reason: str) -> list[Edge]:
        """Add a step that cannot be written. Reading goes on, so that one error can list all such steps."""
        step = self.append(Foreign(kind), inputs, [TensorType((), VAGUE)] * count)
        step.unreadable = reason
        return step.outputs

    # Sizes

    def lengths(self, items: Array | Sequence[Size], dtype: str = "int64") -> Edge:
        """Make a tensor of sizes. The code computes it only if some step needs it as a tensor."""
        array = np.array(items, object)
        if not any(isinstance(item, Free) for item in array.flat):
            return constant(array.astype(dtype))
        edge = self.append(
            Lengths(tuple(array.flat), array.shape, dtype), [], [TensorType(array.shape, dtype)]
        ).outputs[0]
        edge.items = array
        return edge

    def length(self, size: Size, dtype: str = "int64") -> Edge:
        return self.lengths(np.array(size, object), dtype)

    def sizes(self, edge: Edge) -> list[Size]:
        """Give the elements of a shape or another small tensor of integers."""
        known = edge.items if edge.values is None else edge.values
        if known is not None:
            return [item if isinstance(item, Free) else int(item) for item in known.flat]
        count = sizes.product(edge.axes)
        if isinstance(count, Free):
            raise Untranslatable("it is given a shape of unknown length")
        maker = self.maker(edge)
        if maker and isinstance(maker.operator, Concatenate) and edge.rank == 1:
            return [size for part in maker.inputs for size in self.sizes(part)]
        return [Free.of(Element(edge, place)) for place in range(count)]

    # Common steps

    def apply(self, function: str, *operands: Edge | float) -> Edge:
        """Apply a pointwise function. A Python number gets the dtype of the tensors beside it."""
        edges = [operand for operand in operands[function == "where" :] if isinstance(operand, Edge)]
        dtype = dtypes.named(edges[0].dtype if edges else "float32")
        inputs = [operand if isinstance(operand, Edge) else constant(np.array(operand, dtype)) for operand in operands]
        return self.add(Pointwise(function), *inputs)

    def cast(self, x: Edge, dtype: str) -> Edge:
        return self.add(Cast(dtype), x)

    def matmul(self, left: Edge, right: Edge) -> Edge:
        return self.add(MatMul(), left, right)

    def reduce(self, function: str, x: Edge, axes: Iterable[int], *, keeps: bool = False) -> Edge:
        reduced = tuple(sorted({x.axis(axis) for axis in axes})) if x.rank else ()
        if not reduced:
            return self.apply("absolute", x) if function == "norm" else x
        return self.add(Reduce(function, reduced, keeps), x)

    def count(self, stop: Size, dtype: str = "int64") -> Edge:
        return self.add(Counting(), *(self.length(size, dtype) for size in (0, stop, 1)))

    def transpose(self, x: Edge, *order: int) -> Edge:
        return self.add(Transpose(tuple(map(x.axis, order))), x)

    def move_axis(self, x: Edge, old: int, new: int) -> Edge:
        order = [axis for axis in range(x.rank) if axis != x.axis(old)]
        order.insert(x.axis(new), x.axis(old))
        return self.transpose(x, *order)

    def reshape(self, x: Edge, lengths: Sequence[Size], *, is_stated: bool = True) -> Edge:
        """One of the lengths may be -1. Those that a file states may have been written for one sample."""
        if is_stated and (place := self._moved_batch(x, lengths)) is not None:
            return self.move_axis(x, x.axes.index(self.batch), place)
        target = self._for_any_batch(x, list(lengths)) if is_stated else list(lengths)
        total = sizes.product(x.axes)
        if -1 in target:
            rest = -sizes.product(target)
            target = [(total // rest if rest else 0) if size == -1 else size for size in target]
        if isinstance(total, int) and isinstance(new_total := sizes.product(target), int) and total != new_total:
            raise Untranslatable("its new shape does not fit its input")
        start = end = 0
        while start < min(x.rank, len(target)) and x.axes[start] == target[start]:
            start += 1
        while end < min(x.rank, len(target)) - start and x.axes[-1 - end] == target[-1 - end]:
            end += 1
        middle = target[start : len(target) - end]
        # One free length can be left to the code, which then need not read it from another tensor.
        free = [place for place, size in enumerate(middle) if isinstance(size, Free)]
        if free and 0 not in x.axes:
            middle[max(free, key=lambda place: middle[place] not in x.axes)] = -1
        operator = Reshape(start, x.rank - end, tuple(middle))
        stated = TensorType(target, x.dtype)
        return (folding.folded(self, operator, [x], [stated]) or self.append(operator, [x], [stated]).outputs)[0]

    def _moved_batch(self, x: Edge, target: Sequence[Size]) -> int | None:
        """For one sample, a converter writes a transpose of the batch axis as a reshape. Give its new place."""
        if self.batch not in x.axes or list(target).count(1) != 1:
            return None
        is_moved = [size for size in x.axes if size != self.batch] == [size for size in target if size != 1]
        return list(target).index(1) if is_moved else None

    def _for_any_batch(self, x: Edge, target: list[Size]) -> list[Size]:
        """Put the batch size into a shape that was written for one sample."""
        batch = self.batch
        holding = [
            axis for axis, size in enumerate(x.axes) if isinstance(size, Free) and batch and size.parts == batch.parts
        ]
        if not batch or len(holding) != 1 or not target or any(isinstance(size, Free) for size in target):
            return target
        single, axis = [size // batch if place in holding else size for place, size in enumerate(x.axes)], holding[0]
        if -1 in target:
            rest = sizes.product(single) // -sizes.product(target)
            target = [rest if size == -1 else size for size in target]
        before, within = sizes.product(single[:axis]), sizes.product(single[: axis + 1])
        starts = [sizes.product(target[:place]) for place in range(len(target))]
        # It goes to an axis of length 1 in its place if there is one, or else into the axis that it was merged with.
        ones = [place for place, start in enumerate(starts) if target[place] == 1 and start in (before, within)]
        fitting = [
            place
            for place, start in enumerate(starts)
            if isinstance(start, int) and isinstance(before, int) and start <= before
        ]
        # In a loop, a first axis of length 1 is usually that of the steps.
        place = ones[-1 if self.is_inner else 0] if ones else fitting[-1] if fitting else 0
        if not ones and place and starts[place] == before and target[place:] == single[axis + 1 :]:
            place -= 1
        return [size * batch if other == place else size for other, size in enumerate(target)]

    def squeeze(self, x: Edge, axes: Iterable[int] | None = None) -> Edge:
        dropped = {axis for axis, size in enumerate(x.axes) if size == 1} if axes is None else set(map(x.axis, axes))
        if self.batch in [x.axes[axis] for axis in dropped]:
            raise Untranslatable("it drops the batch")
        return self.reshape(x, [size for axis, size in enumerate(x.axes) if axis not in dropped])

    def unsqueeze(self, x: Edge, *axes: int) -> Edge:
        lengths = list(x.axes)
        for axis in sorted(axis % (x.rank + len(axes)) for axis in axes):
            lengths.insert(axis, 1)
        return self.reshape(x, lengths)

    def along(self, vector: Edge, axis: int, rank: int) -> Edge:
        """Shape a vector so that it broadcasts along one axis of a tensor of this rank."""
        return self.reshape(vector, [sizes.product(vector.axes), *[1] * (rank - 1 - axis % rank)])

    def index(self, x: Edge, indices: Mapping[int, Index]) -> Edge:
        """Take these parts of some axes, and the whole of the others."""
        by_axis = {x.axis(axis): index for axis, index in indices.items()}
        plain = [self._plainly(by_axis.get(axis, WHOLE), size) for axis, size in enumerate(x.axes)]
        return self.add(Indexing(tuple(plain)), x)

    def _plainly(self, index: Index, size: Size) -> Index:
        """Leave out the bounds that cut nothing off."""
        if not isinstance(index, Interval):
            return index
        start, stop, stride = index
        if stride < 0:
            is_endless = isinstance(stop, int) and stop < (-size if isinstance(size, int) else -_ENDLESS)
            is_last = start == -1 or (isinstance(start, int) and start >= _ENDLESS)
            return Interval(None if is_last else start, None if is_endless else stop, stride)
        end = size if isinstance(size, int) else 1 if size == self.batch else _ENDLESS
        is_to_end = stop == size or (isinstance(stop, int) and stop >= end)
        is_from_start = isinstance(start, int) and start <= -_ENDLESS
        return Interval(None if is_from_start else start or None, None if is_to_end else stop, stride)

    def flip(self, x: Edge, *axes: int) -> Edge:
        return self.index(x, dict.fromkeys(axes, Interval(stride=-1)))

    def gather(self, x: Edge, indices: Edge, axis: int = 0, batch_axes: int = 0) -> Edge:
        is_known = indices.is_constant or indices.items is not None
        if is_known and not indices.rank:
            return self.index(x, {axis: self.sizes(indices)[0]})
        if indices.is_constant and indices.rank == 1 and not batch_axes and indices.shape[0] and not x.is_weight:
            first, *rest = map(int, indices.stored())
            stride = rest[0] - first if rest else 1
            stop = first + stride * len(rest) + 1
            if first >= 0 and stride > 0 and [first, *rest] == list(range(first, stop, stride)) and x.shape[axis]:
                return self.index(x, {axis: Interval(first, stop, stride)})
        return self.add(Gather(x.axis(axis), batch_axes), x, indices)

    def expand(self, x: Edge, lengths: Sequence[Size]) -> Edge:
        """Broadcast x and the shape against each other."""
        target = broadcast([tuple(lengths), x.axes])
        own = (None,) * (len(target) - x.rank) + x.axes
        kept = [-1 if old == new and isinstance(new, Free) else new for old, new in zip(own, target, strict=True)]
        return self.add(Expand(tuple(kept)), x)

    def concatenate(self, parts: Sequence[Edge], axis: int) -> Edge:
        axis = parts[0].axis(axis)
        batched = next((part for part in parts if self.batch in part.axes), None)
        if batched and self.batch:
            # A constant part was stored for one sample.
            ones: Axes = tuple(
                size if size == self.batch and place != axis else 1 for place, size in enumerate(batched.axes)
            )
            parts = [self.expand(part, ones) for part in parts]
        return self.add(Concatenate(axis), *parts)

    def stack(self, parts: Sequence[Edge], axis: int) -> Edge:
        return self.add(Stacking(axis % (parts[0].rank + 1)), *parts)

    def split(self, x: Edge, axis: int, lengths: Sequence[Size]) -> list[Edge]:
        """One of the lengths may be -1."""
        rest = x.axes[axis] - sum(size for size in lengths if size != -1)
        if len(lengths) == 1:
            return [x]
        return self.add_many(Split(x.axis(axis), tuple(rest if size == -1 else size for size in lengths)), x)

    def chunk(self, x: Edge, axis: int, count: int) -> list[Edge]:
        return self.split(x, axis, [x.axes[axis] // count] * count)

    def pad(self, x: Edge, amounts: Mapping[int, Sequence[Size]], mode: str = "constant", filling: float = 0) -> Edge:
        """`amounts` says what goes before and after some axes."""
        by_axis = {x.axis(axis): (before, after) for axis, (before, after) in amounts.items()}
        return self.add(Pad(tuple(by_axis.get(axis, (0, 0)) for axis in range(x.rank)), mode, filling), x)

    def full(self, lengths: Sequence[Size], filling: Any, dtype: str) -> Edge:
        return self.expand(constant(np.array(filling, dtypes.named(dtype))), lengths)

    def clamp(self, x: Edge, low: Any = -math.inf, high: Any = math.inf) -> Edge:
        """Leave out a bound that x is known to keep."""
        has_low, has_high = low > x.bounds[0], high < x.bounds[1]
        if x.is_float and low == 0 and (high == 6 if has_high else has_low):
            return self.apply("relu6" if has_high else "relu", x)
        if has_low and has_high:
            return self.apply("clip", x, low, high)
        return self.apply("maximum", x, low) if has_low else self.apply("minimum", x, high) if has_high else x

    def one_hot(self, ids: Edge, depth: Size, on: Edge, off: Edge, axis: int) -> Edge:
        """An id out of range gives a row of `off` values."""
        hits = self.apply("equal", self.unsqueeze(ids, -1), self.count(depth, ids.dtype))
        return self.move_axis(self.apply("where", hits, on, off), -1, axis)
