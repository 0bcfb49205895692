"""Inputs for the proof: the user's own, or seeded ones that exercise masks and keep indices in range."""

import itertools
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from porter.declare.inputs import reading as given_inputs
from porter.declare.inputs.text import TextFile
from porter.network.operators.arithmetic import Cast, Pointwise
from porter.network.operators.arrangement import Gather
from porter.network.operators.control import Conditional
from porter.network.operators.layers import Embedding
from porter.network.reading import Reading
from porter.network.steps import Edge, Network, Sizes, Step, users
from porter.proof import cases
from porter.running.runner import Runner
from porter.support.arrays import Array, Inputs, listed
from porter.support.errors import PorterError, some

#: The batch size, which is one less if a sample has more than `_LARGE` values.
_SAMPLES, _LARGE = 3, 100_000
_MOST_VALUES = 1 << 28
#: Sizes for dynamic axes. Each is tried until the source runs.
_IMAGE_SIZES = ((64, 96), (128, 128), (224, 224), (256, 256), (299, 299), (512, 512))
_LENGTHS = ((12, 9), (128, 128), (256, 64), (512, 64), (1024, 64), (16000, 64))
_COMPARISONS = (Pointwise("not_equal"), Pointwise("equal"))


@dataclass
class _Use:
    """What the first steps do with an input."""

    #: The length of the shortest table that it indexes.
    rows: int | None = None
    #: The value that marks a masked step.
    masked: float | None = None
    is_arithmetic: bool = False
    #: Whether it chooses a branch.
    is_switch: bool = False


def _table_length(step: Step, edge: Edge) -> int | None:
    match step.operator:
        case Embedding():
            return step.weights["weight"].shape[0]
        case Gather(axis) if edge is step.inputs[1]:
            return step.inputs[0].shape[axis]
        case Pointwise("equal") if step.inputs[1].is_constant and step.inputs[1].number is None:
            # A one-hot code.
            return step.outputs[0].shape[-1]
    return None


def _use_of(start: Edge, readers: Mapping[Edge, Sequence[Step]]) -> _Use:
    use, edges = _Use(), [start]
    for edge in edges:
        for step in readers.get(edge, ()):
            numbers = [other.number for other in step.inputs if other.number is not None]
            if rows := _table_length(step, edge):
                use.rows = min(rows, use.rows or rows)
            elif step.operator.moves or isinstance(step.operator, Cast):
                edges += [output for output in step.outputs if output not in edges]
            elif step.operator in _COMPARISONS and numbers:
                use.masked = numbers[0].item()
                edges += step.outputs if set(start.shape) <= {1} else []
            elif isinstance(step.operator, Conditional):
                use.is_switch |= edge is step.inputs[0]
            else:
                use.is_arithmetic = True
    return use


def has_switch(reading: Reading) -> bool:
    """Whether an input chooses between two branches."""
    readers = users(reading.network.steps)
    return any(_use_of(edge, readers).is_switch for edge in reading.network.inputs)


