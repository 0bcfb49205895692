"""torchvision's VisionTransformer. Without the top, it gives the class token's features."""

import math
from functools import partial
from typing import Any

import torch
import torchvision


def build(settings: Any) -> Any:
    model = torchvision.models.VisionTransformer(
        image_size=math.isqrt(settings["tokens"] - 1) * settings["patch"],
        patch_size=settings["patch"],
        num_layers=settings["depth"],
        num_heads=settings["width"] // settings["head_width"],
        hidden_dim=settings["width"],
        mlp_dim=settings["hidden"],
        num_classes=settings["classes"],
        norm_layer=partial(torch.nn.LayerNorm, eps=settings["epsilon"]),
    )
    if not settings["top"]:
        model.heads = torch.nn.Identity()
    return model
