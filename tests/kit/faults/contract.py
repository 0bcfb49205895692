"""Outputs in every kind of container, and functions that cannot be looked into."""

import numpy as np
import torch
from torch import nn
from transformers.modeling_outputs import ImageClassifierOutput

from . import Case
from .common import batch


class Heads(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.boxes, self.scores, self.pack = nn.Linear(6, 4), nn.Linear(6, 4), pack

    def forward(self, x, mask=None):
        x = x if mask is None else x * mask
        return self.pack(self.boxes(x), self.scores(x))


def pair(theirs, ours, count=3, masked=False):
    def build(seed):
        models = []
        for pack in (theirs, ours):
            torch.manual_seed(seed)
            models.append(Heads(pack).eval())
        x = batch(seed, count, 6)
        return *models, {"x": x, "mask": (x > 0).astype(np.int64)} if masked else x

    return build


def opaque(wrap, shape=(10, 4, 4, 3)):
    def build(seed):
        matrix = batch(seed + 1, 48, 5)

        def model(x):
            return np.tanh(x.reshape(len(x), -1) @ matrix / 900)

        return model, lambda x: wrap(model, x), np.abs(batch(seed, *shape)) * 100

    return build


def both(a, b):
    return a, b


def first(a, _):
    return a


def named(a, b):
    return {"boxes": a, "scores": b}


CASES = [
    Case("tuple against list", pair(both, lambda a, b: [a, b])),
    Case("dict in another order", pair(named, lambda a, b: {"scores": b, "boxes": a})),
    Case("dict against tuple with None", pair(named, lambda a, b: (None, a, b))),
    Case("ModelOutput against tensor", pair(lambda a, _: ImageClassifierOutput(logits=a), first)),
    Case("inputs by name, one of integers", pair(both, both, masked=True)),
    Case("two functions", opaque(lambda model, x: model(x))),
    Case("outputs reordered", pair(both, lambda a, b: (b, a)), "output-structure"),
    Case("keys exchanged", pair(named, lambda a, b: named(b, a)), "output-structure"),
    Case("output missing", pair(named, lambda a, _: {"boxes": a}), "output-structure"),
    Case("output is None", pair(both, lambda a, _: (a, None)), "output-structure"),
    Case("an axis too many", pair(first, lambda a, _: a[:, None]), "output-structure"),
    Case("batch of one squeezed", pair(first, lambda a, _: a.squeeze(), 1), "rows-lost"),
    Case("no rows against one", pair(first, lambda a, _: a[1:], 1), "rows-lost"),
    Case(
        "first row of each batch",
        opaque(lambda model, x: np.concatenate([model(x[at : at + 4])[1:] for at in (0, 4, 8)])),
        "rows-lost",
    ),
    Case("last batch dropped", opaque(lambda model, x: model(x[:8])), "rows-lost"),
    Case("function takes BGR", opaque(lambda model, x: model(x[..., ::-1])), "input-convention"),
    Case("function gives NaN", opaque(lambda model, x: model(x) * np.nan), "non-finite"),
]
