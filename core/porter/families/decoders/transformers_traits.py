"""Read a decoder's traits from its config.json, as transformers 4 or 5 wrote it."""

import math
from collections.abc import Mapping
from typing import Any

from porter.declare.configs.fields import Fields
from porter.declare.configs.general import DETAILS
from porter.declare.layers import Settings
from porter.families.decoders import canonical
from porter.families.decoders.description import ConfigTrait, Decoder, Windows
from porter.support.errors import PorterError

_ORIGINAL_CONTEXT = "original_max_position_embeddings"
_SHARE = "partial_rotary_factor"
_KINDS = {"default": "none", "llama3": "llama3", "linear": "linear", "yarn": "yarn", "longrope": "longrope"}
_OF_YARN = ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim")
#: These have no effect under the scalings that do not read them.
_IDLE = ("rope_type", "type", "factor", "low_freq_factor", "high_freq_factor", _ORIGINAL_CONTEXT, "finetuned")
_FULL, _SLIDING = "full_attention", "sliding_attention"


def read(family: Decoder, config: Fields, settings: Settings) -> dict[str, Any]:
    defaults = canonical.defaults(family)
    found = {
        "heads": config.count("num_attention_heads", defaults["heads"]),
        "epsilon": config.positive("rms_norm_eps", defaults["epsilon"]),
        "context": config.count("max_position_embeddings", defaults["context"]),
        "tied": bool(config.get("tie_word_embeddings", defaults["tied"])),
        DETAILS: {},
    }
    found |= {own.trait.name: _own_trait(config, own) for own in canonical.config_traits(family)}
    if family.norm_offset:
        found["norm_offset"] = family.norm_offset
    if family.experts:
        # The class takes either name.
        for name in ("num_experts", "num_local_experts"):
            if config.count(name, settings["experts"]) != settings["experts"]:
                raise config.invalid(name, f"the {settings['experts']} experts that its tensors have")
    if family.windows:
        _add_window(found, family.windows, config, settings["depth"])
    _add_rope(found, family, config)
    if complaint := canonical.check({**settings, **found}):
        raise PorterError(complaint.replace("Give --option", "Correct its config, which gives"))
    return found


def _own_trait(config: Fields, own: ConfigTrait) -> Any:
    value = config.get(own.field, own.default)
    if own.trait.choices:
        return config.choice(own.field, {choice: choice for choice in own.trait.choices}, own.default)
    if own.trait.may_be_zero and not value:
        return 0
    return (config.count if isinstance(own.default, int) else config.positive)(own.field, own.default)


def _add_window(found: dict[str, Any], windows: Windows, config: Fields, depth: int) -> None:
    size = config.count("sliding_window", windows.default) if config.get("sliding_window", windows.default) else 0
    if windows.has_switch and not config.get("use_sliding_window"):
        size = 0
    if windows.by_layer:
        windowed = _windowed_layers(windows, config, depth)
        size = size if windowed else 0
        if size:
            found[DETAILS]["windowed"] = windowed
    found["window"] = size


def _windowed_layers(windows: Windows, config: Fields, depth: int) -> list[int]:
    if windows.period:
        # Only the class whose windows have their own RoPE reads a period.
        period = config.count("sliding_window_pattern", windows.period) if windows.own_rope else windows.period
        usual = [number for number in range(depth) if (number + 1) % period]
    else:
        first = config.count("max_window_layers", 28) if config.get("max_window_layers", 28) else 0
        usual = list(range(first, depth))
    kinds = config.get("layer_types")
    if kinds is None:
        return usual
    if not isinstance(kinds, list) or len(kinds) != depth or not all(kind in (_FULL, _SLIDING) for kind in kinds):
        raise config.invalid("layer_types", f"{_FULL} or {_SLIDING} for each of its {depth} layers")
    return [number for number, kind in enumerate(kinds) if kind == _SLIDING]


def _add_rope(found: dict[str, Any], family: Decoder, config: Fields) -> None:
    """transformers 5 keeps these in `rope_parameters`, but the older `rope_scaling` wins."""
    older, newer = config.get("rope_scaling"), config.get("rope_parameters")
    if family.windows and family.windows.own_rope:
        by_kind = Fields(newer or {}, "config's RoPE")
        local = Fields(by_kind.get(_SLIDING, {}), "config's RoPE")
        local.require({"rope_type": "default"}, f"the {family.name} plugin")
        found["local_theta"] = local.positive("rope_theta", config.positive("rope_local_base_freq", 10000.0))
        older = {**Fields(by_kind.get(_FULL, {}), "config's RoPE"), **Fields(older or {}, "config's RoPE")}
        _refuse_unread(family, local)
        _refuse_unread(family, by_kind)
        newer = None
    rope = Fields(older or newer or {}, "config's RoPE")
    kind = rope.choice("rope_type" if "rope_type" in rope else "type", {**_KINDS, **family.scaling_names}, "default")
    theta = rope.positive("rope_theta", config.positive("rope_theta", canonical.defaults(family)["rope_theta"]))
    found |= {**canonical.UNSCALED, "rope_theta": theta, "rope_scaling": kind}
    if family.may_rotate_part:
        found["rotated_share"] = rope.positive(_SHARE, found["rotated_share"])
    else:
        rope.require({_SHARE: 1}, f"the {family.name} plugin")
    original = rope.count(_ORIGINAL_CONTEXT, found["context"])
    if family.original_context:
        original = config.count(_ORIGINAL_CONTEXT, family.original_context)
    if kind in ("linear", "llama3"):
        found["rope_factor"] = rope.positive("factor", 0)
    if kind == "llama3":
        found |= {"rope_low": rope.positive("low_freq_factor", 0), "rope_high": rope.positive("high_freq_factor", 0)}
    if kind in ("yarn", "longrope"):
        found["rope_factor"] = rope.positive("factor", found["context"] / original)
        found[DETAILS]["rope"] = _of_yarn(rope) if kind == "yarn" else _of_longrope(rope, found, original)
    if kind not in ("none", "linear"):
        found["rope_context"] = original
    _refuse_unread(family, rope)


def _refuse_unread(family: Decoder, rope: Fields) -> None:
    if unknown := sorted(set(rope) - rope.used - set(_IDLE)):
        raise PorterError(f"has {unknown[0]} among its RoPE's fields, which the {family.name} plugin does not port.")


def _of_yarn(rope: Fields) -> dict[str, Any]:
    details: dict[str, Any] = {name: float(rope.positive(name, 0)) for name in _OF_YARN if rope.get(name)}
    return details if rope.choice("truncate", {True: True, False: False}, True) else details | {"truncate": False}


def _of_longrope(rope: Fields, found: Mapping[str, Any], original: int) -> dict[str, Any]:
    stretch = math.log(max(found["rope_factor"], 1)) / math.log(max(original, 2))
    details: dict[str, Any] = {"attention_factor": float(rope.positive("attention_factor", math.sqrt(1 + stretch)))}
    for name in ("short_factor", "long_factor"):
        factors = rope.get(name)
        if not isinstance(factors, list) or not all(type(factor) in (int, float) and factor > 0 for factor in factors):
            raise rope.invalid(name, "a list of positive numbers")
        details[name] = [float(factor) for factor in factors]
    return details
