"""Fit a class of timm or torchvision to a port. The source is copied into loaders, so it may use only `Any`."""

import functools
from typing import Any


def timm_features(model: Any, images: Any) -> Any:
    return model.forward_features(images)


def torchvision_features(model: Any, images: Any) -> Any:
    return model.features(images)


def _pad_as_tensorflow(layer: Any, inputs: Any, *, window: int, only_even: bool, value: float) -> Any:
    """At stride 2, TensorFlow puts one pixel less at the start of an even side."""
    import torch

    amounts = []
    for length in reversed(inputs[0].shape[2:]):
        amounts += [window // 2 - 1 + (length % 2 if only_even else 0), window // 2]
    return torch.nn.functional.pad(inputs[0], amounts, value=value)


def adapted(model: Any, settings: Any, *, stem: str = "") -> Any:
    """With the settings' epsilon and padding. `stem` is the first layer's padding where the others pad the end."""
    import torch

    padding = settings.get("padding", "symmetric")
    own = stem if padding == "end" and stem else padding
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.eps = settings["epsilon"]
        is_pool = isinstance(layer, torch.nn.MaxPool2d)
        is_strided = (is_pool or isinstance(layer, torch.nn.Conv2d)) and layer.stride in (2, (2, 2))
        if is_strided and layer.padding not in (0, (0, 0)) and padding != "symmetric":
            window, layer.padding = (layer.kernel_size, 0) if is_pool else (layer.kernel_size[0], (0, 0))
            fill = -torch.inf if is_pool else 0.0
            pad = functools.partial(_pad_as_tensorflow, window=window, only_even=own == "same", value=fill)
            layer.register_forward_pre_hook(pad)
            own = padding
    return model


def timm_arguments(settings: Any) -> dict[str, Any]:
    """The classes and the pooling, and for a model that takes it, the padding."""
    pooling = "" if settings["pooling"] == "none" else settings["pooling"]
    arguments = {"num_classes": settings["classes"] if settings["top"] else 0, "global_pool": pooling}
    return arguments | {"pad_type": "same"} if settings.get("padding") == "same" else arguments


def _pooled_features(model: Any, features: Any, pooling: str, images: Any) -> Any:
    maps = features(model, images)
    if pooling == "none":
        return maps
    return maps.mean((2, 3)) if pooling == "avg" else maps.amax((2, 3))


def without_top(model: Any, settings: Any, features: Any = None) -> Any:
    """torchvision's classes always have a classifier. If the settings have none, it gives the pooled `features`."""
    import torch

    if not settings["top"]:
        model.classifier = torch.nn.Identity()
        model.forward = functools.partial(
            _pooled_features, model, features or torchvision_features, settings["pooling"]
        )
    return model
