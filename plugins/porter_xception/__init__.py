"""Xception in Keras and timm."""

from collections.abc import Iterator
from typing import Any

from porter.plugin import (
    KERAS,
    Architecture,
    Preprocess,
    Settings,
    Trait,
    Twin,
    Unit,
    adapted,
    family,
    hookimpl,
    keras_application,
    timm_arguments,
)

#: The widths of each block's separable convolutions. A block of two halves the map.
_BLOCKS = ((128, 128), (256, 256), (728, 728), *[(728, 728, 728)] * 8, (728, 1024))


def _separable(keras: str, timm: str, norm: str, channels: int, width: int, *, probe: bool) -> Unit:
    names = f"{keras} {keras}_bn", f"{timm}.conv1 {timm}.pointwise {norm}"
    return Unit("separable", (width, channels, 3, 3), *names, probe=probe)


def _units(_: Settings) -> Iterator[Unit]:
    yield Unit("conv", (32, 3, 3, 3), "block1_conv1 block1_conv1_bn", "conv1 bn1")
    yield Unit("conv", (64, 32, 3, 3), "block1_conv2 block1_conv2_bn", "conv2 bn2")
    channels, shortcuts = 64, 0
    for block, widths in enumerate(_BLOCKS, 1):
        given = channels
        for number, width in enumerate(widths):
            # timm counts the ReLUs too, and the first block begins with none.
            at, place = f"block{block}.rep", 3 * number + (block > 1)
            keras = f"block{block + 1}_sepconv{number + 1}"
            yield _separable(keras, f"{at}.{place}", f"{at}.{place + 1}", channels, width, probe=not number)
            channels = width
        if len(widths) == 2:
            keras = " ".join(KERAS.numbered(kind, shortcuts) for kind in ("conv2d", "batch_normalization"))
            yield Unit("conv", (channels, given, 1, 1), keras, f"block{block}.skip block{block}.skipbn")
            shortcuts += 1
    yield _separable("block14_sepconv1", "conv3", "bn3", 1024, 1536, probe=True)
    yield _separable("block14_sepconv2", "conv4", "bn4", 1536, 2048, probe=True)
    yield Unit("dense", ("classes", 2048), "predictions", "fc", bias=True, top=True)


def _keras(settings: Settings) -> Any:
    return keras_application("Xception", settings)


def _timm(settings: Settings) -> Any:
    import timm

    # Its class takes no padding.
    return adapted(timm.create_model("legacy_xception", **timm_arguments({**settings, "padding": ""})), settings)


xception = family(
    "xception",
    "Xception",
    _units,
    traits=[Trait("padding", "how the max pools are padded", ("same", "symmetric"), cause="pool-padding")],
    keras=Twin(_keras, {"epsilon": 1e-3, "padding": "same"}, Preprocess.PLUS_MINUS_ONE),
    timm=Twin(
        _timm,
        {"epsilon": 1e-5, "padding": "symmetric"},
        Preprocess.PLUS_MINUS_ONE,
        more={"patches": ("epsilon", "padding")},
    ),
    timm_models="(legacy_)?xception",
    min_side=71,
)


@hookimpl
def porter_architectures() -> list[Architecture]:
    return [xception]
