"""porter.match, with no plugin and no hints."""

import copy
import json
import runpy
from pathlib import Path

import keras
import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from keras import layers
from torch import nn

import porter
from faults import cnn, rnn, transformer
from faults.common import batch, randomised
from helpers import error, run, same_bits
from porter.declare.inputs import pixels as images
from porter.jobs.match.plugin import loops

nightly = pytest.mark.nightly


class Assorted(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Conv3d(2, 4, 2, groups=2), nn.PReLU(4), nn.ConvTranspose3d(4, 3, 2)
        self.d, self.e = nn.BatchNorm3d(3, eps=1e-3), nn.Conv1d(3, 5, 2)

    def forward(self, x):
        return self.e(self.d(self.c(self.b(self.a(x)))).flatten(2)).mean(2)


def assorted(seed):
    stack = [layers.Conv3D(4, 2, groups=2), layers.PReLU(shared_axes=[1, 2, 3]), layers.Conv3DTranspose(3, 2)]
    stack += [
        layers.BatchNormalization(scale=False),
        layers.Reshape((-1, 3)),
        layers.Conv1D(5, 2),
        layers.GlobalAveragePooling1D(),
    ]
    return randomised(keras.Sequential([keras.Input((3, 4, 5, 2)), *stack]), seed)


TOKENS = np.random.default_rng(0).integers(0, 20, (3, 7))
# (the Keras model by seed, the torch module, the input as Keras takes it)
SMALL = {
    "cnn with a flatten": (lambda seed: cnn.in_keras(seed)[0], cnn.Net, batch(0, 3, 18, 18, 3)),
    "a bias to fold": (
        lambda seed: cnn.in_keras(seed)[0],
        lambda: cnn.Net(stem=cnn.unbiased()),
        batch(0, 3, 18, 18, 3),
    ),
    "two-level bidirectional lstm": (
        lambda seed: rnn.in_keras(seed, "LSTM", 2, True),
        lambda: rnn.Net("LSTM", 2, True),
        TOKENS,
    ),
    "gru": (lambda seed: rnn.in_keras(seed, "GRU", 1, False), lambda: rnn.Net("GRU", 1, False), TOKENS),
    "transformer block": (transformer.in_keras, transformer.stock, batch(0, 2, 5, 16)),
    "fused qkv": (transformer.in_keras, transformer.Fused, batch(0, 2, 5, 16)),
    "3-d, grouped, transposed, prelu": (assorted, Assorted, batch(0, 2, 3, 4, 5, 2)),
}


def for_torch(inputs):
    return torch.tensor(np.moveaxis(inputs, -1, 1) if inputs.ndim > 3 else inputs)


@pytest.mark.quick
@pytest.mark.parametrize("name", SMALL)
def test_small_models_in_both_directions(name):
    in_keras, in_torch, inputs = SMALL[name]
    source, middle, back = in_keras(0), in_torch(), in_keras(1)
    there = porter.match(source, middle, inputs)
    assert there.passed and not there.ambiguous, there.report.cause
    assert middle.training
    assert porter.match(middle, back, for_torch(inputs)).passed
    other = inputs[::-1] if inputs.dtype.kind == "i" else inputs * 0.7
    assert error(source(other), middle.eval()(for_torch(other.copy())).detach()) < 1e-5
    assert error(source(other), back(other)) < 1e-5


class Twins(nn.Module):
    def __init__(self, names, join):
        super().__init__()
        self.branches, self.join = nn.ModuleDict({name: nn.Linear(4, 4) for name in names}), join

    def forward(self, x):
        return self.join(*(branch(x) for branch in self.branches.values()))


def test_activations_overrule_names_and_order():
    found = porter.match(Twins("ab", lambda a, b: a - b), Twins("ab", lambda a, b: b - a), np.eye(4))
    assert found.passed and found.key_map["branches.a.weight"] == "branches.b.weight"


def test_what_stays_ambiguous_is_listed_and_takes_a_hint():
    source, target = Twins("ab", lambda a, b: a * b.exp()), Twins("xy", torch.maximum)
    before = copy.deepcopy(target.state_dict())
    found = porter.match(source, target, np.eye(4))
    assert (found.passed, found.placed, found.key_map) == (False, False, {})
    assert found.ambiguous == [{"target": ["branches.x", "branches.y"], "source": ["branches.a", "branches.b"]}]
    same_bits(target.state_dict(), before)
    hinted = porter.match(source, target, np.eye(4), hints={"branches.x": "branches.b"})
    assert hinted.placed and not hinted.passed and hinted.key_map["branches.y.bias"] == "branches.a.bias"


def test_a_layer_with_no_counterpart_is_named():
    found = porter.match(nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 2)), nn.Sequential(nn.Linear(4, 2)), np.eye(4))
    assert not found.placed and "nothing in the source answers the target's 0" in found.report.cause.message


