"""Recurrent models: an embedding, a stack of cells, and a dense layer."""

import keras
import numpy as np
import torch
from keras import layers
from torch import nn

from . import Case
from .common import change, loaded, randomised, swap


def in_keras(seed, cell, depth, both_ways, **options):
    def level(number):
        one = getattr(layers, cell)(6, return_sequences=number < depth - 1, **options)
        return layers.Bidirectional(one) if both_ways else one

    stack = [layers.Embedding(20, 6), *map(level, range(depth)), layers.Dense(4)]
    return randomised(keras.Sequential([keras.Input((7,), dtype="int32"), *stack]), seed)


class Net(nn.Module):
    def __init__(self, cell, depth, both_ways):
        super().__init__()
        self.embed = nn.Embedding(20, 6)
        self.rnn = getattr(nn, cell)(6, 6, depth, batch_first=True, bidirectional=both_ways)
        self.head = nn.Linear(12 if both_ways else 6, 4)

    def forward(self, tokens):
        state = self.rnn(self.embed(tokens))[1]
        hidden = state[0] if isinstance(state, tuple) else state
        return self.head(torch.cat([hidden[-2], hidden[-1]], 1) if self.rnn.bidirectional else hidden[-1])


def gates(values, order):
    return np.concatenate([np.split(values, len(order))[index] for index in order])


def state_of(model, cell, order):
    embed, *levels, head = model.layers
    state = {
        "embed.weight": embed.get_weights()[0],
        "head.weight": head.get_weights()[0].T,
        "head.bias": head.get_weights()[1],
    }
    for number, level in enumerate(levels):
        weights = level.get_weights()
        for suffix, (kernel, recurrent, bias) in zip(
            ("", "_reverse"), filter(None, (weights[:3], weights[3:])), strict=False
        ):
            biases = bias if cell == "GRU" else (bias, np.zeros_like(bias))
            for name, values in zip(
                ("weight_ih", "weight_hh", "bias_ih", "bias_hh"), (kernel.T, recurrent.T, *biases), strict=True
            ):
                state[f"rnn.{name}_l{number}{suffix}"] = gates(values, order)
    return state


def pair(cell, edit=None, depth=1, both_ways=False, order=None, **options):
    def build(seed):
        source = in_keras(seed, cell, depth, both_ways, **options)
        state = state_of(source, cell, order or ((1, 0, 2) if cell == "GRU" else (0, 1, 2, 3)))
        if edit:
            edit(state)
        torch.manual_seed(seed)
        return source, loaded(Net(cell, depth, both_ways), state), np.random.default_rng(seed).integers(0, 20, (3, 7))

    return build


def swap_directions(state):
    for name in [name for name in state if name.endswith("_l0")]:
        swap(state, name, f"{name}_reverse")


CASES = [
    Case("lstm", pair("LSTM")),
    Case("gru", pair("GRU")),
    Case("lstm, two levels both ways", pair("LSTM", depth=2, both_ways=True)),
    Case("lstm, bias in the other slot", pair("LSTM", lambda state: swap(state, "rnn.bias_ih_l0", "rnn.bias_hh_l0"))),
    Case("gru gates in Keras's order", pair("GRU", order=(0, 1, 2)), "weights-permuted", "rnn"),
    Case("lstm gates reordered", pair("LSTM", order=(0, 2, 1, 3)), "weights-permuted", "rnn"),
    Case("gru's second bias left out", pair("GRU", change("rnn.bias_hh_l0", np.zeros_like)), "weights-differ", "rnn"),
    Case(
        "lstm's bias twice",
        pair("LSTM", lambda state: state.update({"rnn.bias_hh_l0": state["rnn.bias_ih_l0"]})),
        "weights-differ",
        "rnn",
    ),
    Case(
        "lstm's kernels swapped",
        pair("LSTM", lambda state: swap(state, "rnn.weight_ih_l0", "rnn.weight_hh_l0")),
        "weights-swapped",
        "rnn",
    ),
    Case("directions swapped", pair("LSTM", swap_directions, 2, True), "weights-swapped", "rnn"),
    Case(
        "second level never loaded",
        pair("LSTM", lambda state: state.pop("rnn.weight_hh_l1"), 2, True),
        "weights-differ",
        "rnn",
    ),
    Case("hard sigmoid gates", pair("LSTM", recurrent_activation="hard_sigmoid"), "recurrence", "rnn"),
    Case(
        "embedding rolled", pair("GRU", change("embed.weight", lambda w: np.roll(w, 1, 0))), "weights-permuted", "embed"
    ),
]
