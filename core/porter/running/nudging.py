"""Move values by one unit in the last place."""

from functools import partial

import numpy as np

from porter.support.arrays import Array, Inputs, each


def nudged(generator: "np.random.Generator", values: Array) -> Array:
    """Whole numbers stay, since masks and indices are exact, and a model may rely on that."""
    if values.dtype not in (np.float32, np.float64):
        return values
    coins = np.unpackbits(np.frombuffer(generator.bytes(values.size // 8 + 1), np.uint8), count=values.size)
    steps = 2 * coins.view(np.int8).reshape(values.shape) - 1
    bits = values.view(f"i{values.itemsize}")
    return np.asarray(bits + steps * (np.isfinite(values) & (values != np.rint(values))), bits.dtype).view(values.dtype)


def nudged_inputs(inputs: Inputs, seed: int) -> Inputs:
    return each(partial(nudged, np.random.default_rng(seed)), inputs) if seed else inputs
