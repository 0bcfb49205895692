"""load_into takes what the model's own library takes, says so, and takes nothing more."""

import re
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import porter
from helpers import same_bits

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")


def loaded(model, state):
    torch.save(state, "old.pt")
    return str(porter.load_into(model, "old.pt"))


def normed(norm):
    return nn.Sequential(norm(nn.Conv1d(3, 3, 3, bias=False))).eval()


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("name", ["weight_norm", "spectral_norm"])
def test_either_spelling_of_a_norm_loads_into_the_other(name, order):
    source, target = [normed(getattr(home, name)) for home in (nn.utils, parametrizations)][::order]
    state = {f"net.{key}": value for key, value in source.state_dict().items()}
    assert name.replace("_", " ") in loaded(target, state)
    batch = torch.randn(2, 3, 5)
    torch.testing.assert_close(target(batch), source(batch))


def test_a_gain_along_another_axis_or_in_both_spellings_is_refused():
    target = normed(parametrizations.weight_norm)
    with pytest.raises(porter.PorterError, match=r"weight_g is \(1, 3, 1\)"):
        loaded(target, normed(partial(nn.utils.weight_norm, dim=1)).state_dict())
    with pytest.raises(porter.PorterError, match=r"unused   0\.weight_g"):
        loaded(target, target.state_dict() | normed(nn.utils.weight_norm).state_dict())


def test_dotted_layers_and_gamma_and_beta():
    source, target = (nn.ModuleDict({"conv1": nn.Linear(2, 2), "last": nn.LayerNorm(2)}) for _ in range(2))
    nn.init.normal_(source.last.weight)
    names = ["conv.1.weight", "conv.1.bias", "last.gamma", "last.beta"]
    said = loaded(target, dict(zip(names, source.state_dict().values(), strict=True)))
    same_bits(target.state_dict(), source.state_dict())
    assert "conv.1.weight -> conv1.weight" in said and "last.gamma -> last.weight" in said


class Headed(nn.Module):
    _keys_to_ignore_on_load_unexpected = ("attn.bias",)

    def __init__(self):
        super().__init__()
        self.body = nn.ModuleDict({"words": nn.Embedding(3, 2), "attn": nn.ModuleDict({"c_attn": nn.Linear(2, 2)})})
        self.body.register_buffer("inv_freq", torch.tensor([1, 0.1]), persistent=False)
        self.head = nn.Linear(2, 3, bias=False)
        self.head.weight = self.body.words.weight


def test_old_buffers_are_ignored_and_reported():
    source, target = Headed(), Headed()
    old = {"inv_freq": source.body.inv_freq.half(), "attn.rotary.inv_freq": torch.ones(2)}
    old |= {"attn.bias": torch.ones(3, 3).tril(), "attn.masked_bias": torch.tensor(-1e4)}
    said = loaded(target, source.body.state_dict() | old)
    same_bits(target.state_dict(), source.state_dict())
    assert all(f"ignored ({name})" in said for name in old) and "other values" not in said
    with pytest.warns(UserWarning, match=r"other values for body\.inv_freq"):
        loaded(target, source.body.state_dict() | {"inv_freq": torch.tensor([1, 0.5])})


@pytest.mark.parametrize("stray", ["body.more.c_attn.bias", "body.position_ids", "body.attn.c_attn.gamma"])
def test_a_stray_tensor_is_still_an_error(stray):
    with pytest.raises(porter.PorterError, match=re.escape(f"unused   {stray}")):
        loaded(Headed(), Headed().state_dict() | {stray: torch.ones(2)})


def chain(names):
    import keras

    return keras.Sequential([keras.Input((2,)), *(keras.layers.Dense(2, name=name) for name in names)])


@pytest.mark.parametrize("file", ["m.keras", "m.weights.h5", "m.h5"])
def test_keras_layers_are_renumbered_at_every_depth(file):
    import keras

    def build():
        recurrent = keras.layers.Bidirectional(keras.layers.LSTM(1))
        return keras.Sequential(
            [keras.Input((3, 2)), recurrent, chain([None] * 2), chain([None]), keras.layers.Dense(2)]
        )

    source, target = build(), build()
    (source.save_weights if "weights" in file else source.save)(file)
    assert "renumbered" in str(porter.load_into(target, file))
    np.testing.assert_equal(target.get_weights(), source.get_weights())


def test_keras_numbers_that_overlap_and_those_that_do_not_tell():
    source, target = chain(["dense_9", "dense_10"]), chain(["dense_10", "dense_11"])
    source.save("m.keras")
    porter.load_into(target, "m.keras")
    np.testing.assert_equal(target.get_weights(), source.get_weights())
    for names, words in [
        (["dense_3", "dense_2"], "another order"),
        (["dense", "dense_1", "dense_2"], "missing"),
        (["a_1", "a_2"], "missing"),
    ]:
        with pytest.raises(porter.PorterError, match=words):
            porter.load_into(chain(names), "m.keras")
