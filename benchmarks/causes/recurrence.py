"""Model-written wrong ports of recurrent layers."""

import keras
import numpy as np
import onnx
import torch
from exam import chain, fault, replaced, stirred
from torch import nn
from torch.nn import functional

from reported.kit import Pair, export, filled, keras_chain, linear_from, normal, swap_first_gates, tokens


class Tagger(nn.Module):
    def __init__(self, rnn, width=8):
        super().__init__()
        self.stem, self.rnn, self.head = nn.Linear(5, 6), rnn, nn.Linear(width, 4)

    def forward(self, x):
        return self.head(self.rnn(self.stem(x))[0])


@fault("recurrence", at=["gru"])
def keras_gru_resets_before(repaired):
    """torch applies the reset gate after the recurrent product. The Keras port has `reset_after=False`."""
    source = stirred(Tagger(nn.GRU(6, 8, batch_first=True)))
    gru = keras.layers.GRU(8, return_sequences=True, reset_after=repaired, name="gru")
    target = keras_chain((7, 5), keras.layers.Dense(6, name="stem"), gru, keras.layers.Dense(4, name="head"))
    for name in ("stem", "head"):
        target.get_layer(name).set_weights([weight.numpy().T for weight in source.get_submodule(name).parameters()])
    kernel, recurrent, *biases = (swap_first_gates(weight.numpy().T) for weight in source.rnn.parameters())
    gru.set_weights([kernel, recurrent, np.stack(biases) if repaired else sum(biases)])
    return Pair(source, target, normal(3, 7, 5))


class LoopedLSTM(nn.Module):
    def __init__(self, keras_lstm, gate):
        super().__init__()
        kernel, recurrent, bias = keras_lstm.get_weights()
        self.gate = gate
        self.kernel, self.recurrent, self.bias = (nn.Parameter(torch.tensor(w)) for w in (kernel, recurrent, bias))

    def forward(self, x):
        state = cell = x.new_zeros(len(x), len(self.recurrent))
        states = []
        for step in x.unbind(1):
            admit, keep, new, emit = (step @ self.kernel + state @ self.recurrent + self.bias).chunk(4, -1)
            cell = self.gate(keep) * cell + self.gate(admit) * new.tanh()
            state = self.gate(emit) * cell.tanh()
            states.append(state)
        return torch.stack(states, 1)


@fault("recurrence", "activation", at=["lstm"])
def hard_sigmoid_gates_softened(repaired):
    """The Keras LSTM's gates use the hard sigmoid. The port's loop uses the logistic one."""
    stem, head = keras.layers.Dense(6), keras.layers.Dense(4)
    lstm = keras.layers.LSTM(8, recurrent_activation="hard_sigmoid", return_sequences=True)
    source = keras_chain((7, 5), stem, lstm, head)
    port = LoopedLSTM(lstm, functional.hardsigmoid if repaired else torch.sigmoid)
    return Pair(source, chain(stem=linear_from(stem), lstm=port, head=linear_from(head)), normal(3, 7, 5))


class SentenceReader(nn.Module):
    def __init__(self, embedding, lstm, packed):
        super().__init__()
        self.packed = packed
        self.embed = filled(nn.Embedding(50, 6), weight=embedding.get_weights()[0])
        kernel, recurrent, bias = lstm.get_weights()
        self.lstm = nn.LSTM(6, 8, batch_first=True)
        filled(self.lstm, weight_ih_l0=kernel.T, weight_hh_l0=recurrent.T, bias_ih_l0=bias, bias_hh_l0=0 * bias)

    def forward(self, ids):
        x = self.embed(ids)
        if self.packed:
            x = nn.utils.rnn.pack_padded_sequence(x, (ids != 0).sum(1), batch_first=True, enforce_sorted=False)
        _, (state, _) = self.lstm(x)
        return state[0]


@fault("recurrence", at=["reader", "reader.lstm"])
def padding_steps_not_skipped(repaired):
    """With `mask_zero`, Keras holds the state over padding. The port runs its LSTM through the padding."""
    embed, lstm, head = keras.layers.Embedding(50, 6, mask_zero=True), keras.layers.LSTM(8), keras.layers.Dense(4)
    source = keras_chain((9,), embed, lstm, head, dtype="int64")
    embed.set_weights([normal(50, 6)])
    target = chain(reader=SentenceReader(embed, lstm, packed=repaired), head=linear_from(head))
    return Pair(source, target, tokens(3, 9) * (np.arange(9) < np.array([[9], [6], [4]])))


@fault("recurrence", at=["rnn"])
def batch_read_as_time(repaired):
    """The port leaves out `batch_first`, so its two-layer LSTM runs along the batch."""
    source = stirred(Tagger(nn.LSTM(6, 8, 2, batch_first=True)))
    return Pair(source, replaced(source, "rnn", nn.LSTM(6, 8, 2, batch_first=repaired)), normal(3, 7, 5))


class TwoWays(nn.Module):
    def __init__(self, bidirectional, flip_back):
        super().__init__()
        self.flip_back = flip_back
        self.ahead, self.behind = nn.GRU(6, 8, batch_first=True), nn.GRU(6, 8, batch_first=True)
        weights = bidirectional.state_dict()
        self.ahead.load_state_dict({name: weights[name] for name in self.ahead.state_dict()})
        self.behind.load_state_dict({name: weights[f"{name}_reverse"] for name in self.behind.state_dict()})

    def forward(self, x):
        ahead, behind = self.ahead(x)[0], self.behind(x.flip(1))[0]
        return (torch.cat([ahead, behind.flip(1) if self.flip_back else behind], -1),)


@fault("recurrence", at=["rnn", "head"])
def backward_states_left_reversed(repaired):
    """The port builds a bidirectional GRU from two, and does not put the backward states back in time's order."""
    source = stirred(Tagger(nn.GRU(6, 8, batch_first=True, bidirectional=True), width=16))
    target = Tagger(TwoWays(source.rnn, flip_back=repaired), width=16)
    target.stem.load_state_dict(source.stem.state_dict())
    target.head.load_state_dict(source.head.state_dict())
    return Pair(source, target, normal(3, 7, 5))


class BackwardTagger(Tagger):
    def forward(self, x):
        return self.head(self.rnn(self.stem(x).flip(1))[0].flip(1))


@fault("recurrence", at=["/rnn/LSTM"])
def onnx_direction_lost(repaired):
    """The source reads its sequence backwards. The file's LSTM lacks `direction="reverse"`."""
    source, inputs = stirred(BackwardTagger(nn.LSTM(6, 8, batch_first=True))), normal(3, 7, 5)
    forwards = Tagger(nn.LSTM(6, 8, batch_first=True))
    forwards.load_state_dict(source.state_dict())

    def reverse(node):
        if node.op_type == "LSTM":
            node.attribute.append(onnx.helper.make_attribute("direction", "reverse"))

    return Pair(source, export(forwards, inputs, edit=reverse if repaired else None), inputs)
