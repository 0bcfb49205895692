"""Tensor layouts, written with named axes ("o i h w -> h w i o") and applied in either direction."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from porter.support.arrays import Array

Groups = tuple[tuple[str, ...], ...]
_SIDE = re.compile(r"(\s*(\w+\b|\([\w\s]*\)))*\s*")


@dataclass(frozen=True)
class Layout:
    canonical: Groups
    stored: Groups

    def lengths(self, shape: Sequence[int], known: Mapping[str, int]) -> dict[str, int]:
        """Work out the length of every named axis, for a canonical tensor of this shape."""
        if len(shape) != len(self.canonical):
            raise ValueError(f"the layout {self} does not fit the canonical shape {tuple(shape)}")
        lengths = dict(known)
        for group, size in zip(self.canonical, shape, strict=True):
            open_axes = [axis for axis in group if axis not in lengths]
            if len(open_axes) > 1:
                raise ValueError(f"the layout {self} needs `axes` to give the length of {open_axes[0]}")
            for axis in open_axes:
                lengths[axis] = size // math.prod(lengths[other] for other in group if other != axis)
        return lengths

    def origins(self) -> list[int | None] | None:
        """Give each stored axis's canonical position, or None for a 1. Return None if axes are split or merged."""
        places = {frozenset(group): place for place, group in enumerate(self.canonical) if group}
        if any(group and frozenset(group) not in places for group in self.stored):
            return None
        return [places.get(frozenset(group)) for group in self.stored]

    def stored_shape(self, shape: Sequence[int], known: Mapping[str, int]) -> tuple[int, ...]:
        lengths = self.lengths(shape, known)
        return tuple(math.prod(lengths[axis] for axis in group) for group in self.stored)

    def write(self, values: Array, known: Mapping[str, int]) -> Array:
        return _rearranged(values, self.canonical, self.stored, self.lengths(values.shape, known))

    def read(self, values: Array, shape: Sequence[int], known: Mapping[str, int]) -> Array:
        return _rearranged(values, self.stored, self.canonical, self.lengths(shape, known))

    def __str__(self) -> str:
        return f"{spelled(self.canonical)} -> {spelled(self.stored)}"


def spelled(groups: Groups) -> str:
    words = []
    for group in groups:
        if len(group) > 1:
            words.append(f"({' '.join(group)})")
        else:
            words.append(group[0] if group else "1")
    return " ".join(words)


def _groups(side: str) -> Groups:
    """Parse one side of a pattern into groups of axes. A 1 becomes an empty group."""
    groups = []
    for word in re.findall(r"\([^)]*\)|\w+", side):
        groups.append(tuple(axis for axis in word.strip("()").split() if axis != "1"))
    return tuple(groups)


def _axes(groups: Groups) -> list[str]:
    return [axis for group in groups for axis in group]


def _rearranged(values: Array, before: Groups, after: Groups, lengths: dict[str, int]) -> Array:
    if before == after:
        return values
    # Not through einops, which looks for every framework in the process; the lengths are known here anyway.
    axes = _axes(before)
    split = values.reshape([lengths[axis] for axis in axes])
    moved = split.transpose([axes.index(axis) for axis in _axes(after)])
    return moved.reshape([math.prod(lengths[axis] for axis in group) for group in after])


@cache
def parse(pattern: str, rank: int = 0) -> Layout:
    """Parse a layout pattern. An empty one leaves a tensor of this rank unchanged."""
    if not pattern:
        same = tuple((f"axis{number}",) for number in range(rank))
        return Layout(same, same)
    sides = pattern.split("->")
    if len(sides) != 2 or not all(map(_SIDE.fullmatch, sides)):
        raise ValueError(f"the layout {pattern!r} is not of the form 'o i h w -> h w i o'")
    canonical, stored = map(_groups, sides)
    before, after = sorted(_axes(canonical)), sorted(_axes(stored))
    if before != after or len(set(before)) != len(before) or not all(map(str.isidentifier, before)):
        raise ValueError(f"the layout {pattern!r} must name each axis once on each side")
    return Layout(canonical, stored)
