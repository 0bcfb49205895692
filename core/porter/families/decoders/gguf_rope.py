"""RoPE's scalings in the keys and tensors of a GGUF file, for writing and for reading."""

import math
from typing import Any

import numpy as np

from porter.declare.configs.fields import Fields
from porter.declare.configs.general import DETAILS
from porter.declare.layers import Settings
from porter.declare.listing import Listing
from porter.families.decoders import canonical
from porter.support.arrays import Array

LLAMA3, LONG, SHORT = "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"
_TYPE, _FACTOR, _GAIN = "rope.scaling.type", "rope.scaling.factor", "rope.scaling.attn_factor"
_ORIGINAL_CONTEXT = "rope.scaling.original_context_length"
_BETAS = ("beta_fast", "beta_slow")


def details_of(settings: Settings) -> dict[str, Any]:
    return dict(settings.get(DETAILS, {}).get("rope", {}))


def _yarn_gain(factor: float, multiple: float = 1) -> float:
    return 1 + 0.1 * multiple * math.log(max(factor, 1))


def keys(settings: Settings) -> dict[str, Any]:
    kind, details = settings["rope_scaling"], details_of(settings)
    found: dict[str, Any] = {
        "rope.freq_base": float(settings["rope_theta"]),
        "rope.dimension_count": 2 * canonical.rotated_pairs(settings),
    }
    if kind in ("linear", "yarn"):
        found |= {_TYPE: kind, _FACTOR: float(settings["rope_factor"])}
    if kind in ("yarn", "longrope"):
        found[_ORIGINAL_CONTEXT] = settings["rope_context"]
    if kind == "longrope":
        found |= {_TYPE: kind, _GAIN: details["attention_factor"]}
    if kind == "yarn":
        found |= {f"rope.scaling.yarn_{name}": details[name] for name in _BETAS if name in details}
        # llama.cpp multiplies this by YaRN's usual gain.
        if (gain := _whole_gain(settings) / _yarn_gain(settings["rope_factor"])) != 1:
            found[_GAIN] = gain
    return found


def _whole_gain(settings: Settings) -> float:
    factor, details = settings["rope_factor"], details_of(settings)
    if "attention_factor" in details:
        return float(details["attention_factor"])
    if "mscale" in details and "mscale_all_dim" in details:
        return _yarn_gain(factor, details["mscale"]) / _yarn_gain(factor, details["mscale_all_dim"])
    return _yarn_gain(factor)


def llama3_divisors(settings: Settings) -> Array | None:
    """What each frequency is divided by. Those that turn often within the old context stay, and the rest blend."""
    if settings["rope_scaling"] != "llama3":
        return None
    pairs = canonical.rotated_pairs(settings)
    turns = settings["rope_context"] / (2 * math.pi * settings["rope_theta"] ** (np.arange(pairs) / pairs))
    kept = np.clip((turns - settings["rope_low"]) / (settings["rope_high"] - settings["rope_low"]), 0, 1)
    return np.asarray(1 / ((1 - kept) / settings["rope_factor"] + kept), np.float32)


def longrope_divisors(name: str, settings: Settings) -> Array | None:
    return np.asarray(details_of(settings)[name], np.float32) if settings["rope_scaling"] == "longrope" else None


def as_typed(value: float) -> float:
    """The shortest number that rounds to this float32."""
    return float(str(np.float32(value)))


def read(fields: Fields, listing: Listing, settings: Settings) -> dict[str, Any]:
    """The traits that llama.cpp takes from a file. `settings` have its heads and its context."""
    found: dict[str, Any] = {**canonical.UNSCALED, "rope_theta": as_typed(fields.positive("rope.freq_base", 10000.0))}
    kind = fields.choice(_TYPE, {name: name for name in ("none", "linear", "yarn", "longrope")}, "linear")
    factor_key = _FACTOR if _FACTOR in fields else "rope.scale_linear"
    factor = as_typed(fields.positive(factor_key, 1)) if fields.get(factor_key) and kind != "none" else 1
    original, gain = fields.count(_ORIGINAL_CONTEXT, settings["context"]), as_typed(fields.positive(_GAIN, 1))
    divisors = {name: listing.read(name) for name in (LLAMA3, LONG, SHORT) if name in listing.shapes and listing.read}
    if kind == "yarn":
        details = {"attention_factor": gain * _yarn_gain(factor)} if gain != 1 else {}
        return found | {
            "rope_scaling": kind,
            "rope_factor": factor,
            "rope_context": original,
            DETAILS: {"rope": details},
        }
    if not divisors and gain == 1:
        return found | ({"rope_scaling": "linear", "rope_factor": factor} if factor != 1 else {})
    if LLAMA3 in divisors and factor == gain == 1:
        usual = {**found, "rope_scaling": "llama3", "rope_factor": as_typed(divisors[LLAMA3].max())}
        expected = llama3_divisors({**settings, **usual})
        assert expected is not None
        if expected.shape == divisors[LLAMA3].shape and np.allclose(expected, divisors[LLAMA3], rtol=1e-6, atol=0):
            return usual
    # LongRoPE can state any other frequencies.
    otherwise = divisors.get(LLAMA3, np.ones(canonical.rotated_pairs(settings)))
    short, long = ([as_typed(value * factor) for value in divisors.get(name, otherwise)] for name in (SHORT, LONG))
    stretched = {"rope_scaling": "longrope", "rope_factor": settings["context"] / original, "rope_context": original}
    rope = {"attention_factor": gain, "short_factor": short, "long_factor": long}
    return found | stretched | {DETAILS: {"rope": rope}}
