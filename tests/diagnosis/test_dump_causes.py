"""The cause of a wrong dump is the convention with which the source reproduces it."""

import copy

import keras
import numpy as np
import pytest
import torch
from torch import nn

import porter
from runtimes import (
    Case,
    Logits,
    dump,
    fails,
    gpt2,
    hooked,
    images,
    llama,
    photos,
    resnet,
    save,
    seeded,
    seeded_keras,
    tiny_gpt2,
    tiny_llama,
    tiny_resnet,
    tokens,
    weights_of,
    with_strays,
)

SOURCES = {llama: (tiny_llama, tokens), gpt2: (tiny_gpt2, tokens), resnet: (tiny_resnet, images)}


@pytest.mark.parametrize(
    ("network", "at", "fault", "kind", "words"),
    [
        (llama, "q_turned-0", {"pairs": True}, "positions", "rotates interleaved pairs"),
        (llama, "block-0", {"base": 37000, "blocks_only": True}, "positions", "base of 37000"),
        (llama, "block-0", {"tiled_groups": True, "blocks_only": True}, "attention", "tiles the grouped heads"),
        (llama, "block-0", {"window": 5, "blocks_only": True}, "attention", "a window of 5"),
        (gpt2, "block1", {"unscaled_layer": 1, "blocks_only": True}, "attention", "scales them by 1."),
        (gpt2, "bent0", {"tanh": False}, "activation", "applies exact (erf) GELU"),
        (resnet, "block1", {"strided_padding": (0, 1), "blocks_only": True}, "padding", "one less at the start"),
        (resnet, "stem", {"epsilon": 3e-3}, "norm-epsilon", "has 0.003"),
    ],
)
def test_a_runtime_in_numpy(network, at, fault, kind, words):
    build, inputs = SOURCES[network]
    report = fails(dump(build(), network, inputs(), "dump", wrong_at=at, **fault), {at}, {kind})
    assert words in report.cause.message


def test_among_strays_with_reversed_axes():
    case = dump(tiny_llama(), llama, tokens(1), "dump.npz", with_strays, wrong_at="q_turned-0", pairs=True)
    fails(case, {"q_turned-0"}, {"positions"})


def test_an_array_that_resembles_nothing_is_named_once_it_is_reproduced():
    source, name = tiny_gpt2(), "transformer.h.1.attn.c_proj.weight"
    case = dump(
        source, gpt2, tokens(), "dump.npz", wrong_at="att_projected1", weights={name: weights_of(source)[name].T}
    )
    assert name in fails(case, {"att_projected1"}, {"weights-permuted"}).cause.message


@pytest.mark.parametrize("blocks_only", [False, True])
def test_exchanged_projections(blocks_only):
    source, (gate, up) = tiny_llama(), (f"model.layers.1.mlp.{name}_proj.weight" for name in ("gate", "up"))
    weights, at = {gate: weights_of(source)[up], up: weights_of(source)[gate]}, "block-1" if blocks_only else "gated-1"
    fails(
        dump(source, llama, tokens(), "dump", wrong_at=at, weights=weights, blocks_only=blocks_only),
        {at},
        {"weights-swapped"},
    )


def test_a_fault_that_no_convention_explains_is_unknown_and_says_what_to_dump():
    source, name = tiny_llama(), "model.layers.1.mlp.up_proj.weight"
    other = weights_of(source)[name] + np.random.default_rng(0).normal(0, 0.02, (64, 32)).astype("f4")
    case = dump(source, llama, tokens(), "coarse", wrong_at="block-1", weights={name: other}, blocks_only=True)
    message = fails(case, {"block-1"}, {"unknown"}).cause.message
    assert "block-0" in message and "Next, dump the outputs of model.layers.1." in message


