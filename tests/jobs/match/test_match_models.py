"""porter.match on models whose layers are fused, rotated, normed or written by hand."""

import copy
from dataclasses import replace

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from keras import layers
from torch import nn
from torch.nn import functional

import porter
import stepping
from decoders import Block, RMSNorm, decoder, shaken
from faults.common import batch, randomised
from helpers import error, same_bits
from porter.frameworks.torch.runner import TorchRunner
from porter.jobs.match.placement import place
from porter.jobs.match.plugin.named_axes import spelled
from porter.support.errors import PorterError

TOKENS = np.random.default_rng(0).integers(0, 50, (2, 9))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def outputs(model, inputs):
    if isinstance(model, keras.Model):
        return np.asarray(model(np.moveaxis(inputs, 1, -1) if inputs.ndim > 3 else inputs))
    return model.eval()(torch.tensor(inputs)).detach().numpy()


def matched(source, target, inputs):
    """The inputs are laid out as for torch."""
    is_last = isinstance(source, keras.Model) and inputs.ndim > 3
    found = porter.match(source, target, np.moveaxis(inputs, 1, -1) if is_last else inputs)
    assert found.passed, found.report.cause
    other = (inputs * 7 + 1) % 50 if inputs.dtype.kind == "i" else inputs[::-1] * 0.7
    assert error(outputs(source, other), outputs(target, other)) < 1e-4
    return found


def both_ways(one, other, inputs):
    """Each makes a model."""
    for source, target in ((one(), other()), (other(), one())):
        matched(randomised(source, 0) if isinstance(source, keras.Model) else shaken(source), target, inputs)


# (what both have, the one's form, the other's)
FORMS = {
    "fused in another order": ({}, {}, {"attention": "vqk", "mlp": "ug", "own_norm": False}),
    "fused and rotated, with biases": ({"bias": True}, {}, {"attention": "kvq", "mlp": "gu", "pairs": True}),
    "both fused": ({}, {"attention": "qkv", "mlp": "gu"}, {"attention": "vkq", "mlp": "ug", "pairs": True}),
    "fused in part": ({}, {"attention": "v k q"}, {"attention": "q vk"}),
    "fused in different parts": ({}, {"attention": "qk v"}, {"attention": "q kv", "pairs": True}),
    "fused head by head": ({"shared_heads": 4}, {}, {"attention": "qkv", "runs": 4}),
    "both fused, one by groups": ({}, {"attention": "qkv"}, {"attention": "qkv", "runs": 2, "pairs": True}),
    "part of each head turned": ({"head": 16, "turned": 6, "shared_heads": 1}, {}, {"pairs": True}),
    "a norm on each head": ({"head_norms": True}, {}, {"attention": "qkv", "pairs": True, "own_norm": False}),
    "a hand-written norm on each head": ({"head_norms": True}, {}, {"pairs": True}),
    "tied": ({"tied": True}, {}, {"attention": "qkv"}),
}
NOT_AS_RULES = {"both fused", "fused in different parts", "both fused, one by groups", "part of each head turned"}


SLOW = {"both fused, one by groups", "a norm on each head"}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.nightly if name in SLOW else ()) for name in FORMS]
)
def test_decoders_in_both_directions(name):
    shared, one, other = FORMS[name]
    for source_form, target_form in ((one, other), (other, one)):
        target = decoder(**shared, **target_form)
        found = matched(shaken(decoder(**shared, **source_form)), target, TOKENS)
        if name in NOT_AS_RULES:
            with pytest.raises(PorterError, match="cannot say what match did with 1.attention.layers"):
                spelled(found._pairs)
        else:
            by_slots = place(spelled(found._pairs)).weights
            assert all(np.array_equal(by_slots[key], values) for key, values in target.state_dict().items())


def test_a_block_that_differs_from_its_like_is_searched_again():
    target = decoder(depth=3, attention="qkv", mlp="gu")
    target[2] = Block(replace(target[2].form, attention="vqk", mlp="ug", pairs=True))
    found = matched(shaken(decoder(depth=3)), target, TOKENS)
    assert "rotary halves to pairs, in heads of 8: 2.attention.layers.0.weight." in str(found)


def test_the_number_of_runs_does_not_grow_with_depth(monkeypatch):
    runs, trace = [], TorchRunner.trace
    monkeypatch.setattr(TorchRunner, "trace", lambda *given, **named: runs.append(1) or trace(*given, **named))
    counts = []
    for depth in (2, 5):
        runs.clear()
        matched(shaken(decoder(depth=depth)), decoder(depth=depth, attention="qkv", pairs=True), TOKENS)
        counts.append(len(runs))
    assert counts[1] <= counts[0] + 10


