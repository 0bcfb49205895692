"""transformers' ResNet. Read `.logits` from its output; without the top, those are the pooled features."""

from typing import Any

from transformers import ResNetConfig, ResNetForImageClassification

from .torch_patch import first_pool, move_strides
from .transformers_config import config_for


def _patched(model: Any, settings: Any) -> Any:
    if settings["stride"] == "last":
        move_strides([stage.layers for stage in model.resnet.encoder.stages], "shortcut", settings)
    if settings["pool"] != "symmetric":
        model.resnet.embedder.pooler = first_pool(settings)
    return model


def build(settings: Any) -> Any:
    return _patched(ResNetForImageClassification(ResNetConfig(**config_for(settings))), settings)


def from_folder(path: Any, settings: Any) -> Any:
    return _patched(ResNetForImageClassification.from_pretrained(path, dtype="float32"), settings).eval()
