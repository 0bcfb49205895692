"""Each family of causes, between models that are spelled differently. Every fault's repaired twin passes."""

import copy
import math
import warnings
from dataclasses import replace

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
import torch
from keras import layers
from torch import nn
from torch.nn import functional as F

import porter
from nets import Net, normal, twin


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)
    torch.manual_seed(0)


def exported(model, *inputs):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, tuple(map(torch.as_tensor, inputs)), "model.onnx", dynamo=False, opset_version=17)
    return "model.onnx"


def check(report, kind, words, at=None):
    assert report.passed is False
    assert report.cause.kind == kind and words in report.cause.message, report.cause
    assert at in (None, report.first_divergence), report.first_divergence
    assert report.cause.message.count("\n") <= 2


def turned(x, base=1e4, pairs=False, stretch=1.0, sign=1, part=8):
    angle = sign * torch.arange(x.shape[2])[:, None] / stretch * base ** (-torch.arange(part // 2) / (part // 2))
    angle = angle.float()  # the exporter makes it a double, whose cosine older runtimes lack
    moved, rest = x[..., :part], x[..., part:]
    a, b = (moved[..., ::2], moved[..., 1::2]) if pairs else moved.chunk(2, -1)
    parts = [a * angle.cos() - b * angle.sin(), a * angle.sin() + b * angle.cos()]
    return torch.cat([torch.stack(parts, -1).flatten(-2) if pairs else torch.cat(parts, -1), rest], -1)


def attend(fused=False, scale=8**-0.5, window=99, causal=True, tile=False, merge=True, slope=0.0, fill=None, **rope):
    def run(net, x):
        q, k, v = (part.unflatten(-1, (-1, 8)).transpose(1, 2) for part in net.qkv(x).split([32, 16, 16], -1))
        q, k = turned(q, **rope), turned(k, **rope)
        k, v = (part.repeat(1, 2, 1, 1) if tile else part.repeat_interleave(2, 1) for part in (k, v))
        back = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
        hidden = (back >= window) | (back < (0 if causal else -99))
        bias = (slope * back).masked_fill(hidden, -math.inf if fill is None else fill)
        if fused:
            mixed = F.scaled_dot_product_attention(q, k, v, bias, scale=scale)
        else:
            mixed = (q @ k.transpose(2, 3) * scale + bias).softmax(-1) @ v
        return net.out((mixed.transpose(1, 2) if merge else mixed).reshape(x.shape))

    return run


ATTENTION = [
    ({"scale": 1.0}, "attention", "by 0.3536"),
    ({"window": 4}, "attention", "window of 4"),
    ({"causal": False}, "attention", "causal"),
    ({"fill": -1.0}, "attention", "only adds -1"),
    ({"tile": True}, "attention", "tiles"),
    ({"merge": False}, "attention", "merges"),
    ({"slope": 0.25}, "positions", "bias"),
    ({"pairs": True}, "positions", "pairs"),
    ({"base": 500.0}, "positions", "10000"),
    ({"stretch": 4.0}, "positions", "0.25"),
    ({"sign": -1}, "positions", "other way"),
    ({"part": 4}, "positions", "4 channels"),
]


@pytest.mark.parametrize("in_onnx", [False, True])
@pytest.mark.parametrize(("fault", "kind", "words"), ATTENTION)
def test_attention_and_positions(fault, kind, words, in_onnx):
    source, x = Net(attend(fused=True), qkv=nn.Linear(32, 64), out=nn.Linear(32, 32)), 2 * normal(2, 7, 32)
    target = twin(source, attend(**fault))
    report = porter.compare(source, exported(target, x) if in_onnx else target, x)
    check(report, kind, words, None if in_onnx else "out")


def test_attention_that_is_only_spelled_otherwise_passes():
    source = Net(attend(fused=True), qkv=nn.Linear(32, 64), out=nn.Linear(32, 32))
    assert porter.compare(source, twin(source, attend()), normal(2, 7, 32))


def filled(module, **weights):
    module.load_state_dict({name.replace("__", "."): torch.tensor(np.array(weights[name])) for name in weights})
    return module.eval()


@pytest.mark.parametrize(("heads", "causal", "words"), [(2, False, "4 heads"), (4, True, "causal")])
def test_keras_attention_against_torchs_layer(heads, causal, words):
    x, layer = keras.Input((6, 16)), layers.MultiHeadAttention(4, 4)
    source = keras.Model(x, layer(x, x, use_causal_mask=causal))
    stored = layer.get_weights()
    attention = filled(
        nn.MultiheadAttention(16, heads, batch_first=True),
        in_proj_weight=np.concatenate([kernel.reshape(16, 16).T for kernel in stored[0:6:2]]),
        in_proj_bias=np.zeros(48),
        out_proj__weight=stored[6].reshape(16, 16).T,
        out_proj__bias=stored[7],
    )
    target = Net(lambda net, x: net.attention(x, x, x)[0], attention=attention)
    check(porter.compare(source, target, 3 * normal(2, 6, 16)), "attention", words, "attention")


def test_a_position_table_that_is_sliced_from_another_row():
    def run(start):
        return lambda net, x: net.head(net.stem(x) + net.table[:, start : start + x.shape[1]])

    source = Net(run(2), stem=nn.Linear(4, 8), table=nn.Parameter(torch.randn(1, 12, 8)), head=nn.Linear(8, 3))
    check(porter.compare(source, twin(source, run(0)), normal(2, 5, 4)), "positions", "Add 2", "head")


def gates(values):
    update, reset, new = np.split(values, 3, -1)
    return np.concatenate([reset, update, new], -1)


@pytest.mark.parametrize(
    ("options", "masking", "words"),
    [
        ({"reset_after": False}, False, "reset_after=False"),
        ({"recurrent_activation": "hard_sigmoid"}, False, "hard sigmoid"),
        ({"go_backwards": True}, False, "backwards"),
        ({}, True, "masks the steps"),
    ],
)
def test_recurrence(options, masking, words):
    layer, x = layers.GRU(5, return_sequences=True, use_bias=False, **options), normal(3, 7, 4)
    source = keras.Sequential([keras.Input((7, 4)), *([layers.Masking()] if masking else []), layer])
    x[0, 4:] = 0
    kernel, recurrent = map(gates, layer.get_weights())
    gru = filled(nn.GRU(4, 5, batch_first=True, bias=False), weight_ih_l0=kernel.T, weight_hh_l0=recurrent.T)
    check(porter.compare(source, Net(lambda net, x: net.gru(x)[0], gru=gru), x), "recurrence", words, "gru")


def test_recurrence_in_an_onnx_file():
    source = Net(lambda net, x: net.head(net.gru(x)[0]), gru=nn.GRU(4, 5, batch_first=True), head=nn.Linear(5, 2))
    model = onnx.load(exported(source, x := normal(3, 7, 4)))
    node = next(node for node in model.graph.node if node.op_type == "GRU")
    next(attribute for attribute in node.attribute if attribute.name == "linear_before_reset").i = 0
    onnx.save(model, "model.onnx")
    check(porter.compare(source, "model.onnx", x), "recurrence", "reset_after", node.name)


@pytest.mark.parametrize(
    ("theirs", "ours", "words"),
    [
        ({"method": "bilinear"}, {"mode": "bilinear", "align_corners": True}, "aligned corners"),
        ({"method": "bilinear", "antialias": True}, {"mode": "bilinear"}, "antialiasing"),
        ({"method": "nearest"}, {"mode": "nearest"}, "resizes with"),
        ({"method": "bicubic"}, {"mode": "bicubic"}, "-0.75"),
    ],
)
def test_resize(theirs, ours, words):
    resize = layers.Lambda(lambda x: tf.image.resize(x, (5, 7), **theirs))
    source = keras.Sequential([keras.Input((12, 11, 3)), resize])
    target = Net(lambda _, x: F.interpolate(x, (5, 7), **ours))
    check(porter.compare(source, target, normal(2, 12, 11, 3)), "resize", words)


def normalised(centred=True, correction=0, outside=False, one_plus=0, epsilon=1e-2):
    def run(net, x):
        x = net.stem(x)
        x = x - x.mean(-1, keepdim=True) if centred else x
        variance = x.pow(2).sum(-1, keepdim=True) / (x.shape[-1] - correction)
        x = x / (variance.sqrt() + epsilon if outside else (variance + epsilon).sqrt())
        return net.head(x * (net.norm.weight + one_plus) + net.norm.bias)

    return run


@pytest.mark.parametrize("in_onnx", [False, True])
@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        ({"centred": False}, "norm-form", "RMS"),
        ({"correction": 1}, "norm-form", "n - 1"),
        ({"outside": True}, "norm-form", "outside"),
        ({"one_plus": 1}, "norm-form", "1 + weight"),
        ({"epsilon": 1e-5}, "norm-epsilon", "0.01"),
    ],
)
def test_norm_forms(fault, kind, words, in_onnx):
    parts = {"stem": nn.Linear(6, 8), "norm": nn.LayerNorm(8, 1e-2), "head": nn.Linear(8, 3)}
    source, x = Net(lambda net, x: net.head(net.norm(net.stem(x))), **parts), normal(2, 5, 6)
    nn.init.uniform_(source.norm.weight, 0.5, 1.5)
    nn.init.normal_(source.norm.bias)
    target = twin(source, normalised(**fault))
    check(porter.compare(source, exported(target, x) if in_onnx else target, x), kind, words)


