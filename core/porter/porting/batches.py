"""The inputs of a proof: the architecture's own cases, or the user's images or array."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from porter.catalogue import files
from porter.declare.cases import Case
from porter.declare.inputs import pixels as images
from porter.declare.model import Model
from porter.formats.checkpoint import Array
from porter.mapping import inputs
from porter.parity.reference import fed_input
from porter.support.errors import PorterError, some

BATCH = 4
#: Every probe is held in memory, so larger images are scaled down to about this many pixels.
MAX_PIXELS = 512 * 512


@dataclass(frozen=True)
class Batch:
    case: str
    #: The canonical input.
    values: Array
    #: The uint8 images behind it, if it came from any.
    images: Array | None = None
    samples: Sequence[str] = ()


def of_case(model: Model, case: Case, seed: int = 0) -> Batch:
    if size := case.size_for(model.settings):
        return of_images(model, case.name, images.synthetic(size, seed))
    assert case.make
    return Batch(case.name, np.asarray(case.make(np.random.RandomState(seed))))


def of_images(model: Model, case: str, pixels: Array, samples: Sequence[str] = ()) -> Batch:
    return Batch(case, inputs.from_images(model, pixels), pixels, samples)


def batches(model: Model, path: files.PathLike | None) -> Iterator[Batch]:
    """Checks what it can at once, so that a bad input is refused before any framework starts."""
    if path is None:
        return (of_case(model, case, seed) for seed, case in enumerate(model.architecture.cases))
    rest = _given(model, Path(path).expanduser())
    return itertools.chain([next(rest)], rest)


def read_array(path: Path) -> Array | None:
    """The one array in a numpy file, or its `input`. None if the file is of another kind."""
    if not path.exists():
        raise PorterError(f"the input {path} does not exist. Give an image, a folder of images or a .npy array.")
    if path.is_dir():
        return None
    with path.open("rb") as file:
        if not file.read(6).startswith((b"\x93NUMPY", b"PK")):
            return None
    arrays = files.open(path)
    if len(arrays) > 1 and "input" not in arrays:
        raise PorterError(f"{path} holds {some(list(arrays))}. Save one array, or name the one to use `input`.")
    return arrays["input" if "input" in arrays else next(iter(arrays))]


def _given(model: Model, path: Path) -> Iterator[Batch]:
    array, takes_images = read_array(path), model.flavour.preprocess is not None
    if array is None:
        paths = images.files_in(path) if path.is_dir() else [path]
        if not paths or not takes_images:
            problem = f"there is no image in {path}" if takes_images else f"{model} takes no images"
            raise PorterError(f"{problem}. Give an image, a folder of images or a .npy array.")
        yield from _grouped(model, ((str(one), images.read(one)) for one in paths))
        return
    array = array[None] if takes_images and array.ndim == 3 else array
    names = [f"{path.name}[{row}]" for row in range(len(array) if array.ndim else 0)]
    if takes_images and array.dtype == np.uint8 and array.ndim == 4 and array.shape[3] == 3 and array.size:
        yield from _grouped(model, zip(names, array, strict=True))
        return
    values = fed_input(model, array, str(path))
    if takes_images and min(values.shape[2:]) < (least := model.architecture.min_side or 32):
        raise PorterError(f"the images in {path} are too small for {model}. Give at least {least} pixels a side.")
    for start in range(0, len(values), BATCH):
        yield Batch("input", values[start : start + BATCH], None, names[start : start + BATCH])


def _fitted(model: Model, image: Array) -> Array:
    least, case = model.architecture.min_side, model.architecture.cases[0]
    if least is None and (size := case.size_for(model.settings)):
        return images.resized(image, size)
    scale = min(1.0, (MAX_PIXELS / (image.shape[0] * image.shape[1])) ** 0.5)
    height, width = (max(least or 1, round(side * scale)) for side in image.shape[:2])
    return images.resized(image, (height, width))


def _grouped(model: Model, named: Iterator[tuple[str, Array]]) -> Iterator[Batch]:
    fitted = ((name, _fitted(model, image)) for name, image in named)
    for shape, alike in itertools.groupby(fitted, key=lambda item: item[1].shape):
        most = max(1, min(BATCH, MAX_PIXELS // (shape[0] * shape[1])))
        while group := list(itertools.islice(alike, most)):
            names, pixels = zip(*group, strict=True)
            yield of_images(model, "input", np.stack(pixels), names)
