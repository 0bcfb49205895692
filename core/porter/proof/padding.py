"""Leave out the positions that a mask hides, once an experiment has shown that it hides them."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from porter.declare.inputs.batch import Batch
from porter.proof.hunt import timeline
from porter.proof.hunt.anatomy import Anatomy
from porter.proof.hunt.timeline import Timeline
from porter.support.arrays import Array, listed
from porter.verdict.pair import Key
from porter.verdict.standard import Standard

Values = Mapping[Key, Array]
#: Gives the outputs of one model, or None if it rejects the batch.
Run = Callable[[Batch], Values | None]


class Padded(NamedTuple):
    line: Timeline
    #: By sample and step.
    padding: Array


def padded_sequences(batch: Batch) -> list[Padded]:
    """The sequences of a batch that seem to have a mask, and some padding."""
    if batch.target_inputs is not None:
        return []
    lines = timeline.masked(Anatomy(batch), batch)
    paddings = [(line, line.padding(batch)) for line in lines]
    return [Padded(line, padding) for line, padding in paddings if padding is not None and padding.any()]


def without_padding(batch: Batch) -> Batch:
    """The same content under a mask that hides nothing."""
    for line, padding in padded_sequences(batch):
        batch = line.with_mask(batch, np.zeros_like(padding))
    return batch


class Masks:
    """An array of zeros and ones is a mask if the content under it has no effect, and has one without it."""

    def __init__(self, run: Run, standard: Standard) -> None:
        self._run = run
        self._standard = standard

    def hidden(self, batch: Batch, given: Values, inner: Values, *, is_derived: bool) -> dict[Key, Array]:
        """For each of the outputs in `given`, and for the inner values, the places that mean nothing."""
        found: dict[Key, Array] = {}
        for line, padding in padded_sequences(batch):
            other = self._run(line.with_other_content(batch, padding))
            places = None if other is None else self._places(given, other, padding)
            if not places or not (is_derived or self._is_mask(line, batch)):
                continue
            for key, values in inner.items():
                if (layout := next(layouts(padding, values.shape), None)) is not None:
                    places[key] = layout
            found |= {key: layout | found.get(key, False) for key, layout in places.items()}
        return found

    def hides_on_left(self, batch: Batch) -> bool:
        """Whether the model is meant for padding on the left. One that pools its first position is not."""
        on_left = [line for line, padding in padded_sequences(batch) if padding[:, 0].any()]
        return all(self._blocks(line, batch, on_left=True) for line in on_left)

    def _is_mask(self, line: Timeline, batch: Batch) -> bool:
        # A causal model ignores what follows with or without a mask, and lengths cannot hide the first steps.
        sides = (False,) if listed(batch.inputs)[line.masks[0]].ndim == 1 else (True, False)
        return any(self._blocks(line, batch, on_left=on_left) for on_left in sides)

    def _blocks(self, line: Timeline, batch: Batch, *, on_left: bool) -> bool:
        count = len(listed(batch.inputs)[0])
        padding = np.zeros((count, line.length), bool)
        padding[-1, : max(1, line.length // 3)] = True
        padding = padding if on_left else padding[:, ::-1]
        masked, unmasked = (line.with_mask(batch, mask) for mask in (padding, np.zeros_like(padding)))
        return self._leaks(line, masked, padding) is False and self._leaks(line, unmasked, padding) is True

    def _leaks(self, line: Timeline, batch: Batch, steps: Array) -> bool | None:
        """Whether the content of these steps reaches any output elsewhere. None if the model rejects the batch."""
        first, second = self._run(batch), self._run(line.with_other_content(batch, steps))
        return None if first is None or second is None else self._places(first, second, steps) is None

    def _places(self, first: Values, second: Values, padding: Array) -> dict[Key, Array] | None:
        """Where the padding lies in each output that has it. None if other content under it moved anything else."""
        found = {}
        for key, values in first.items():
            if key not in second or second[key].shape != values.shape:
                return None
            moved = self._moved(values, second[key])
            for layout in layouts(padding, values.shape):
                # A row of classes may have the length of the sequence by chance. Then it neither moves nor is blank.
                is_blank = not moved.any() and np.unique(values[layout]).size <= values.shape[-1] < layout.sum()
                if not moved[~layout].any() and (moved.any() or is_blank or not values[layout].any()):
                    found[key] = layout
                    break
            if moved.any() and key not in found:
                return None
        return found

    def _moved(self, first: Array, second: Array) -> Array:
        first, second = (np.nan_to_num(values.astype(np.result_type(values, 1.0))) for values in (first, second))
        typical = np.median(np.abs(first[first != 0])) if first.any() else 0
        with np.errstate(over="ignore"):
            return np.asarray(np.abs(first - second) > self._standard.same_values * (np.abs(first) + typical))


def layouts(padding: Array, shape: tuple[int, ...]) -> Iterator[Array]:
    """The ways in which an array of this shape may hold the padded steps, each as a mask of that shape."""
    count, length = padding.shape
    rank = len(shape)

    def spread(mask: Array, axes: tuple[int, ...]) -> Array:
        return np.broadcast_to(np.expand_dims(mask, [axis for axis in range(rank) if axis not in axes]), shape)

    step_axes = [axis for axis in range(1, rank) if shape[axis] == length] if shape[:1] == (count,) else []
    for axis in step_axes:
        yield spread(padding, (0, axis))
    if len(step_axes) > 1:
        yield spread(padding, (0, step_axes[-2])) | spread(padding, (0, step_axes[-1]))
    if shape[:2] == (length, count):
        yield spread(padding.T, (0, 1))
    if shape[:1] == (padding.size,) and count > 1:
        yield spread(padding.ravel(), (0,))
