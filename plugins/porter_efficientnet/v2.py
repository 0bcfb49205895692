"""EfficientNetV2 B0 to B3, S, M and L. torchvision has only the last three."""

import math
from collections.abc import Iterator
from typing import Any

from porter.plugin import (
    Preprocess,
    Settings,
    Trait,
    Twin,
    Unit,
    adapted,
    family,
    is_preprocessed_so,
    keras_application,
    timm_arguments,
    without_top,
)

from .blocks import Stage, units

_EXPANSIONS = (1, 4, 4, 4, 6, 6, 6)
#: The stem's width, then each stage's width and number of blocks. The first three stages are fused.
_STAGES = {
    "B": (32, (16, 32, 48, 96, 112, 192), (1, 2, 2, 3, 5, 8)),
    "S": (24, (24, 48, 64, 128, 160, 256), (2, 4, 4, 6, 9, 15)),
    "M": (24, (24, 48, 80, 160, 176, 304, 512), (3, 5, 5, 7, 14, 18, 5)),
    "L": (32, (32, 64, 96, 192, 224, 384, 640), (4, 7, 7, 10, 19, 25, 7)),
}
_MULTIPLIERS = {"B0": (1.0, 1.0), "B1": (1.0, 1.1), "B2": (1.1, 1.2), "B3": (1.2, 1.4)}


def _units(size: Settings) -> Iterator[Unit]:
    stem, widths, counts = _STAGES[size["size"][0]]
    wider, deeper = _MULTIPLIERS.get(size["size"], (1, 1))

    def scaled(width: int) -> int:
        return int(width * wider + 4) // 8 * 8

    stages = [
        Stage(_EXPANSIONS[place], scaled(width), math.ceil(count * deeper), fused=place < 3)
        for place, (width, count) in enumerate(zip(widths, counts, strict=True))
    ]
    return units(scaled(stem), stages, scaled(1280), "dwconv2")


def _own_preprocessing(size: Settings) -> tuple[list[float], list[float]]:
    if size["size"].startswith("B"):
        return [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]
    return [128.0] * 3, [128.0] * 3


def _released(size: Settings) -> Settings:
    mean, std = _own_preprocessing(size)
    return {"preprocess": {"channels": "rgb", "mean": mean, "std": std}}


def _released_by_timm(size: Settings) -> Settings:
    return {} if size["size"].startswith("B") else {"preprocess": Preprocess.PLUS_MINUS_ONE.setting()}


def _released_by_torchvision(size: Settings) -> Settings:
    return {"preprocess": Preprocess.PLUS_MINUS_ONE.setting()} if size["size"] == "L" else {}


def _keras(settings: Settings) -> Any:
    inside = is_preprocessed_so(settings, _own_preprocessing(settings))
    return keras_application(f"EfficientNetV2{settings['size']}", settings, include_preprocessing=inside)


def _timm(settings: Settings) -> Any:
    import timm

    arguments = {"pad_type": "", **timm_arguments(settings)}
    return adapted(timm.create_model(f"tf_efficientnetv2_{settings['size'].lower()}", **arguments), settings)


def _torchvision(settings: Settings) -> Any:
    import torchvision

    model = torchvision.models.get_model(f"efficientnet_v2_{settings['size'].lower()}", num_classes=settings["classes"])
    return without_top(adapted(model, settings), settings)


_TENSORFLOW = {"epsilon": 1e-3, "padding": "same"}

efficientnet_v2 = family(
    "efficientnet_v2",
    "EfficientNetV2 B0 to B3, S, M and L",
    _units,
    sizes=[{"size": size} for size in ("S", "M", "L", *_MULTIPLIERS)],
    traits=[Trait("padding", "how a layer of stride 2 is padded", ("same", "symmetric"), cause="padding")],
    keras=Twin(
        _keras,
        _TENSORFLOW,
        Preprocess("rgb", (128, 128, 128), (128, 128, 128)),
        inside=_own_preprocessing,
        more={"assumes": _released},
    ),
    timm=Twin(_timm, _TENSORFLOW, more={"assumes": _released_by_timm}),
    timm_models=r"tf_efficientnetv2_(b[0-3]|[sml])",
    torchvision=Twin(
        _torchvision,
        {"epsilon": 1e-3, "padding": "symmetric"},
        more={
            "has": lambda size: size["size"] in _STAGES,
            "patches": ("epsilon",),
            "assumes": _released_by_torchvision,
        },
    ),
)
