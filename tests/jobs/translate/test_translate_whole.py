"""A translation is of all that the file holds, as the library that wrote it ran it."""

import json
import re
import shlex
import zipfile
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch

import porter
from helpers import NEEDS_NEW_KERAS, run
from porter.frameworks.keras.lowering import stock_layers
from porter.jobs.translate.identifiers import MODULE_ATTRIBUTES
from porter.network.operators.layers import Window
from porter.support.modules import execute
from translation_kit import Translated, assert_close, chain, check, normal


def stamped(model, version, backend="tensorflow"):
    model.save("model.h5")
    with h5py.File("model.h5", "r+") as file:
        for group in (file, file["model_weights"]):
            group.attrs["keras_version"], group.attrs["backend"] = version, backend
    return "model.h5"


def frozen(function, *shapes, dtype=tf.float32):
    with tf.Graph().as_default() as graph:
        tf.identity(function(*(tf.compat.v1.placeholder(dtype, shape) for shape in shapes)), "y")
    Path("model.pb").write_bytes(graph.as_graph_def().SerializeToString())
    return "model.pb"


@pytest.mark.parametrize(
    ("version", "is_from_corner"), [("2.2.4", True), ("2.3.1", True), ("2.2.4-tf", False), ("2.4.0", False)]
)
def test_bilinear_upsampling_is_that_of_the_keras_that_wrote_the_file(version, is_from_corner):
    model = chain(
        tf_keras,
        (None, None, 3),
        tf_keras.layers.Conv2D(2, 1),
        tf_keras.layers.UpSampling2D((2, 3), interpolation="bilinear"),
    )
    resize, x = tf.compat.v1.image.resize_bilinear if is_from_corner else tf.image.resize, normal(2, 5, 4, 3)

    def original(x):
        return resize(model.layers[1](x), (2 * x.shape[1], 3 * x.shape[2])).numpy()

    assert_close(Translated(stamped(model, version), keep_layout=True)(x), original(x))
    assert porter.compare("model.h5", original, x).passed


def test_upsampling_that_could_be_either_is_asked_for():
    stamped(chain(tf_keras, (4, 4, 3), tf_keras.layers.UpSampling2D(interpolation="bilinear", name="up")), "2.2.4-tf")
    with pytest.raises(porter.PorterError, match=r"--layer up=mine\.py:up"):
        porter.translate("model.h5", "net.pt")


def test_theano_flipped_no_locally_connected_layer():
    model = chain(tf_keras, (6, 4), tf_keras.layers.LocallyConnected1D(2, 3))
    check(model, source=stamped(model, "2.2.4", "theano"))


@NEEDS_NEW_KERAS
def test_a_setting_that_no_translator_reads_is_not_passed_over(monkeypatch):
    x = keras.Input((5, 8))
    check(keras.Model(x, keras.layers.MultiHeadAttention(2, 4, use_gate=True)(x, x)))
    with pytest.raises(porter.PorterError, match="Cast: it has no translator that reads its Truncate"):
        porter.translate(frozen(lambda x: tf.raw_ops.Cast(x=x, DstT=tf.bfloat16, Truncate=True), (2, 3)), "other.pt")
    # As if strides were new in Keras: the layer is then read as the operations that it runs.
    monkeypatch.setattr(stock_layers, "_window", lambda _call, size: Window.of(size))
    assert "stride=2" in check(chain(keras, (7, 7, 2), keras.layers.Conv2D(2, 3, strides=2))).text


def test_float64_layers_and_inputs_keep_their_precision():
    model = chain(keras, (3,), keras.layers.Dense(2, dtype="float64"), dtype="float64")
    translated, x = Translated(model), 1.7e9 + normal(4, 3).astype("f8")
    np.testing.assert_allclose(translated(x)[0], x @ model.weights[0].numpy() + model.weights[1].numpy(), rtol=1e-12)
    assert translated(normal(4, 3))[0].dtype == np.float64


