"""An architecture with a flavour each for transformers and llama.cpp, from the description of a decoder."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from porter.declare.architecture import Architecture
from porter.declare.cases import Case
from porter.declare.inputs.tokens import Tokens
from porter.declare.layers import Layer, Settings
from porter.declare.listing import Listing
from porter.families.decoders import canonical, gguf_flavour, transformers_flavour
from porter.families.decoders.description import Decoder
from porter.mapping.sample import usual_draw
from porter.support.arrays import Array

# Scaled RoPE turns only the slowest frequencies, which a few tokens hardly show.
_CASES = (Case("a short batch", (2, 16)), Case("a long input", (1, 256)))


def decoder(family: Decoder, **more: Any) -> Architecture:
    """Build a decoder's Architecture. `more` holds further fields of it."""
    period = family.windows.period if family.windows else 0
    architecture = Architecture(
        family.name,
        family.summary,
        layers=partial(canonical.layers, family),
        probes=partial(canonical.probes, family),
        cases=_CASES,
        flavours=[transformers_flavour.flavour(family), gguf_flavour.flavour(family)],
        sizes=[{"depth": max(period, 2)}],
        counts=("depth",),
        dimensions=canonical.sample_dimensions(family),
        traits=canonical.traits(family),
        sample=_draw,
        inputs=Tokens("vocabulary", mask=None),
        lookalike=partial(_lookalike, family),
        signs=partial(_is_named_by_file, family),
        check=canonical.check,
        streams=True,
    )
    return replace(architecture, **more)


def _draw(layer: Layer, settings: Settings, random: np.random.RandomState) -> Mapping[str, Array]:
    """A stack of experts is no kernel. Drawn like one, its experts would be too faint for a fault to show."""
    drawn = usual_draw(layer, settings, random)
    return {role: values * values.shape[1] ** 0.5 if values.ndim == 3 else values for role, values in drawn.items()}


def _lookalike(family: Decoder, listing: Listing) -> str | None:
    """Many decoders have the same tensors, and only their configs tell them apart."""
    if (architecture := listing.metadata.get("general.architecture")) and "token_embd.weight" in listing.shapes:
        has_experts = any("_exps." in name for name in listing.shapes)
        if (architecture, has_experts) != (family.gguf, family.experts is not None):
            return f"llama.cpp's {architecture} {'with' if has_experts else 'without'} experts, not {family.name}"
        return None
    own_type = family.model_type or family.name
    model_type = listing.config.get("model_type", own_type)
    if model_type != own_type and any(name.endswith("self_attn.o_proj.weight") for name in listing.shapes):
        return f"transformers' {model_type}, not {family.name}"
    return None


def _is_named_by_file(family: Decoder, listing: Listing) -> bool:
    if "general.architecture" in listing.metadata:
        # A relative that llama.cpp runs as Llama cannot be told from it.
        is_plain_llama = family.gguf == "llama" and family.experts is None
        return bool(listing.metadata["general.architecture"] == family.gguf) and not is_plain_llama
    return bool(listing.config.get("model_type") == (family.model_type or family.name))
