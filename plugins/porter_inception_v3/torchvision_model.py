"""torchvision's InceptionV3. Without the top, it gives the pooled features."""

from typing import Any

import torch
import torchvision

from .torch_patch import patch


def build(settings: Any) -> Any:
    model = torchvision.models.inception_v3(
        num_classes=settings["classes"],
        aux_logits=settings["aux"],
        transform_input=settings["transform_input"],
        init_weights=False,
    )
    if not settings["top"]:
        model.fc = torch.nn.Identity()
    return patch(model, settings)
