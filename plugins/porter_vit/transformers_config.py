"""The arguments of transformers' ViTConfig."""

import math
from typing import Any


def config_for(settings: Any) -> dict[str, Any]:
    return {
        "image_size": math.isqrt(settings["tokens"] - 1) * settings["patch"],
        "patch_size": settings["patch"],
        "num_labels": settings["classes"] if settings["top"] else 0,
        "hidden_size": settings["width"],
        "num_hidden_layers": settings["depth"],
        "num_attention_heads": settings["width"] // settings["head_width"],
        "intermediate_size": settings["hidden"],
        "layer_norm_eps": settings["epsilon"],
    }
