"""The Vision Transformer in timm, transformers and torchvision."""

import math

from porter.plugin import Architecture, Case, Listing, Trait, hookimpl

from . import canonical, timm_flavour, torchvision_flavour, transformers_flavour

_POSITIONS = ("pos_embed", "embeddings.position_embeddings", "encoder.pos_embedding")


def _lookalike(listing: Listing) -> str | None:
    """Recognise relatives in timm and transformers that have the same tensors and differ only in their config."""
    if any(name.endswith("pos_embed") for name in listing.shapes) and (named := timm_flavour.CONFIG.relative(listing)):
        return f"{named}, not a plain ViT"
    model_type = listing.config.get("model_type", "vit")
    if model_type != "vit" and any(name.endswith("embeddings.cls_token") for name in listing.shapes):
        return f"transformers' {model_type}, not a plain ViT"
    # A file with several networks is left to say for itself which of them fits.
    tokens = [shape[1] for name, shape in listing.shapes.items() if name.endswith(_POSITIONS) and len(shape) == 3]
    if tokens and not any(count > 1 and math.isqrt(count - 1) ** 2 == count - 1 for count in tokens):
        return f"a ViT of {tokens[0]} tokens, which are not a class token and a square of patches"
    return None


vit = Architecture(
    "vit",
    summary="the Vision Transformer, of any depth, width, patch and image size",
    layers=canonical.layers,
    probes=canonical.probes,
    cases=[Case("its own size", canonical.image_size)],
    flavours=[timm_flavour.flavour, transformers_flavour.flavour, torchvision_flavour.flavour],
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
