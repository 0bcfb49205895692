"""Find the axes that a model leaves free, by running it on other sizes."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from porter.declare.inputs.batch import Batch
from porter.proof import views
from porter.proof.hunt import values as hunted_values
from porter.proof.hunt.anatomy import Anatomy, Meaning, with_arrays, with_samples
from porter.proof.hunt.timeline import Timeline
from porter.running.calling import CANNOT_RUN
from porter.running.exporting import BATCH, LENGTH, AxisPlace, AxisSizes, FreeAxis
from porter.running.runner import Runner
from porter.support.arrays import Array, listed, sample_count
from porter.support.errors import PorterError
from porter.verdict.measure import relative_error

Places = tuple[AxisPlace, ...]

#: Two samples keep any padding, and more would only take longer.
_FEW_SAMPLES = 2
_SIDES = {2: ("height", "width"), 3: ("depth", "height", "width")}


def _with_size(batch: Batch, anatomy: Anatomy, places: Places, size: int) -> Batch:
    arrays = listed(batch.inputs)
    length = arrays[places[0].array].shape[places[0].axis]
    if size == length:
        return batch
    if sample_count(batch.inputs) and set(places) == {AxisPlace(array, 0) for array in range(len(arrays))}:
        return hunted_values.other_samples(anatomy, batch, size) if size > 1 else with_samples(batch, [0])
    if all(axis for _, axis in places):
        axes = tuple(tuple(axis for array, axis in places if array == position) for position in range(len(arrays)))
        return Timeline(anatomy, length, axes).resized(batch, batch.case, size)
    for array, axis in places:
        arrays[array] = arrays[array].take(np.arange(size) % length, axis)
    return with_arrays(batch, batch.case, arrays)


def in_words(sizes: AxisSizes) -> str:
    return " and ".join(f"a {name} of {size:,}" for name, size in sizes.items())


class Resizer:
    """Makes inputs of other sizes that have content like the given batch's."""

    def __init__(self, given: Batch, axes: Sequence[FreeAxis]) -> None:
        self.given = given
        self.axes = {axis.name: axis for axis in axes}
        self._anatomy = Anatomy(given)

    def sizes_of(self, batch: Batch) -> dict[str, int]:
        return {name: axis.size_in(batch.inputs) for name, axis in self.axes.items()}

    @property
    def usual_sizes(self) -> dict[str, int]:
        """The given sizes, with few samples. An exporter takes a size of one for a constant, so none is one."""
        sizes = self.sizes_of(self.given)
        if BATCH in sizes and self.axes[BATCH].other_size == _FEW_SAMPLES:
            sizes[BATCH] = _FEW_SAMPLES
        return {name: self.axes[name].other_size if size == 1 else size for name, size in sizes.items()}

    def with_sizes(self, sizes: AxisSizes) -> Batch:
        """The axes that are not named have their usual sizes."""
        batch = self.given
        for name, size in (self.usual_sizes | dict(sizes)).items():
            batch = _with_size(batch, self._anatomy, self.axes[name].places, size)
        return replace(batch, case=in_words(sizes), samples=())


def free_axes(runner: Runner, given: Batch) -> list[FreeAxis]:
    return _AxisSearch(runner, given).run()


