"""ConvNeXt, from tiny to extra large, in Keras, timm and torchvision."""

import functools
from collections.abc import Iterator
from typing import Any

from porter.plugin import (
    Architecture,
    Settings,
    Twin,
    Unit,
    family,
    hookimpl,
    is_preprocessed_so,
    keras_application,
    timm_arguments,
)

#: The first stage's width, and the third's number of blocks.
_SIZES = {"Tiny": (96, 9), "Small": (96, 27), "Base": (128, 27), "Large": (192, 27), "XLarge": (256, 27)}


def _block(stage: int, number: int, width: int) -> Iterator[Unit]:
    keras, timm = f"convnext_stage_{stage}_block_{number}", f"stages.{stage}.blocks.{number}"
    at = f"features.{2 * stage + 1}.{number}"
    yield Unit(
        "conv", (width, 1, 7, 7), f"{keras}_depthwise_conv", f"{timm}.conv_dw", f"{at}.block.0", bias=True, probe=True
    )
    yield Unit("layer_norm", (width,), f"{keras}_layernorm", f"{timm}.norm", f"{at}.block.2")
    yield Unit("dense", (4 * width, width), f"{keras}_pointwise_conv_1", f"{timm}.mlp.fc1", f"{at}.block.3", bias=True)
    yield Unit("dense", (width, 4 * width), f"{keras}_pointwise_conv_2", f"{timm}.mlp.fc2", f"{at}.block.5", bias=True)
    yield Unit("scale", (width,), f"{keras}_layer_scale", f"{timm}.gamma", f"{at}.layer_scale")


def _units(size: Settings) -> Iterator[Unit]:
    width, third = _SIZES[size["size"]]
    yield Unit("conv", (width, 3, 4, 4), "convnext_stem/convnext_stem_conv", "stem.0", "features.0.0", bias=True)
    yield Unit("layer_norm", (width,), "convnext_stem/convnext_stem_layernorm", "stem.1", "features.0.1")
    for stage, count in enumerate((3, 3, third, 3)):
        if stage:
            keras = f"convnext_downsampling_block_{stage - 1}/convnext_downsampling"
            timm, at = f"stages.{stage}.downsample", f"features.{2 * stage}"
            yield Unit("layer_norm", (width,), f"{keras}_layernorm_{stage - 1}", f"{timm}.0", f"{at}.0")
            yield Unit("conv", (2 * width, width, 2, 2), f"{keras}_conv_{stage - 1}", f"{timm}.1", f"{at}.1", bias=True)
            width *= 2
        for number in range(count):
            yield from _block(stage, number, width)
    yield Unit("layer_norm", (width,), "convnext_head_layernorm", "head.norm", "classifier.0")
    yield Unit("dense", ("classes", width), "convnext_head_dense", "head.fc", "classifier.2", bias=True, top=True)


def _own_preprocessing(_: Settings) -> tuple[list[float], list[float]]:
    return [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]


def _keras(settings: Settings) -> Any:
    inside = is_preprocessed_so(settings, _own_preprocessing(settings))
    model = keras_application(f"ConvNeXt{settings['size']}", settings, name="convnext", include_preprocessing=inside)
    # Keras only numbers these.
    for layer in model.layers:
        if layer.name == "layer_normalization":
            layer.name = "convnext_head_layernorm"
        elif layer.name.endswith("layer_scale"):
            layer.gamma._name = "gamma"
    return model


def _timm(settings: Settings) -> Any:
    import timm

    return timm.create_model(f"convnext_{settings['size'].lower()}", **timm_arguments(settings))


def _normalised_features(model: Any, pooling: str, images: Any) -> Any:
    maps = model.features(images)
    if pooling == "none":
        return model.classifier(maps)
    return model.classifier(maps.mean((2, 3), True) if pooling == "avg" else maps.amax((2, 3), True)).flatten(1)


def _torchvision(settings: Settings) -> Any:
    import torchvision

    model = torchvision.models.get_model(f"convnext_{settings['size'].lower()}", num_classes=settings["classes"])
    if not settings["top"]:
        del model.classifier[1:]
        model.forward = functools.partial(_normalised_features, model, settings["pooling"])
    return model


_DOWN = "convnext_downsampling"
_RENAMES = {
    # Each layer's name begins with the model's own.
    r"(?<![^/])[^/]+?_(stem|stage_\d_block|downsampling|head)(?=[_/])": r"convnext_\1",
    r"(layer_scale(_\d+)?)/[^/]+$": r"\1/gamma",
    r"(?<![^/])layer_normalization(_\d+)?/": "convnext_head_layernorm/",
    # Keras 2 leaves out a Sequential inside a nested model, and has only positions in a .weights.h5.
    r"(?<!convnext_stem/)(convnext_stem_(conv|layernorm)/)": r"convnext_stem/\1",
    r"(?<!block_\d/)(convnext_downsampling_(?:conv|layernorm)_(\d)/)": r"convnext_downsampling_block_\2/\1",
    "#sequential/#conv2d/": "convnext_stem/convnext_stem_conv/",
    "#sequential/#layer_normalization/": "convnext_stem/convnext_stem_layernorm/",
    **{
        f"#sequential_{stage + 1}/#{kind}/": f"{_DOWN}_block_{stage}/{_DOWN}_{name}_{stage}/"
        for stage in range(3)
        for kind, name in (("conv2d", "conv"), ("layer_normalization", "layernorm"))
    },
}

convnext = family(
    "convnext",
    "ConvNeXt, from tiny to extra large",
    _units,
    sizes=[{"size": size} for size in _SIZES],
    keras=Twin(_keras, renames=_RENAMES, inside=_own_preprocessing),
    timm=Twin(_timm),
    timm_models="convnext_(tiny|small|base|x?large)",
    torchvision=Twin(_torchvision, more={"has": lambda size: size["size"] != "XLarge"}),
)


@hookimpl
def porter_architectures() -> list[Architecture]:
    return [convnext]