def test_groups_of_a_norm():
    source = nn.Sequential(nn.Conv2d(3, 8, 1), nn.GroupNorm(4, 8), nn.Conv2d(8, 2, 1))
    target = copy.deepcopy(source)
    target[1].num_groups = 2
    check(porter.compare(source, target, normal(2, 3, 5, 5)), "norm-form", "4 groups", "1")


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"dilation": 3, "padding": 3}, "dilation", "3×3"),
        ({"padding": 1, "padding_mode": "reflect"}, "padding", "refl"),
    ],
)
def test_a_convolution_is_given_only_what_differs(options, kind, words):
    source, target = nn.Sequential(nn.Conv2d(3, 4, 3, 2, **options)), nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1))
    target.load_state_dict(source.state_dict())
    report = porter.compare(source, target, normal(2, 3, 12, 12))
    check(report, kind, words, "0")
    assert "stride" not in report.cause.message and "TensorFlow" not in report.cause.message


OPERATIONS = [
    (lambda a, b: a + b, "mul(0.2) at test_causes.py"),
    (lambda a, b: a + 0.1 * b, "0.1"),
    (lambda a, b: a - 0.2 * b, "ub"),
    (lambda a, b: a + 0.2 * b.clamp(max=0.5), "cl"),
    (lambda a, b: b + 0.2 * a, "passes"),
]


