"""Move the strides and change the first pool of a stock PyTorch ResNet. No weight is added or renamed."""

from typing import Any

import torch

from .structure import blocks, strides


class SamePool(torch.nn.MaxPool2d):
    """TensorFlow's SAME: an even side is padded at its end only. Zeros will do, after a ReLU."""

    def forward(self, x: Any) -> Any:
        return super().forward(torch.nn.functional.pad(x, (x.shape[3] % 2, 1, x.shape[2] % 2, 1)))


def first_pool(settings: Any) -> Any:
    if settings["pool"] == "same":
        return SamePool(3, 2)
    return torch.nn.MaxPool2d(3, 2, padding=1 if settings["pool"] == "symmetric" else 0)


def move_strides(stages: Any, shortcut: str, settings: Any) -> None:
    """`shortcut` is the attribute under which a block keeps that branch."""
    for stage, position in blocks(settings["depth"]):
        block = stages[stage - 1][position]
        convs = {name: one for name, one in block.named_modules() if isinstance(one, torch.nn.Conv2d)}
        branch = [conv for name, conv in convs.items() if not name.startswith(shortcut)]
        projection = [conv for name, conv in convs.items() if name.startswith(shortcut)]
        first, second = strides(settings, stage, position)
        branch[0].stride, branch[1].stride = (first, first), (second, second)
        if projection:
            projection[0].stride = (first * second, first * second)
        elif first * second > 1:
            setattr(block, shortcut, torch.nn.MaxPool2d(1, 2))


def patch(model: Any, settings: Any) -> Any:
    """For the classes that keep torchvision's names."""
    if settings["stride"] != "3x3":
        move_strides([model.layer1, model.layer2, model.layer3, model.layer4], "downsample", settings)
    if settings["pool"] != "symmetric":
        model.maxpool = first_pool(settings)
    return model
