"""Lengths of axes, and arithmetic on those that are known only when the model runs."""

import collections
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias, Union

if TYPE_CHECKING:
    from porter.network.steps import Edge

Size: TypeAlias = Union[int, "Free"]
#: How to compute each kind of formula. A comparison gives 0 or 1.
FORMULAS: dict[str, Callable[[Any, Any], Any]] = {
    "+": lambda left, right: left + right,
    "//": lambda left, right: left // right,
    "%": lambda left, right: left % right,
    "truncated": lambda left, right: int(left / right),
    "min": min,
    "max": max,
    "==": lambda left, right: left == right,
    "<": lambda left, right: left < right,
}


@dataclass(frozen=True, eq=False)
class AxisLength:
    """The length of some axes, which only the running model knows. Each object is another length."""


@dataclass(frozen=True)
class Element:
    """An integer that the model computes, by its place in the flattened tensor."""

    edge: "Edge"
    place: int


@dataclass(frozen=True)
class Formula:
    kind: str
    left: Size
    right: Size


Part = AxisLength | Element | Formula


@dataclass(frozen=True)
class Free:
    """A product of unknown parts and a factor, plus an offset. Sizes that were computed alike are equal."""

    #: Each part with its power.
    parts: frozenset[tuple[Part, int]]
    factor: int = 1
    offset: int = 0

    @classmethod
    def of(cls, part: Part) -> "Free":
        return cls(frozenset([(part, 1)]))

    def __add__(self, other: Size) -> Size:
        if not isinstance(other, Free):
            return Free(self.parts, self.factor, self.offset + int(other))
        offset = self.offset + other.offset
        if other.parts == self.parts:
            return _made(dict(self.parts), self.factor + other.factor) + offset
        return Free.of(Formula("+", Free(self.parts, self.factor), Free(other.parts, other.factor))) + offset

    def __mul__(self, other: Size) -> Size:
        if not isinstance(other, Free):
            return _made(dict(self.parts), self.factor * int(other)) + self.offset * int(other)
        (first, left), (second, right) = _factored(self), _factored(other)
        return _made(left + right, first * second)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        if not isinstance(other, Free) and other > 0 and self.factor % other == 0:
            return Free(self.parts, self.factor // other, self.offset // other)
        (first, left), (second, right) = _factored(self), _factored(other)
        if second and first % second == 0 and left >= right:
            return _made(left - right, first // second)
        return Free.of(Formula("//", self, other))

    def __rfloordiv__(self, other: Size) -> Size:
        return Free.of(Formula("//", other, self))

    def __mod__(self, other: Size) -> Size:
        if not isinstance(other, Free) and other > 0 and self.factor % other == 0:
            return self.offset % other
        return Free.of(Formula("%", self, other))

    def __rmod__(self, other: Size) -> Size:
        return Free.of(Formula("%", other, self))


def new_length() -> Free:
    return Free.of(AxisLength())


def _made(parts: dict[Part, int], factor: int) -> Size:
    return Free(frozenset(parts.items()), factor) if parts and factor else factor


def _factored(size: Size) -> tuple[int, collections.Counter[Part]]:
    """Give a size as a number times some parts."""
    if not isinstance(size, Free):
        return int(size), collections.Counter()
    if not size.offset:
        return size.factor, collections.Counter(dict(size.parts))
    common = math.gcd(size.factor, size.offset)
    whole = Formula("+", Free(size.parts, size.factor // common), size.offset // common)
    return common, collections.Counter([whole])


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def is_never_negative(size: Size) -> bool:
    """It takes each free axis to have at least one element."""
    if not isinstance(size, Free):
        return size >= 0

    def holds_for(part: Part) -> bool:
        if not isinstance(part, Formula):
            return isinstance(part, AxisLength)
        sides = map(is_never_negative, (part.left, part.right))
        return part.kind in ("%", "==", "<") or (any(sides) if part.kind == "max" else all(sides))

    return size.factor > 0 and size.factor + size.offset >= 0 and all(holds_for(part) for part, _ in size.parts)


def combined(kind: str, left: Size, right: Size) -> Size:
    """Apply a formula that Python has no arithmetic operator for."""
    if not isinstance(left, Free) and not isinstance(right, Free):
        return int(FORMULAS[kind](left, right))
    if kind == "truncated":
        is_floor = is_never_negative(left) and is_never_negative(right)
        return left // right if is_floor else Free.of(Formula(kind, left, right))
    gap = left - right
    if not isinstance(gap, Free):
        return {"min": right if gap > 0 else left, "max": left if gap > 0 else right}.get(
            kind, int(FORMULAS[kind](gap, 0))
        )
    for known, other, is_left in ((left, right, True), (right, left, False)):
        # Shapes are often compared with -1, or clipped at 0.
        if not isinstance(known, Free) and is_never_negative(other) and known < (kind in ("min", "max")):
            return {"min": known, "max": other, "==": 0, "<": int(is_left)}[kind]
    return Free.of(Formula(kind, left, right))


def unknowns(size: Size, known: Callable[[Free], bool]) -> Iterator[Free]:
    """Yield what a size is computed from: the sizes that are `known`, and otherwise single lengths and elements."""
    if not isinstance(size, Free):
        return
    if known(size):
        yield size
        return
    for part, _ in size.parts:
        if isinstance(part, Formula) and not known(Free.of(part)):
            yield from (found for side in (part.left, part.right) for found in unknowns(side, known))
        else:
            yield Free.of(part)


def computed(size: Size, lengths: dict[Size, int]) -> int:
    """Compute a size from the lengths of some axes. Raise KeyError if they do not determine it."""
    if not isinstance(size, Free) or size in lengths:
        return lengths.get(size, size)  # type: ignore[arg-type]
    total = size.factor
    for part, power in size.parts:
        if isinstance(part, Formula) and Free.of(part) not in lengths:
            total *= FORMULAS[part.kind](computed(part.left, lengths), computed(part.right, lengths)) ** power
        else:
            total *= lengths[Free.of(part)] ** power
    return total + size.offset