def test_an_optional_input_and_a_second_signature_are_named_with_flags_that_work():
    def masked(x):
        return x * tf.compat.v1.placeholder_with_default(tf.ones_like(x), (None, 4), "mask")

    (said,) = Translated(frozen(masked, (None, 4))).result.report.assumptions
    x, mask = normal(2, 4), normal(2, 4, seed=1)
    assert_close(Translated("model.pb", start=shlex.split(said)[-1:])(mask, x), x * mask)

    module, spec = tf.Module(), [tf.TensorSpec((None, 4))]
    module.first, module.second = tf.Variable(normal(4, 4)), tf.Variable(normal(4, 4, seed=1))
    encode = tf.function(lambda x: x @ module.first, input_signature=spec, autograph=False)
    decode = tf.function(lambda x: x @ module.second, input_signature=spec, autograph=False)
    tf.saved_model.save(module, "saved", {"serving_default": encode, "serve": encode, "decode": decode})
    (said,) = Translated("saved").result.report.assumptions
    assert "not decode" in said
    assert_close(Translated("saved", end=re.findall(r"--end (\S+)", said))(x), x @ module.second)


def test_a_new_class_holds_its_constants():
    short, long = normal(6), normal(5, 6)
    translated = Translated(
        frozen(lambda x: tf.gather(x * short + long, [4, 0, 1], axis=1) + tf.range(6.0), (None, 5, 6))
    )
    x = torch.tensor(normal(2, 5, 6))
    fresh = type(translated.model)()
    assert len(list(fresh.buffers())) >= 3
    fresh.load_state_dict(dict(translated.model.named_parameters()), strict=False)
    assert torch.equal(fresh(x), translated.model(x))


def test_no_layer_takes_the_name_of_a_modules_attribute():
    # transformers adds `smart_apply` to every module when it builds a model.
    assert {name for name in dir(torch.nn.Module()) if not name.startswith("_")} <= MODULE_ATTRIBUTES | {"smart_apply"}


def dense(library, depth):
    return library.Sequential([library.Input((4,)), *(library.layers.Dense(4) for _ in range(depth))])


@pytest.mark.parametrize(("library", "weights"), [(keras, "w.weights.h5"), (tf_keras, "w.ckpt"), (tf_keras, "w.h5")])
def test_weights_of_another_depth_are_refused_but_an_optimisers_are_not(library, weights):
    Path("model.json").write_text(dense(library, 2).to_json())
    for depth in (1, 3):
        dense(library, depth).save_weights(weights)
        with pytest.raises(porter.PorterError, match=r"(?s)w\..*Name the (weights|architecture)"):
            porter.translate("model.json", "net.pt", weights=weights)
    trained = dense(library, 2)
    trained.compile("adam", "mse", metrics=[library.metrics.AUC(from_logits=True)])
    trained.train_on_batch(normal(8, 4), np.float32(normal(8, 4) > 0))
    trained.save_weights(weights)
    check(trained, source="model.json", weights=weights)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"units": 4', '"units": 4000000000', "values are stored"),
        ("[null, 5, 4]", "[null, 4000000000, 4]", "makes up inputs"),
    ],
)
def test_absurd_sizes_are_not_allocated(old, new, words):
    keras.Sequential([keras.Input((5, 4)), keras.layers.Dense(4)]).save("small.keras")
    with zipfile.ZipFile("small.keras") as small, zipfile.ZipFile("large.keras", "w") as large:
        for name in small.namelist():
            large.writestr(name, small.read(name).replace(old.encode(), new.encode()))
        assert old in json.dumps(json.loads(small.read("config.json")))
    with pytest.raises(porter.PorterError, match=words):
        porter.translate("large.keras", "net.pt")


def test_the_suggested_command_keeps_every_flag_and_names_the_class():
    Path("mine.py").write_text(
        "import keras\n\nclass TimesTwo(keras.layers.Layer):\n    def call(self, x):\n        return 2 * x\n"
    )
    custom = execute(Path("mine.py")).TimesTwo

    chain(keras, (3,), custom(), keras.layers.Dense(2)).save("my model.keras")
    refusal = run("translate", "my model.keras", "-o", "net.pt", "--no-verify", status=2).err
    words = shlex.split(refusal.splitlines()[-1])
    assert "--no-verify" in words
    run(*words[1:])
