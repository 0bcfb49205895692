"""MLX's own layers are judged against torch's."""

import mlx.core as mx
import mlx.nn
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import porter

ROWS = np.random.default_rng(0).normal(size=(3, 6, 8)).astype(np.float32)


class TorchBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return x + F.gelu(self.out(mixed))


class Block(mlx.nn.Module):
    def __init__(self, epsilon=1e-5, scale=0.5, mask="causal", activation=mlx.nn.gelu):
        super().__init__()
        self.norm, self.scale, self.mask, self.activation = mlx.nn.LayerNorm(8, epsilon), scale, mask, activation
        self.wq, self.wk, self.wv, self.wo = (mlx.nn.Linear(8, 8) for _ in range(4))

    def __call__(self, x):
        normed = self.norm(x)
        q, k, v = (mx.unflatten(layer(normed), -1, (2, 4)).swapaxes(1, 2) for layer in (self.wq, self.wk, self.wv))
        mixed = mx.fast.scaled_dot_product_attention(q, k, v, scale=self.scale, mask=self.mask)
        result = self.activation(self.wo(mixed.swapaxes(1, 2).flatten(2)))
        result += x
        return result


@pytest.fixture(scope="module")
def source():
    torch.manual_seed(0)
    return TorchBlock().eval()


@pytest.fixture(scope="module")
def matched(source):
    return porter.match(source, Block(), ROWS)


def test_a_fused_projection_is_cut(source, matched):
    assert matched.passed, matched.report
    assert np.allclose(matched.model(mx.array(ROWS * 2)), source(torch.tensor(ROWS * 2)).detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ({"epsilon": 1e-2}, "norm-epsilon"),
        ({"scale": 1.0}, "attention"),
        ({"mask": None}, "attention"),
        ({"activation": mlx.nn.silu}, "activation"),
    ],
)
def test_a_fault_is_named(source, matched, fault, kind):
    report = porter.compare(source, Block(**fault).update(matched.model.parameters()), ROWS)
    assert (report.passed, report.cause.kind) == (False, kind), report


@pytest.mark.parametrize("epsilon", [1e-5, 1e-2])
def test_rounding_is_told_from_a_fault(source, matched, epsilon):
    narrow = Block(epsilon).update(matched.model.parameters())
    narrow.set_dtype(mx.bfloat16)
    report = porter.compare(source, narrow, ROWS, precision="bfloat16")
    assert report.passed is (epsilon == 1e-5), report
    assert narrow.wq.weight.dtype == mx.bfloat16


def test_the_model_and_the_library_are_left_as_they_were():
    model = mlx.nn.Sequential(mlx.nn.Linear(8, 8), mlx.nn.BatchNorm(8), mlx.nn.Dropout())
    before = mx.add, mx.array.__add__, mlx.nn.Linear.__call__
    assert porter.compare(model, model, ROWS).passed
    assert model.training and not model.layers[1].running_mean.any()
    assert (mx.add, mx.array.__add__, mlx.nn.Linear.__call__) == before


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_recurrent_layer_is_matched(kind):
    class Theirs(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.head = getattr(nn, kind)(8, 5, batch_first=True), nn.Linear(5, 3)

        def forward(self, x):
            return self.head(self.cell(x)[0])

    class Ours(mlx.nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.head = getattr(mlx.nn, kind)(8, 5), mlx.nn.Linear(5, 3)

        def __call__(self, x):
            return self.head(self.cell(x)[0] if kind == "LSTM" else self.cell(x, mx.zeros((len(x), 5))))

    result = porter.match(Theirs(), Ours(), ROWS)
    assert result.passed, result.report


@pytest.mark.parametrize(("bits", "dtype"), [(8, mx.float32), (4, mx.bfloat16)])
def test_a_quantized_model_is_proven_up_to_its_rounding(bits, dtype):
    torch.manual_seed(0)
    source = nn.Sequential(
        nn.Embedding(40, 64), nn.LayerNorm(64), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8)
    ).eval()
    layers = mlx.nn.Embedding(40, 64), mlx.nn.LayerNorm(64), mlx.nn.Linear(64, 64), mlx.nn.ReLU(), mlx.nn.Linear(64, 8)
    ids = np.random.default_rng(0).integers(0, 40, (3, 6))
    target = porter.match(source, mlx.nn.Sequential(*layers), ids).model
    target.set_dtype(dtype)
    mlx.nn.quantize(target, 32, bits)
    report = porter.compare(source, target, ids, precision="quantized")
    assert report.passed and report.loss, str(report)
    assert "--precision quantized" in porter.compare(source, target, ids).cause.message
    target.layers[2].scales *= 1.5
    report = porter.compare(source, target, ids, precision="quantized")
    assert (report.passed, report.first_divergence) == (False, "layers.2")
    assert isinstance(target.layers[2], mlx.nn.QuantizedLinear)
