"""VGG-16 and VGG-19 in Keras, timm and torchvision."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from porter.plugin import (
    Architecture,
    Case,
    Preprocess,
    Settings,
    Twin,
    Unit,
    family,
    hookimpl,
    keras_application,
    timm_arguments,
    without_top,
)

_WIDTHS = (64, 128, 256, 512, 512)
#: The last map's cells are an image's side over this.
_STRIDE = 32


def _units(size: Settings) -> Iterator[Unit]:
    channels, place = 3, 0
    for block, width in enumerate(_WIDTHS, 1):
        for number in range(1, 3 if block < 3 else {16: 4, 19: 5}[size["depth"]]):
            names = f"block{block}_conv{number}", f"features.{place}", f"features.{place}"
            yield Unit("conv", (width, channels, 3, 3), *names, bias=True, probe=number == 1 and block > 1)
            channels, place = width, place + 2
        place += 1
    # Keras flattens with the channels last, torchvision with them first, and timm keeps the window.
    flattened = ("o i h w -> (h w i) o", "", "o i h w -> o (i h w)")
    first, second = (4096, 512, size["cells"], size["cells"]), (4096, 4096)
    yield Unit("conv", first, "fc1", "pre_logits.fc1", "classifier.0", bias=True, top=True, layouts=flattened)
    as_conv = ("o i -> i o", "o i -> o i 1 1", "")
    yield Unit("dense", second, "fc2", "pre_logits.fc2", "classifier.3", bias=True, top=True, layouts=as_conv)
    yield Unit("dense", ("classes", 4096), "predictions", "head.fc", "classifier.6", bias=True, top=True)


def _cells(_: Settings, counts: Mapping[str, int]) -> Settings:
    """Infer the last feature map's side, and so the image size, from the first dense layer."""
    return {"cells": max(math.isqrt(counts["fc1.weight"] // (4096 * 512)), 1) if "fc1.weight" in counts else 7}


def _case(settings: Settings, extra: tuple[int, int]) -> tuple[int, int]:
    side = _STRIDE * (settings["cells"] if settings["top"] else 3)
    return (side, side) if settings["top"] else (side + extra[0], side + extra[1])


def _keras(settings: Settings) -> Any:
    return keras_application(
        f"VGG{settings['depth']}", settings, _STRIDE * settings["cells"] if settings["top"] else None
    )


def _timm(settings: Settings) -> Any:
    import timm
    import torch

    model = timm.create_model(f"vgg{settings['depth']}", **timm_arguments(settings))
    if not settings["top"]:
        model.pre_logits = torch.nn.Identity()
    elif settings["cells"] != 7:
        model.pre_logits = type(model.pre_logits)(512, 4096, settings["cells"])
    return model


def _torchvision(settings: Settings) -> Any:
    import torch
    import torchvision

    model = torchvision.models.get_model(f"vgg{settings['depth']}", num_classes=settings["classes"], init_weights=False)
    if settings["cells"] != 7:
        model.avgpool = torch.nn.AdaptiveAvgPool2d(settings["cells"])
        model.classifier[0] = torch.nn.Linear(512 * settings["cells"] ** 2, 4096)
    return without_top(model, settings)


vgg = family(
    "vgg",
    "VGG-16 and VGG-19",
    _units,
    sizes=[{"depth": 16, "cells": 2}, {"depth": 19, "cells": 2}],
    keras=Twin(_keras, preprocess=Preprocess.CAFFE),
    timm=Twin(_timm),
    timm_models="vgg1[69]",
    torchvision=Twin(_torchvision),
    measure=_cells,
    cases=[
        Case("even", lambda settings: _case(settings, (0, 0))),
        Case("odd", lambda settings: _case(settings, (1, 35))),
    ],
    min_side=None,
)


@hookimpl
def porter_architectures() -> list[Architecture]:
    return [vgg]
