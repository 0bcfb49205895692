"""Make a survey from a run's single operations, in any framework, without keeping their values."""

import collections
import math
import re
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from porter.running.operations import OperationSink, View, plain_name
from porter.running.recorder import leaves
from porter.running.redo import Kernel
from porter.running.survey import (
    TABLE,
    InputKey,
    Limit,
    Operation,
    Ranking,
    Reach,
    Routing,
    Survey,
    Threshold,
    Work,
    input_key,
)
from porter.support.arrays import Array

_COMPARES = re.compile(r"clamp(min|max)?|clip(byvalue)?|hardtanh|m(ax|in)(imum)?|[gl][te]|(greater|less)(or)?(equal)?")
_EQUALS = re.compile(r"eq|ne|(not)?equal|isin")
_CASTS = re.compile(r"tocopy|cast")
_RANKS = re.compile(r"topk|(arg)?sort|argm(ax|in)|m(ax|in)|nms")
_LOOKS_UP = re.compile(r"embedding(bag)?|(resource)?gather|index(select)?")
_MOVES = re.compile(
    r"(unsafe)?view|reshape|flatten|(un)?squeeze|expand(dims)?|t|transpose|permute|tocopy|cast|clone|identity|alias"
    r"|(strided)?slice|select|split.*|unbind|index|gather|.*pad.*"
)
_MULTIPLIES = re.compile(r".*mm|.*matmul|linear|einsum")
_CONVOLVES = re.compile(r".*conv(olution|transpose|\dd.*)?")
_RECURS = re.compile(r".*(lstm|gru|rnn).*")
_ATTENDS = re.compile(r".*(attention|transformerencoder).*")
_SLIDES = re.compile(r".*(conv(?!ert)|pool|upsample|resize|im2col).*")
_OVERFLOWS = re.compile(r"pow|mul|exp|square|.*mm|.*matmul|sum|mean|add|tocopy|cast|.*conv.*|.*norm.*|var")
#: The bounds that an operation has without being given any. Below 0.1, a tanh hardly differs from no step at all.
_OWN_BOUNDS = {"relu": (0,), "relu6": (0, 6), "hardswish": (-3, 3), "hardsigmoid": (-3, 3), "tanh": (0.1,)}
_BOUND_ARGUMENTS = re.compile(r"\d|self|other|m(in|ax)(_val)?")
#: For each narrow type: its largest value, and the whole number up to which it skips none.
_NARROW_TYPES = {
    "float16": (65504, 2048),
    "bfloat16": (math.inf, 256),
    "int8": (127, 127),
    "uint8": (255, 255),
    "int16": (32767, 32767),
}
# A bound this large stands for none.
_NO_BOUND = 1e9
_MOST_EXPERTS = 1024
_MOST_FILLING = 1024
# Scores this close may change places by rounding alone.
_TIED = 1e-6
# Unfused attention writes its scores about this many times.
_SCORE_COPIES = 6


class _Origin(NamedTuple):
    #: Tells the tensor from a later one that gets its id.
    tensor: Any
    #: A bit for each of the model's inputs that it depends on.
    inputs: int
    #: The weight that it is, or was computed from.
    weight: str
    #: Whether it holds only values of its one input, in any shape and type.
    is_copy: bool = False


_CONSTANT = _Origin(None, 0, "")


def are_tied(first: Array, second: Array) -> Array:
    return np.asarray(np.abs(first - second) <= _TIED * np.abs(first))


def _shape(tensor: Any) -> tuple[int, ...]:
    try:
        return tuple(int(length) for length in tensor.shape)
    except (TypeError, ValueError, RuntimeError):  # a ragged or nested tensor has no one shape
        return ()


def _size(tensor: Any) -> int:
    return math.prod(_shape(tensor))


def _type_name(tensor: Any) -> str:
    return str(getattr(tensor.dtype, "name", tensor.dtype)).rpartition(".")[2]


def _is_float(tensor: Any) -> bool:
    return "float" in _type_name(tensor)