@pytest.mark.parametrize("in_onnx", [False, True])
@pytest.mark.parametrize(("join", "words"), OPERATIONS)
def test_single_operations(join, words, in_onnx):
    def run(join):
        return lambda net, x: net.head(join(net.left(x), net.right(x)))

    parts = {"left": nn.Linear(4, 6), "right": nn.Linear(4, 6), "head": nn.Linear(6, 2)}
    source, x = Net(run(lambda a, b: a + 0.2 * b), **parts), normal(5, 4)
    target = twin(source, run(join))
    report = porter.compare(source, exported(target, x) if in_onnx else target, x)
    report = replace(report, cause=replace(report.cause, message=report.cause.message.lower()))
    check(report, "operation", words, None if in_onnx else "head")


def test_an_operation_in_a_tensorflow_graph():
    source = Net(lambda net, x: (net.layer(x) * 0.5).tanh(), layer=nn.Linear(4, 3))
    module = tf.Module()
    module.kernel, module.bias = (tf.Variable(weight.detach().numpy().T) for weight in source.layer.parameters())

    def serve(x):
        return tf.tanh(tf.multiply(x @ module.kernel + module.bias, 0.25, name="scaled"))

    module.serve = tf.function(serve, input_signature=[tf.TensorSpec((None, 4))])
    tf.saved_model.save(module, "saved", signatures=module.serve)
    report = porter.compare(source, "saved", normal(5, 4))
    check(report, "operation", "0.25")
    assert report.first_divergence.endswith("scaled")


