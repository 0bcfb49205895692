"""The one reader of what users give as inputs: arrays, array files, images, folders of either, and text."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from porter.declare.inputs import pixels, text
from porter.formats import builtin, locate
from porter.support import progress
from porter.support.arrays import Array, Inputs, concatenated, copied, each, listed, rows, sample_count
from porter.support.errors import PorterError, some

_ARRAY_ENDINGS = (".npy", ".npz", ".safetensors", ".h5", ".hdf5", ".pkl", ".pt", ".pth")
_NUMPY_FILE_STARTS = (b"\x93NUMPY", b"PK")


@dataclass(frozen=True)
class Samples:
    """One or more samples, along the first axis."""

    inputs: Inputs
    names: Sequence[str]
    #: Where they came from, for messages.
    label: str
    #: They are from image files: uint8 RGB, (N, H, W, 3).
    are_images: bool = False
    #: Each was a file of its own, so they may be batched freely.
    from_folder: bool = False


def require_path(path: Path) -> None:
    if not path.exists():
        raise PorterError(f"the input {path} does not exist. Give an .npy, .npz or .txt file, an image, or a folder.")


def files_of(*given: object) -> Iterator[Path]:
    """List the files that hold these inputs. Those that are in memory have none."""
    for path in (Path(item).expanduser() for item in given if isinstance(item, str | os.PathLike)):
        yield from pixels.files_in(path, (*pixels.ENDINGS, ".npy")) if path.is_dir() else [path]


def read(given: object, wanted: Sequence[str] = ()) -> Iterator[Samples]:
    """`wanted` are the model's names for its inputs, by which they are picked from an `.npz`."""
    if not isinstance(given, str | os.PathLike):
        inputs = _in_memory(given)
        yield Samples(inputs, [f"sample {row}" for row in range(sample_count(inputs) or 0)], "the input")
        return
    path = Path(given).expanduser()
    require_path(path)
    if path.is_dir():
        yield from _in_folder(path)
    elif lines := text.file_of(given):
        for inputs, names in replace(lines, names=lines.names or wanted).batches():
            yield Samples(inputs, names, str(path))
    elif _holds_arrays(path):
        inputs = _arrays_in(path, wanted)
        yield Samples(inputs, [f"{path.name}[{row}]" for row in range(sample_count(inputs) or 0)], str(path))
    else:
        yield _image(path)


def _in_memory(given: object) -> Inputs:
    if isinstance(given, list) and given and all(hasattr(item, "shape") for item in given):
        given = tuple(given)
    if isinstance(given, Mapping):
        return {name: _numbers(value) for name, value in given.items()}
    if isinstance(given, tuple):
        return tuple(_numbers(value) for value in given)
    return _numbers(given)


def _numbers(value: object) -> Array:
    complaint = "the inputs must be arrays of numbers that are not empty; several go in a tuple or a dict."
    try:
        values = copied(value)
    except ValueError:
        raise PorterError(complaint) from None
    if values.dtype.kind not in "biuf" or not values.size:
        raise PorterError(complaint)
    return values


def _holds_arrays(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(6).startswith(_NUMPY_FILE_STARTS) or path.suffix.lower() in _ARRAY_ENDINGS


def _arrays_in(path: Path, wanted: Sequence[str] = ()) -> Inputs:
    arrays = locate.read(path, builtin.FORMATS)
    if wanted and all(name in arrays for name in wanted):
        return {name: arrays[name] for name in wanted}
    if "input" in arrays:
        return arrays["input"]
    if len(arrays) == 1:
        return next(iter(arrays.values()))
    if all(name.startswith("arr_") for name in arrays):
        return tuple(arrays.values())
    return dict(arrays)


def _image(path: Path, *, from_folder: bool = False) -> Samples:
    return Samples(pixels.read(path)[None], [str(path)], str(path), are_images=True, from_folder=from_folder)


def _in_folder(folder: Path) -> Iterator[Samples]:
    images, arrays = pixels.files_in(folder), pixels.files_in(folder, (".npy",))
    if not images and not arrays:
        raise PorterError(f"there is no image or .npy file in {folder}. Give a folder with one sample in each file.")
    yield from (_image(path, from_folder=True) for path in images)
    left_out = []
    for path in arrays:
        inputs = _arrays_in(path)
        # Data sets keep labels and masks beside their images.
        if images and not (isinstance(inputs, np.ndarray) and inputs.ndim == 3):
            left_out.append(path.name)
        else:
            yield Samples(each(lambda values: values[None], inputs), [str(path)], str(path), from_folder=True)
    if left_out:
        progress.say(f"Leaving out what is not shaped like an image: {some(left_out)}")


def regrouped(every: Iterable[Samples], most: Callable[[Samples], int]) -> Iterator[Samples]:
    """Join single samples of one shape, and split large arrays, into batches of at most `most` samples."""
    for _, alike in itertools.groupby(every, _form):
        for first in alike:
            limit = max(most(first), 1)
            if first.from_folder:
                yield _joined([first, *itertools.islice(alike, limit - 1)])  # noqa: B031 - it takes the next few
            else:
                yield from _split(first, limit)


def _form(samples: Samples) -> tuple[bool, list[tuple[int, ...]]]:
    return samples.are_images, [values.shape for values in listed(samples.inputs)]


def _joined(group: Sequence[Samples]) -> Samples:
    first = group[0]
    inputs = concatenated([samples.inputs for samples in group])
    names = [name for samples in group for name in samples.names]
    return Samples(inputs, names, first.label, first.are_images, from_folder=True)


def _split(samples: Samples, limit: int) -> Iterator[Samples]:
    if len(samples.names) <= limit:
        yield samples
        return
    for start in range(0, len(samples.names), limit):
        stop = start + limit
        yield Samples(rows(samples.inputs, start, stop), samples.names[start:stop], samples.label, samples.are_images)
