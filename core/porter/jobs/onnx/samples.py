"""Make test inputs for a graph that porter knows nothing about."""

from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from porter.support.arrays import Array, Inputs, listed
from porter.support.errors import PorterError

# (an image's free sides, other free axes, the range of floats, the bound of integers)
_GUESSES = ((64, 12, (-1.0, 1.0), 100), (224, 16, (0.05, 1.0), 2), (320, 1, (0.05, 1.0), 1), (2, 2, (0.05, 1.0), 2))


def guesses(
    inputs: list[ir.Value], batch: int, pixels: set[ir.Value], batch_axes: Mapping[ir.Value, int]
) -> Iterator[list[dict[str, Array]]]:
    """Yield two sets of inputs for each guess at what the model accepts. `pixels` are inputs of 0..255."""
    for guess in _GUESSES:
        randoms = [np.random.default_rng(seed) for seed in (0, 1)]
        yield [
            {
                value.name or "": _draw(value, batch, batch_axes.get(value, 0), value in pixels, guess, random)
                for value in inputs
            }
            for random in randoms
        ]


def _draw(
    value: ir.Value,
    batch: int,
    batch_axis: int,
    pixels: bool,
    guess: tuple[int, int, tuple[float, float], int],
    random: np.random.Generator,
) -> Array:
    side, length, (low, high), bound = guess
    if not isinstance(value.type, ir.TensorType) or value.shape is None:
        raise PorterError(
            f"cannot make up values for the input {value.name}. Give them with --input, or use --no-verify."
        )
    rank, dtype = len(value.shape), value.type.dtype
    free = [
        batch,
        *([3 if isinstance(value.shape[-1], ir.SymbolicDim) else side, side, side] if rank == 4 else [length] * rank),
    ]
    free[0], free[batch_axis] = free[batch_axis], batch
    shape = [size if isinstance(size, int) and size >= 0 else free[axis] for axis, size in enumerate(value.shape)]
    if dtype == ir.DataType.STRING:
        return np.asarray(random.choice(["Monday", "alpha", "beta"], shape), object)
    if dtype.is_floating_point():
        return np.asarray(random.uniform(0, 255, shape) if pixels else random.uniform(low, high, shape), dtype.numpy())
    name = (value.name or "").lower()
    if "mask" in name or not rank:
        return np.ones(shape, dtype.numpy())
    top = 256 if dtype == ir.DataType.UINT8 else 2 if "type" in name or dtype == ir.DataType.BOOL else bound
    return np.asarray(random.integers(0, top, shape), dtype.numpy())


def fit(inputs: list[ir.Value], feed: Mapping[str, Array]) -> bool:
    """Whether the arrays have the sizes that the inputs fix."""
    return all(
        not isinstance(size, int) or size <= 0 or size == length
        for value in inputs
        for size, length in zip(value.shape or (), feed[value.name or ""].shape, strict=False)
    )


def grown(feed: Mapping[str, Array], batch_axes: Mapping[str, int], count: int) -> dict[str, Array]:
    """Grow the batch to `count` samples, by adding rolled copies of the given ones."""
    larger = dict(feed)
    for name, axis in batch_axes.items():
        own = np.moveaxis(feed[name], axis, 0)
        samples = [np.roll(own[number % len(own)], number // len(own)) for number in range(count)]
        larger[name] = np.stack(samples, axis)
    return larger


def given(inputs: list[ir.Value], given: Inputs, label: str) -> list[dict[str, Array]]:
    """Return two feeds: the user's arrays, matched by name or position, and a flipped copy of them."""
    names = [value.name or "" for value in inputs]
    arrays = given if isinstance(given, Mapping) else dict(zip(names, listed(given), strict=False))
    if absent := [name for name in names if name not in arrays]:
        raise PorterError(f"{label} has no array named {absent[0]}. Save the edited model's inputs with np.savez.")
    feed = {
        name: arrays[name].astype(value.dtype.numpy()) if value.dtype else arrays[name]
        for name, value in zip(names, inputs, strict=True)
    }
    return [
        feed,
        {
            name: np.flip(values).copy() if values.dtype.kind == "f" or values.dtype == np.uint8 else values
            for name, values in feed.items()
        },
    ]
