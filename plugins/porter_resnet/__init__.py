"""ResNet v1 in Keras, tf_slim, torchvision, timm and transformers."""

import re

from porter.plugin import Architecture, Case, Listing, Trait, Trim, hookimpl

from . import canonical
from .tf_flavours import keras, slim
from .torch_flavours import TIMM_CONFIG, timm, torchvision, transformers

_RELATIVES = {
    r"resnet_v2_\d+/|_preact_bn/|(^|/)post_bn/|stages\.0\.blocks\.0\.norm1": "a pre-activation ResNet (v2)",
    r"(^|[./])conv1\.[036]\.weight|downsample\.2\.running_mean": "a ResNet-D or -C (deep stem, pooled shortcuts)",
    r"layer1\.0\.(se|se_module)\.": "a ResNet with squeeze-and-excitation blocks",
    r"_2_conv/depthwise_kernel": "a ResNeXt",
}


def _lookalike(listing: Listing) -> str | None:
    names = "\n".join(listing.shapes)
    model_type = listing.config.get("model_type", "resnet")
    if model_type != "resnet" and "embedder.embedder.convolution" in names:
        return f"transformers' {model_type}, not a plain ResNet"
    if not re.search(r"layer1\.0\.|resnet|conv2_block1|blocks\.0\.norm1\.", names):
        return None
    for pattern, relative in _RELATIVES.items():
        if re.search(pattern, names, re.MULTILINE):
            return relative
    for name, shape in listing.shapes.items():
        if name.endswith("layer1.0.conv2.weight") and len(shape) == 4 and shape[0] != 64:
            return "a ResNeXt, with grouped convolutions" if shape[0] != shape[1] else "a wide ResNet"
    if named := TIMM_CONFIG.relative(listing):
        return f"{named}, not a plain ResNet"
    return None


def _has_stem(listing: Listing) -> bool:
    """Check for the first convolution's 7×7 kernel, in any layout. Every depth has it."""
    return any(sorted(shape) == [3, 7, 7, 64] for shape in listing.shapes.values())


resnet = Architecture(
    "resnet",
    summary="ResNet v1, of 18 to 152 layers",
    layers=canonical.layers,
    probes=canonical.probes,
    # Each side is odd after some strides and even after others, which tells all padding modes apart.
    cases=[Case("even 224×224", (224, 224)), Case("odd 97×131", (97, 131))],
    flavours=[keras, slim, torchvision, timm, transformers],
    sizes=[{"depth": depth} for depth in (50, 18, 34, 101, 152)],
    dimensions={"classes": 1000},
    traits=[
        Trait("stride", "which convolution halves a stage", ("3x3", "1x1", "last"), cause="stride"),
        Trait("pool", "how the first max pool is padded", ("symmetric", "same", "valid"), cause="pool-padding"),
        Trait("epsilon", "the batch norms' epsilon", cause="norm-epsilon"),
    ],
    trim=Trim("background", ("classes",), 1001, "slim keeps class 0 for the background"),
    sample=canonical.sample,
    lookalike=_lookalike,
    signs=_has_stem,
)


@hookimpl
def porter_architectures() -> list[Architecture]:
    return [resnet]