def test_maps_joined_in_another_order():
    def run(order):
        return lambda net, x: net.head(torch.cat([net.left(x), net.right(x)][::order], 1))

    source = Net(run(1), left=nn.Linear(4, 3), right=nn.Linear(4, 3), head=nn.Linear(6, 2))
    check(porter.compare(source, twin(source, run(-1)), normal(5, 4)), "operation", "another order", "head")


def test_an_adapter_merged_with_another_scale():
    parts = {"base": nn.Linear(6, 8), "down": nn.Linear(6, 2, False), "up": nn.Linear(2, 8, False)}
    source = Net(lambda net, x: net.head(net.base(x) + 4 * net.up(net.down(x))), **parts, head=nn.Linear(8, 2))
    target = twin(source, lambda net, x: net.head(net.base(x)))
    target.base.weight.data += source.up.weight @ source.down.weight
    check(porter.compare(source, target, normal(5, 6)), "weights-differ", "times 4", "base")


def test_a_slight_fault_is_placed_where_it_arises():
    source = nn.Sequential(nn.Linear(6, 16), nn.LayerNorm(16, 1e-5), nn.Linear(16, 4))
    target = copy.deepcopy(source)
    target[1].eps = 4e-5
    check(porter.compare(source, target, normal(8, 6)), "norm-epsilon", "1e-05", "1")


def test_a_cut_vocabulary():
    source = Net(lambda net, x: net.head(x), head=nn.Linear(4, 9))
    target = twin(source, lambda net, x: net.head(x)[:, :7])
    check(porter.compare(source, target, normal(5, 4)), "output-structure", "first 7")


def test_a_bug_in_the_diagnosis_is_reported_beside_the_verdict(monkeypatch):
    monkeypatch.setattr("porter.diagnosis.search.explain", lambda *_, **__: 1 / 0)
    report = porter.compare(nn.Linear(4, 3), nn.Linear(4, 3), normal(5, 4))
    assert report.passed is False and any("ZeroDivisionError" in note for note in report.notes)


def test_a_fault_behind_projections_that_only_one_side_fuses():
    def separately(net, x):
        net.qkv = lambda x: torch.cat([net.q(x), net.k(x), net.v(x)], -1)
        return attend()(net, x)

    parts = {"q": nn.Linear(32, 32), "k": nn.Linear(32, 16), "v": nn.Linear(32, 16)}
    source = Net(separately, out=nn.Linear(32, 32), **parts)
    target = Net(attend(tile=True), qkv=nn.Linear(32, 64), out=copy.deepcopy(source.out))
    for role in ("weight", "bias"):
        getattr(target.qkv, role).data = torch.cat([getattr(part, role) for part in parts.values()]).detach()
    check(porter.compare(source, target, 2 * normal(2, 7, 32)), "attention", "tiles", "out")


def test_sinusoids_in_other_channels():
    def run(axis):
        angles = torch.arange(5)[:, None] * 100 ** (-torch.arange(4) / 4)
        return lambda net, x: net.head(x + torch.stack([angles.sin(), angles.cos()], axis).flatten(1))

    source = Net(run(1), head=nn.Linear(8, 3))
    check(porter.compare(source, twin(source, run(2)), normal(2, 5, 8)), "positions", "other channels", "head")


def test_a_wide_tolerance_does_not_make_other_values_a_reordering():
    x, noise = np.random.default_rng(0).normal(size=(2, 8, 500))
    other = porter.compare(lambda x: x, lambda x: 0.8 * x + 0.6 * noise[: len(x)], x, tolerance=0.3)
    turned = porter.compare(lambda x: x, lambda x: x[:, ::-1], x, tolerance=0.3)
    assert "order" not in other.cause.message and "another order" in turned.cause.message


def test_the_epsilon_of_a_norm_that_otherwise_changes_nothing():
    source = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 3)).eval()
    target = copy.deepcopy(source)
    target[1].eps = 1e-3
    check(porter.compare(source, target, normal(2, 3, 8, 8)), "norm-epsilon", "eps=0.001", "1")
