"""A decoder's canonical tensors and traits. Within a head, RoPE turns the first half of the rows against the second."""

from collections.abc import Iterator
from typing import Any

from porter.declare.architecture import Trait
from porter.declare.configs.general import DETAILS
from porter.declare.layers import Layer, Settings
from porter.declare.probes import Probe
from porter.families.decoders.description import ConfigTrait, Decoder
from porter.families.decoders.transformers_config import head_width, key_rows

Shapes = dict[str, tuple[str, ...]]
#: The defaults in Meta's code. With `rope_scaling` at none, the others have no effect.
UNSCALED = {"rope_scaling": "none", "rope_factor": 8.0, "rope_low": 1.0, "rope_high": 4.0, "rope_context": 8192}
_LLAMA_DEFAULTS = {"heads": 32, "epsilon": 1e-6, "rope_theta": 10000.0, "context": 2048, "tied": False}
_SCALINGS = ("none", "llama3", "linear", "yarn", "longrope")
_TRAITS = (
    Trait("heads", "the number of query heads", cause="attention", asked=True),
    Trait("epsilon", "the RMS norms' epsilon", cause="norm-epsilon", asked=True),
    Trait("rope_theta", "the base of RoPE's frequencies", cause="positions", asked=True),
    Trait("rope_scaling", "how RoPE is stretched", _SCALINGS, "positions", asked=True),
    Trait("rope_factor", "by how much RoPE is stretched", cause="positions"),
    Trait("rope_low", "llama3 scaling's low_freq_factor", cause="positions"),
    Trait("rope_high", "llama3 scaling's high_freq_factor", cause="positions"),
    Trait("rope_context", "the context before RoPE was stretched", cause="positions"),
    Trait("context", "the longest input that it was trained for"),
)
_WINDOW = Trait("window", "the tokens that attention sees, or 0 for all", (), "attention", asked=True, may_be_zero=True)
_LOCAL_THETA = Trait("local_theta", "RoPE's base in the layers with a window", cause="positions", asked=True)
_NORM_OFFSET = Trait("norm_offset", "what the library adds to the norms' weights", (0, 1), "norm-form")
_EXPERTS_USED = Trait("experts_used", "the number of experts that a token uses", cause="operation", asked=True)
_ROTATED_SHARE = Trait("rotated_share", "the share of each head that RoPE turns", cause="positions", asked=True)
#: Short enough for the test inputs to go past it.
_SAMPLE_WINDOW = 32


def block(family: Decoder) -> Shapes:
    """The tensors of one block, in the order of execution."""
    vector = ("width",)
    shapes: Shapes = {"norm1.weight": vector}
    if family.is_fused:
        shapes["qkv.weight"] = ("qkv", "width")
    else:
        for step, rows in {"q": "queries", "k": "keys", "v": "keys"}.items():
            shapes[f"{step}.weight"] = (rows, "width")
            if family.has_biases:
                shapes[f"{step}.bias"] = (rows,)
    if family.has_head_norms:
        shapes |= {"q_norm.weight": ("head_width",), "k_norm.weight": ("head_width",)}
    shapes["proj.weight"] = ("width", "queries")
    if family.has_post_norms:
        shapes["post_norm1.weight"] = vector
    shapes |= {"norm2.weight": vector, **_mlp(family)}
    if family.has_post_norms:
        shapes["post_norm2.weight"] = vector
    return shapes


def _mlp(family: Decoder) -> Shapes:
    if family.experts:
        return {
            "router.weight": ("experts", "width"),
            "gates.weight": ("experts", "hidden", "width"),
            "ups.weight": ("experts", "hidden", "width"),
            "downs.weight": ("experts", "width", "hidden"),
        }
    if family.is_fused:
        return {"gate_up.weight": ("gate_up", "width"), "down.weight": ("width", "hidden")}
    return {"gate.weight": ("hidden", "width"), "up.weight": ("hidden", "width"), "down.weight": ("width", "hidden")}


def layers(family: Decoder, settings: Settings) -> Iterator[Layer]:
    yield Layer("embed", "embedding", {"weight": ("vocabulary", "width")}, looked_up=("weight",))
    shapes = block(family)
    for number in range(settings["depth"]):
        yield Layer(f"blocks.{number}", "block", shapes)
    yield Layer("norm", "norm", {"weight": ("width",)})
    yield Layer("head", "head", {"weight": ("vocabulary", "width")})


def steps(family: Decoder) -> list[str]:
    """What is compared in each block. Queries and keys are not, since flavours order their rows differently."""
    unprobed = ("q", "k", "q_norm", "k_norm", "router", "gates", "ups", "downs")
    found = [role.removesuffix(".weight") for role in block(family) if role.endswith(".weight")]
    return [step for step in found if step not in unprobed] + (["mixture"] if family.experts else [])


