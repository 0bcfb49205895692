"""timm's ResNet. Without the top, it gives the pooled features."""

from functools import partial
from typing import Any

import timm
import torch

from .torch_patch import patch


def build(settings: Any) -> Any:
    norm = partial(torch.nn.BatchNorm2d, eps=settings["epsilon"])
    classes = settings["classes"] if settings["top"] else 0
    return patch(timm.create_model(f"resnet{settings['depth']}", num_classes=classes, norm_layer=norm), settings)