def from_loader(name, target):
    result = porter.port(name, from_="keras", to=target, out=f"{target}.safetensors", verify=False)
    steps = {step["target"]: step["source"] for step in result.to_json()["plan"] if step["action"] == "map"}
    return runpy.run_path(str(result.loader)), steps


@pytest.mark.parametrize(
    ("name", "size", "stock", "cause"),
    [
        pytest.param("resnet", 64, torchvision.models.resnet50, "stride", marks=nightly),
        pytest.param(
            "inception_v3",
            107,
            lambda: torchvision.models.inception_v3(init_weights=False),
            "pool-padding",
            marks=nightly,
        ),
    ],
)
def test_the_found_map_equals_the_plugins(name, size, stock, cause):
    (theirs, _), (ours, plugin_map) = from_loader(name, "keras"), from_loader(name, "torchvision")
    source, inputs = theirs["load"](), theirs["preprocess"](images.synthetic((size, size)))
    patched = ours["build"](ours["SETTINGS"])
    found = porter.match(source, patched, inputs)
    assert found.passed and found.key_map == plugin_map
    unpatched = porter.match(source, stock(), inputs)
    assert unpatched.key_map == plugin_map and unpatched.report.cause.kind == cause
    assert porter.match(patched, theirs["build"](theirs["SETTINGS"]), for_torch(inputs)).passed


@nightly
def test_densenet():
    source, target = (
        randomised(keras.applications.DenseNet121(weights=None, classifier_activation=None), 0),
        torchvision.models.densenet121(),
    )
    for layer in source.layers:
        if hasattr(layer, "gamma"):
            layer.moving_variance.assign(layer.moving_variance * 3)
    inputs = batch(0, 2, 224, 224, 3)
    found = porter.match(source, target, inputs)
    assert found.placed and len(found.key_map) == 606 and not found.ambiguous
    # Keras's epsilon is 1.001e-5, and torchvision's 1e-5.
    assert found.passed, found.report.cause
    assert porter.match(
        target, keras.applications.DenseNet121(weights=None, classifier_activation=None), for_torch(inputs)
    ).passed


MODELS = """
def original():
    import keras
    from keras import layers
    keras.utils.set_random_seed(0)
    stack = [keras.Input((6, 5, 3))]
    for _ in range(4):
        stack += [layers.Conv2D(3, 3, padding="same", bias_initializer="normal")]
        stack += [layers.BatchNormalization(), layers.ELU()]
    return keras.Sequential([*stack, layers.Flatten(), layers.Dense(2)])

def build():
    from torch import nn
    blocks = [
        nn.Sequential(nn.Conv2d(3, 3, 3, padding=1, bias=False), nn.BatchNorm2d(3, 1e-3), nn.ELU()) for _ in range(4)
    ]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(90, 2))
"""


