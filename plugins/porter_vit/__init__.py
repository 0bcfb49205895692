"""The Vision Transformer in timm and transformers."""

import re

from porter.plugin import Architecture, Case, Listing, Trait, hookimpl

from . import canonical, timm_flavour, transformers_flavour

_PLAIN = re.compile(r"(vit|deit)_(tiny|small|base|large|huge)_patch\d+_\d+")


def _lookalike(listing: Listing) -> str | None:
    """timm has relatives with the same tensors, which only the config tells apart."""
    named, config = str(listing.config.get("architecture", "")), listing.config
    odd = not _PLAIN.fullmatch(named) or config.get("model_args") or config.get("global_pool", "token") != "token"
    return f"timm's {named}, not a plain ViT" if named and odd and "pos_embed" in listing.shapes else None


vit = Architecture(
    "vit",
    summary="the Vision Transformer, of any depth, width, patch and image size",
    layers=canonical.layers,
    probes=canonical.probes,
    cases=[Case("its own size", canonical.image_size)],
    flavours=[timm_flavour.flavour, transformers_flavour.flavour],
    sizes=[{"depth": 2}],
    counts=("depth",),
    dimensions={"width": 128, "hidden": 256, "patch": 8, "tokens": 17, "classes": 10},
    traits=[
        Trait("epsilon", "the layer norms' epsilon", cause="norm-epsilon"),
        Trait("head_width", "the width of one attention head"),
    ],
    lookalike=_lookalike,
)


@hookimpl
def porter_architectures() -> list[Architecture]:
    return [vit]
