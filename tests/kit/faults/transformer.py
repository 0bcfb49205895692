"""A transformer block, against torch's own layer and against one with a fused QKV."""

import keras
import numpy as np
import torch
from keras import layers
from torch import nn
from torch.nn import functional as F

from . import Case
from .common import batch, change, loaded, randomised, swap

WIDTH, HEADS = 16, 4


def in_keras(seed):
    tokens = keras.Input((5, WIDTH))
    attended = layers.MultiHeadAttention(HEADS, WIDTH // HEADS, name="attention")(tokens, tokens)
    x = layers.LayerNormalization(epsilon=1e-3, name="norm1")(tokens + attended)
    fed = layers.Dense(WIDTH, name="linear2")(layers.Dense(32, activation="gelu", name="linear1")(x))
    return randomised(keras.Model(tokens, layers.LayerNormalization(epsilon=1e-3, name="norm2")(x + fed)), seed)


def state_of(model):
    weights = model.get_layer("attention").get_weights()
    state = {
        "self_attn.in_proj_weight": np.concatenate([kernel.reshape(WIDTH, WIDTH).T for kernel in weights[0:6:2]]),
        "self_attn.in_proj_bias": np.concatenate([bias.ravel() for bias in weights[1:6:2]]),
        "self_attn.out_proj.weight": weights[6].reshape(WIDTH, WIDTH).T,
        "self_attn.out_proj.bias": weights[7],
    }
    for name in ("norm1", "norm2", "linear1", "linear2"):
        weight, state[f"{name}.bias"] = model.get_layer(name).get_weights()
        state[f"{name}.weight"] = weight.T
    return state


class Fused(nn.Module):
    def __init__(self, **_):
        super().__init__()
        self.qkv, self.proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH, 1e-3), nn.LayerNorm(WIDTH, 1e-3)
        self.linear1, self.linear2 = nn.Linear(WIDTH, 32), nn.Linear(32, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = self.norm1(x + self.proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)))
        return self.norm2(x + self.linear2(F.gelu(self.linear1(x))))


def stock(**options):
    options = {"activation": "gelu", "layer_norm_eps": 1e-3, "batch_first": True} | options
    return nn.TransformerEncoderLayer(WIDTH, HEADS, 32, **options)


def pair(edit=None, make=stock, after=None, **options):
    def build(seed):
        source = in_keras(seed)
        state = state_of(source)
        if edit:
            edit(state)
        if make is Fused:
            state = {
                name.replace("self_attn.in_proj_", "qkv.").replace("self_attn.out_", ""): one
                for name, one in state.items()
            }
        torch.manual_seed(seed)
        target = loaded(make(**options), state)
        return source, after(target) if after else target, batch(seed, 2, 5, WIDTH)

    return build


def by_head(state):
    for name in ("self_attn.in_proj_weight", "self_attn.in_proj_bias"):
        state[name] = state[name].reshape(3, HEADS, -1).swapaxes(0, 1).reshape(state[name].shape)


def key_first(state):
    for name in ("self_attn.in_proj_weight", "self_attn.in_proj_bias"):
        state[name] = state[name].reshape(3, -1)[[1, 0, 2]].reshape(state[name].shape)


def swap_norms(state):
    swap(state, "norm1.weight", "norm2.weight")
    swap(state, "norm1.bias", "norm2.bias")


CASES = [
    Case("transformer", pair()),
    Case("transformer, fused QKV", pair(make=Fused)),
    Case("QKV by head", pair(by_head), "weights-permuted", "self_attn"),
    Case("fused QKV by head", pair(by_head, Fused), "weights-permuted", "qkv"),
    Case("fused K before Q", pair(key_first, Fused), "weights-permuted", "qkv"),
    Case(
        "projection untransposed",
        pair(change("self_attn.out_proj.weight", np.transpose)),
        "weights-permuted",
        "self_attn",
    ),
    Case(
        "fused block's projection untransposed",
        pair(change("self_attn.out_proj.weight", np.transpose), Fused),
        "weights-permuted",
        "proj",
    ),
    Case("two norms swapped", pair(swap_norms), "weights-swapped", "norm1"),
    Case("layer norm's epsilon", pair(layer_norm_eps=1e-5), "norm-epsilon", "norm1"),
    Case("relu for GELU", pair(activation=nn.ReLU()), "activation", "activation"),
    Case("attention dropout on", pair(after=lambda model: model.train()), "training-mode", "self_attn"),
]
