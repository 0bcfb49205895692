"""Work out the stride and padding of a convolution or a pool from its input and output alone.

Every choice of them takes a strided slice from one result: that of stride 1 with ample padding.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

import numpy as np

from porter.proof.views import ROUNDING
from porter.support.arrays import Array
from porter.verdict.measure import relative_error

_MAX_STRIDE = 4
PadMode = Literal["constant", "reflect", "symmetric", "edge", "wrap"]


class WindowPlacement(NamedTuple):
    stride: tuple[int, ...]
    #: The padding before each axis.
    before: tuple[int, ...]
    size: tuple[int, ...]
    #: What is done with the padding, in words.
    padding: str
    dilation: tuple[int, ...] = ()


def words(window: WindowPlacement) -> dict[str, str]:
    stride, before, size, dilation = ("×".join(map(str, numbers)) for numbers in (*window[:3], window.dilation))
    return {
        "dilation": f"has a dilation of {dilation}",
        "stride": f"has a stride of {stride}",
        "before": f"pads {before} at the start",
        "padding": window.padding,
        "size": f"gives {size}",
    }


def _every_channel(values: Array, where: Iterable[int | slice]) -> Array:
    index: tuple[int | slice, ...] = (slice(None), *where)
    return values[index]


def shifted(
    padded: Array, kernel: tuple[int, ...], dilation: tuple[int, ...]
) -> Iterator[tuple[tuple[int, ...], Array]]:
    """Yield each position in the kernel, with the slice of a (channels, *space) map that it multiplies."""
    sizes = [size - (length - 1) * step for size, length, step in zip(padded.shape[1:], kernel, dilation, strict=True)]
    for place in np.ndindex(kernel):
        box = (slice(at * step, at * step + size) for at, step, size in zip(place, dilation, sizes, strict=True))
        yield place, _every_channel(padded, box)


class _Walk(NamedTuple):
    """A strided slice along one axis."""

    start: int
    step: int
    size: int

    @property
    def centre(self) -> int:
        return self.start + self.size // 2 * self.step

    @property
    def last(self) -> int:
        return self.start + (self.size - 1) * self.step


def locate(
    full: Array, margins: tuple[int, ...], output: Array, padding: str, stride: int = _MAX_STRIDE
) -> Iterator[WindowPlacement]:
    """Yield each stride and padding for which a slice of `full`, computed with `margins` of padding, is the output."""
    sizes = output.shape[1:]
    choices = []
    for size, length, margin in zip(sizes, full.shape[1:], margins, strict=True):
        every = [_Walk(start, step, size) for step in range(1, stride + 1) for start in range(2 * margin + 1)]
        choices.append([walk for walk in every if walk.last < length])
    # One point rules out most choices cheaply.
    wanted = _every_channel(output, (size // 2 for size in sizes))
    slack = 1e-3 * np.abs(output).max()
    for walks in itertools.product(*choices):
        seen = _every_channel(full, (walk.centre for walk in walks))
        if np.abs(seen - wanted).max() <= slack:
            box = (slice(walk.start, walk.last + 1, walk.step) for walk in walks)
            if relative_error(output, _every_channel(full, box)) <= ROUNDING:
                before = tuple(margin - walk.start for margin, walk in zip(margins, walks, strict=True))
                yield WindowPlacement(tuple(walk.step for walk in walks), before, sizes, padding)


def padded(values: Array, margins: tuple[int, ...], mode: PadMode = "constant", *, fill: float = 0) -> Array:
    widths = [(0, 0), *((margin, margin) for margin in margins)]
    if mode == "constant":
        return np.pad(values.astype(np.float64), widths, constant_values=fill)
    return np.pad(values.astype(np.float64), widths, mode)
