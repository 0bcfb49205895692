"""InceptionV3 in Keras, tf_slim, torchvision and timm."""

import re

from porter.plugin import Architecture, Case, Listing, Trait, Trim, hookimpl

from . import canonical
from .tf_flavours import keras, slim
from .torch_flavours import TIMM_CONFIG, timm, torchvision

_RELATIVES = {
    "conv/conv2d_params": "Google's Inception of 2015, another network",
    "mixed_35x35x256a/": "Google's Inception of March 2016, another network",
    "convolution2d_94": "Keras 1's InceptionV3, with biases and gamma",
}


def _lookalike(listing: Listing) -> str | None:
    names = "\n".join(listing.shapes)
    for sign, relative in _RELATIVES.items():
        if sign in names:
            return relative
    if len(set(re.findall(r"convolution2d_\d+", names))) >= 94:
        return _RELATIVES["convolution2d_94"]
    wide = any(name.endswith("fc.weight") and shape == (1008, 2048) for name, shape in listing.shapes.items())
    if wide and "Mixed_7c.branch_pool" in names and "AuxLogits" not in names and "pool_padding" not in listing.given:
        return (
            "pytorch-fid's Inception, which max-pools in Mixed_7c "
            "(if it is your own model of 1008 classes, say so with --option pool_padding=counted)"
        )
    if "Mixed_7c.branch_pool" in names and (named := TIMM_CONFIG.relative(listing)):
        return f"{named}, not a plain InceptionV3"
    return None


inception_v3 = Architecture(
    "inception_v3",
    summary="InceptionV3, with or without its auxiliary head",
    layers=canonical.layers,
    probes=canonical.probes,
    # slim's pools and auxiliary head fix the size to within a few pixels.
    cases=[Case("odd 299×299", (299, 299)), Case("even 304×310", (304, 310))],
    flavours=[keras, slim, torchvision, timm],
    dimensions={"classes": 1000, "aux_classes": 1000},
    traits=[
        Trait("pool_padding", "whether averages count the padding", ("counted", "ignored"), cause="pool-padding"),
        Trait(
            "transform_input",
            "whether torchvision's class turns ImageNet's normalisation into [-1, 1]",
            (True, False),
            cause="input-convention",
            carried=False,
        ),
    ],
    trim=Trim("background", ("classes", "aux_classes"), 1001, "slim keeps class 0 for the background"),
    lookalike=_lookalike,
)


@hookimpl
def porter_architectures() -> list[Architecture]:
    return [inception_v3]