def test_the_command_writes_weights_and_a_plugin_that_ports():
    Path("models.py").write_text(MODELS)
    np.save("x.npy", batch(0, 2, 6, 5, 3))
    result = run(
        "match",
        "models:original",
        "models.py:build",
        "--input",
        "x.npy",
        "-o",
        "net.pt",
        "--plugin",
        "porter-mine",
        "--json",
    ).json
    runpy.run_path("models.py")["build"]().load_state_dict(torch.load("net.pt"))
    assert json.loads(Path("net.pt.keymap.json").read_text())["key_map"] == result["key_map"]
    plugin = Path("porter-mine/porter_mine/__init__.py")
    assert "for i in range(3):" in plugin.read_text() and "fold_bias()" in plugin.read_text()
    back = run("port", "mine", "net.pt", "--plugin-file", plugin, "--json").json
    assert len(back["probes"]) == 6 and back["output"] == "mine.weights.h5"


TWO_INPUTS = """
def in_keras():
    import keras
    from keras import layers
    image, extra = keras.Input((4, 4, 3), name="image"), keras.Input((5,), name="extra")
    features = layers.BatchNormalization(scale=False)(layers.Conv2D(2, 3)(image))
    total = layers.GlobalAveragePooling2D()(features) + layers.Dense(2)(extra)
    return keras.Model([image, extra], total)

def in_torch():
    from torch import nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm, self.dense = nn.Conv2d(3, 2, 3), nn.BatchNorm2d(2, 1e-3), nn.Linear(5, 2)
            nn.init.uniform_(self.norm.weight, 1.5, 2)

        def forward(self, image, extra):
            return self.norm(self.conv(image)).mean((2, 3)) + self.dense(extra)

    return Net()
"""
IMAGE, EXTRA = batch(0, 2, 3, 4, 4), batch(1, 2, 5)
PLUGIN = Path("porter-two/porter_two/__init__.py")


def match_two_inputs(target, out, status=0):
    Path("two.py").write_text(TWO_INPUTS)
    options = ["--input", "x.npz", "-o", out, "--plugin", "porter-two"]
    return run("match", "two.py:in_torch", f"two.py:{target}", *options, status=status)


@pytest.mark.nightly
def test_a_plugin_for_inputs_by_name_folds_a_gamma():
    np.savez("x.npz", image=IMAGE, extra=EXTRA)
    match_two_inputs("in_keras", "net.weights.h5")
    assert "fold_gamma(bias=True)" in PLUGIN.read_text()
    torch.save(runpy.run_path("two.py")["in_torch"]().state_dict(), "net.pt")
    assert run("port", "two", "net.pt", "--plugin-file", PLUGIN, "--json").json["passed"]


def test_a_plugin_for_inputs_by_position():
    np.savez("x.npz", IMAGE, EXTRA)
    match_two_inputs("in_torch", "net.pt")
    assert '"input_1": ' in PLUGIN.read_text()
    assert run("port", "two", "net.pt", "--from", "original", "--plugin-file", PLUGIN, "--json").json["passed"]


def test_no_plugin_is_written_for_a_model_that_needs_names_it_was_not_given():
    np.savez("x.npz", IMAGE, EXTRA)
    assert "the target does not take input_0" in match_two_inputs("in_keras", "net.weights.h5", status=2).err
    assert not PLUGIN.exists()


@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 4), st.integers(0, 3)), max_size=30))
def test_folding_lines_into_loops_changes_nothing(rows):
    lines = [f'yield ("{word}.{first}", ({second},))' for word, first, second in sorted(rows)]
    scope = {}
    exec("\n    ".join(["def rows():", "yield from ()", *loops.folded(lines)]), scope)
    assert list(scope["rows"]()) == [(f"{word}.{first}", (second,)) for word, first, second in sorted(rows)]


def test_two_blocks_make_a_loop_only_if_their_numbers_count():
    counting = ['a("x.0", 8)', 'b("x.0", 4)', 'a("x.1", 8)', 'b("x.1", 4)']
    assert next(loops.folded(counting)) == "for i in range(2):"
    unrelated = ['a("x.0", 8)', 'b("x.0", 4)', 'a("x.3", 24)', 'b("x.3", 96)']
    assert list(loops.folded(unrelated)) == unrelated
