"""ResNet in torchvision, timm and transformers."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from porter.plugin import (
    Absent,
    Counter,
    Fixed,
    Flavour,
    Layer,
    Listing,
    Map,
    PorterError,
    Preprocess,
    Rule,
    Settings,
    Tap,
)

from . import canonical
from .transformers_config import config_for

_IMAGENET = Preprocess("rgb", (123.675, 116.28, 103.53), (58.395, 57.12, 57.375))
_STOCK = {"stride": "3x3", "pool": "symmetric", "epsilon": 1e-5}
_RULES: list[Rule] = [
    Map("{unit}.weight", "{conv}.weight"),
    Absent("{unit}.bias", 0, canonical.FOLD_BIAS),
    Map("{unit}.gamma", "{norm}.weight"),
    Map("{unit}.beta", "{norm}.bias"),
    Map("{unit}.mean", "{norm}.running_mean"),
    Map("{unit}.variance", "{norm}.running_var"),
    Counter("unit", "{norm}.num_batches_tracked"),
    Map("{dense}.weight", "{dense}.weight"),
    Map("{dense}.bias", "{dense}.bias"),
]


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


def _timm_stated(listing: Listing, _: Settings) -> Mapping[str, Any] | None:
    if "architecture" not in listing.config:
        return None
    stated = listing.config.get("pretrained_cfg", listing.config)
    return _STOCK | Preprocess.stated(stated.get("mean"), stated.get("std"))


def _module(name: str) -> str:
    """transformers' name for a unit or a block."""
    at = canonical.place(name)
    if at is None:
        return "resnet.embedder.embedder"
    block = f"resnet.encoder.stages.{at.stage - 1}.layers.{at.position}"
    return block if at.unit is None else f"{block}.layer.{at.unit - 1}" if at.unit else f"{block}.shortcut"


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


def _with_base_prefix(listing: Listing) -> dict[str, str]:
    """ResNetModel saves the names that ResNetForImageClassification keeps under `resnet`."""
    return {
        name: name.replace(start, f"resnet.{start}", 1)
        for name in listing.shapes
        for start in ("embedder.embedder.", "encoder.stages.")
        if start in name and f"resnet.{start}" not in name
    }


def _transformers_stated(listing: Listing, _: Settings) -> Mapping[str, Any] | None:
    config = listing.config
    if config.get("model_type") != "resnet":
        return None
    for key, value in {"hidden_act": "relu", "downsample_in_first_stage": False}.items():
        if config.get(key, value) != value:
            raise PorterError(f"has {key}={config[key]} in its config, which the resnet plugin does not port.")
    stride = "1x1" if config.get("downsample_in_bottleneck") and config.get("layer_type") != "basic" else "3x3"
    return _STOCK | {"stride": stride} | Preprocess.of_processor(config.get("preprocessor"))


def _folder(settings: Settings) -> dict[str, str]:
    config = {"model_type": "resnet", "architectures": ["ResNetForImageClassification"], **config_for(settings)}
    files = {"config.json": config}
    if processor := Preprocess.to_processor(settings["preprocess"]):
        files["preprocessor_config.json"] = {
            "image_processor_type": "ConvNextImageProcessor",
            "size": {"shortest_edge": 224},
            "crop_pct": 0.875,
            **processor,
        }
    return {name: json.dumps(content, indent=2) + "\n" for name, content in files.items()}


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
    preprocess=_IMAGENET,
)

timm = replace(
    torchvision,
    name="timm",
    model=".timm_model",
    requires={"timm": "timm"},
    taps=partial(_taps, "global_pool"),
    stated=_timm_stated,
)

transformers = replace(
    torchvision,
    name="transformers",
    model=".transformers_model",
    requires={"transformers": "transformers"},
    rules=[*_RULES, Fixed("epsilon", "unit", canonical.FOLD_EPSILON)],
    names=_transformers_names,
    taps=_transformers_taps,
    patches=("stride=last", "pool"),
    folder=_folder,
    standardise=_with_base_prefix,
    stated=_transformers_stated,
)
