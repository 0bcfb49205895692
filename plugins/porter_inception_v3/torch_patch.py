"""Make a stock PyTorch InceptionV3 leave the padding out of its averages, as TensorFlow does."""

from typing import Any

import torch


def _without_padding(_: Any, arguments: Any) -> Any:
    """The blocks pool with a function, not a module, so the average is corrected where it arrives."""
    (pooled,) = arguments
    return pooled / torch.nn.functional.avg_pool2d(torch.ones_like(pooled[:1, :1]), 3, stride=1, padding=1)


def patch(model: Any, settings: Any) -> Any:
    if settings["pool_padding"] == "ignored":
        for name, module in model.named_modules():
            if name.endswith(".branch_pool"):
                module.register_forward_pre_hook(_without_padding)
    if settings["aux"] and settings["aux_classes"] != getattr(model.AuxLogits.fc, "out_features", None):
        model.AuxLogits.fc = torch.nn.Linear(768, settings["aux_classes"])
    return model