class Scaled(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.change = change

    def forward(self, x):
        return self.change(x)


def cnn():
    layers = [nn.Conv2d(3, 8, 3, padding=1), nn.AvgPool2d(3, 2, 1), nn.Upsample(scale_factor=2, mode="bilinear")]
    return seeded(nn.Sequential(nn.Identity(), *layers, nn.Tanh(), nn.Flatten(), nn.Linear(8 * 64, 10)))


def without_bias():
    layer = copy.deepcopy(cnn()[1])
    layer.bias = None
    return layer


def rounded():
    return cnn()[1].half().float()


@pytest.mark.parametrize("through_onnx", [False, True])
@pytest.mark.parametrize(
    ("place", "layer", "at", "kind"),
    [
        (0, lambda: Scaled(lambda x: x.flip(1)), "at 1", "input-convention"),
        (1, without_bias, "at 1", "weights-differ"),
        (1, rounded, "at 1", "precision"),
        (2, lambda: nn.AvgPool2d(3, 2, 1, count_include_pad=False), "at 2", "pool-padding"),
        (3, lambda: nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True), "at 3", "resize"),
        (4, nn.Identity, "output", "activation"),
        (5, lambda: Scaled(lambda x: x.permute(0, 2, 3, 1).flatten(1)), "output", "operation"),
    ],
)
def test_a_cnn(place, layer, at, kind, through_onnx):
    source, target, batch = cnn(), cnn(), images(size=8)
    target[place] = layer()
    arrays = {
        name: values for name, values in hooked(target, batch).items() if name not in ("at 0", "at 4", "at 5", "at 6")
    }
    if through_onnx:
        torch.onnx.export(source, (torch.as_tensor(batch),), "source.onnx", dynamo=False)
    fails(Case("source.onnx" if through_onnx else source, save(arrays, "dump.npz"), batch, 0), {at}, {kind})


def test_another_slope_and_another_temperature():
    def built(slope=0.1, temperature=0.7):
        return seeded(
            nn.Sequential(nn.Linear(8, 32), nn.LeakyReLU(slope), nn.Linear(32, 16), Scaled(lambda x: x / temperature))
        )

    rows = np.random.default_rng(0).normal(size=(4, 8)).astype("f4")
    for port, at, words in (
        (built(slope=0.3), "at 1", "leaky relu (0.3)"),
        (built(temperature=0.9), "output", "0.9 in place"),
    ):
        arrays = {name: values for name, values in hooked(port, rows).items() if name != "at 3"}
        assert words in fails(Case(built(), save(arrays, "dump.npz"), rows, 0), {at}).cause.message


def test_an_onnx_decoder_as_the_source():
    source = tiny_llama()
    case = dump(source, llama, tokens(), "dump.npz", wrong_at="q_turned-0", base=5e5)
    case.source = "source.onnx"
    torch.onnx.export(Logits(source).eval(), (torch.as_tensor(tokens()),), case.source, dynamo=True, verbose=False)
    fails(case, {"q_turned-0"}, {"positions"})


def test_a_keras_batch_norm_with_torchs_epsilon():
    def built(epsilon):
        layers = [keras.layers.Conv2D(8, 3), keras.layers.BatchNormalization(epsilon=epsilon), keras.layers.ReLU()]
        model = seeded_keras(*layers, keras.layers.GlobalAveragePooling2D())
        model.layers[1].moving_variance.assign(np.linspace(0.05, 0.5, 8))
        return model

    port, batch = built(1e-5), photos()
    arrays = {
        "unit": np.asarray(keras.Model(port.inputs[0], port.layers[2].output)(batch)),
        "output": np.asarray(port(batch)),
    }
    report = fails(Case(built(1e-3), save(arrays, "dump.npz"), batch, 0), {"unit"}, {"norm-epsilon"})
    assert "Set it to 0.001" in report.cause.message


def test_exchanged_queries_and_keys_between_two_models():
    source, target = tiny_gpt2(), tiny_gpt2()
    for tensor in target.transformer.h[1].attn.c_attn.parameters():
        tensor.data = torch.cat([tensor.data[..., 32:64], tensor.data[..., :32], tensor.data[..., 64:]], -1)
    assert Case(source, target, tokens(), 0).compare().cause.kind in ("weights-swapped", "weights-permuted")


@pytest.mark.parametrize(
    ("ddof", "axis", "at", "words"), [(1, -1, "normed", "the unbiased variance"), (0, 1, "shares", "over axis 1")]
)
def test_another_variance_or_another_axis_of_a_softmax(ddof, axis, at, words):
    torch.manual_seed(0)
    model = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 7), nn.Softmax(-1), nn.Linear(7, 3)).eval()
    nn.init.normal_(model[0].bias)
    x, weights = torch.randn(2, 7, 16).numpy(), {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    normed = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True, ddof=ddof) + 1e-5) + weights["0.bias"]
    scores = normed @ weights["1.weight"].T + weights["1.bias"]
    shares = np.exp(scores) / np.exp(scores).sum(axis, keepdims=True)
    output = shares @ weights["3.weight"].T + weights["3.bias"]
    np.savez("dump.npz", normed=normed, scores=scores, shares=shares, output=output)
    report = porter.compare(model, "dump.npz", x)
    assert report.first_divergence == at and words in report.cause.message
