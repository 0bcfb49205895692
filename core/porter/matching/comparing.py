"""`porter.compare`: any two models, with no declarations."""

import itertools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from porter.catalogue import files
from porter.declare.inputs import pixels as images
from porter.diagnosis.comparison import Comparison, Feed
from porter.frameworks.choose import runner_for
from porter.parity import feeding
from porter.parity.report import Report
from porter.parity.tally import checked_tolerance
from porter.running.arrays import copied
from porter.running.protocol import Inputs, Runner
from porter.support.arrays import Array
from porter.support.errors import PorterError

BATCH = 8
# Up to this size, inputs run as they were given. Their first axis need not even be the batch.
_WHOLE_BYTES = 8 << 20


def compare(
    source: Any, target: Any, inputs: Any, *, target_inputs: Any = None, tolerance: float | None = None
) -> Report:
    """Say whether two models compute the same thing, and if not, where they part and why.

    Each is a Keras model, a torch module, an ONNX file or a function. `inputs` is an array, a tuple or a
    dict of arrays, or the path of an array, an image or a folder of either, in the source's layout.
    """
    runners = runner_for(source, "source"), runner_for(target, "target")
    return Comparison(*runners, checked_tolerance(tolerance)).run(feeds(runners, inputs, target_inputs))


def feeds(runners: tuple[Runner, Runner], inputs: Any, target_inputs: Any) -> Iterator[Feed]:
    # A function may do its own batching, which is then part of what is compared.
    split = all(runner.style != "callable" for runner in runners)
    theirs = _batches(inputs, runners[0].style, split)
    if target_inputs is None:
        return (Feed(batch, None, names) for batch, names in theirs)
    return _zipped(theirs, _batches(target_inputs, runners[1].style, split))


def _zipped(theirs: Iterator[tuple[Inputs, list[str]]], ours: Iterator[tuple[Inputs, list[str]]]) -> Iterator[Feed]:
    for one, other in itertools.zip_longest(theirs, ours):
        if one is None or other is None:
            raise PorterError(
                "the source's and the target's inputs have different numbers of samples. Give the same ones."
            )
        yield Feed(one[0], other[0], one[1])


def _array(value: Any) -> Array:
    try:
        values = copied(value)
    except ValueError:
        values = np.array(None)
    if values.dtype.kind not in "biuf" or not values.size:
        raise PorterError("the inputs must be arrays of numbers that are not empty; several go in a tuple or a dict.")
    is_image = values.dtype == np.uint8 and values.ndim >= 4
    return values.astype(np.float32) if values.dtype.kind == "f" or is_image else values


def _batches(given: Any, style: str, split: bool) -> Iterator[tuple[Inputs, list[str]]]:
    if isinstance(given, str | os.PathLike):
        path = Path(given).expanduser()
        if path.is_dir():
            yield from _of_folder(path, style)
            return
        given = _read(path, style, batched=True)
    if isinstance(given, list) and given and all(hasattr(one, "shape") for one in given):
        given = tuple(given)
    inputs = feeding.each(_array, given)
    arrays = feeding.arrays(inputs)
    counts = {len(one) if one.ndim else 0 for one in arrays}
    if not split or len(counts) != 1 or sum(one.nbytes for one in arrays) <= _WHOLE_BYTES:
        yield inputs, [f"sample {row}" for row in range(min(counts, default=0))]
        return
    count = counts.pop()
    size = max(2, _WHOLE_BYTES // 2 * count // sum(one.nbytes for one in arrays))
    for start in range(0, count, size):
        rows = slice(start, start + size)
        yield feeding.each(lambda one, rows=rows: one[rows], inputs), [f"sample {row}" for row in range(count)[rows]]  # type: ignore[misc]


def _read(path: Path, style: str, *, batched: bool) -> Inputs:
    """An image becomes float32 pixels of 0..255, in the model's layout."""
    if not path.is_file():
        raise PorterError(f"the input {path} does not exist. Give a .npy or .npz file, an image, or a folder of them.")
    if path.suffix.lower() not in (".npy", ".npz"):
        pixels = images.read(path).astype(np.float32)
        pixels = np.moveaxis(pixels, -1, 0) if style in ("torch", "onnx") else pixels
        return pixels[None] if batched else pixels
    arrays: Mapping[str, Array] = dict(files.open(path))
    if "input" in arrays or len(arrays) == 1:
        return arrays["input" if "input" in arrays else next(iter(arrays))]
    return tuple(arrays.values()) if all(name.startswith("arr_") for name in arrays) else arrays


def _of_folder(folder: Path, style: str) -> Iterator[tuple[Inputs, list[str]]]:
    """One sample a file. The last goes alone, as the last batch of a data set may."""
    paths = images.files_in(folder) or images.files_in(folder, (".npy",))
    if not paths:
        raise PorterError(f"there is no image or .npy file in {folder}. Give a folder with one sample in each file.")
    samples = ((path, _read(path, style, batched=False)) for path in paths)
    for _, alike in itertools.groupby(samples, lambda one: (one[1].shape, one[0] == paths[-1])):
        while group := list(itertools.islice(alike, BATCH)):
            yield _array(np.stack([values for _, values in group])), [str(path) for path, _ in group]
