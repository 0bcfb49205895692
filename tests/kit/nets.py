"""Small torch modules, made of named parts and a function."""

import copy

import numpy as np
from torch import nn


class Net(nn.Module):
    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)
        self.eval()

    def forward(self, *inputs):
        return self.run(self, *inputs)


def twin(model, run=None):
    other = copy.deepcopy(model)
    other.run = run or model.run
    return other


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)
