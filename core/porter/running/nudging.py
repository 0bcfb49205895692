"""Move values by one unit in the last place."""

from functools import partial

import numpy as np

from porter.support.arrays import Array, Inputs, each

# Small enough to stay in the processor's cache.
_BLOCK = 1 << 16


def nudged(generator: "np.random.Generator", values: Array) -> Array:
    """Whole numbers stay, since masks and indices are exact, and a model may rely on that."""
    if values.dtype not in (np.float32, np.float64):
        return values
    flat, moved = values.reshape(-1), np.empty(values.size, f"i{values.itemsize}")
    for start in range(0, flat.size, _BLOCK):
        block = flat[start : start + _BLOCK]
        coins = np.unpackbits(np.frombuffer(generator.bytes(block.size // 8 + 1), np.uint8), count=block.size)
        steps = (2 * coins.view(np.int8) - 1) * (np.isfinite(block) & (block != np.rint(block)))
        np.add(block.view(moved.dtype), steps, out=moved[start : start + _BLOCK])
    return moved.view(values.dtype).reshape(values.shape)


def nudged_inputs(inputs: Inputs, seed: int) -> Inputs:
    return each(partial(nudged, np.random.default_rng(seed)), inputs) if seed else inputs
