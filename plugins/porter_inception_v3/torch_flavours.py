"""InceptionV3 in torchvision and timm."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from porter.plugin import TORCH, Flavour, Preprocess, Settings, Tap, TimmConfig, timm_features

from . import canonical

_STOCK = {"pool_padding": "counted", "transform_input": False}
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
TIMM_CONFIG = TimmConfig(
    models=r"(tf_|adv_|gluon_)?inception_v3",
    traits=_STOCK,
    fixed={
        "global_pool": frozenset({"avg", "fast", "fastavg"}), "act_layer": "relu", "norm_eps": 1e-3,
        "norm_layer": frozenset({"batchnorm", "batchnorm2d"}), "features_only": False,
    },
    # The tensors tell whether that head is there.
    harmless=("aux_logits",),
)  # fmt: skip


def _taps(norm: str, pools: tuple[str, str, str], settings: Settings) -> Iterator[Tap]:
    for unit in [*canonical.units(), *canonical.AUX_UNITS]:
        yield Tap(unit.name, f"{unit.name}.bn", {unit.name: "relu"}, inside=norm)
    yield from (Tap(probe, module) for probe, module in zip(canonical.POOLS.values(), pools, strict=False))
    yield from (Tap(block, block) for block in canonical.BLOCKS)
    if settings["top"]:
        yield Tap("features", pools[2])
    else:
        yield Tap("features", pools[2], {pools[2]: "", "output": ""}, output=0)
    yield Tap("logits", "fc", {"logits": "", "fc": "", "output": ""}, output=0)
    # In inference, the model itself does not call this head.
    yield Tap("aux_logits", "AuxLogits", {"aux_logits": "", "AuxLogits": ""}, feed="Mixed_6e")


def _transform_input(settings: Settings) -> Preprocess | None:
    """With it, the network turns ImageNet's normalisation into [-1, 1] itself."""
    if not settings["transform_input"]:
        return None
    red, green, blue = ((0.5 - mean) / std for mean, std in zip(_MEAN, _STD, strict=True))
    return Preprocess("rgb", (red, green, blue), (0.5 / _STD[0], 0.5 / _STD[1], 0.5 / _STD[2]))


def _before_pooling(model: Any, images: Any) -> Any:
    for name, layer in model.named_children():
        if name.startswith(("Conv2d", "maxpool", "Mixed")):
            images = layer(images)
    return images


torchvision = Flavour(
    "torchvision",
    framework="torch",
    model=".torchvision_model",
    requires={"torchvision": "torchvision"},
    rules=[
        *TORCH.conv("{unit}", "{unit}.conv", bias=False),
        *TORCH.batch_norm("{unit}", "{unit}.bn"),
        *TORCH.dense("{dense}"),
    ],
    taps=partial(_taps, "", ("maxpool1", "maxpool2", "avgpool")),
    traits=_STOCK,
    released={"transform_input": True},
    patches=("pool_padding",),
    preprocess=Preprocess.PLUS_MINUS_ONE,
    inside=_transform_input,
    standardise=lambda listing: listing.lone_dense("fc"),
    feature_map=_before_pooling,
)

timm = replace(
    torchvision,
    name="timm",
    model=".timm_model",
    requires={"timm": "timm"},
    # timm's norm also applies the ReLU. Its `drop` sees the values before that.
    taps=partial(_taps, "drop", ("Pool1", "Pool2", "global_pool")),
    released={},
    inside=None,
    stated=TIMM_CONFIG.stated,
    feature_map=timm_features,
)