def _switch(shape: Sequence[int], edge: Edge, use: _Use, *, switched: bool) -> Array:
    usual = 1 if use.masked is None else use.masked
    return np.full(shape, (usual // 2 if usual else 1) if switched else usual, edge.dtype)


def _random_input(
    generator: np.random.Generator, shape: Sequence[int], edge: Edge, use: _Use, *, mild: bool, is_image: bool
) -> Array:
    if use.rows:
        values: Array = generator.integers(0, use.rows, shape)
        # An input that mixes indices with features must be float. The 0.25 keeps a perturbation from changing an index.
        return (values + 0.25).astype(np.float32) if use.is_arithmetic and "float" in edge.dtype else values
    if edge.dtype == "bool":
        return np.ones(shape, bool)
    if "float" not in edge.dtype:
        highest = 256 if is_image else 2 if len(shape) > 1 else 4
        return generator.integers(len(shape) == 1, highest, shape).astype(
            np.uint8 if edge.dtype == "uint8" else np.int64
        )
    if mild:
        return generator.uniform(0.1, 1, shape).astype(np.float32)
    values = np.asarray(generator.standard_normal(shape, np.float32))
    # A file does not say on which scale it was trained.
    if is_image and len(values) > 1:
        values[1] = generator.uniform(0, 255, shape[1:])
        # A trained model responds alike to all white noise, so give one sample large stripes.
        ramp = np.indices(shape[1:]).sum(0)
        values[0] = 0.45 + 0.4 * np.sign(np.sin(ramp * 12 / ramp.max(initial=1))) + values[0] / 10
    return values


def _with_masked_steps(values: Array, marker: float) -> Array:
    """Mask the end of the first sample, and the start and the middle of the second."""
    if values.ndim > 1 and values.shape[1] > 2:
        length = values.shape[1]
        values[0, -max(length // 3, 1) :] = marker
        values[1:2, [0, length // 2]] = marker
    return values


def _concrete_shape(shape: Sizes, count: int, sizes: Sequence[int]) -> list[int]:
    free = [axis for axis, size in enumerate(shape) if size is None and axis]
    chosen = {axis: sizes[min(number, len(sizes) - 1)] for number, axis in enumerate(free)}
    # Keep the number of frames in a video small.
    if len(shape) > 4 and 1 in chosen and len(free) != 3:
        chosen[1] = 4
    elif len(shape) > 4:
        chosen = {axis: size // 4 for axis, size in chosen.items()}
    return [size if size is not None else chosen.get(axis, count) for axis, size in enumerate(shape)]


def _concrete_shapes(reading: Reading, count: int, sizes: Sequence[int]) -> Iterator[list[int]]:
    has_batch = any(shape[:1] == (None,) for shape in reading.shapes)
    named: dict[str, int] = {}
    for place, shape in enumerate(reading.shapes):
        concrete = _concrete_shape(shape, count, sizes)
        # A recurrent state has the batch as its second axis.
        if has_batch and len(shape) == 3 and shape[0] and shape[1] is None:
            concrete[1] = count
        for axis, name in enumerate(reading.axis_names[place] if reading.axis_names else ()):
            if shape[axis] is None and name.isidentifier():
                concrete[axis] = named.setdefault(name, concrete[axis])
            # A decoder's mask covers the cache and the new tokens.
            if shape[axis] is None and ("+" in name or name.startswith("total")):
                concrete[axis] = 2 * sizes[0]
        yield concrete


def candidates(reading: Reading, *, mild: bool, switched: bool = False) -> Iterator[list[Array]]:
    """Yield sets of inputs to try, the smallest first.

    With `mild`, floats are small and positive. With `switched`, an input that chooses a branch chooses the other.
    """
    network, readers = reading.network, users(reading.network.steps)
    uses = [_use_of(edge, readers) for edge in network.inputs]
    stated = reading.shapes[0][0] if reading.shapes and reading.shapes[0] else None
    has_images = any(len(shape) > 3 and shape[1:].count(None) > 1 for shape in reading.shapes)
    is_large = any(math.prod(size or 1 for size in shape) > _LARGE for shape in reading.shapes)
    usual = _SAMPLES - is_large
    every: Sequence[Sequence[int]] = _IMAGE_SIZES if has_images else _LENGTHS
    every = every if any(None in shape[1:] for shape in reading.shapes) else every[:1]
    # A graph may take one sample without saying so.
    for count, sizes in itertools.product(dict.fromkeys([stated or usual, stated or 1]), every):
        generator, arrays = np.random.default_rng(0), []
        shapes = _concrete_shapes(reading, count, sizes)
        for place, (edge, concrete, use) in enumerate(zip(network.inputs, shapes, uses, strict=True)):
            if math.prod(concrete) > _MOST_VALUES:
                raise PorterError(
                    f"the model's input {edge.label} has the shape {reading.shapes[place]}, and porter makes up "
                    f"inputs of at most {_MOST_VALUES:,} values. Correct the shape, or give real inputs with --input."
                )
            if use.is_switch:
                arrays.append(_switch(concrete, edge, use, switched=switched))
                continue
            is_state = place > 0 and any(edge.shape == output.shape for output in network.outputs)
            values = _random_input(generator, concrete, edge, use, mild=mild, is_image=edge.rank > 3 and not is_state)
            if place in reading.ranges:
                low, high = reading.ranges[place]
                values = (low + (high - low) * (0.5 + np.tanh(values / values.std() / 2) / 2)).astype(np.float32)
            marker = 0 if edge.dtype == "bool" else use.masked
            arrays.append(values if marker is None else _with_masked_steps(values, marker))
        yield arrays


def for_source(reading: Reading, arrays: Sequence[Array]) -> Inputs:
    if reading.named:
        return {edge.label: values for edge, values in zip(reading.network.inputs, arrays, strict=True)}
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


def example(given: object) -> Mapping[str, Array] | Sequence[Array]:
    """Return the first of the user's samples, for use before the model's inputs are known."""
    inputs = next(given_inputs.read(given)).inputs
    if isinstance(inputs, Mapping) and (by_number := numbered(inputs, "input")):
        return by_number
    return inputs if isinstance(inputs, Mapping) else listed(inputs)


def of_text(lines: TextFile, source: Runner) -> Inputs:
    """All the lines as one batch, since a translation takes its inputs by position."""
    return next(cases.for_runners(source, source, lines, may_split=False)).inputs


def numbered(arrays: Mapping[str, Array], word: str) -> list[Array]:
    """Return the arrays named `word`, or `word0`, `word1` and so on, in order."""
    places = {name: int(found[1] or 0) for name in arrays if (found := re.fullmatch(rf"{word}[_ ]?(\d*)", name))}
    return [arrays[name] for name in sorted(places, key=places.__getitem__)]


def picked(arrays: Mapping[str, Array], names: Sequence[str], word: str, label: object) -> list[Array]:
    """Pick an array for each of `names`: by those names if all are present, or else by number."""
    own = {name.removesuffix(":0"): name for name in arrays}
    if all(name in own for name in names):
        return [arrays[own[name]] for name in names]
    if len(found := numbered(arrays, word)) == len(names):
        return found
    where = label if isinstance(label, str | os.PathLike) else "the dict of inputs"
    raise PorterError(
        f"{where} has {some(list(arrays), 8)}, but the model's {word}s are {some(names, 8)}. "
        f"Use those names, or {word}0, {word}1 and so on."
    )


def in_order(network: Network, inputs: Inputs, label: object) -> list[Array]:
    names = [edge.label for edge in network.inputs]
    arrays = picked(inputs, names, "input", label) if isinstance(inputs, Mapping) else listed(inputs)
    if len(arrays) != len(names):
        raise PorterError(
            f"the model takes {some(names, 8)}. Give one array for each, under these names in a .npz file."
        )
    return arrays