def probes(family: Decoder, settings: Settings) -> Iterator[Probe]:
    yield Probe("embed")
    probed = steps(family)
    for number in range(settings["depth"]):
        yield from (Probe(f"blocks.{number}.{step}", last=2) for step in probed)
    yield from (Probe("norm"), Probe("logits", output=True))


def sample_dimensions(family: Decoder) -> dict[str, int]:
    every = {"width": 128, "queries": 128, "keys": 64, "hidden": 352, "vocabulary": 101}
    every |= {"qkv": 256, "gate_up": 704, "head_width": 32, "experts": 4}
    used = {"vocabulary", *(size for shape in block(family).values() for size in shape)}
    return {name: size for name, size in every.items() if name in used}


def config_traits(family: Decoder) -> list[ConfigTrait]:
    found = list(family.traits)
    if family.experts:
        found.append(ConfigTrait(_EXPERTS_USED, "num_experts_per_tok", family.experts.used, "expert_used_count"))
    if family.may_rotate_part:
        found.append(ConfigTrait(_ROTATED_SHARE, "partial_rotary_factor", 1.0))
    return found


def traits(family: Decoder) -> list[Trait]:
    found = [*_TRAITS, *(own.trait for own in config_traits(family))]
    if family.windows:
        found += [_WINDOW, _LOCAL_THETA] if family.windows.own_rope else [_WINDOW]
    return [*found, _NORM_OFFSET] if family.norm_offset else found


def defaults(family: Decoder) -> dict[str, Any]:
    """What transformers takes for a field that a config lacks."""
    found = {**_LLAMA_DEFAULTS, **UNSCALED, **family.defaults}
    found |= {own.trait.name: own.default for own in config_traits(family)}
    if family.windows:
        found["window"] = 0 if family.windows.has_switch else family.windows.default
        found |= {"local_theta": 10000.0} if family.windows.own_rope else {}
    return found | ({"norm_offset": family.norm_offset} if family.norm_offset else {})


def sample_traits(family: Decoder) -> dict[str, Any]:
    """The defaults, but for those that the small untrained sample or llama.cpp cannot have."""
    found = {trait.name: defaults(family)[trait.name] for trait in traits(family)} | {"heads": 4, "context": 4096}
    if family.windows:
        found["window"] = _SAMPLE_WINDOW if family.windows.period else 0
    if family.experts:
        found["experts_used"] = 2
    for own in family.traits:
        if own.is_fixed_in_llama_cpp and not own.scales_queries:
            found[own.trait.name] = own.in_llama_cpp
    return found


def assumed(family: Decoder, settings: Settings) -> dict[str, Any]:
    """The likeliest traits for a checkpoint that states none."""
    varying = ("window", "experts_used", "context")
    found = {name: value for name, value in defaults(family).items() if name in varying}
    found["heads"] = nearest_heads(settings, settings.get("head_width", 128))
    return {**found, **(family.assumes(settings) if family.assumes else {})}


def nearest_heads(settings: Settings, width: int) -> int:
    """The number of heads that fits the tensors and makes each nearest to this width."""
    fitting = [heads for heads in range(1, settings["queries"] + 1) if _heads_fit({**settings, "heads": heads})]
    return min(fitting, key=lambda heads: abs(settings["queries"] // heads - width), default=1)


def _heads_fit(settings: Settings) -> bool:
    heads, queries, keys = settings["heads"], settings["queries"], key_rows(settings)
    if not isinstance(heads, int) or queries % (2 * heads) or keys <= 0:
        return False
    width = head_width(settings)
    return not keys % width and not queries % keys and settings.get("head_width", width) == width


def rotated_pairs(settings: Settings) -> int:
    return int(head_width(settings) * settings.get("rotated_share", 1)) // 2


def check(settings: Settings) -> str | None:
    if not _heads_fit(settings):
        rows = f"{settings['queries']} rows of queries and {key_rows(settings)} of keys"
        return f"has {rows}, which {settings['heads']} heads do not fit. Give --option heads=N"
    if settings.get("experts_used", 0) > settings.get("experts", 0):
        return f"has {settings['experts']} experts, but uses {settings['experts_used']}. Give --option experts_used=N"
    if settings.get("rope_scaling") == "longrope":
        rope, pairs = settings.get(DETAILS, {}).get("rope", {}), rotated_pairs(settings)
        if any(len(rope.get(name, ())) != pairs for name in ("short_factor", "long_factor")):
            return f"needs {pairs} short and long factors for LongRoPE. Put its config beside it, or correct that."
    return None
