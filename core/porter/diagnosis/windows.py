"""Work out the stride and padding of a convolution or a pool from its input and output alone.

Every choice of them takes a strided slice from one result: that of stride 1 with ample padding.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from porter.parity.measure import relative_error
from porter.parity.views import ROUNDING
from porter.support.arrays import Array

_MAX_STRIDE = 4


@dataclass(frozen=True)
class Window:
    stride: tuple[int, ...]
    #: The padding before each axis.
    before: tuple[int, ...]
    size: tuple[int, ...]
    #: What the padding holds, or how it is treated.
    padding: str

    def __str__(self) -> str:
        stride, before, size = ("×".join(map(str, one)) for one in (self.stride, self.before, self.size))
        return f"stride {stride}, {before} of padding at the start ({self.padding}), giving {size}"


def shifted(
    padded: Array, kernel: tuple[int, ...], dilation: tuple[int, ...]
) -> Iterator[tuple[tuple[int, ...], Array]]:
    """For each place in the kernel, what it sees of a (channels, *space) map."""
    sizes = [size - (length - 1) * step for size, length, step in zip(padded.shape[1:], kernel, dilation, strict=True)]
    for place in np.ndindex(kernel):
        box = (slice(at * step, at * step + size) for at, step, size in zip(place, dilation, sizes, strict=True))
        yield place, padded[(slice(None), *box)]


def locate(
    full: Array, margins: tuple[int, ...], output: Array, padding: str, stride: int = _MAX_STRIDE
) -> Iterator[Window]:
    """The slices of `full`, computed with `margins` of padding, that equal the output."""
    choices = [
        [
            (step, start)
            for step in range(1, stride + 1)
            for start in range(2 * margin + 1)
            if start + (size - 1) * step < length
        ]
        for size, length, margin in zip(output.shape[1:], full.shape[1:], margins, strict=True)
    ]
    centre = tuple(size // 2 for size in output.shape[1:])
    wanted, slack = output[(slice(None), *centre)], 1e-3 * np.abs(output).max()
    for choice in itertools.product(*choices):
        seen = full[(slice(None), *(start + at * step for (step, start), at in zip(choice, centre, strict=True)))]
        if np.abs(seen - wanted).max() <= slack:
            box = (
                slice(start, start + (size - 1) * step + 1, step)
                for (step, start), size in zip(choice, output.shape[1:], strict=True)
            )
            if relative_error(output, full[(slice(None), *box)]) <= ROUNDING:
                before = tuple(margin - start for margin, (_, start) in zip(margins, choice, strict=True))
                yield Window(tuple(step for step, _ in choice), before, output.shape[1:], padding)


def padded(values: Array, margins: tuple[int, ...], mode: str = "constant", **options: float) -> Array:
    return np.pad(values.astype(np.float64), [(0, 0), *((one, one) for one in margins)], mode, **options)  # type: ignore[call-overload,no-any-return]


def nearest_two(theirs: list[Window], ours: list[Window]) -> tuple[Window, Window] | None:
    """The two readings that differ least, or None if one reading fits both sides."""
    if not theirs or not ours or set(theirs) & set(ours):
        return None
    return min(
        itertools.product(theirs, ours),
        key=lambda two: (two[0].stride != two[1].stride, two[0].padding != two[1].padding),
    )