class Surveyor(OperationSink[Survey]):
    def __init__(self, view: View, *, in_depth: bool = False) -> None:
        """`in_depth` also looks for ties and overflows, which takes a pass over the values of most operations."""
        self._view = view
        self._in_depth = in_depth
        self._survey = Survey()
        self._origins: dict[int, _Origin] = {}
        self._inputs: list[Array | None] = []
        self._work = collections.Counter[str]()
        self._scores = 0
        #: The rankings that no weight has followed yet. Such a one may only list a model's best classes.
        self._rankings: dict[Operation, Routing] = {}

    def weight(self, tensor: object, name: str, variable: object = None) -> None:
        self._set_origin(tensor, 0, name)

    def inputs(self, tensors: object) -> None:
        for position, (_, tensor) in enumerate(leaves(tensors)):
            self._set_origin(tensor, 1 << position, "", is_copy=True)
            self._inputs.append(self._view(tensor))

    def _set_origin(self, tensor: object, inputs: int, weight: str, *, is_copy: bool = False) -> None:
        if type(tensor).__weakrefoffset__:
            self._origins[id(tensor)] = _Origin(weakref.ref(tensor), inputs, weight, is_copy)

    def _origin(self, tensor: object) -> _Origin:
        origin = self._origins.get(id(tensor))
        return origin if origin and origin.tensor() is tensor else _CONSTANT

    def needs_place(self, label: str) -> bool:
        name = plain_name(label)
        kinds = (_COMPARES, _CASTS, _RANKS)
        return self._in_depth or name in _OWN_BOUNDS or any(kind.fullmatch(name) for kind in kinds)

    def record(
        self,
        operation: Operation,
        arguments: Mapping[str, object],
        result: object,
        *,
        in_place: bool = False,
        kernel: Kernel | None = None,
    ) -> None:
        operands = [tensor for _, tensor in leaves(arguments)]
        results = [tensor for _, tensor in leaves(result)]
        inputs, weight = 0, ""
        for origin in map(self._origin, operands):
            inputs, weight = inputs | origin.inputs, weight or origin.weight
        if inputs and weight:
            self._routing_is_used()
        name = plain_name(operation.label)
        if operands and results:
            self._count(name, operands, results[0])
            # What is computed from weights alone is the same for every input.
            if inputs or not weight:
                self._study(name, operation, arguments, operands, results)
            self._study_tables(name, operands, results[0])
        first = self._origin(operands[0]) if operands else _CONSTANT
        is_copy = first.is_copy and first.inputs == inputs and bool(_MOVES.fullmatch(name))
        for tensor in results:
            self._set_origin(tensor, inputs, "" if inputs else weight, is_copy=is_copy)

    def _study(
        self, name: str, operation: Operation, arguments: Mapping[str, object], operands: list[Any], results: list[Any]
    ) -> None:
        if _RANKS.fullmatch(name) and not _is_float(results[-1]) and _is_float(operands[0]):
            self._study_ranking(operation, arguments, operands[-1] if name == "nms" else operands[0], results[-1])
        elif name in _OWN_BOUNDS or _COMPARES.fullmatch(name):
            self._study_comparison(name, operation, arguments, operands)
        elif _CASTS.fullmatch(name):
            self._study_cast(operation, operands[0], results[0])
        elif _EQUALS.fullmatch(name):
            self._study_special_ids(arguments, operands)
        if self._in_depth and _OVERFLOWS.fullmatch(name) and _is_float(results[0]):
            has_overflow = np.isposinf(self._values(results[0])).any()
            if has_overflow and all(np.isfinite(self._values(tensor)).all() for tensor in operands):
                self._survey.overflows.append(operation)

    def _values(self, tensor: object) -> Array:
        values = self._view(tensor)
        return np.zeros(0) if values is None or values.dtype.kind not in "biuf" else values

    def _count(self, name: str, operands: Sequence[Any], result: Any) -> None:
        size, shape = _size(result), _shape(result)
        weights = [tensor for tensor in operands if self._origin(tensor).weight]
        self._work["operations"] += 1
        if len(weights) == len(operands) or not shape:
            return
        self._work["values"] += size
        self._survey.takes_images |= len(shape) > 3 and bool(_SLIDES.fullmatch(name))
        kernel = max(weights, key=_size, default=operands[-1])
        if _MULTIPLIES.fullmatch(name) and len(operands) > 1:
            left = operands[-2] if name.endswith(("addmm", "addbmm")) else operands[0]
            self._add_products(size * (_shape(left) or (1,))[-1], weights)
        elif _CONVOLVES.fullmatch(name) and len(shape) > 2:
            channels = shape[1] if shape[1] in _shape(kernel)[:2] else shape[-1]
            self._add_products(size * _size(kernel) // max(channels, 1), weights)
        elif _RECURS.fullmatch(name):
            self._add_products(size * sum(map(_size, weights)) // max(shape[-1], 1), weights)
        elif _ATTENDS.fullmatch(name) and len(shape) > 2:
            self._count_fused_attention(operands, shape, weights)
        elif "softmax" in name and len(shape) > 2 and shape[-1] - shape[-2] in (0, 1):
            self._scores = max(self._scores, size)
            self._survey.positions = max(self._survey.positions, shape[-2])

    def _count_fused_attention(self, operands: Sequence[Any], shape: tuple[int, ...], weights: Sequence[Any]) -> None:
        """Its scores count although it never stores them, since the other model or a diagnosis may."""
        keys = _shape(operands[1])[-2] if len(operands) > 1 and len(_shape(operands[1])) > 2 else shape[-2]
        rows = math.prod(shape[:-1])
        self._add_products(rows * (2 * keys * shape[-1] + sum(map(_size, weights))), weights)
        self._work["values"] += _SCORE_COPIES * rows * keys
        self._scores = max(self._scores, rows * keys)
        self._survey.positions = max(self._survey.positions, keys)

    def _add_products(self, count: int, weights: Sequence[Any]) -> None:
        self._work["multiply_adds"] += count
        self._work["weights"] += sum(map(_size, weights))

    def _study_comparison(
        self, name: str, operation: Operation, arguments: Mapping[str, object], operands: list[Any]
    ) -> None:
        operand = max(operands, key=lambda tensor: (bool(self._origin(tensor).inputs), _size(tensor)))
        values = self._values(operand)
        if name in _OWN_BOUNDS:
            self._note(operation, np.abs(values) if name == "tanh" else values, _OWN_BOUNDS[name])
            return
        bounds = [-1.0, 1.0] if name == "hardtanh" and len(arguments) == 1 else []
        for key, argument in arguments.items():
            if argument is operand or not _BOUND_ARGUMENTS.fullmatch(key):
                continue
            if isinstance(argument, int | float):
                bounds.append(argument)
            elif any(argument is tensor for tensor in operands) and (other := self._values(argument)).size:
                if not self._origin(argument).inputs and other.min() == other.max():
                    bounds.append(float(other.min()))
                elif _is_float(operand) and self._origin(argument).inputs:
                    with np.errstate(all="ignore"):
                        self._note(operation, values - other, [0])
        self._note(operation, values, bounds)

    def _study_cast(self, operation: Operation, operand: Any, result: Any) -> None:
        kind = _type_name(result)
        if kind in _NARROW_TYPES and _type_name(operand) not in (kind, "bool"):
            values = np.abs(self._values(operand))
            largest, largest_whole = _NARROW_TYPES[kind]
            bound = largest_whole if _are_whole(values) else largest
            self._note(operation._replace(label=f"the cast to {kind}"), values, [bound])

    def _note(self, operation: Operation, values: Array, bounds: Sequence[float]) -> None:
        bounds = [float(f"{bound:.6g}") for bound in bounds if abs(bound) < _NO_BOUND]
        if not bounds or not values.size:
            return
        reach = Reach(float(values.min()), float(values.max()), _are_whole(values))
        for bound in bounds:
            before = self._survey.thresholds.get(Threshold(operation, bound), reach)
            self._survey.thresholds[Threshold(operation, bound)] = before.joined(reach)

    def _study_ranking(self, operation: Operation, arguments: Mapping[str, object], operand: Any, result: Any) -> None:
        scores, chosen = self._values(operand), self._values(result)
        axis = _ranked_axis(arguments, scores, chosen)
        if axis is None:
            return
        chosen = np.moveaxis(chosen if chosen.ndim == scores.ndim else np.expand_dims(chosen, axis), axis, -1)
        scores = np.moveaxis(scores, axis, -1)
        if chosen.shape[-1] < scores.shape[-1] <= _MOST_EXPERTS and scores.ndim > 1:
            self._rankings[operation] = _with_choices(self._rankings.get(operation), scores.shape[-1], chosen)
        if self._in_depth:
            best = np.take_along_axis(scores, chosen.astype(np.int64), -1)
            last = best[..., -1:]
            is_cut = are_tied(last, scores).sum(-1) > are_tied(last, best).sum(-1)
            if is_cut.any() or are_tied(best[..., 1:], best[..., :-1]).any():
                self._survey.ties.append(Ranking(best, np.asarray(is_cut)))

    def _routing_is_used(self) -> None:
        for operation, routing in self._rankings.items():
            before = self._survey.routings.get(operation)
            self._survey.routings[operation] = _with_choices(before, routing.options, np.array(list(routing.chosen)))
        self._rankings.clear()

    def _input_held_by(self, tensor: Any) -> InputKey | None:
        """The input whose values the tensor holds, or some of them, in any shape and type."""
        bits = self._origin(tensor).inputs
        if bits.bit_count() != 1:
            return None
        given, values = self._inputs[bits.bit_length() - 1], self._values(tensor)
        if given is None or not values.size or not _are_whole(values):
            return None
        is_whole_input = values.size == given.size and np.array_equal(values.ravel(), given.ravel())
        return input_key(given) if is_whole_input or self._origin(tensor).is_copy else None

    def _study_special_ids(self, arguments: Mapping[str, object], operands: list[Any]) -> None:
        if all(self._input_held_by(tensor) is None for tensor in operands):
            return
        fixed = [self._values(tensor).ravel() for tensor in operands if not self._origin(tensor).inputs]
        numbers = [value for key, value in arguments.items() if _BOUND_ARGUMENTS.fullmatch(key)]
        numbers += [value for values in fixed if values.size < 16 for value in values.tolist()]
        self._survey.tested_ids |= {
            int(value) for value in numbers if isinstance(value, int | float) and value % 1 == 0
        }

    def _study_tables(self, name: str, operands: Sequence[Any], result: Any) -> None:
        table, shape = operands[0], _shape(operands[0])
        if self._origin(table).inputs or not shape:
            return
        if _LOOKS_UP.fullmatch(name) and len(operands) > 1:
            if key := self._input_held_by(operands[1]):
                rows = _rows_in_use(self._values(table)[-_MOST_FILLING:], shape[0])
                self._survey.tables[key] = min(rows, self._survey.tables.get(key, rows))
            elif _counts_up(self._values(operands[1])):
                self._note_table(table, shape[0] - int(self._values(operands[1]).min()))
        elif name in ("slice", "stridedslice") and len(_shape(result)) == len(shape):
            for whole, part in zip(shape, _shape(result), strict=True):
                if part < whole and any(given is not None and part in given.shape[1:] for given in self._inputs):
                    self._note_table(table, whole)

    def _note_table(self, table: Any, rows: int) -> None:
        weight = self._origin(table).weight
        self._survey.limits.add(Limit(rows, TABLE + weight if weight else ""))

    def finish(self, result: object) -> Survey:
        outputs = sum(_size(tensor) for _, tensor in leaves(result))
        self._survey.work = Work(**self._work, outputs=outputs, scores=self._scores)
        return self._survey


def _are_whole(values: Array) -> bool:
    # The first few settle it for nearly every float tensor.
    return values.dtype.kind != "f" or all((part == np.rint(part)).all() for part in (values.flat[:64], values))


def _counts_up(rows: Array) -> bool:
    return rows.ndim > 0 and rows.shape[-1] > 2 and float((np.diff(rows) == 1).mean()) >= 0.5


def _rows_in_use(last_rows: Array, count: int) -> int:
    """Rows of zeros at the end of a table only fill it up to a round size."""
    used = np.flatnonzero(last_rows.reshape(len(last_rows), -1).any(1)) if last_rows.size else np.zeros(0)
    return count - len(last_rows) + int(used[-1]) + 1 if used.size else count


def _with_choices(before: Routing | None, count: int, chosen: Array) -> Routing:
    return Routing(count, frozenset(np.unique(chosen).tolist()).union(before.chosen if before else ()))


def _ranked_axis(arguments: Mapping[str, object], scores: Array, chosen: Array) -> int | None:
    """The axis of `scores` that `chosen` holds indices of. Not every framework names it, so the shapes decide."""
    named = [value for key, value in arguments.items() if key in ("dim", "axis") and isinstance(value, int)]
    if not scores.ndim or not chosen.size or chosen.dtype.kind not in "iu":
        return None
    for axis in (axis % scores.ndim for axis in [*named, *range(-1, -scores.ndim - 1, -1)]):
        others = scores.shape[:axis] + scores.shape[axis + 1 :]
        kept = chosen.shape[:axis] + chosen.shape[axis + 1 :] if chosen.ndim == scores.ndim else chosen.shape
        if kept == others and chosen.min() >= 0 and chosen.max() < scores.shape[axis]:
            return axis
    return None