class _AxisSearch:
    def __init__(self, runner: Runner, given: Batch) -> None:
        self._runner = runner
        self._given = self._batch = given
        self._anatomy = Anatomy(given)
        self._shapes = [values.shape for values in listed(given.inputs)]
        self._every = [AxisPlace(array, axis) for array, shape in enumerate(self._shapes) for axis in range(len(shape))]
        #: Whether the first output has one row for each sample.
        self._has_rows = False

    def _size(self, place: AxisPlace) -> int:
        return int(self._shapes[place.array][place.axis])

    def _first_output(self, batch: Batch) -> Array:
        with self._runner.seeded():
            outputs = self._runner.checked_trace(batch.inputs, "model", inner=False).outputs
        if not outputs:
            raise PorterError("the model returns no tensor. Have it return one, or several in a tuple or a dict.")
        return next(iter(outputs.values())).outputs[0]

    def _holds_samples(self, places: Places) -> bool:
        """Whether reversing the inputs along these axes only moves the values of the output."""
        arrays = listed(self._given.inputs)
        for array, axis in places:
            arrays[array] = np.flip(arrays[array], axis).copy()
        try:
            both = [self._first_output(batch) for batch in (self._given, with_arrays(self._given, "", arrays))]
        except CANNOT_RUN:
            return False
        return relative_error(*(np.sort(output, None) for output in both)) <= views.ROUNDING

    def _has_time_first(self, groups: Iterable[Places]) -> bool:
        by_start = {group[0]: group for group in groups}
        first, second = by_start.get(AxisPlace(0, 0)), by_start.get(AxisPlace(0, 1))
        if not first or not second or len(self._shapes[0]) > 3:
            return False
        return not self._holds_samples(first) and self._holds_samples(second)

    def _other_size(self, places: Places) -> int | None:
        """A size on which the model runs. It may need a multiple of some number, or have a largest size."""
        size = self._size(places[0])
        smaller_first = places[0].axis == 0 and size > _FEW_SAMPLES
        for other in dict.fromkeys([_FEW_SAMPLES] * smaller_first + [size + 1, 2 * size, max(size // 2, 1)]):
            if other != size and self._runs_on(_with_size(self._batch, self._anatomy, places, other)):
                return other
        return None

    def _runs_on(self, batch: Batch) -> bool:
        try:
            shape = self._first_output(batch).shape
        except CANNOT_RUN:
            return False
        # `view(-1, 784)` runs on a larger image too, and makes several samples of it.
        return not self._has_rows or shape[:1] == listed(batch.inputs)[0].shape[:1]

    def _groups(self, place: AxisPlace, left: Sequence[AxisPlace]) -> Iterator[Places]:
        """The axes that may have to change with this one, the likeliest first."""
        alike = [other for other in left if other != place and self._size(other) == self._size(place)]
        same_axis = [other for other in alike if other.axis == place.axis]
        # A mask and its like follow their sequence. Some models would run without complaint if they did not.
        contents = [array for array in self._anatomy.where(Meaning.IDS, Meaning.SIGNAL) if array > place.array]
        following = range(place.array + 1, min(contents, default=len(self._shapes)))
        companions = [other for other in same_axis if other.array in following and place.axis == 1]
        elsewhere = [other for other in alike if other.array != place.array]
        if place.axis == 0 and sample_count(self._batch.inputs):
            if place.array == 0:
                yield (place, *same_axis)
            return
        choices = [same_axis, []] if place.axis == 0 else [companions, [], same_axis]
        own_input = ([other] for other in alike if other.array == place.array and other.axis)
        for others in [*choices, elsewhere, *own_input, [other for other in alike if other.axis]]:
            yield (place, *others)

    def run(self) -> list[FreeAxis]:
        # This also reports a model that does not run on the given inputs.
        shape = self._first_output(self._batch).shape
        self._has_rows = bool(shape) and shape[:1] == self._shapes[0][:1]
        found: dict[Places, int] = {}
        for place in self._every:
            left = [other for other in self._every if not any(other in group for group in found)]
            if place not in left or place.array in self._anatomy.where(Meaning.MASK, Meaning.POSITIONS):
                continue
            for group in dict.fromkeys(self._groups(place, left)):
                if size := self._other_size(group):
                    found[group] = size
                    if place == (0, 0) and self._size(place) > _FEW_SAMPLES == size:
                        self._batch = _with_size(self._batch, self._anatomy, group, size)
                    break
        return [FreeAxis(name, group, found[group]) for group, name in zip(found, self._names(found), strict=True)]

    def _labels(self) -> list[str]:
        if isinstance(self._given.inputs, Mapping):
            return [name.removesuffix("_input_ids") for name in self._given.inputs]
        names = list(self._runner.input_names())
        return names if len(names) >= len(self._shapes) else [f"input_{number}" for number in range(len(self._shapes))]

    def _names(self, groups: Collection[Places]) -> Iterator[str]:
        starts, labels, used = [group[0] for group in groups], self._labels(), set()
        first, second = (LENGTH, BATCH) if self._has_time_first(groups) else (BATCH, LENGTH)
        for array, axis in starts:
            siblings = [other.axis for other in starts if other.array == array and other.axis]
            if axis == 0:
                name = first
            elif len(self._shapes[array]) > 3:
                name = dict(zip(siblings, _SIDES.get(len(siblings), ()), strict=False)).get(axis, "size")
            else:
                name = second if axis == siblings[0] else f"axis_{axis}"
            choices = [name, f"{labels[array]}_{name}", f"{labels[array]}_axis_{axis}"]
            used.add(name := next(choice for choice in choices if choice not in used))
            yield name