def test_a_fault_is_not_hidden_by_the_search():
    source, target = shaken(decoder()), decoder(attention="qkv", mlp="ug", base=100)
    found = porter.match(source, target, TOKENS)
    assert found.placed and found.passed is False
    assert torch.equal(target[1].mlp.layers[0].weight[:40], source[1].mlp.layers[1].weight)


def test_trials_leave_no_mark_on_a_target_that_cannot_be_filled():
    target = decoder(attention="qkv", tied=True)
    before = copy.deepcopy(target.state_dict())
    found = porter.match(shaken(decoder()), target, TOKENS)
    assert not found.placed and "the target ties 4 to 0" in found.report.cause.message
    same_bits(target.state_dict(), before)


def test_a_head_that_is_the_embedding_itself():
    def inline():
        return Net(lambda m, x: functional.linear(m.mix(m.table(x)), m.table.weight), table=table(), mix=mix())

    def layered():
        model = nn.Sequential(table(), mix(), nn.Linear(8, 50, bias=False))
        model[2].weight = model[0].weight
        return model

    table, mix = lambda: nn.Embedding(50, 8), lambda: nn.Linear(8, 8)
    both_ways(inline, layered, TOKENS)


def test_hand_written_layers():
    def dense(inputs, size):
        weights = {"w": nn.Parameter(torch.randn(inputs, size)), "b": nn.Parameter(torch.zeros(size))}
        return Net(lambda m, x: x @ m.w + m.b, **weights)

    def own():
        weights = {"shift": nn.Parameter(torch.zeros(6)), "scale": nn.Parameter(torch.ones(6))}
        norm = Net(lambda m, x: functional.layer_norm(x, (6,)) * m.scale + m.shift, **weights)
        return nn.Sequential(dense(6, 6), norm, dense(6, 3))

    both_ways(own, lambda: nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), nn.Linear(6, 3)), batch(0, 4, 6))


@pytest.mark.parametrize("plain", [nn.RMSNorm, RMSNorm])
def test_a_norm_that_adds_one_to_its_weight(plain):
    def plus_one():
        return Net(lambda m, x: functional.rms_norm(x, (6,), 1 + m.w, 1e-6), w=nn.Parameter(torch.zeros(6)))

    both_ways(lambda: nn.Sequential(plus_one()), lambda: nn.Sequential(plain(6, 1e-6)), batch(0, 4, 6))


def test_a_shorter_position_table_takes_the_first_rows():
    def model(words, places):
        parts = {"embed": nn.Embedding(words, 8), "table": nn.Embedding(places, 8)}
        return Net(lambda m, ids: m.embed(ids) + m.table(torch.arange(ids.shape[1])), **parts)

    assert "The first 12 rows only: table.weight." in str(matched(model(50, 20), model(50, 12), TOKENS))
    assert not porter.match(model(50, 12), model(50, 20), TOKENS).placed
    assert not porter.match(model(60, 12), model(50, 12), TOKENS).placed


def test_a_position_table_that_is_sliced():
    def model(positions, table):
        parts = {"embed": nn.Embedding(50, 8), "table": table, "head": nn.Linear(8, 5)}
        return Net(lambda m, ids: m.head(m.embed(ids) + positions(m.table, ids.shape[1])), **parts)

    both_ways(
        lambda: model(lambda table, length: table(torch.arange(length)), nn.Embedding(50, 8)),
        lambda: model(lambda table, length: table[:, :length], nn.Parameter(torch.zeros(1, 50, 8))),
        TOKENS,
    )


