"""Weights that stay in their file, and tensor-parallel shards."""

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import same_bits
from porter.declare.probes import Tap
from porter.formats import ranks
from porter.formats.checkpoint import Checkpoint, Tensor
from porter.frameworks.torch.streaming import StreamedRunner
from porter.running.streams import Streams

OUTPUT = [Tap("output", "", output=0)]


def streams_of(model):
    return Streams({name: Tensor.of(values.numpy()) for name, values in model.state_dict().items()}, "the model")


def chain():
    return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4), torch.nn.Linear(4, 2))


def test_only_the_running_module_holds_weights():
    whole, held = chain(), []
    runner, inputs = StreamedRunner(chain, streams_of(whole)), np.float32(np.arange(8).reshape(2, 4))

    def look(*_):
        held.append([name for name, values in runner._model.named_parameters() if not values.isnan().any()])

    runner._model[2].register_forward_pre_hook(look)
    assert np.array_equal(runner.tap(inputs, OUTPUT)["output"], whole(torch.tensor(inputs)).detach())
    look()
    assert held == [["2.weight", "2.bias"], []] and runner.unexercised() == []


def test_a_weight_used_from_outside_its_module_gives_nan():
    class Borrower(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = torch.nn.Linear(4, 4)

        def forward(self, values):
            return values @ self.inner.weight

    runner = StreamedRunner(Borrower, streams_of(Borrower()))
    assert np.isnan(runner.tap(np.ones((1, 4), np.float32), OUTPUT)["output"]).all()
    assert runner.unexercised() == ["inner.bias", "inner.weight"]


@pytest.mark.parametrize("other", [lambda: chain()[:2], lambda: chain().append(torch.nn.Linear(2, 2))])
def test_weights_that_do_not_fit_are_refused(other):
    with pytest.raises(KeyError, match="differ in"):
        StreamedRunner(other, streams_of(chain()))


def test_a_nudge_moves_the_last_place_for_the_time_being():
    values = np.random.default_rng(0).normal(size=300_000).astype(ml_dtypes.bfloat16)
    streams, wide = Streams({"w": Tensor.of(values)}, "the model"), values.astype(np.float32)
    with streams.nudged(1):
        steps = streams["w"].view(np.int32) - wide.view(np.int32)
    assert np.abs(steps).max() <= 2 and 0.4 < (steps > 0).mean() < 0.6
    assert np.array_equal(streams["w"], wide)


@given(st.integers(1, 4), st.integers(0, 1), st.integers(1, 5), st.integers(1, 5))
def test_splitting_and_joining_are_inverses(count, axis, rows, columns):
    weight = np.arange(rows * columns * count**2, dtype=np.float16).reshape(rows * count, -1)
    whole = Checkpoint({"weight": Tensor.of(weight), "norm": Tensor.of(weight[0])})
    joined = ranks.joined(list(ranks.split(whole, {"weight": axis}, count)), {"weight": axis})
    same_bits(whole, joined)
    assert joined.tensors["weight"].sha256() == whole.tensors["weight"].sha256()
