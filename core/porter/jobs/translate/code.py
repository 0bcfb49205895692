"""The builder with which translators write the body of one method."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from porter.jobs.translate.classes import Class, Member, Role
from porter.jobs.translate.identifiers import Expression, call, meant
from porter.jobs.translate.lines import VARIABLE, Line
from porter.jobs.translate.values import Length, Order, Value, completed, plain, second
from porter.network.sizes import Element, Formula, Free, Part, Size
from porter.network.steps import Edge, ModulePath, Operator, Step, Untranslatable
from porter.network.translator import Translator
from porter.support.arrays import Array


def code_to_reorder(value: Value, order: Order) -> str:
    """Write code that puts a value's axes in `order`. Axes of length 1 never cause a permute."""
    long = [axis for axis in value.order if value.shape[axis] != 1]
    stays_in_order = long == [axis for axis in order if axis in long]
    sizes = [value.shape[axis] for axis in order]
    if stays_in_order and sizes == [value.shape[axis] for axis in value.order]:
        return value.code
    if len(long) == 1 and None not in sizes:
        return call(f"{value}.reshape", *(size if size == 1 else -1 for size in sizes))
    kept = [axis for axis in value.order if axis in order]
    would_move = kept != [axis for axis in order if axis in kept]
    if stays_in_order and would_move and (len(kept) < len(order) or len(long) == len(order) - 1):
        kept = long
    text = value.code
    if dropped := [dim for dim, axis in enumerate(value.order) if axis not in kept]:
        text = call(f"{text}.squeeze", dropped[0] if len(dropped) == 1 else dropped)
    dims = [kept.index(axis) for axis in order if axis in kept]
    moved = [dim for dim, origin in enumerate(dims) if dim != origin]
    if moved:
        text = call(f"{text}.transpose", *moved) if len(moved) == 2 else call(f"{text}.permute", *dims)
    added = [dim for dim, axis in enumerate(order) if axis not in kept]
    if len(added) == 1:
        return call(f"{text}.unsqueeze", added[0])
    if added:
        return f"{text}[{', '.join('None' if dim in added else ':' for dim in range(added[-1] + 1))}]"
    return text


_CONSTANT_NAMES = {"subtract": "offset", "add": "offset", "multiply": "scale", "divide": "divisor"}
_FORMULAS = {"truncated": "int({} / {})", "min": "min({}, {})", "max": "max({}, {})"}
#: For each kind of operator, the function that writes it. It is called with the `Code`, the operator and its inputs.
Writers = Mapping[type[Operator], Callable[..., Any]]


@dataclass
class Attempt:
    """The state that all methods share during one pass over a network."""

    translator_for: Callable[[Step], Translator | None]
    #: The flattens that must keep the source's order, as no weights can absorb another. Adding one repeats the pass.
    unshuffled: set[Step]
    read: Callable[[Edge], Array]
    #: Whether the steps have their author's module paths.
    has_paths: bool
    #: Why each step that could not be translated was refused.
    refused: dict[Step, str] = field(default_factory=dict)
    left_behind: dict[str, list[str]] = field(default_factory=dict)
    assumptions: list[str] = field(default_factory=list)
    shuffled: set[Step] = field(default_factory=set)
    #: Code that builds a library's class, which goes before the generated classes.
    preamble: list[str] = field(default_factory=list)
    #: How many spatial layers needed their input permuted.
    moves: int = 0
    members: dict[str, Member] = field(default_factory=dict)
    handles: dict[tuple[Class, object], str] = field(default_factory=dict)
    first_tensors: dict[object, Mapping[str, Array]] = field(default_factory=dict)
    numbers: "itertools.count[int]" = field(default_factory=itertools.count)


