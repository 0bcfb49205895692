"""EfficientNet B0 to B7. In Keras it always normalises its own input, by weights of its own."""

import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from porter.plugin import (
    Derived,
    Listing,
    Settings,
    Twin,
    Unit,
    adapted,
    family,
    keras_application,
    rounded_width,
    timm_arguments,
    without_top,
)

from .blocks import Stage, units

_STAGES = ((1, 16, 1, 3), (6, 24, 2, 3), (6, 40, 2, 5), (6, 80, 3, 3), (6, 112, 3, 5), (6, 192, 4, 5), (6, 320, 1, 3))
#: Each size's multipliers of the width and the depth.
_SIZES = {
    "B0": (1.0, 1.0), "B1": (1.0, 1.1), "B2": (1.1, 1.2), "B3": (1.2, 1.4),
    "B4": (1.4, 1.8), "B5": (1.6, 2.2), "B6": (1.8, 2.6), "B7": (2.0, 3.1),
}  # fmt: skip
_IMAGENET_STD = (0.229, 0.224, 0.225)


def _units(size: Settings) -> Iterator[Unit]:
    wider, deeper = _SIZES[size["size"]]
    stages = [
        Stage(expansion, rounded_width(width * wider), math.ceil(count * deeper), kernel)
        for expansion, width, count, kernel in _STAGES
    ]
    return units(rounded_width(32 * wider), stages, rounded_width(1280 * wider), "dwconv")


def _mean(settings: Settings) -> Any:
    return np.float32(np.divide(settings["preprocess"]["mean"], 255))


def _variance(settings: Settings) -> Any:
    return np.float32(np.divide(settings["preprocess"]["std"], 255) ** 2)


def _normalisation(listing: Listing, _: Settings) -> Settings | None:
    """Read the preprocessing from the Normalization layer's weights, for a file that has no config."""
    names = [name for name in listing.shapes if re.search(r"(^|/)#?normalization(_\d+)?/(mean|variance|0|1)$", name)]
    if listing.config or len(names) != 2 or not listing.read:
        return None
    mean, variance = (listing.read(name).astype(float) for name in sorted(names))
    if np.allclose(variance, _IMAGENET_STD):
        listing.note("Its variance is that of weights='imagenet', so it is taken to divide twice, as that model does.")
        variance = variance**2
    scaled = [(255 * values).round(4).tolist() for values in (mean, np.sqrt(variance))]
    return {"preprocess": {"channels": "rgb", "mean": scaled[0], "std": scaled[1]}}


def _keras(settings: Settings) -> Any:
    model = keras_application(f"EfficientNet{settings['size']}", settings)
    normalisation = next(layer for layer in model.layers if layer.name == "normalization")
    normalisation.adapt_mean.assign(_mean(settings))
    normalisation.adapt_variance.assign(_variance(settings))
    normalisation.finalize_state()
    return model


def _timm(settings: Settings) -> Any:
    import timm

    return adapted(timm.create_model(f"efficientnet_{settings['size'].lower()}", **timm_arguments(settings)), settings)


def _torchvision(settings: Settings) -> Any:
    import torchvision

    model = torchvision.models.get_model(f"efficientnet_{settings['size'].lower()}", num_classes=settings["classes"])
    return without_top(adapted(model, settings), settings)


_TORCH = {"epsilon": 1e-5, "padding": "symmetric"}
_STATISTICS = {"mean": _mean, "variance": _variance, "count": lambda _: np.int64(0)}
_NUMBERED = {
    rf"(?<![^/])#?normalization(_\d+)?/({place}|{role})$": f"normalization/{role}"
    for place, role in enumerate(_STATISTICS)
}

efficientnet = family(
    "efficientnet",
    "EfficientNet B0 to B7",
    _units,
    sizes=[{"size": size} for size in _SIZES],
    keras=Twin(
        _keras,
        {"epsilon": 1e-3, "padding": "same"},
        renames=_NUMBERED,
        inside=lambda settings: (settings["preprocess"]["mean"], settings["preprocess"]["std"]),
        more={
            "rules": [Derived(f"normalization/{role}", values) for role, values in _STATISTICS.items()],
            "stated": _normalisation,
        },
    ),
    timm=Twin(_timm, _TORCH),
    timm_models=r"(tf_)?efficientnet_b[0-7]",
    torchvision=Twin(
        _torchvision,
        _TORCH,
        more={"defaults": lambda size: {"epsilon": 1e-3} if size["size"] >= "B5" else {}, "patches": ("epsilon",)},
    ),
)
