"""torchvision's ResNet. Without the top, it gives the pooled features."""

from functools import partial
from typing import Any

import torch
import torchvision

from .torch_patch import patch


def build(settings: Any) -> Any:
    norm = partial(torch.nn.BatchNorm2d, eps=settings["epsilon"])
    model = torchvision.models.get_model(f"resnet{settings['depth']}", num_classes=settings["classes"], norm_layer=norm)
    if not settings["top"]:
        model.fc = torch.nn.Identity()
    return patch(model, settings)
