"""Leads that give images other heights and widths."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from porter.declare.inputs.batch import Batch
from porter.declare.inputs.space import InputSpace
from porter.proof.hunt.anatomy import is_binary, with_arrays, with_samples
from porter.proof.hunt.lead import Lead
from porter.support.arrays import Array, listed, sample_count

#: For each array, the axes that are the sides of an image.
Sides = Sequence[Sequence[int]]
Resize = Callable[[list[int]], list[int]]
TOPIC = "other image sizes"


@dataclass(frozen=True)
class ImageSizes:
    batch: Batch
    #: The possible layouts. The source rejects a wrong guess, which would change the number of channels.
    layouts: Sequence[Sides]
    is_declared: bool
    min_side: int

    @property
    def sides(self) -> list[int]:
        arrays = zip(listed(self.batch.inputs), self.layouts[0], strict=True)
        return next([values.shape[axis] for axis in axes] for values, axes in arrays if axes)

    def first_leads(self) -> Iterator[Lead]:
        # Padding that is right at an odd size may be wrong at an even one.
        yield self._lead(("images one pixel larger", lambda sides: [side + 1 for side in sides]))
        # Code that looks at a size may take another path, and an export may have kept the path that it saw.
        yield self._lead(*map(_scaled, (0.125, 0.25, 0.5)))
        if len(set(self.sides[-2:])) > 1:
            yield self._lead(("images with their height and width exchanged", _exchanged))
            yield self._lead(_scaled(1.5), _scaled(2), _stretched("wider", -1, 2))
        else:
            yield self._lead(_stretched("wider", -1, 1.5), _stretched("wider", -1, 2), _scaled(1.5), _scaled(2))
            yield self._lead(_stretched("taller", 0, 1.5), _stretched("taller", 0, 2))

    def larger_than(self, side: int) -> Lead:
        """A whole multiple keeps any divisibility that the model needs."""
        return self._lead(_scaled(side // min(self.sides) + 1))

    def _lead(self, *changes: tuple[str, Resize]) -> Lead:
        """One sample is enough to show a size. All of them follow, for a model whose batch has a fixed size."""
        count = sample_count(self.batch.inputs) or 1
        batches = [with_samples(self.batch, [0]), self.batch] if count > 1 else [self.batch]
        variants = [
            variant
            for layout in self.layouts
            for case, resize in changes
            for batch in batches
            if (variant := self._resized(batch, case, layout, resize))
        ]
        return Lead(TOPIC, variants, is_guess=not self.is_declared)

    def _resized(self, batch: Batch, case: str, layout: Sides, resize: Resize) -> Batch | None:
        """Cut each side short, or add lines to it."""
        arrays = []
        for values, axes in zip(listed(batch.inputs), layout, strict=True):
            sides = resize([values.shape[axis] for axis in axes]) if axes else []
            if min(sides, default=self.min_side) < self.min_side:
                return None
            for axis, side in zip(axes, sides, strict=True):
                values = values.take(_lines(values, axis, side), axis)
            arrays.append(values)
        return with_arrays(batch, case, arrays)


def _lines(values: Array, axis: int, side: int) -> Array:
    """New lines are drawn from the old ones, since a repeated picture would look the same to a shifted window."""
    given = values.shape[axis]
    drawn = np.random.default_rng(axis).integers(given - 1 if is_binary(values) else 0, given, max(side - given, 0))
    return np.concatenate([np.arange(min(side, given)), drawn])


def _scaled(factor: float) -> tuple[str, Resize]:
    return f"an input of {factor:g} times the size", lambda sides: [max(int(side * factor), 1) for side in sides]


def _stretched(word: str, which: int, factor: float) -> tuple[str, Resize]:
    def resize(sides: list[int]) -> list[int]:
        sides[which] = int(sides[which] * factor)
        return sides

    return f"{word} images, by {factor:g} times", resize


def _exchanged(sides: list[int]) -> list[int]:
    return sides[:-2] + sides[-2:][::-1]


def of(batch: Batch, space: InputSpace, *, takes_images: bool | None) -> ImageSizes | None:
    """The batch's images, if their size may vary. `takes_images` is None if neither model's operations can be seen."""
    arrays = listed(batch.inputs)
    first = next((values for values in arrays if values.ndim > 3), None)
    if first is None:
        return None
    declared = space.free_axes(batch)
    if declared is not None:
        sides = [[axis for axis in axes if axis < values.ndim] for values, axes in zip(arrays, declared, strict=True)]
        sides = [axes if values.ndim > 2 else [] for values, axes in zip(arrays, sides, strict=True)]
        # Without a window that slides over it, one free axis is the length of a batch of heads.
        are_images = any(len(axes) > (takes_images is False) for axes in sides)
        return ImageSizes(batch, [sides], is_declared=True, min_side=space.min_length) if are_images else None
    if not (min(first.shape[1], first.shape[-1]) <= 4 if takes_images is None else takes_images):
        return None
    guesses = [first.shape[2:], first.shape[1:-1]]
    if first.shape[-1] < first.shape[1]:
        guesses.reverse()
    layouts = [[_axes_with(values.shape, sides) for values in arrays] for sides in dict.fromkeys(guesses)]
    return ImageSizes(batch, layouts, is_declared=False, min_side=space.min_length)


def _axes_with(shape: tuple[int, ...], sides: tuple[int, ...]) -> list[int]:
    starts = [start for start in range(1, len(shape)) if shape[start : start + len(sides)] == sides]
    return list(range(starts[-1], starts[-1] + len(sides))) if starts else []
