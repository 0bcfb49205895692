"""The fields of params.json, and the MLP's width that Meta's code derives from them."""

import math
from typing import Any


def hidden_width(dim: int, multiple_of: int, multiplier: float | None) -> int:
    return multiple_of * math.ceil(int((multiplier or 1) * (8 * dim // 3)) / multiple_of)


def _mlp_params(width: int, hidden: int) -> dict[str, Any]:
    """Those of a release if any fit, and else a multiplier that gives the width outright."""
    for multiplier in (None, 1.3, 1.5, 1.2):
        for multiple_of in (256, 1024, 4096):
            if hidden_width(width, multiple_of, multiplier) == hidden:
                return {"multiple_of": multiple_of} | ({"ffn_dim_multiplier": multiplier} if multiplier else {})
    return {"multiple_of": 1, "ffn_dim_multiplier": (hidden + 0.5) / (8 * width // 3)}


def params_for(settings: Any) -> dict[str, Any]:
    params = {
        "dim": settings["width"],
        "n_layers": settings["depth"],
        "n_heads": settings["heads"],
        "n_kv_heads": settings["heads"] * settings["keys"] // settings["queries"],
        "vocab_size": settings["vocabulary"],
        **_mlp_params(settings["width"], settings["hidden"]),
        "norm_eps": settings["epsilon"],
        "rope_theta": float(settings["rope_theta"]),
    }
    return params | {"use_scaled_rope": True} if settings["rope_scaling"] == "llama3" else params
