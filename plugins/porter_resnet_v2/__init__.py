"""The pre-activation ResNet in Keras and timm. Keras's has biases, and halves a stage in its last block."""

import functools
from collections.abc import Iterator
from typing import Any

from porter.plugin import (
    Architecture,
    Listing,
    Preprocess,
    Settings,
    Trait,
    Twin,
    Unit,
    adapted,
    family,
    hookimpl,
    keras_application,
    padded_symmetrically,
    timm_arguments,
)

_BLOCKS = {50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}


def _units(size: Settings) -> Iterator[Unit]:
    bias = size["biases"]
    yield Unit("conv", (64, 3, 7, 7), "conv1_conv", "stem.conv", bias=bias)
    channels = 64
    for stage, count in enumerate(_BLOCKS[size["depth"]]):
        width = 64 << stage
        for number in range(count):
            keras, timm = f"conv{stage + 2}_block{number + 1}", f"stages.{stage}.blocks.{number}"
            yield Unit("batch_norm", (channels,), f"{keras}_preact_bn", f"{timm}.norm1")
            yield Unit("conv", (width, channels, 1, 1), f"{keras}_1_conv {keras}_1_bn", f"{timm}.conv1 {timm}.norm2")
            yield Unit("conv", (width, width, 3, 3), f"{keras}_2_conv {keras}_2_bn", f"{timm}.conv2 {timm}.norm3")
            if not number:
                yield Unit("conv", (4 * width, channels, 1, 1), f"{keras}_0_conv", f"{timm}.downsample.conv", bias=bias)
            yield Unit("conv", (4 * width, width, 1, 1), f"{keras}_3_conv", f"{timm}.conv3", bias=bias, probe=True)
            channels = 4 * width
    yield Unit("batch_norm", (channels,), "post_bn", "norm")
    as_conv = ("o i -> i o", "o i -> o i 1 1", "")
    yield Unit("dense", ("classes", channels), "predictions", "head.fc", bias=True, top=True, layouts=as_conv)


def _stated(listing: Listing, _: Settings) -> Settings | None:
    layers = listing.keras_layers()
    if "conv3_block1_2_conv" not in layers or "pool1_pad" not in layers:
        return None
    return {
        "stride": "first" if max(layers["conv3_block1_2_conv"]["strides"]) > 1 else "last",
        "pool": "zeros" if any(map(any, layers["pool1_pad"]["padding"])) else "ignored",
    }


def _without_bias(layer: Any) -> Any:
    return type(layer).from_config(layer.get_config() | ({"use_bias": False} if hasattr(layer, "filters") else {}))


def _keras(settings: Settings) -> Any:
    import keras

    model = keras_application(f"ResNet{settings['depth']}V2", settings)
    if not settings["biases"]:
        model = keras.models.clone_model(model, clone_function=_without_bias)
    if settings["stride"] == "first":
        for layer in model.layers:
            if layer.name.startswith("max_pooling2d") or layer.name.endswith("_2_conv"):
                layer.strides = (1, 1)
        for name in (f"conv{stage}_block1_{unit}_conv" for stage in (3, 4, 5) for unit in (0, 2)):
            model.get_layer(name).strides = (2, 2)
    if settings["pool"] == "zeros":
        return model
    model.get_layer("pool1_pad").padding = ((0, 0), (0, 0))
    return padded_symmetrically(model, [model.get_layer("pool1_pool")])


def _halving_forward(block: Any, values: Any) -> Any:
    branch = block.conv3(block.norm3(block.conv2(block.norm2(block.conv1(block.norm1(values))))))
    return block.drop_path(branch) + values[:, :, ::2, ::2]


def _timm(settings: Settings) -> Any:
    import timm
    import torch

    stem = "fixed" if settings["pool"] == "zeros" else ""
    model = timm.create_model(f"resnetv2_{settings['depth']}", stem_type=stem, **timm_arguments(settings))
    for name, layer in model.named_modules() if settings["biases"] else ():
        if name.endswith(("stem.conv", "downsample.conv", "conv3")):
            layer.bias = torch.nn.Parameter(torch.zeros(layer.out_channels))
    for stage, following in zip(model.stages, model.stages[1:], strict=False) if settings["stride"] == "last" else ():
        last, first = stage.blocks[-1], following.blocks[0]
        last.conv2.stride, last.forward = (2, 2), functools.partial(_halving_forward, last)
        first.conv2.stride = first.downsample.conv.stride = (1, 1)
    return adapted(model, settings)


resnet_v2 = family(
    "resnet_v2",
    "the pre-activation ResNet, of 50 to 152 layers",
    _units,
    sizes=[{"depth": depth, "biases": biases} for biases in (True, False) for depth in _BLOCKS],
    traits=[
        Trait("stride", "which block halves a stage", ("last", "first"), cause="stride"),
        Trait("pool", "what the first max pool makes of its padding", ("zeros", "ignored"), cause="pool-padding"),
    ],
    keras=Twin(
        _keras,
        {"epsilon": 1.001e-5, "stride": "last", "pool": "zeros"},
        Preprocess.PLUS_MINUS_ONE,
        {r"\bprobs/": "predictions/"},
        more={"patches": ("stride", "pool"), "stated": _stated},
    ),
    timm=Twin(_timm, {"epsilon": 1e-5, "stride": "first", "pool": "ignored"}, more={"patches": ("stride",)}),
    timm_models="resnetv2_(50|101|152)",
)


@hookimpl
def porter_architectures() -> list[Architecture]:
    return [resnet_v2]
