"""Make a batch's sequences longer, shorter or padded. Their ends stay as they are, and a mask gets no holes."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from porter.declare.inputs.batch import Batch
from porter.proof.hunt.anatomy import Anatomy, Meaning, with_arrays, with_samples
from porter.support.arrays import Array, listed, sample_count


@dataclass(frozen=True)
class Timeline:
    """The axes of a batch that count the same steps."""

    anatomy: Anatomy
    length: int
    #: For each array. A square mask has two such axes, and an array that is no sequence has none.
    axes: tuple[tuple[int, ...], ...]

    def _members(self, *meanings: Meaning) -> list[int]:
        return [position for position in self.anatomy.where(*meanings) if self.axes[position]]

    @property
    def masks(self) -> list[int]:
        """The positions of the arrays that say which steps are padding."""
        return self._members(Meaning.MASK) or self.anatomy.where(Meaning.LENGTHS)

    @property
    def has_ids(self) -> bool:
        return bool(self._members(Meaning.IDS))

    def padding(self, batch: Batch) -> Array | None:
        """By sample and step, what the batch's mask hides. None if it has no mask."""
        if not self.masks:
            return None
        values, field = listed(batch.inputs)[self.masks[0]], self.anatomy.fields[self.masks[0]]
        if field.meaning is Meaning.LENGTHS:
            return np.asarray(np.arange(self.length) >= values[:, None])
        return np.asarray(values == field.hidden)

    def real_steps(self, batch: Batch, sample: int) -> Array:
        """The steps of a sample that are no padding. Without a mask, that is zeros or padding ids at its ends."""
        padding = self.padding(batch)
        if padding is not None:
            steps = np.flatnonzero(~padding[sample % len(padding)])
        else:
            position = next(position for position, axes in enumerate(self.axes) if axes)
            values = listed(batch.inputs)[position]
            by_step = np.moveaxis(values[sample % len(values)], self.axes[position][0] - 1, 0).reshape(self.length, -1)
            used = np.flatnonzero((by_step != self._filling(position)).any(1))
            steps = np.arange(used[0], used[-1] + 1) if used.size else used
        return steps if steps.size else np.arange(self.length)

    def _filling(self, position: int) -> float:
        field = self.anatomy.fields[position]
        if field.meaning is Meaning.MASK:
            return field.hidden
        return self.anatomy.padding_id if position in self._members(Meaning.IDS)[:1] else 0

    def fullest(self, batch: Batch, count: int = 1) -> Batch:
        """A batch of its least padded sample, this many times."""
        samples = range(sample_count(batch.inputs) or 1)
        return with_samples(batch, [max(samples, key=lambda sample: len(self.real_steps(batch, sample)))] * count)

    def resized(self, batch: Batch, case: str, length: int) -> Batch:
        """Put steps into the middle of each sample, or take some out of it."""
        generator = np.random.default_rng(length)
        arrays = []
        for position, values in enumerate(listed(batch.inputs)):
            if self.axes[position]:
                steps = [self.real_steps(batch, sample) for sample in range(len(values))]
                samples = zip(values, steps, strict=True)
                values = np.stack([self._resized_sample(position, *sample, length, generator) for sample in samples])
            elif position in self.masks:
                values = values + length - self.length if length > self.length else np.full_like(values, length)
            arrays.append(values)
        return with_arrays(batch, case, arrays)

    def _resized_sample(
        self, position: int, sample: Array, real: Array, length: int, generator: np.random.Generator
    ) -> Array:
        meaning, axes = self.anatomy.fields[position].meaning, [axis - 1 for axis in self.axes[position]]
        if length <= self.length:
            kept = _ends(real, length) if length <= len(real) else np.resize(real, length)
            return sample[kept[0]] + np.arange(length) if meaning is Meaning.POSITIONS else _taken(sample, kept, axes)
        added, middle = length - self.length, int(real[len(real) // 2])
        is_content = meaning is Meaning.SIGNAL and len(axes) == 1
        new = np.pad(real, (0, added), "symmetric")[len(real) :] if is_content else np.full(added, middle)
        longer = _taken(sample, np.insert(np.arange(self.length), middle, new), axes)
        inserted = np.moveaxis(longer, axes[0], -1)[..., middle : middle + added]
        if meaning is Meaning.IDS:
            inserted[...] = self.anatomy.drawn_ids(position, sample, inserted.size, generator).reshape(inserted.shape)
        elif meaning is Meaning.POSITIONS:
            inserted += np.arange(added, dtype=longer.dtype)
            longer[middle + added : real[-1] + added + 1] += added
        elif is_content and sample.min() < 0 < sample.max():
            # Mere repeats would give every chunk the same statistics.
            inserted *= np.linspace(1, 0.25, added, dtype=longer.dtype)
        return longer

    def padded(self, batch: Batch, case: str, sample: int, *, on_left: bool) -> Batch:
        """Cut one sample to at most two thirds of the steps, and pad it on one side."""
        real = self.real_steps(batch, sample)
        kept = self._kept(batch, sample, real, min(len(real), max(1, 2 * self.length // 3)))
        missing = self.length - len(kept)
        arrays = [values.copy() for values in listed(batch.inputs)]
        for position, values in enumerate(arrays):
            if len(self.axes[position]) == 1:
                steps = np.moveaxis(values[sample], self.axes[position][0] - 1, 0)
                is_positions = self.anatomy.fields[position].meaning is Meaning.POSITIONS
                content = steps[kept[0]] + np.arange(len(kept)) if is_positions else steps[kept]
                steps[...] = self._filling(position)
                steps[missing if on_left else 0 :][: len(kept)] = content
            elif position in self.masks:
                values[sample] = len(kept)
        return with_arrays(batch, case, arrays)

    def _kept(self, batch: Batch, sample: int, real: Array, count: int) -> Array:
        """This many of the real steps, from both ends. Ids that a model looks for, such as placeholders, all stay."""
        if not self.has_ids:
            return _ends(real, count)
        ids = listed(batch.inputs)[self._members(Meaning.IDS)[0]][sample]
        is_tested = np.isin(ids[real], list(self.anatomy.tested_ids)) if ids.ndim == 1 else np.zeros(len(real), bool)
        return np.union1d(real[is_tested], _ends(real[~is_tested], max(count - int(is_tested.sum()), 0))).astype(int)

    def monotonous(self, batch: Batch, case: str) -> Batch:
        """Have the middle of each sample repeat one step, as silence or a run of spaces does."""
        arrays = [values.copy() for values in listed(batch.inputs)]
        start, stop = self.length // 8, self.length - self.length // 8
        for position in self._members(Meaning.IDS, Meaning.SIGNAL):
            steps = np.moveaxis(arrays[position], self.axes[position][0], 0)
            steps[start:stop] = steps[self.length // 2]
        return with_arrays(batch, case, arrays)

    def with_mask(self, batch: Batch, padding: Array) -> Batch:
        """The same content under another mask."""
        arrays = listed(batch.inputs)
        for position in self.masks:
            field, dtype = self.anatomy.fields[position], arrays[position].dtype
            mask = (
                (~padding).sum(1) if field.meaning is Meaning.LENGTHS else np.where(padding, field.hidden, field.shown)
            )
            arrays[position] = mask.astype(dtype)
        return with_arrays(batch, batch.case, arrays)

    def with_other_content(self, batch: Batch, steps: Array) -> Batch:
        """Other ids or values at these steps, which are given by sample."""
        arrays = listed(batch.inputs)
        for position in self._members(Meaning.IDS, Meaning.SIGNAL):
            values = arrays[position]
            if self.anatomy.fields[position].meaning is Meaning.IDS:
                known = np.unique(values)
                other = known[(np.searchsorted(known, values) + 1) % len(known)]
            else:
                noise = np.random.default_rng(0).standard_normal(values.shape)
                other = (values + values.std() * noise).astype(values.dtype)
            axis = self.axes[position][0]
            chosen = np.expand_dims(steps, tuple(other for other in range(1, values.ndim) if other != axis))
            arrays[position] = np.where(chosen, other, values)
        return with_arrays(batch, batch.case, arrays)


def _ends(steps: Array, count: int) -> Array:
    return np.concatenate([steps[: count - count // 2], steps[len(steps) - count // 2 :]])


def _taken(values: Array, steps: Array, axes: Sequence[int]) -> Array:
    for axis in axes:
        values = values.take(steps, axis)
    return values


def along(anatomy: Anatomy, batch: Batch, position: int, axis: int) -> Timeline:
    """The timeline that this axis of this array is on."""
    arrays = listed(batch.inputs)
    length = arrays[position].shape[axis]

    def axes_of(values: Array, meaning: Meaning) -> tuple[int, ...]:
        matching = tuple(other for other in range(1, values.ndim) if values.shape[other] == length)
        if values is arrays[position] or (meaning is Meaning.SIGNAL and axis in matching):
            return (axis,)
        return (
            ()
            if meaning is Meaning.SIGNAL and values.ndim < 3
            else matching
            if meaning is Meaning.OTHER
            else matching[:1]
        )

    fields = zip(arrays, anatomy.fields, strict=True)
    return Timeline(anatomy, length, tuple(axes_of(values, field.meaning) for values, field in fields))


def masked(anatomy: Anatomy, batch: Batch) -> Iterator[Timeline]:
    """The timeline of each mask, or of the lengths, that goes with a sequence."""
    arrays = listed(batch.inputs)
    by_length = collections.defaultdict(list)
    for mask in anatomy.where(Meaning.MASK, Meaning.LENGTHS) if sample_count(batch.inputs) else ():
        by_length[arrays[mask].shape[1] if arrays[mask].ndim == 2 else int(arrays[mask].max())].append(mask)
    for length, masks in by_length.items():
        sequences = [place for place in anatomy.where(Meaning.IDS, Meaning.SIGNAL) if length in arrays[place].shape[1:]]
        if not sequences or length < 2:
            continue
        line = along(anatomy, batch, sequences[0], arrays[sequences[0]].shape.index(length, 1))
        if len(masks) == 1 or len(masks) != len(sequences):
            yield line
            continue
        # An encoder's and a decoder's sequences may have one length by chance.
        for own in zip(sequences, masks, strict=True):
            yield replace(line, axes=tuple(axes if place in own else () for place, axes in enumerate(line.axes)))


def samples_first(batch: Batch) -> Batch:
    """Exchange the first two axes of sequences that have time first, as their mask or their lengths show."""
    return batch.changed(_exchanged) if _has_time_first(batch) else batch


def as_given(variant: Batch, given: Batch) -> Batch:
    """Reverse `samples_first`."""
    return variant.changed(_exchanged) if _has_time_first(given) else variant


def _exchanged(values: Array) -> Array:
    return np.ascontiguousarray(values.swapaxes(0, 1)) if values.ndim == 3 else values


def _has_time_first(batch: Batch) -> bool:
    if sample_count(batch.inputs) or batch.target_inputs is not None:
        return False
    return bool(
        sample_count(tuple(values.swapaxes(0, 1) if values.ndim == 3 else values for values in listed(batch.inputs)))
    )


def candidates(anatomy: Anatomy, batch: Batch, *, of_images: bool) -> Iterator[list[Timeline]]:
    """For each sequence of the batch, its possible timelines. Only the source can tell which axis is time."""
    covered: set[int] = set()
    for position, values in enumerate(listed(batch.inputs)):
        is_content = position == 0 or anatomy.fields[position].meaning in (Meaning.IDS, Meaning.SIGNAL)
        # Four axes that are no image are a batch of heads.
        axes = range(1, values.ndim) if values.ndim < 4 else () if of_images else (2, 1)
        if is_content and axes and position not in covered:
            timelines = [along(anatomy, batch, position, axis) for axis in axes]
            covered |= {other for other, axes in enumerate(timelines[0].axes) if axes}
            yield timelines