class Code:
    def __init__(self, attempt: Attempt, owner: Class) -> None:
        self.attempt = attempt
        self.owner = owner
        self.lines: list[Line] = []
        #: The step that is being translated.
        self.step = Step(Operator(), "inputs", [], [])
        #: The tensors that the current layer is given by name.
        self.extras: dict[str, Value] = {}
        #: The tensors from which the current step can read lengths.
        self.measured: dict[Edge, Value] = {}
        #: For a variable and the first and the last of some axes, the variable in which those were still one.
        self.unsplit: dict[tuple[str, int, int], str] = {}
        #: What to call each variable.
        self.hints: dict[str, str] = {}
        self._comment = ""
        #: The code for the device on which to make new tensors.
        self.device = Expression("None")
        self._arranged: dict[tuple[str, Order, int], str] = {}

    # Statements

    def variable(self) -> str:
        return f"_v{next(self.attempt.numbers)}"

    def let(self, expression: str, *, leads: bool = False) -> str:
        """Assign the expression to a new variable, and return the variable."""
        return self.unpack("{}", expression, leads=leads)[0]

    def unpack(self, pattern: str, expression: str, *, leads: bool = False, is_moved: bool = False) -> list[str]:
        """Unpack the expression into a new variable for each {} in the pattern, and return the variables."""
        names = [self.variable() for _ in range(pattern.count("{}"))]
        hint, read = self.step.name, VARIABLE.findall(expression)
        # A tensor keeps its name while it is only rearranged.
        if len(read) == len(names) == 1 and (is_moved or self.step.operator.moves):
            hint = self.hints.get(read[0], hint)
        self.hints |= dict.fromkeys(names, hint)
        self.lines.append(Line(pattern.format(*names), expression, hint, self.step, leads, self._comment))
        self._comment = ""
        return names

    def comment(self, text: str) -> None:
        """Put a comment above the next statement."""
        self._comment = text

    def result(self, expression: str, order: Order | None = None, *, place: int = 0, leads: bool = False) -> Value:
        """Make the expression an output of the current step, with its axes in `order` or else the source's."""
        edge = self.step.outputs[place]
        order = plain(len(edge.shape)) if order is None else order
        is_variable = expression.startswith("_v") and expression.isidentifier()
        return Value(expression if is_variable else self.let(expression, leads=leads), edge.shape, edge.dtype, order)

    def like(self, value: Value, expression: str, *, place: int = 0, leads: bool = False) -> Value:
        """Make the expression an output of the current step, with the same layout as `value`."""
        result = self.result(expression, value.order, place=place, leads=leads)
        return replace(result, channels=value.channels, shuffle=value.shuffle)

    # Attributes

    def weights(self) -> dict[str, Array]:
        """Return the current layer's weights by role."""
        return {role: storable(self.attempt.read(edge)) for role, edge in self.step.weights.items()}

    def module(
        self, constructor: str, tensors: Mapping[str, Array] | None = None, *, fixed: Sequence[str] = (), part: str = ""
    ) -> str:
        """Add a submodule for the current layer or a `part` of it, and return its code. `tensors` is its state dict."""
        step, weights = self.step, self.step.weights.values()
        if any(edge.dtype == "float64" for edge in weights):
            constructor += ".double()"
        key = (step.key, part, constructor)
        hint = f"{step.name}_{part}" if part else step.name
        member = Member(Role.MODULE, key, hint, constructor, tensors=tensors or {}, fixed=fixed, frozen=step.is_frozen)
        member.never_trains, member.weights, member.path = step.never_trains, step.weights, self.inside(step.path)
        first = self.attempt.first_tensors.setdefault(key, member.tensors)
        if first is not member.tensors and not all(np.array_equal(first[name], member.tensors[name]) for name in first):
            # A shared layer gets its features in two orders, so its weights cannot absorb either.
            self.attempt.unshuffled |= self.attempt.shuffled
        handle = self.handle(member)
        if self.attempt.members[handle].never_trains != member.never_trains:
            self.leave_behind("keeping only some calls of a layer in inference mode")
        return handle

    def inside(self, path: ModulePath) -> ModulePath:
        """Give a path as the class that is being written knows it."""
        start = self.owner.path
        return path[len(start) :] if path[: len(start)] == start else path

    def epsilon(self, value: float) -> float | None:
        """Return None for torch's default."""
        return None if np.float32(value) == np.float32(1e-5) else value

    def handle(self, member: Member) -> str:
        handles = self.attempt.handles
        handle = handles.setdefault((self.owner, member.key), f"_m{len(handles)}")
        self.attempt.members.setdefault(handle, member)
        return handle

    def leave_behind(self, what: str) -> None:
        """Report something that the current layer does only in training, and that the translation lacks."""
        self.attempt.left_behind.setdefault(what, []).append(self.step.name)

    # Constants and lengths

    def stored(self, edge: Edge) -> Value:
        assert edge.values is not None
        if not edge.is_weight:
            return self.constant(edge.values, edge.label)
        role = Role.PARAMETER if edge.trainable else Role.BUFFER
        tensors = {"": storable(self.attempt.read(edge))}
        member = Member(
            role, edge, edge.label or edge.name, tensors=tensors, weights={"": edge}, path=self.inside(edge.path)
        )
        return Value(self.handle(member), edge.shape, edge.dtype, plain(len(edge.shape)))

    def constant(self, values: Array, hint: str = "", order: Order | None = None) -> Value:
        """Return a constant as a Python number, or else as a buffer in the layout in which it is used."""
        if order is None:
            order = tuple(axis for axis, size in enumerate(values.shape) if size != 1)
        if not order and values.dtype.kind in "biuf":
            return Value(
                f"({meant(values.flat[0])})", values.shape, values.dtype.name, (), known=values, is_number=True
            )
        rest = [axis for axis in range(values.ndim) if axis not in order]
        arranged = values.transpose((*order, *rest)).reshape([values.shape[axis] for axis in order])
        hint = (
            hint or f"{self.step.name}_{_CONSTANT_NAMES.get(getattr(self.step.operator, 'function', ''), 'constant')}"
        )
        key = (arranged.shape, arranged.dtype.name, arranged.tobytes())
        member = Member(Role.BUFFER, key, hint, tensors={"": storable(arranged)}, is_extra=self.attempt.has_paths)
        handle = self.handle(member)
        return Value(handle, values.shape, values.dtype.name, order, known=values)

    def size(self, size: Size) -> Length:
        """Return a size as a Python integer, or as code that gives one."""
        if not isinstance(size, Free):
            return size
        for edge, value in self.measured.items():
            if size in edge.axes:
                return value.length(edge.axes.index(size))
        factors = sorted(self._part(part) for part, power in size.parts for _ in range(power))
        text = " * ".join([str(size.factor)][: abs(size.factor) != 1] + factors)
        offset = f" {'+' if size.offset > 0 else '-'} {abs(size.offset)}" if size.offset else ""
        return Expression(f"({'-' * (size.factor == -1)}{text}{offset})")

    def sizes(self, sizes: Sequence[Size]) -> list[Length]:
        return list(map(self.size, sizes))

    def _part(self, part: Part) -> str:
        if any(Free.of(part) in edge.axes for edge in self.measured):
            return str(self.size(Free.of(part)))
        if isinstance(part, Formula):
            template = _FORMULAS.get(part.kind, f"({{}} {part.kind} {{}})")
            return template.format(self.size(part.left), self.size(part.right))
        if not isinstance(part, Element):
            raise Untranslatable("it needs a length that no tensor at hand has")
        value = self.measured[part.edge]
        if value.is_number or np.prod(value.shape) == 1:  # type: ignore[arg-type]
            return f"int({value})"
        return f"int({self.arranged(value)}{'.flatten()' * (value.rank > 1)}[{part.place}])"

    # Layouts

    def unshuffled(self, value: Value) -> Value:
        if value.shuffle:
            self.attempt.unshuffled |= value.shuffle.origins
        return replace(value, shuffle=None)

    def tensor(self, value: Value) -> Value:
        if not value.is_number:
            return value
        text = call("torch.tensor", Expression(value), dtype=wide_dtype(value.dtype), device=self.device)
        return replace(value, code=text, is_number=False)

    def arranged(self, value: Value, order: Order | None = None) -> Value:
        """Return the value as a tensor with its axes in `order`, by default the source's."""
        order = plain(value.rank) if order is None else order
        value = self.tensor(self.unshuffled(value))
        if value.order == order:
            return value
        if value.known is not None and value.is_constant:
            return self.tensor(self.constant(value.known, self._hint_of(value), order))
        key = (value.code, tuple(order.index(axis) if axis in order else -1 for axis in value.order), len(order))
        if key not in self._arranged:
            (self._arranged[key],) = self.unpack("{}", code_to_reorder(value, order), is_moved=True)
        return replace(value, code=self._arranged[key], order=order)

    def _hint_of(self, constant: Value) -> str:
        member = self.attempt.members.get(constant.code)
        return member.hint if member else ""

    def whole(self, value: Value) -> Value:
        """Return the value with all its axes present, including those of length 1, in any order."""
        return self.arranged(value, completed(value.order, set(range(value.rank))))

    def channels_first(self, value: Value, channels: int) -> Value:
        """Move the channels to axis 1, as torch's convolutions and pools need."""
        order = second(value.rank, value.axis(channels))
        self.attempt.moves += value.order != tuple(axis for axis in order if axis in value.order)
        return replace(self.arranged(value, order), channels=value.axis(channels))

    def broadcast(self, values: Sequence[Value]) -> tuple[list[Value], Value]:
        """Arrange operands to broadcast as the source's do. Also return a value with the result's layout."""
        rank = max(value.rank for value in values)
        lifted = [value.lifted(rank) for value in values]
        lead = max(lifted, key=lambda value: (value.known is None, len(value.order), value.channels is not None))
        if all(value.is_number for value in lifted if value is not lead):
            return lifted, lead
        order = completed(lead.order, {axis for value in lifted for axis in value.order})
        operands = []
        for value in lifted:
            first = min((order.index(axis) for axis in value.order), default=len(order))
            operands.append(value if value.is_number else self.arranged(value, order[first:]))
        return operands, replace(lead, order=order, shuffle=None)

    def alike(self, values: Sequence[Value]) -> list[Value]:
        """Give tensors of equal rank the same order of axes, with all axes present."""
        lead = max(values, key=lambda value: (value.known is None, value.channels is not None, len(value.order)))
        lead = self.whole(lead)
        return [replace(self.arranged(value, lead.order), channels=lead.channels) for value in values]


def wide_dtype(dtype: str) -> Expression | None:
    """The dtype to state for a new tensor, if torch's default would lose precision."""
    return Expression("torch.float64") if dtype == "float64" else None


def storable(values: Array) -> Array:
    """Cast narrow floats to float32, and integers other than uint8 to int64."""
    if "float" in values.dtype.name:
        return values if values.dtype == np.float64 else values.astype(np.float32, copy=False)
    return values.astype(np.int64) if values.dtype.kind in "iu" and values.dtype != np.uint8 else values
