"""Small models that hold limits, masks and caches, for the tests of the hunt."""

import copy
import math

import numpy as np
import torch
from torch import nn
from torch.nn import functional

WORDS = 40


def words(*shape):
    return np.random.default_rng(0).integers(3, WORDS - 4, shape)


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


def changed(model, **settings):
    """Give a copy whose modules have other values for the settings that they hold."""
    model = copy.deepcopy(model)
    for name, value in settings.items():
        holders = [module for module in model.modules() if hasattr(module, name)]
        assert holders, name
        for module in holders:
            setattr(module, name, value)
    return model


def exported(model, inputs, axes):
    torch.onnx.export(
        model, (torch.tensor(inputs),), "model.onnx", dynamo=False, input_names=["x"], dynamic_axes={"x": axes}
    )
    return "model.onnx"


def rotated(x, positions):
    angles = positions[:, None] * 100 ** (-2 * torch.arange(x.shape[-1] // 2) / x.shape[-1])
    first, second = x.chunk(2, -1)
    return torch.cat([first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()], -1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(16, 16) for _ in range(4))
        self.sliding_window = self.kept = None
        self.restarts = self.top_left = self.rotates_again = False
        self.scale, self.heads = 1.0, 2

    def forward(self, x, start, cache):
        q, k, v = (part(x).unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in (self.q, self.k, self.v))
        positions = torch.arange(x.shape[1]) + (0 if self.restarts else start)
        q, k = rotated(q, positions), rotated(k, positions)
        if cache:
            earlier = rotated(cache[0], torch.arange(cache[0].shape[2])) if self.rotates_again else cache[0]
            k, v = torch.cat([earlier, k], 2), torch.cat([cache[1], v], 2)
        cache[:] = (values[:, :, -self.kept :] if self.kept else values for values in (k, v))
        offset = 0 if self.top_left else k.shape[2] - q.shape[2]
        back = torch.arange(q.shape[2])[:, None] + offset - torch.arange(k.shape[2])
        seen = (back >= 0) & (back < self.sliding_window) if self.sliding_window else back >= 0
        shares = (q @ k.transpose(2, 3) * self.scale).masked_fill(~seen, -math.inf).softmax(-1)
        return self.o((shares @ v).transpose(1, 2).flatten(2))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.attention = nn.Embedding(WORDS, 16), Attention()
        self.up, self.activation, self.head = nn.Linear(16, 24), nn.GELU(), nn.Linear(24, 7)
        self.stride = None
        self.eval()

    def step(self, ids, start, cache):
        x = self.table(ids)
        return self.head(self.activation(self.up(x + self.attention(x, start, cache))))

    def forward(self, ids):
        cache, size = [], self.stride or ids.shape[1]
        return torch.cat([self.step(ids[:, at : at + size], at, cache) for at in range(0, ids.shape[1], size)], 1)


class Encoder(nn.Module):
    """It attends to the real tokens, and gives every position's state."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.qkv, self.head = nn.Embedding(WORDS, 8), nn.Linear(8, 24), nn.Linear(8, 5)
        self.blanks_padding = self.counts_mask = self.pools_first = self.ignores_mask = False
        self.eval()

    def forward(self, ids, mask):
        seen = torch.arange(ids.shape[1]) < mask.sum(1, keepdim=True) if self.counts_mask else mask > 0
        x = self.table(ids)
        scores_mask = None if self.ignores_mask else seen[:, None]
        states = self.head(x + functional.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), scores_mask))
        if self.pools_first:
            return states[:, 0]
        return states * mask[..., None] if self.blanks_padding else states
