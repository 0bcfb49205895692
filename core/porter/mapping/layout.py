"""Layouts as named axes, run in either direction."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from numpy.typing import NDArray

Groups = tuple[tuple[str, ...], ...]
_SIDE = re.compile(r"(\s*(\w+\b|\([\w\s]*\)))*\s*")


@dataclass(frozen=True)
class Layout:
    canonical: Groups
    stored: Groups

    def lengths(self, shape: Sequence[int], known: Mapping[str, int]) -> dict[str, int]:
        """Every axis's length, for a canonical tensor of this shape."""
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

    def stored_shape(self, shape: Sequence[int], known: Mapping[str, int]) -> tuple[int, ...]:
        lengths = self.lengths(shape, known)
        return tuple(math.prod(lengths[axis] for axis in group) for group in self.stored)

    def write(self, values: NDArray[Any], known: Mapping[str, int]) -> NDArray[Any]:
        return _rearranged(values, self.canonical, self.stored, self.lengths(values.shape, known))

    def read(self, values: NDArray[Any], shape: Sequence[int], known: Mapping[str, int]) -> NDArray[Any]:
        return _rearranged(values, self.stored, self.canonical, self.lengths(shape, known))

    def __str__(self) -> str:
        return f"{spelled(self.canonical)} -> {spelled(self.stored)}"


def spelled(groups: Groups) -> str:
    return " ".join(group[0] if len(group) == 1 else f"({' '.join(group)})" if group else "1" for group in groups)


def _rearranged(values: NDArray[Any], before: Groups, after: Groups, lengths: dict[str, int]) -> NDArray[Any]:
    if before == after:
        return values
    # Not through einops, which looks for every framework in the process; the lengths are known here anyway.
    axes = [axis for group in before for axis in group]
    split = values.reshape([lengths[axis] for axis in axes])
    moved = split.transpose([axes.index(axis) for group in after for axis in group])
    return moved.reshape([math.prod(lengths[axis] for axis in group) for group in after])


@cache
def parse(pattern: str, rank: int = 0) -> Layout:
    """An empty pattern keeps a tensor of this rank as it is."""
    if not pattern:
        same = tuple((f"axis{number}",) for number in range(rank))
        return Layout(same, same)
    sides = pattern.split("->")
    if len(sides) != 2 or not all(map(_SIDE.fullmatch, sides)):
        raise ValueError(f"the layout {pattern!r} is not of the form 'o i h w -> h w i o'")
    canonical, stored = (
        tuple(
            tuple(axis for axis in group.strip("()").split() if axis != "1")
            for group in re.findall(r"\([^)]*\)|\w+", side)
        )
        for side in sides
    )
    before, after = (sorted(axis for group in side for axis in group) for side in (canonical, stored))
    if before != after or len(set(before)) != len(before) or not all(map(str.isidentifier, before)):
        raise ValueError(f"the layout {pattern!r} must name each axis once on each side")
    return Layout(canonical, stored)