@pytest.mark.filterwarnings("ignore:.*weight_norm:FutureWarning")
@pytest.mark.parametrize("other", [lambda layer: layer, lambda layer: nn.utils.weight_norm(layer, dim=1)])
@pytest.mark.parametrize("one", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_weight_norm(one, other):
    def model(normed):
        return nn.Sequential(normed(nn.Conv1d(3, 4, 2)), nn.Tanh(), normed(nn.ConvTranspose1d(4, 2, 3)))

    both_ways(lambda: model(one), lambda: model(other), batch(0, 2, 3, 7))


def test_separable_convolutions():
    def separable():
        stack = [layers.SeparableConv2D(5, 3, depth_multiplier=2), layers.GlobalAveragePooling2D()]
        return keras.Sequential([keras.Input((6, 6, 3)), *stack])

    def apart():
        return nn.Sequential(nn.Conv2d(3, 6, 3, groups=3), nn.Conv2d(6, 5, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())

    both_ways(separable, apart, batch(0, 2, 3, 6, 6))


def test_statistics_and_constants():
    def in_keras():
        return keras.Sequential([keras.Input((6,)), layers.Normalization(), layers.Dense(3)])

    inputs, source = batch(0, 4, 6), in_keras()
    source.layers[0].adapt(batch(1, 20, 6) * np.arange(1, 7) + 2)
    buffers = {"inverse": nn.Buffer(torch.ones(6)), "mean": nn.Buffer(torch.zeros(6))}
    middle = Net(lambda m, x: m.dense((x - m.mean) * m.inverse), dense=nn.Linear(6, 3), **buffers)
    assert "Raised to the power -0.5: inverse." in str(matched(source, middle, inputs))
    matched(middle, in_keras(), inputs)
    in_code = Net(lambda m, x: m.dense((x - middle.mean) * middle.inverse), dense=nn.Linear(6, 3))
    assert "Not taken, as the target stores no such constants" in str(matched(middle, in_code, inputs))
    assert "Left as they were" in str(matched(shaken(in_code), copy.deepcopy(middle), inputs))
    wrong = copy.deepcopy(middle)
    wrong.mean += 1
    assert porter.match(in_code, wrong, inputs).passed is False


def test_recurrent_layers_with_a_first_state():
    def in_keras():
        x = keras.Input((5, 4))
        state = layers.Dense(6)(x[:, 0])
        return keras.Model(x, layers.LSTM(6)(x, initial_state=[state, state * 2]))

    def in_torch():
        def forward(m, x):
            state = m.start(x[:, 0])[None]
            return m.rnn(x, hx=(state, state * 2))[0][:, -1]

        return Net(forward, start=nn.Linear(4, 6), rnn=nn.LSTM(4, 6, batch_first=True))

    def learned():
        parts = {"state": nn.Parameter(torch.zeros(4, 1, 6)), "rnn": nn.GRU(4, 6, 2, True, True, bidirectional=True)}
        return Net(lambda m, x: m.rnn(x, m.state.expand(-1, len(x), -1).contiguous())[0], **parts)

    inputs = batch(0, 2, 5, 4)
    both_ways(in_keras, in_torch, inputs)
    assert matched(shaken(learned()), learned(), inputs).key_map["state"] == "state"


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16])
def test_16_bit_weights(narrow):
    source, target = shaken(decoder()).to(narrow), decoder(attention="qkv", pairs=True)
    assert porter.match(source, target, TOKENS).passed
    back = decoder().to(narrow)
    assert porter.match(target, back, TOKENS).passed
    assert all(torch.equal(ours, theirs) for ours, theirs in zip(back.parameters(), source.parameters(), strict=True))


def test_tensorflow_operations_between_layers():
    class Gated(keras.Model):
        def __init__(self):
            super().__init__()
            self.gate, self.head = layers.Dense(3, "sigmoid"), layers.Dense(3)

        def call(self, x):
            return self.gate(tf.reduce_mean(x, (1, 2))) * self.head(tf.reduce_max(x, (1, 2)))

    source, inputs = Gated(), batch(0, 2, 4, 5, 5)
    outputs(source, inputs)
    parts = {"a": nn.Linear(4, 3), "b": nn.Linear(4, 3)}
    matched(source, Net(lambda m, x: m.a(x.amax((2, 3))) * m.b(x.mean((2, 3))).sigmoid(), **parts), inputs)


def test_a_rewrite_with_other_heads_is_filled_by_roles_and_its_mistake_is_named():
    source, target = stepping.Decoder(), stepping.Decoder()
    for parameter in target.parameters():
        nn.init.normal_(parameter)
    target.attention.heads = 1
    found = porter.match(source, target, stepping.words(2, 10))
    assert found.placed and not found.ambiguous and all(ours == theirs for ours, theirs in found.key_map.items())
    assert found.report.cause.kind == "attention" and "Give it 2 heads" in found.report.cause.message


def test_a_batch_norm_without_weights_fills_a_keras_normalization():
    source = nn.Sequential(nn.BatchNorm1d(4, 1e-12, affine=False), nn.Linear(4, 3)).eval()
    source[0].running_mean.copy_(torch.tensor([-1, 0.5, 2, 1]))
    source[0].running_var.copy_(torch.tensor([0.5, 3, 2, 1.5]))
    target = keras.Sequential([keras.Input((4,)), keras.layers.Normalization(), keras.layers.Dense(3)])
    assert porter.match(source, target, stepping.normal(5, 4))
