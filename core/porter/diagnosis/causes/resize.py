"""Detect a resize with a different grid or kernel, by recomputing each side's output from its input."""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from porter.diagnosis import readings
from porter.diagnosis.site import Finding, Site, contrast
from porter.proof import views
from porter.running.trace import Call
from porter.support.arrays import Array
from porter.verdict.measure import relative_error

_RESIZING = re.compile(r"(?i)resize|upsampl|interpol")
_CHANNELS = 3
# So that a position exactly between two pixels rounds as it is meant to.
_TIE = 1e-6

#: Where each of `count` new pixels lies among `size` old ones.
_GRIDS: dict[str, Callable[[int, int], Array]] = {
    "half-pixel centres (align_corners=False)": lambda size, count: (np.arange(count) + 0.5) * size / count - 0.5,
    "aligned corners (align_corners=True)": lambda size, count: np.linspace(0, size - 1, count),
    "a grid from the top left corner (asymmetric)": lambda size, count: np.arange(count) * size / count,
}
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "nearest, rounding halves up": lambda at: np.floor(at + 0.5 + _TIE),
    "nearest, rounding down": lambda at: np.floor(at + _TIE),
    "nearest, rounding halves down": lambda at: np.ceil(at - 0.5 - _TIE),
    "nearest, rounding up": lambda at: np.ceil(at - _TIE),
}


def _cubic(a: float) -> Callable[[Array], Array]:
    def kernel(gap: Array) -> Array:
        near, far = ((a + 2) * gap - (a + 3)) * gap**2 + 1, a * (((gap - 5) * gap + 8) * gap - 4)
        return np.where(gap <= 1, near, np.where(gap < 2, far, 0))

    return kernel


_KERNELS: dict[str, Callable[[Array], Array]] = {
    "linear interpolation": lambda gap: np.maximum(1 - gap, 0),
    "a cubic kernel of a = -0.75": _cubic(-0.75),
    "a cubic kernel of a = -0.5": _cubic(-0.5),
}
_AREA = "the mean of an area"


class ResizeMethod(NamedTuple):
    method: str
    grid: str
    antialias: bool


def _words(resize: ResizeMethod) -> dict[str, str]:
    antialias = "antialiasing" if resize.antialias else "no antialiasing"
    return {"method": resize.method, "grid": resize.grid, "antialias": antialias}


def _matrix(resize: ResizeMethod, size: int, count: int, *, repeats_edge: bool) -> Array:
    at, pixels = _GRIDS[resize.grid](size, count), np.arange(size)
    if resize.method in _ROUNDINGS:
        return np.asarray(np.clip(_ROUNDINGS[resize.method](at), 0, size - 1)[:, None] == pixels, np.float64)
    if resize.method == _AREA:
        edges = np.arange(count + 1)[:, None] * size / count
        weights = (pixels >= np.floor(edges[:-1] + _TIE)) & (pixels < np.ceil(edges[1:] - _TIE))
    else:
        width = max(size / count, 1) if resize.antialias else 1
        margin = int(2 * width) + 2 if repeats_edge else 0
        taps = np.arange(-margin, size + margin)
        weights = _KERNELS[resize.method](np.abs(at[:, None] - taps) / width) @ (
            np.clip(taps, 0, size - 1)[:, None] == pixels
        )
    return np.asarray(weights / weights.sum(1, keepdims=True))


def resized(x: Array, sizes: tuple[int, ...], resize: ResizeMethod, *, repeats_edge: bool = True) -> Array:
    """x is (channels, *space)."""
    for size, count in zip(x.shape[1:], sizes, strict=True):
        x = np.tensordot(x, _matrix(resize, size, count, repeats_edge=repeats_edge), (1, 1))
    return x


def others_than(call: Call) -> Iterator[tuple[ResizeMethod, readings.ConventionDifference]]:
    """If the operation resizes: each other way to do that, with the difference in words."""
    if not _RESIZING.search(call.label) or not call.inputs or call.inputs[0].ndim < 3:
        return
    own = list(
        _fitting_resizes(*(views.channels_first(side[0], call)[0, :_CHANNELS] for side in (call.inputs, call.outputs)))
    )
    others = map(ResizeMethod._make, itertools.product([*_ROUNDINGS, *_KERNELS], _GRIDS, (False, True)))
    found = [(other, difference) for other in others if (difference := readings.difference(own, [other], _words))]
    yield from sorted(found, key=lambda way: len(way[1].fields))


def _fitting_resizes(x: Array, y: Array) -> Iterator[ResizeMethod]:
    """Yield each way of resizing that maps x to y. Both are (channels, *space)."""
    for choice in itertools.product([*_ROUNDINGS, *_KERNELS, _AREA], _GRIDS, (False, True)):
        for repeats_edge in (True, False):
            result = resized(x, y.shape[1:], ResizeMethod(*choice), repeats_edge=repeats_edge)
            # TensorFlow takes its cubic weights from a table.
            if relative_error(y, result) <= (2e-3 if "cubic" in choice[0] else views.ROUNDING):
                yield ResizeMethod(*choice)
                break


def _find_resize(x: Array, steps: list[Call]) -> tuple[Call | None, list[ResizeMethod]]:
    labelled = [call for call in steps if _RESIZING.search(call.label)]
    for call in labelled or steps[::-1][:4]:
        y = call.outputs[0]
        if y.ndim != x.ndim:
            continue
        for fed, given in itertools.product((x, np.moveaxis(x, -1, 1)), (y, np.moveaxis(y, -1, 1))):
            is_resized = fed.shape[:2] == given.shape[:2] and fed.shape != given.shape
            if is_resized and (found := list(_fitting_resizes(fed[0, :_CHANNELS], given[0, :_CHANNELS]))):
                return call, found
    return None, []


def explain(site: Site) -> Finding | None:
    sides = site.operations
    if sides is None or not any(_RESIZING.search(call.label) for side in sides for call in side.steps):
        return None
    for x in [call.outputs[0] for call in sides.target.starts if call.outputs[0].ndim > 2]:
        (_, theirs), (call, ours) = (_find_resize(x, side.steps) for side in sides)
        if call and (found := readings.difference(theirs, ours, _words)):
            source, target = f"resizes with {found.source}", f"with {found.target}"
            return contrast("resize", source, target, "Resize as the source does.", site.place_of(call))
    return None
