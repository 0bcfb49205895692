"""Tell what each array of a batch stands for, so that a derived input is one that real use could bring."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np

from porter.declare.inputs.batch import Batch
from porter.running.survey import Survey, input_key
from porter.support.arrays import MASKED, Array, each, is_pixels, listed, sample_count

# A larger table holds words, some of which have a meaning of their own.
_FEW_ROWS = 16
_NEARLY_WHITE = 0.8


class Meaning(Enum):
    #: Measurements, such as pixels, sound or features.
    SIGNAL = auto()
    #: Rows of a table.
    IDS = auto()
    #: One value for each step of each sample, which says whether that step is padding.
    MASK = auto()
    #: The numbers of the steps.
    POSITIONS = auto()
    #: For each sample, the number of its steps that are no padding.
    LENGTHS = auto()
    OTHER = auto()


@dataclass(frozen=True)
class Field:
    meaning: Meaning
    #: For ids: the number of rows of their table, if a model showed it.
    rows: int | None = None
    #: For a mask: its value at a real step, and at padding.
    shown: float = 1
    hidden: float = 0


class Anatomy:
    """The fields of a batch. They hold for any other batch of the same arrays."""

    def __init__(self, batch: Batch, surveys: Sequence[Survey] = ()) -> None:
        """`surveys` were made on this batch, the source's first."""
        arrays = listed(batch.inputs)
        names = list(batch.inputs) if isinstance(batch.inputs, Mapping) else [""] * len(arrays)
        self.fields = [_field(values, name, arrays, surveys) for values, name in zip(arrays, names, strict=True)]
        self.tested_ids = {tested for survey in surveys for tested in survey.tested_ids}
        self.special_ids = self.tested_ids.union(*(survey.special_ids for survey in surveys))
        self.padding_id = self._padding_id(arrays, surveys)
        self.is_padding_tested = bool(surveys) and self.padding_id in surveys[0].tested_ids
        #: The white of an image, if the target clips its pixels there. No real image is brighter.
        self.ceiling = _ceiling(arrays[0], surveys[-1]) if surveys else math.inf

    def _padding_id(self, arrays: Sequence[Array], surveys: Sequence[Survey]) -> int:
        if not self.where(Meaning.IDS):
            return 0
        words = self.where(Meaning.IDS)[0]
        for mask in self.where(Meaning.MASK):
            padding = arrays[mask] == self.fields[mask].hidden
            if padding.shape == arrays[words].shape and np.unique(arrays[words][padding]).size == 1:
                return int(arrays[words][padding][0])
        rows = self.fields[words].rows or 0
        stated = [survey.padding_id for survey in surveys if survey.padding_id in range(rows)]
        return next(iter(stated), None) or 0

    def where(self, *meanings: Meaning) -> list[int]:
        """The positions of the arrays that have one of these meanings."""
        return [position for position, field in enumerate(self.fields) if field.meaning in meanings]

    def is_ordinary(self, position: int, ids: Array) -> Array:
        """Which of the ids have no meaning of their own, and so may be exchanged for others."""
        rows = self.fields[position].rows
        is_flag = rows is not None and rows <= _FEW_ROWS
        return np.ones(ids.shape, bool) if is_flag else ~np.isin(ids, [self.padding_id, *self.special_ids])

    def drawn_ids(self, position: int, given: Array, count: int, generator: np.random.Generator) -> Array:
        """Ordinary ids: any rows of the table, or where that is not known, some of the given ones."""
        rows = self.fields[position].rows
        every = np.arange(rows) if rows else np.unique(given)
        ordinary = every[self.is_ordinary(position, every)]
        return np.asarray(generator.choice(ordinary if ordinary.size else every, count), given.dtype)


def _ceiling(pixels: Array, target: Survey) -> float:
    if pixels.ndim < 4 or pixels.min() < 0:
        return math.inf
    for (operation, bound), reach in target.thresholds.items():
        is_on_pixels = bound in (1, 255) and _NEARLY_WHITE * bound <= reach.high <= pixels.max() <= bound
        if is_on_pixels and re.match(r"(?i)clamp|clip", operation.label):
            return bound
    return math.inf


def _field(values: Array, name: str, arrays: Sequence[Array], surveys: Sequence[Survey]) -> Field:
    key, is_first = input_key(values), values is arrays[0]
    rows = next((survey.tables[key] for survey in surveys if key in survey.tables), None)
    are_integers = values.dtype.kind in "iu" and not is_pixels(values)
    if are_integers and not is_first and _counts_steps(values):
        return Field(Meaning.POSITIONS)
    if rows and values.min() >= 0 and values.max() < rows:
        return Field(Meaning.IDS, rows)
    is_mask_shaped = values.ndim == 2 and len(arrays) > 1 and (not is_first or "mask" in name)
    if is_mask_shaped and not re.search("type|segment", name) and (mask := _mask(values, name)):
        return mask
    if (
        values.dtype.kind == "f"
        and not is_binary(values)
        and not are_shares(values)
        and not values.min() < MASKED * 1e4
    ):
        return Field(Meaning.SIGNAL)
    if are_integers and values.ndim == 1 and not is_first and _are_lengths(values, arrays[0]):
        return Field(Meaning.LENGTHS)
    has_mask = any(other is not values and other.shape == values.shape and is_binary(other) for other in arrays)
    are_words = is_first or (has_mask and not is_binary(values))
    return Field(Meaning.IDS if are_integers and are_words and values.ndim == 2 else Meaning.OTHER)


def is_binary(values: Array) -> bool:
    return bool(((values == 0) | (values == 1)).all())


def are_shares(values: Array) -> bool:
    """Whether they are probabilities, which no real input scales or zeroes."""
    return values.ndim > 1 and values.shape[-1] > 1 and values.min() >= 0 and np.allclose(values.sum(-1), 1, 0, 1e-4)


def _mask(values: Array, name: str) -> Field | None:
    lowest = float(values.min())
    if lowest < MASKED and ((values == 0) | (values == lowest)).all():
        return Field(Meaning.MASK, shown=0, hidden=lowest)
    if not is_binary(values):
        return None
    # A batch is usually padded to its longest sample. Failing that, torch's own masks are true at the padding.
    if values.all(1).any() or not values.any(1).all():
        ones_hide = not values.all(1).any()
    else:
        ones_hide = "pad" in name or (values.dtype == bool and "attention" not in name and not values[:, 0].any())
    return Field(Meaning.MASK, shown=0, hidden=1) if ones_hide else Field(Meaning.MASK)


def _counts_steps(values: Array) -> bool:
    return values.ndim == 2 and values.shape[1] > 2 and bool((np.diff(values) == 1).all(1).any())


def _are_lengths(values: Array, first: Array) -> bool:
    return first.ndim > 1 and len(values) == len(first) and values.min() > 0 and values.max() in first.shape[1:]


def with_arrays(batch: Batch, case: str, arrays: Sequence[Array]) -> Batch:
    """A derived batch of the same structure."""
    remaining = iter(arrays)
    return replace(batch, case=case, inputs=each(lambda _: next(remaining), batch.inputs), samples=(), raw=None)


def with_samples(batch: Batch, samples: Sequence[int]) -> Batch:
    """A batch of these samples, or the batch itself if its arrays do not agree on their number."""
    if not sample_count(batch.inputs):
        return batch
    return replace(batch.changed(lambda values: values[list(samples)]), samples=())
