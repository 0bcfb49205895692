"""A decoder in transformers."""

from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from porter.declare.configs.transformers_config import TransformersConfig
from porter.declare.flavour import Flavour
from porter.declare.layers import Settings
from porter.declare.listing import Listing
from porter.declare.probes import Tap
from porter.declare.rules import Ignore, Map, Rule, Tied
from porter.families.decoders import canonical, folds, transformers_traits
from porter.families.decoders.description import Decoder
from porter.families.decoders.transformers_config import config_for
from porter.formats.stacks import Stack

_MODULES = {
    "norm1": "input_layernorm", "q": "self_attn.q_proj", "k": "self_attn.k_proj", "v": "self_attn.v_proj",
    "qkv": "self_attn.qkv_proj", "q_norm": "self_attn.q_norm", "k_norm": "self_attn.k_norm",
    "proj": "self_attn.o_proj", "norm2": "post_attention_layernorm",
    "gate": "mlp.gate_proj", "up": "mlp.up_proj", "gate_up": "mlp.gate_up_proj", "down": "mlp.down_proj",
    "router": "mlp.gate", "mixture": "mlp",
}  # fmt: skip
_WITH_POST_NORMS = {
    "post_norm1": "post_attention_layernorm",
    "norm2": "pre_feedforward_layernorm",
    "post_norm2": "post_feedforward_layernorm",
}
_GATES_AND_UPS, _DOWNS = "mlp.experts.gate_up_proj", "mlp.experts.down_proj"
_FIXED = {"hidden_act": frozenset({"silu", "swish"}), "attention_bias": False, "mlp_bias": False, "is_causal": True}
_HARMLESS = ("attention_dropout", "pretraining_tp", "unsloth_*", "cache_implementation")
_OF_EXPERTS = ("router_aux_loss_coef", "router_jitter_noise", "output_router_logits", "_experts_implementation")


def _modules(family: Decoder) -> dict[str, str]:
    return _MODULES | (_WITH_POST_NORMS if family.has_post_norms else {})


def _rules(family: Decoder) -> Iterator[Rule]:
    yield from (Map("embed.weight", "model.embed_tokens.weight"), Map("norm.weight", "model.norm.weight"))
    modules = _modules(family)
    for role in canonical.block(family):
        step, _, kind = role.partition(".")
        if step in modules:
            yield Map(f"{{block}}.{role}", f"{{block}}.{modules[step]}.{kind}")
    if family.experts:
        both = ("{block}.gates.weight", "{block}.ups.weight")
        yield Map(both, f"{{block}}.{_GATES_AND_UPS}", "n expert o i -> expert (n o) i")
        yield Map("{block}.downs.weight", f"{{block}}.{_DOWNS}")
    yield Tied("head.weight", "embed.weight", "lm_head.weight", when="tied", in_folders=False)
    yield Ignore("*rotary_emb.inv_freq", "RoPE's frequencies, which the class computes itself")
    yield from folds.of_norm_offset(family)


def _taps(family: Decoder, settings: Settings) -> Iterator[Tap]:
    yield from (Tap("embed", "model.embed_tokens"), Tap("norm", "model.norm"))
    modules, steps = _modules(family), canonical.steps(family)
    for number in range(settings["depth"]):
        yield from (Tap(f"blocks.{number}.{step}", f"model.layers.{number}.{modules[step]}") for step in steps)
    yield Tap("logits", "lm_head", {"logits": ""}, output="logits")


def _stacks(family: Decoder) -> tuple[Stack, ...]:
    if family.experts is None:
        return ()
    gate, up, down = (f"{family.experts.module}.experts.{{}}.{name}.weight" for name in family.experts.projections)
    return Stack(_GATES_AND_UPS, (gate, up)), Stack(_DOWNS, (down,))


def _saved_as(family: Decoder, name: str) -> str:
    return name.replace(".mlp.gate.", f".{family.experts.module}.gate.") if family.experts else name


def _standardise(family: Decoder, config: TransformersConfig, listing: Listing) -> dict[str, str]:
    renamed = config.standardise(listing)
    if family.experts is None:
        return renamed
    router = f".{family.experts.module}.gate."
    return {name: renamed.get(name, name).replace(router, ".mlp.gate.") for name in listing.shapes}


def _for_loaders(family: Decoder) -> dict[str, Any]:
    """What `config_for` needs to know of the family, in plain values."""
    dimensions = {"hidden": "intermediate_size"}
    if family.experts:
        dimensions = {"hidden": family.experts.width_field, "experts": family.experts.count_field}
    traits = canonical.config_traits(family)
    return {
        "model_class": family.model_class,
        "dimensions": dimensions,
        "traits": {own.trait.name: (own.field, type(own.default).__name__) for own in traits},
        "windows": asdict(family.windows) if family.windows else None,
        "has_original_context": bool(family.original_context),
    }


def _no_token_ids(_: Settings) -> dict[str, None]:
    """The class's own defaults belong to one vocabulary, and may lie outside another."""
    return {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}


def _stated(family: Decoder, config: TransformersConfig, listing: Listing, settings: Settings) -> Settings | None:
    """The class never reads what else the tensors may show, so that counts only where there is no config."""
    stated = config.stated(listing, settings)
    return stated or (family.without_config(listing, settings) if family.without_config else None) or None


def flavour(family: Decoder) -> Flavour:
    facts = _for_loaders(family)
    config = TransformersConfig(
        model_type=family.model_type or family.name,
        model_class=family.model_class,
        arguments=partial(config_for, facts),
        traits=partial(transformers_traits.read, family),
        fixed={**_FIXED, **family.fixed},
        harmless=(*_HARMLESS, *(_OF_EXPERTS if family.experts else ()), *family.harmless),
        other_classes=(family.model_class.replace("ForCausalLM", "Model"), *family.other_classes),
        base_prefix="model",
        base_names=("embed_tokens.", "layers.", "norm."),
        token_ids=family.token_ids or _no_token_ids,
        tied=("lm_head.weight", "embed_tokens.weight"),
    )
    return Flavour(
        "transformers",
        framework="torch",
        model=Path(__file__).with_name("transformers_model.py"),
        constants={"FAMILY": facts},
        requires={"transformers": "transformers"},
        rules=list(_rules(family)),
        names=lambda layer, _: layer.name.replace("blocks", "model.layers"),
        taps=partial(_taps, family),
        traits=canonical.sample_traits(family),
        folder=config.folder,
        saved_as=partial(_saved_as, family),
        stacks=_stacks(family),
        carries=TransformersConfig.TEXT_FILES,
        configured=True,
        standardise=partial(_standardise, family, config),
        stated=partial(_stated, family, config),
        assumes=partial(canonical.assumed, family),
    )
