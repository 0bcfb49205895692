"""Give a model with no plugin the user's samples in a form that it takes. Only running it can tell which that is."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from porter.declare.inputs import pixels
from porter.declare.inputs.reading import Samples
from porter.running.calling import CANNOT_RUN
from porter.running.runner import Runner
from porter.support.arrays import Array, Inputs, each, is_pixels, listed, needs_float64, only
from porter.support.errors import PorterError

Form = Callable[[Samples], Samples]
# An array of more axes or bytes is taken to be a batch, which saves a run.
_SAMPLE_AXES, _SAMPLE_BYTES = 3, 8 << 20


def fitted(every: Iterable[Samples], runner: Runner) -> Iterator[Samples]:
    """Give the samples in the form that the model takes. The first image and the first array decide for the rest."""
    chosen: dict[bool, Form] = {}
    for samples in every:
        if samples.are_images not in chosen:
            chosen[samples.are_images] = _choose(samples, runner)
        yield chosen[samples.are_images](samples)


def _choose(samples: Samples, runner: Runner) -> Form:
    if samples.are_images:
        image = partial(_image, channels_last=runner.conventions.channels_last)
        forms: list[Form] = [partial(image, channels=count) for count in (3, 1, 4)]
        return _first_taken([*forms, _grey_without_channel_axis], samples, runner, one_row=True)
    arrays = listed(samples.inputs)
    # A function may count its calls, or batch in its own way.
    if not runner.conventions.shows_layers:
        return _unchanged
    if samples.from_folder:
        has_own_axis = all(values.shape[1:2] == (1,) for values in arrays)
        return _first_taken([_unchanged, _without_batch_axis], samples, runner) if has_own_axis else _unchanged
    if all(values.ndim <= _SAMPLE_AXES and values.nbytes <= _SAMPLE_BYTES for values in arrays):
        return _first_taken([_unchanged, _with_batch_axis], samples, runner)
    return _unchanged


def _first_taken(forms: Sequence[Form], samples: Samples, runner: Runner, *, one_row: bool = False) -> Form:
    """The first form that the model runs on, or else the very first, on which the proof will show the model's error.

    `one_row` prefers one result for one image: `view(-1, 784)` runs on three channels too, and gives three.
    """
    runnable = []
    for form in forms:
        try:
            with runner.seeded():
                trace = runner.checked_trace(as_floats(form(samples)).inputs, "model", inner=False)
        except CANNOT_RUN:
            continue
        if not one_row or any(call.outputs[0].shape[:1] == (1,) for call in trace.outputs.values()):
            return form
        runnable.append(form)
    return (runnable or forms)[0]


def _unchanged(samples: Samples) -> Samples:
    return samples


def _with_batch_axis(samples: Samples) -> Samples:
    return replace(samples, inputs=each(lambda values: values[None], samples.inputs), names=[samples.label])


def _without_batch_axis(samples: Samples) -> Samples:
    return replace(samples, inputs=each(lambda values: values[0], samples.inputs))


def _image(samples: Samples, *, channels: int, channels_last: bool) -> Samples:
    values = only(samples.inputs) if channels == 3 else pixels.read(Path(samples.label), channels)[None]
    return replace(samples, inputs=values if channels_last else np.moveaxis(values, -1, 1))


def _grey_without_channel_axis(samples: Samples) -> Samples:
    return replace(samples, inputs=pixels.read(Path(samples.label), 1)[None, :, :, 0])


def _is_telling(values: Array) -> bool:
    return is_pixels(values) or needs_float64(values)


def has_telling_dtype(samples: Samples) -> bool:
    """Whether `as_floats` could hide a fault: bytes wrap round, and float32 cannot hold a timestamp."""
    arrays = [] if samples.are_images else listed(samples.inputs)
    return any(map(_is_telling, arrays))


def takes_as_given(samples: Samples, runner: Runner, *, in_any_layout: bool) -> bool:
    """Whether the model runs on the samples' own dtypes. Most take only floats."""

    def moved(origin: int, destination: int) -> Inputs:
        return each(lambda values: np.moveaxis(values, origin, destination) if values.ndim > 2 else values, inputs)

    inputs = as_floats(samples, keeps_telling=True).inputs
    for layout in [inputs, moved(-1, 1), moved(1, -1)] if in_any_layout else [inputs]:
        with suppress(*CANNOT_RUN), runner.seeded():
            runner.checked_trace(layout, "model", inner=False)
            return True
    return False


def as_floats(samples: Samples, *, keeps_telling: bool = False) -> Samples:
    """An image becomes float32 pixels of 0..255. With `keeps_telling`, bytes and timestamps stay as they are."""

    def convert(values: Array) -> Array:
        if values.dtype.kind not in "biuf" or not values.size:
            raise PorterError(f"{samples.label} must hold arrays of numbers that are not empty.")
        if keeps_telling and _is_telling(values):
            return values
        is_image = samples.are_images or is_pixels(values)
        return values.astype(np.float32, order="C") if values.dtype.kind == "f" or is_image else values

    return replace(samples, inputs=each(convert, samples.inputs))
