"""S3FD under the names of face-alignment's `s3fd` class, which takes the same state dict.

The outputs are cls1, reg1, ... cls6, reg6, with no softmax.
"""

from typing import Any

import torch

from .structure import HEADS, NORMS, POOLED, TRUNK


class L2Norm(torch.nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(channels))

    def forward(self, x: Any) -> Any:
        length = x.square().sum(1, keepdim=True).sqrt() + 1e-10
        return x / length * self.weight[:, None, None]


class S3FD(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        for name, size, fan_in, fan_out, stride, padding in TRUNK:
            self.add_module(name, torch.nn.Conv2d(fan_in, fan_out, size, stride, padding))
        for name, channels in NORMS.items():
            self.add_module(name, L2Norm(channels))
        for feature, channels, classes in HEADS:
            self.add_module(f"{feature}_mbox_conf", torch.nn.Conv2d(channels, classes, 3, padding=1))
            self.add_module(f"{feature}_mbox_loc", torch.nn.Conv2d(channels, 4, 3, padding=1))

    def forward(self, x: Any) -> list[Any]:
        maps = {}
        for name, *_ in TRUNK:
            x = maps[name] = getattr(self, name)(x).relu()
            if name in POOLED:
                x = torch.nn.functional.max_pool2d(x, 2)
        for name in NORMS:
            maps[name] = getattr(self, name)(maps[name.removesuffix("_norm")])
        outputs = [
            getattr(self, f"{feature}_mbox_{head}")(maps[feature]) for feature, *_ in HEADS for head in ("conf", "loc")
        ]
        outputs[0] = torch.cat([outputs[0][:, :3].amax(1, keepdim=True), outputs[0][:, 3:]], 1)
        return outputs


def build(settings: Any) -> Any:
    return S3FD()
