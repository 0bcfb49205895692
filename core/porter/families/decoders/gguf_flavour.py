"""A decoder in llama.cpp: the tensors and the keys of its GGUF file."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from porter.declare.configs.fields import Fields
from porter.declare.configs.general import DETAILS, TOKEN_IDS
from porter.declare.flavour import Flavour, GgufKeys
from porter.declare.layers import Settings
from porter.declare.listing import Listing
from porter.declare.probes import Tap
from porter.declare.rules import Derived, Map, Rule, Tied
from porter.families.decoders import canonical, folds, gguf_rope
from porter.families.decoders.description import ConfigTrait, Decoder
from porter.families.decoders.transformers_config import head_width, key_rows, windowed_layers
from porter.support.errors import PorterError

_NAMES = {
    "norm1": "attn_norm", "q": "attn_q", "k": "attn_k", "v": "attn_v", "qkv": "attn_qkv", "q_norm": "attn_q_norm",
    "k_norm": "attn_k_norm", "proj": "attn_output", "post_norm1": "post_attention_norm", "norm2": "ffn_norm",
    "gate": "ffn_gate", "up": "ffn_up", "gate_up": "ffn_up", "down": "ffn_down", "post_norm2": "post_ffw_norm",
    "router": "ffn_gate_inp", "gates": "ffn_gate_exps", "ups": "ffn_up_exps", "downs": "ffn_down_exps",
}  # fmt: skip
#: Only in this architecture does RoPE turn each row against its neighbour.
_INTERLEAVED = "llama"
_WINDOW, _PERIOD = "attention.sliding_window", "attention.sliding_window_pattern"
_HARMLESS = ("vocab_size", "rope.scaling.finetuned", "rope.scaling.yarn_beta_*", "expert_count", "expert_used_count")
_TOKEN_KEYS = {"bos_token_id": "bos", "eos_token_id": "eos", "pad_token_id": "padding"}


def _rules(family: Decoder) -> Iterator[Rule]:
    yield from (Map("embed.weight", "token_embd.weight"), Map("norm.weight", "output_norm.weight"))
    for role in canonical.block(family):
        step, _, kind = role.partition(".")
        names = f"{{block}}.{role}", f"{{block}}.{_NAMES[step]}.{kind}"
        if family.gguf == _INTERLEAVED and step in ("q", "k"):
            layout = (
                "(head half pair) i -> (head pair half) i"
                if kind == "weight"
                else "(head half pair) -> (head pair half)"
            )
            yield Map(*names, layout, axes={"half": 2, "pair": canonical.rotated_pairs})
        else:
            yield Map(*names)
    if family.is_always_tied:
        yield Tied("head.weight", "embed.weight")
    else:
        yield Tied("head.weight", "embed.weight", "output.weight", when="tied", in_folders=False)
    if "llama3" in family.gguf_scalings:
        yield Derived(gguf_rope.LLAMA3, gguf_rope.llama3_divisors)
    if "longrope" in family.gguf_scalings:
        yield Derived(gguf_rope.LONG, partial(gguf_rope.longrope_divisors, "long_factor"))
        yield Derived(gguf_rope.SHORT, partial(gguf_rope.longrope_divisors, "short_factor"))
    yield from folds.of_norm_offset(family)
    yield from folds.of_query_scale(family)


def _keys(family: Decoder, settings: Settings) -> dict[str, Any]:
    keys = {
        "block_count": settings["depth"],
        "context_length": settings["context"],
        "embedding_length": settings["width"],
        "feed_forward_length": settings["hidden"],
        "vocab_size": settings["vocabulary"],
        "attention.head_count": settings["heads"],
        "attention.head_count_kv": key_rows(settings) // head_width(settings),
        "attention.key_length": head_width(settings),
        "attention.value_length": head_width(settings),
        "attention.layer_norm_rms_epsilon": float(settings["epsilon"]),
        **gguf_rope.keys(settings),
    }
    if family.experts:
        keys |= {"expert_count": settings["experts"], "expert_feed_forward_length": settings["hidden"]}
    for own in canonical.config_traits(family):
        if own.key and (value := settings[own.trait.name] or own.key_for_zero):
            keys[own.key] = type(own.default)(value)
    return keys | _window_keys(family, settings)


def _window_keys(family: Decoder, settings: Settings) -> dict[str, Any]:
    windows = family.windows
    if windows is None:
        return {}
    if not windows.period:
        # llama.cpp ignores it today, and other readers of the file do not.
        return {_WINDOW: settings["window"]} if settings["window"] else {}
    keys: dict[str, Any] = {_WINDOW: settings["window"] or settings["context"]}
    if (period := _period(family, settings)) not in (None, windows.period):
        keys[_PERIOD] = period
    return keys | ({"rope.freq_base_swa": float(settings["local_theta"])} if windows.own_rope else {})


def _period(family: Decoder, settings: Settings) -> int | None:
    """The period that gives the layers with a window, or None if they are irregular."""
    assert family.windows
    windowed = windowed_layers(settings, family.windows.period)
    for period in (family.windows.period, *range(1, settings["depth"] + 2)):
        if windowed == [number for number in range(settings["depth"]) if (number + 1) % period]:
            return period
    return None


def _cannot(family: Decoder, settings: Settings) -> str | None:
    scaling = settings["rope_scaling"]
    if scaling not in ("none", "linear", "yarn", *family.gguf_scalings):
        return f"llama.cpp has no {scaling} scaling of RoPE for {family.gguf}"
    if family.windows and family.windows.period and _period(family, settings) is None:
        return "its layers with a window follow no regular pattern, which llama.cpp needs"
    return None


def _fixed_traits(family: Decoder, settings: Settings) -> dict[str, Any]:
    """What llama.cpp computes with, whatever the file says."""
    found = {"norm_offset": 0} if family.norm_offset else {}
    if family.windows and not family.windows.period:
        found["window"] = 0
    if "heads" not in settings:  # a file is recognised before its traits are known
        return found
    return found | {own.trait.name: own.fixed_value(settings) for own in family.traits if own.is_fixed_in_llama_cpp}


def _limits(settings: Settings) -> dict[str, int]:
    found = {"window": settings.get("window", 0)}
    if settings["rope_scaling"] == "longrope":
        found["rope_context"] = settings["rope_context"]
    return {name: steps for name, steps in found.items() if 0 < steps < settings["context"]}


def _departures(family: Decoder, settings: Settings) -> dict[str, Any]:
    found = {name: value for name, value in _fixed_traits(family, settings).items() if settings[name] != value}
    if "window" not in _limits(settings):
        found.pop("window", None)
    if settings["rope_scaling"] == "yarn":
        details = gguf_rope.details_of(settings)
        usual = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
        if any(details.get(name, value) != value for name, value in usual.items()):
            rope = {name: value for name, value in details.items() if name not in usual}
            found[DETAILS] = {**settings[DETAILS], "rope": rope}
    return found


def _without_choices(settings: Settings) -> dict[str, int]:
    return {"experts_used": settings["experts"]} if settings.get("experts_used", 0) < settings.get("experts", 0) else {}


def _own_trait(fields: Fields, own: ConfigTrait) -> Any:
    if not fields.get(own.key, own.default) or fields.get(own.key, -1) == own.key_for_zero:
        return 0
    if isinstance(own.default, int):
        return fields.count(own.key, own.default)
    return gguf_rope.as_typed(fields.positive(own.key, own.default))


def _window_traits(family: Decoder, fields: Fields, depth: int) -> dict[str, Any]:
    windows = family.windows
    if windows is None or not windows.period:
        fields.get(_WINDOW)
        return {}
    period = fields.count(_PERIOD, windows.period)
    windowed = [number for number in range(depth) if (number + 1) % period]
    # Where the windows have their own RoPE, llama.cpp has none without the key.
    has_window = windowed and fields.get(_WINDOW, not windows.own_rope)
    found = {"window": fields.count(_WINDOW, windows.default) if has_window else 0, "windowed": windowed}
    if windows.own_rope:
        return found | {"local_theta": gguf_rope.as_typed(fields.positive("rope.freq_base_swa", 10000.0))}
    return found


def _stated(family: Decoder, listing: Listing, settings: Settings) -> Settings | None:
    """What llama.cpp takes from the file's keys."""
    if "general.architecture" not in listing.metadata:
        return None
    prefix = f"{family.gguf}."
    own = {key.removeprefix(prefix): value for key, value in listing.metadata.items() if key.startswith(prefix)}
    fields = Fields(own, "metadata")
    found: dict[str, Any] = {
        "heads": fields.count("attention.head_count", 0),
        "epsilon": gguf_rope.as_typed(fields.positive("attention.layer_norm_rms_epsilon", 0)),
        "context": int(fields.positive("context_length", 0)),
    }
    found |= {own.trait.name: _own_trait(fields, own) for own in canonical.config_traits(family) if own.key}
    if not found["heads"] or canonical.check({**settings, **found}):
        raise PorterError(
            "has numbers of heads or experts in its metadata that its tensors do not fit. Convert it again."
        )
    found |= _fixed_traits(family, {**settings, **found})
    if family.may_rotate_part:
        width = head_width({**settings, **found})
        found["rotated_share"] = fields.count("rope.dimension_count", width) / width
    found |= {DETAILS: {}, **gguf_rope.read(fields, listing, {**settings, **found})}
    found |= _window_traits(family, fields, settings["depth"])
    if windowed := found.pop("windowed", None):
        found[DETAILS]["windowed"] = windowed
    if family.experts and "expert_feed_forward_length" in fields:
        fields.get("feed_forward_length")
    fields.confirm(_keys(family, {**settings, **found}))
    fields.account(listing, _HARMLESS, strict=True)
    ids = {name: listing.metadata.get(f"tokenizer.ggml.{key}_token_id") for name, key in _TOKEN_KEYS.items()}
    return found | {TOKEN_IDS: ids}


def flavour(family: Decoder) -> Flavour:
    traits = canonical.sample_traits(family)
    sample = {"depth": 1, **canonical.sample_dimensions(family), **traits}
    return Flavour(
        "gguf",
        framework="llama.cpp",
        model=None,
        rules=list(_rules(family)),
        names=lambda layer, _: layer.name.replace("blocks", "blk"),
        taps=lambda _: [Tap("logits", "logits", output=0)],
        traits=traits | _fixed_traits(family, sample),
        defaults=partial(_fixed_traits, family),
        cannot=partial(_cannot, family),
        configured=True,
        stated=partial(_stated, family),
        assumes=partial(canonical.assumed, family),
        gguf=GgufKeys(
            family.gguf,
            values=partial(_keys, family),
            limits=_limits,
            departures=partial(_departures, family),
            without_choices=_without_choices,
        ),
    )
