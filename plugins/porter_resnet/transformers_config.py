"""The arguments of transformers' ResNetConfig."""

from typing import Any

from .structure import BLOCKS


def config_for(settings: Any) -> dict[str, Any]:
    bottleneck = settings["depth"] >= 50
    return {
        "depths": list(BLOCKS[settings["depth"]]),
        "hidden_sizes": [width * (4 if bottleneck else 1) for width in (64, 128, 256, 512)],
        "layer_type": "bottleneck" if bottleneck else "basic",
        "downsample_in_bottleneck": settings["stride"] == "1x1",
        "num_labels": settings["classes"] if settings["top"] else 0,
    }
