"""timm's VisionTransformer. Without the top, it gives the class token's features."""

import math
from functools import partial
from typing import Any

import timm
import torch


def build(settings: Any) -> Any:
    return timm.models.VisionTransformer(
        img_size=math.isqrt(settings["tokens"] - 1) * settings["patch"],
        patch_size=settings["patch"],
        num_classes=settings["classes"] if settings["top"] else 0,
        embed_dim=settings["width"],
        depth=settings["depth"],
        num_heads=settings["width"] // settings["head_width"],
        # The half keeps timm's rounding down from losing a unit.
        mlp_ratio=(settings["hidden"] + 0.5) / settings["width"],
        norm_layer=partial(torch.nn.LayerNorm, eps=settings["epsilon"]),
    )
