"""ResNet in torchvision, timm and transformers."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from porter.plugin import (
    TORCH,
    Absent,
    Fixed,
    Flavour,
    Layer,
    Preprocess,
    Rule,
    Settings,
    Tap,
    TimmConfig,
    TransformersConfig,
    fold_bias,
    fold_epsilon,
    timm_features,
)

from . import canonical
from .structure import BLOCKS
from .transformers_config import config_for

_STOCK = {"stride": "3x3", "pool": "symmetric", "epsilon": 1e-5}
_RULES: list[Rule] = [
    *TORCH.conv("{unit}", "{conv}", bias=False),
    Absent("{unit}.bias", 0, fold_bias()),
    *TORCH.batch_norm("{unit}", "{norm}"),
    *TORCH.dense("{dense}"),
]
TIMM_CONFIG = TimmConfig(
    models=r"(tv_|gluon_|ssl_|swsl_)?resnet(18|34|50|101|152)(_v1b)?",
    traits=_STOCK,
    fixed={
        "global_pool": frozenset({"avg", "fast", "fastavg"}), "output_stride": 32, "act_layer": "relu",
        "norm_layer": frozenset({"batchnorm", "batchnorm2d"}), "aa_layer": None, "cardinality": 1, "base_width": 64,
        "stem_width": 64, "stem_type": "", "replace_stem_pool": False, "block_reduce_first": 1, "down_kernel_size": 1,
        "avg_down": False, "channels": [64, 128, 256, 512], "block_args": {}, "features_only": False,
    },
    harmless=("zero_init_last",),
    arguments=lambda settings: {"layers": BLOCKS[settings["depth"]]},
)  # fmt: skip


def _names(layer: Layer, _: Settings) -> dict[str, str]:
    conv = layer.name.replace("shortcut", "downsample.0")
    return {"conv": conv, "norm": conv.replace("conv", "bn").replace("downsample.0", "downsample.1"), "dense": "fc"}


def _taps(pool: str, settings: Settings) -> Iterator[Tap]:
    for probe in canonical.probes(settings):
        name, at = probe.name, canonical.place(probe.name)
        if name == "pool":
            yield Tap(name, "maxpool")
        elif name == "features" and settings["top"]:
            yield Tap(name, pool)
        elif name == "features":
            yield Tap(name, pool, {pool: "", "output": ""}, output=0)
        elif name == "logits":
            yield Tap(name, "fc", {"logits": "", "fc": "", "output": ""}, output=0)
        elif at and at.unit is None:
            yield Tap(name, name, {name: "", f"layer{at.stage}": ""} if canonical.ends_stage(at, settings) else {})
        else:
            yield Tap(name, _names(Layer(name, "unit", {}), settings)["norm"])


def _module(name: str) -> str:
    """Return transformers' name for a unit or a block."""
    at = canonical.place(name)
    if at is None:
        return "resnet.embedder.embedder"
    block = f"resnet.encoder.stages.{at.stage - 1}.layers.{at.position}"
    if at.unit is None:
        return block
    return f"{block}.layer.{at.unit - 1}" if at.unit else f"{block}.shortcut"


def _transformers_names(layer: Layer, _: Settings) -> dict[str, str]:
    unit = _module(layer.name)
    return {"conv": f"{unit}.convolution", "norm": f"{unit}.normalization", "dense": "classifier.1"}


def _transformers_taps(settings: Settings) -> Iterator[Tap]:
    yield Tap("pool", "resnet.embedder.pooler")
    pooled = None if settings["top"] else "logits"
    yield Tap("features", "resnet.pooler", {"pooler_output": "", "resnet.pooler": ""}, output=pooled)
    yield Tap("logits", "classifier.1", {"logits": ""}, output="logits")
    for probe in canonical.probes(settings):
        at, module = canonical.place(probe.name), _module(probe.name)
        if at and at.unit is None:
            yield Tap(probe.name, module)
        elif at or probe.name == "conv1":
            relu = canonical.has_relu(probe.name, settings)
            yield Tap(
                probe.name, f"{module}.normalization", {f"{module}.normalization": "", module: "relu" if relu else ""}
            )


def _transformers_traits(config: Settings, _: Settings) -> Settings:
    early = config.get("downsample_in_bottleneck") and config.get("layer_type") != "basic"
    return _STOCK | {"stride": "1x1" if early else "3x3"}


_TRANSFORMERS_CONFIG = TransformersConfig(
    model_type="resnet",
    model_class="ResNetForImageClassification",
    arguments=config_for,
    traits=_transformers_traits,
    fixed={"hidden_act": "relu", "downsample_in_first_stage": False, "num_channels": 3, "embedding_size": 64},
    # Only ResNetBackbone reads these.
    harmless=("out_features", "out_indices", "_out_features", "_out_indices", "stage_names"),
    other_classes=("ResNetModel",),
    base_prefix="resnet",
    base_names=("embedder.embedder.", "encoder.stages."),
    processor=lambda _: {
        "image_processor_type": "ConvNextImageProcessor",
        "size": {"shortest_edge": 224},
        "crop_pct": 0.875,
    },
)


def _before_pooling(model: Any, images: Any) -> Any:
    maps = model.maxpool(model.relu(model.bn1(model.conv1(images))))
    return model.layer4(model.layer3(model.layer2(model.layer1(maps))))


torchvision = Flavour(
    "torchvision",
    framework="torch",
    model=".torchvision_model",
    requires={"torchvision": "torchvision"},
    rules=_RULES,
    names=_names,
    taps=partial(_taps, "avgpool"),
    traits=_STOCK,
    patches=("stride", "pool"),
    preprocess=Preprocess.IMAGENET,
    standardise=lambda listing: listing.lone_dense("fc"),
    feature_map=_before_pooling,
)

timm = replace(
    torchvision,
    name="timm",
    model=".timm_model",
    requires={"timm": "timm"},
    taps=partial(_taps, "global_pool"),
    stated=TIMM_CONFIG.stated,
    feature_map=timm_features,
)

transformers = replace(
    torchvision,
    name="transformers",
    model=".transformers_model",
    requires={"transformers": "transformers"},
    rules=[*_RULES, Fixed("epsilon", "unit", fold_epsilon())],
    names=_transformers_names,
    taps=_transformers_taps,
    patches=("stride=last", "pool"),
    folder=_TRANSFORMERS_CONFIG.folder,
    standardise=_TRANSFORMERS_CONFIG.standardise,
    stated=_TRANSFORMERS_CONFIG.stated,
    feature_map=None,
)
