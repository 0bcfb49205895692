"""Read traits from RoPE's frequencies, which older checkpoints store."""

import numpy as np

from porter.plugin import Listing, Settings

_STORED_AS = ("rotary_emb.inv_freq", "rope.freqs")
#: They may have been rounded to bfloat16.
_ROUNDING = {2: 2**-8, 4: 2**-20, 8: 2**-20}


def traits(listing: Listing, settings: Settings) -> Settings:
    """There is one frequency for each pair of a head's rows, and they are the powers of the base unless scaled."""
    name = next((name for name in listing.shapes if name.endswith(_STORED_AS)), None)
    if name is None or listing.read is None:
        return {}
    stored = listing.read(name).reshape(-1)
    if len(stored) < 2 or settings["queries"] % (2 * len(stored)):
        return {}
    found = {"heads": settings["queries"] // (2 * len(stored))}
    frequencies, exponents = stored.astype(np.float64), -np.arange(len(stored)) / len(stored)
    # float16 cannot hold the slowest ones exactly.
    last = np.flatnonzero(frequencies > 1e-4)[-1:]
    if not last.any():
        return found
    estimate = float(frequencies[last[0]] ** (1 / exponents[last[0]]))
    for digits in range(1, 8):
        base = float(f"{estimate:.{digits}g}")
        if np.allclose(frequencies, base**exponents, rtol=_ROUNDING.get(stored.itemsize, 0), atol=1e-7):
            return {**found, "rope_theta": base}
    return found
