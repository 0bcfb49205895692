"""Llama in transformers."""

from collections.abc import Iterator

from porter.plugin import (
    Fields,
    Flavour,
    Ignore,
    Listing,
    Map,
    PorterError,
    Rule,
    Settings,
    Tap,
    Tied,
    TransformersConfig,
)

from . import canonical, frequencies
from .transformers_config import config_for

_MODULES = {
    "norm1": "input_layernorm", "q": "self_attn.q_proj", "k": "self_attn.k_proj", "v": "self_attn.v_proj",
    "proj": "self_attn.o_proj", "norm2": "post_attention_layernorm",
    "gate": "mlp.gate_proj", "up": "mlp.up_proj", "down": "mlp.down_proj",
}  # fmt: skip
_SCALING = {
    "rope_factor": "factor", "rope_low": "low_freq_factor", "rope_high": "high_freq_factor",
    "rope_context": "original_max_position_embeddings",
}  # fmt: skip


def _rules() -> Iterator[Rule]:
    yield from (Map("embed.weight", "model.embed_tokens.weight"), Map("norm.weight", "model.norm.weight"))
    yield from (Map(f"{{block}}.{step}.weight", f"{{block}}.{module}.weight") for step, module in _MODULES.items())
    yield Tied("head.weight", "embed.weight", "lm_head.weight", when="tied", in_folders=False)
    yield Ignore("*rotary_emb.inv_freq", "RoPE's frequencies, which the class computes itself")


def _taps(settings: Settings) -> Iterator[Tap]:
    yield from (Tap("embed", "model.embed_tokens"), Tap("norm", "model.norm"))
    for number in range(settings["depth"]):
        yield from (
            Tap(f"blocks.{number}.{step}", f"model.layers.{number}.{_MODULES[step]}") for step in canonical.STEPS
        )
    yield Tap("logits", "lm_head", {"logits": ""}, output="logits")


def _rope(config: Fields) -> Settings:
    """Read the RoPE traits. transformers 5 keeps them in `rope_parameters`, but the older `rope_scaling` wins."""
    older, newer = config.get("rope_scaling"), config.get("rope_parameters")
    rope = Fields(older or newer or {}, "config's RoPE")
    kinds = {"default": "none", "llama3": "llama3", "linear": "linear"}
    kind = rope.choice("rope_type" if "rope_type" in rope else "type", kinds, "default")
    theta = rope.positive("rope_theta", config.positive("rope_theta", 10000.0))
    traits = {**canonical.UNSCALED, "rope_theta": theta, "rope_scaling": kind}
    for trait in {"none": [], "linear": ["rope_factor"], "llama3": list(_SCALING)}[kind]:
        traits[trait] = rope.positive(_SCALING[trait], 0)
    if unknown := sorted(set(rope) - {"rope_type", "type", "rope_theta", *_SCALING.values()}):
        raise PorterError(f"has {unknown[0]} among its RoPE's fields, which the llama plugin does not port.")
    return traits


def _traits(config: Fields, _: Settings) -> Settings:
    return {
        "heads": config.count("num_attention_heads", 32),
        "epsilon": config.positive("rms_norm_eps", 1e-6),
        "context": config.count("max_position_embeddings", 2048),
        "tied": bool(config.get("tie_word_embeddings", False)),
        **_rope(config),
    }


def _token_ids(settings: Settings) -> Settings:
    if settings["vocabulary"] == canonical.LARGE_VOCABULARY:
        return {"bos_token_id": 128000, "eos_token_id": [128001, 128008, 128009]}
    return {"bos_token_id": 1, "eos_token_id": 2}


_CONFIG = TransformersConfig(
    model_type="llama",
    model_class="LlamaForCausalLM",
    arguments=config_for,
    traits=_traits,
    fixed={
        "hidden_act": frozenset({"silu", "swish"}), "attention_bias": False, "mlp_bias": False, "is_causal": True,
        "rope_interleaved": False,
    },
    harmless=("attention_dropout", "pretraining_tp", "is_llama_config", "max_sequence_length", "unsloth_*"),
    other_classes=("LlamaModel", "LLaMAForCausalLM"),
    base_prefix="model",
    base_names=("embed_tokens.", "layers.", "norm."),
    token_ids=_token_ids,
    tied=("lm_head.weight", "embed_tokens.weight"),
)  # fmt: skip


def _stated(listing: Listing, settings: Settings) -> Settings | None:
    """The class never reads stored frequencies, so they count only where there is no config."""
    return _CONFIG.stated(listing, settings) or frequencies.traits(listing, settings) or None


flavour = Flavour(
    "transformers",
    framework="torch",
    model=".transformers_model",
    requires={"transformers": "transformers"},
    rules=list(_rules()),
    names=lambda layer, _: layer.name.replace("blocks", "model.layers"),
    taps=_taps,
    traits={**canonical.STOCK, "epsilon": 1e-6},
    folder=_CONFIG.folder,
    carries=TransformersConfig.TEXT_FILES,
    configured=True,
    standardise=_CONFIG.standardise,
    stated=_stated,
    assumes=canonical.usual,
)
