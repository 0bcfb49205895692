"""Saved Keras models of every age, and what stops them."""

import json
import shlex
import zipfile
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import porter
from translation_kit import Translated, assert_close, chain, check, first, normal, shaken

LIBRARIES = pytest.mark.parametrize("k", [tf_keras, keras], ids=["keras2", "keras3"])


def small(k, *middle):
    return chain(
        k, (6, 5, 2), k.layers.Conv2D(3, 3, name="conv"), *middle, k.layers.Flatten(), k.layers.Dense(2, name="head")
    )


def edited(path, old, new):
    """The file, with some text of its config replaced."""
    if path.endswith(".h5"):
        with h5py.File(path, "r+") as file:
            assert old in file.attrs["model_config"]
            file.attrs["model_config"] = file.attrs["model_config"].replace(old, new)
        return path
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    assert old.encode() in members["config.json"]
    members["config.json"] = members["config.json"].replace(old.encode(), new.encode())
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


@LIBRARIES
@pytest.mark.parametrize("name", ["m.h5", "m.keras"])
def test_what_only_training_needs_does_not_stop_a_file_and_is_listed(k, name):
    model = small(k, k.layers.Dense(3, name="wide", kernel_regularizer="l2", kernel_constraint="non_neg"))
    model.compile("sgd", lambda a, b: a - b)
    model.save(name)
    for old in ("GlorotUniform", "L2"):
        edited(name, f'"{old}"', '"LongGone"')
    result = check(model, source=name).result
    assert result.adaptations == ["regularisers (wide)", "constraints (wide)"]
    assert result.report.oracle == "the source's own model"


@LIBRARIES
def test_an_architecture_with_its_weights(k):
    model = small(k)
    Path("m.json").write_text(model.to_json())
    model.save_weights("m.weights.h5")
    check(model, source="m.json", weights="m.weights.h5")


def test_mixed_precision_becomes_float32():
    model = chain(keras, (4,), keras.layers.Dense(3, dtype="mixed_float16"))
    model.save("m.keras")
    kernel, bias = model.get_weights()
    assert_close(Translated("m.keras")(normal(2, 4)), normal(2, 4) @ kernel + bias)


def halved(x, by=2):
    return x / by


def gentle(x):
    return tf.nn.softplus(x) - 1


def gain_layer(k):
    class Gain(k.layers.Layer):
        def build(self, shape):
            self.gain = self.add_weight(name="gain", shape=shape[-1:])

        def call(self, x):
            return x * self.gain

    return Gain


@pytest.mark.parametrize(
    ("k", "name"), [(tf_keras, "m.h5"), (tf_keras, "m.keras"), (keras, "m.keras"), (keras, "m.h5")]
)
def test_all_that_needs_the_users_code_is_named_at_once_and_then_taken(k, name):
    gain, n = gain_layer(k), k.layers
    lambdas = [n.Lambda(lambda x: (Path("ran").touch(), x / 2)[1], name="half", output_shape=(4, 3, 3))]
    lambdas += [n.Lambda(halved, arguments={"by": 3}, name="third")]
    model = small(k, *lambdas, gain(name="a"), gain(name="b"), n.Dense(3, gentle))
    model.save(name)
    Path("ran").unlink(missing_ok=True)
    with pytest.raises(porter.PorterError) as caught:
        porter.translate(name, "net.pt")
    words = shlex.split(str(caught.value).splitlines()[-1])
    assert words[:5] == ["porter", "translate", name, "-o", "net.pt"]
    assert sorted(word.partition("=")[0] for word in words[6::2]) == ["Gain", "gentle", "half", "third"]
    layers = {"half": halved, "third": halved, "Gain": gain, "gentle": gentle}
    translated = Translated(name, layers=layers)
    assert not Path("ran").exists() and len(translated.result.report.assumptions) == 4
    assert_close(translated(first(normal(2, 6, 5, 2))), model(normal(2, 6, 5, 2)))
    with pytest.raises(porter.PorterError, match="Did you mean half"):
        porter.translate(name, "other.pt", layers=layers | {"halve": halved})


def test_a_layer_on_text_is_listed_beside_a_lambda():
    n = tf_keras.layers
    chain(tf_keras, (3,), n.Hashing(5, name="hash"), n.Lambda(halved, name="half"), dtype="int64").save("m.h5")
    with pytest.raises(porter.PorterError, match=r"(?s)half \(Lambda\).*hash \(Hashing\) has no translator"):
        porter.translate("m.h5", "net.pt")


def keras_1(layers, ending=":0"):
    """Each layer is its class, its config and its weights."""
    with h5py.File("old.h5", "w") as file:
        configs = [
            {"class_name": kind, "config": {"name": f"l{n}", **config}} for n, (kind, config, _) in enumerate(layers)
        ]
        file.attrs.update(
            keras_version="1.2.2", model_config=json.dumps({"class_name": "Sequential", "config": configs})
        )
        group = file.create_group("model_weights")
        group.attrs["layer_names"] = [f"l{n}".encode() for n in range(len(layers))]
        for n, (_, _, weights) in enumerate(layers):
            own, names = group.create_group(f"l{n}"), [f"l{n}_{place}{ending}" for place in range(len(weights))]
            own.attrs["weight_names"] = [name.encode() for name in names]
            own.update(zip(names, weights, strict=True))
    return "old.h5"


@pytest.mark.parametrize("is_theano", [False, True])
@pytest.mark.usefixtures("channels_first_convolutions")
def test_keras_1_is_judged_by_a_rebuild_and_theano_flips_its_kernels(is_theano):
    from scipy import signal

    kernel, dense, x = normal(1, 1, 3, 2), normal(12, 2), normal(2, 1, 5, 5)
    conv = {"nb_filter": 1, "nb_row": 3, "nb_col": 2, "border_mode": "valid", "dim_ordering": "th", "bias": False}
    conv |= {
        "subsample": [1, 1],
        "init": "glorot_uniform",
        "batch_input_shape": [None, 1, 5, 5],
        "input_dtype": "float32",
    }
    layers = [("Convolution2D", conv, [kernel]), ("Flatten", {}, []), ("Dropout", {"p": 0.5}, [])]
    layers += [("Dense", {"output_dim": 2, "input_dim": None, "bias": False, "activation": "hard_sigmoid"}, [dense])]
    translated = Translated(keras_1(layers, "" if is_theano else ":0"))
    slide = signal.convolve2d if is_theano else signal.correlate2d
    features = np.stack([slide(image[0], kernel[0, 0], "valid").ravel() for image in x])
    assert_close(translated(x), np.clip(0.2 * features @ dense + 0.5, 0, 1))
    report = translated.result.report
    assert "rebuild" in report.oracle and any("Theano" in line for line in report.assumptions) == is_theano


def test_a_gru_from_before_reset_after():
    model = chain(tf_keras, (4, 3), tf_keras.layers.GRU(2, reset_after=False, recurrent_activation="hard_sigmoid"))
    model.save("m.h5")
    check(model, source=edited("m.h5", ', "reset_after": false', ""))


def test_masks_pass_through_recurrent_layers_as_in_the_keras_that_wrote_the_file():
    def stacked(n):
        return [n.Masking(), n.GRU(3, return_sequences=True), n.GRU(2)]

    model, twin = chain(keras, (None, 3), *stacked(keras.layers)), chain(tf_keras, (None, 3), *stacked(tf_keras.layers))
    twin.set_weights(model.get_weights())
    model.save("new.keras")
    with zipfile.ZipFile("new.keras") as new, zipfile.ZipFile("old.keras", "w") as old:
        for name in new.namelist():
            old.writestr(name, '{"keras_version": "3.3.3"}' if name == "metadata.json" else new.read(name))
    x = normal(2, 5, 3) * (np.arange(5) < 3)[:, None]
    assert_close(Translated("old.keras")(x.astype(np.float32)), twin(x))


def test_names_from_a_file_stay_text():
    import ast

    names = [
        'x"); import os #',
        "forward",
        "class",
        "torch",
        "__class__",
        "a\nb",
        "1st",
        "ﬁn",
        "fin",
        "_m0",
        "_v1",
        '"""',
    ]
    x = start = keras.Input((3,), name="self")
    for name in names:
        x = x + keras.layers.Dense(3, name=name)(x)
    model = shaken(keras.Model(start, x, name='load"""\nimport os'))
    translated = check(model)
    imported = [
        ast.unparse(node)
        for node in ast.walk(ast.parse(translated.text))
        if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    assert all("torch" in line or "pathlib" in line for line in imported)
    assert translated.kinds.count("Linear") == len(names)


def test_a_setting_that_is_text_never_becomes_code():
    chain(tf_keras, (3,), tf_keras.layers.Dense(2), tf_keras.layers.GaussianNoise(0.125)).save("m.h5")
    Translated(edited("m.h5", "0.125", "\"open('ran', 'w')\""))
    assert not Path("ran").exists()


def test_operations_that_keras_2_stored_in_its_own_ways():
    wave = tf_keras.Input((40,))
    spectrum = tf.abs(tf.signal.stft(wave, 8, 4, window_fn=tf.signal.hann_window))
    node = {
        "name": "DepthToSpace",
        "op": "DepthToSpace",
        "input": ["x"],
        "attr": {"block_size": {"i": 2}, "T": {"type": "DT_FLOAT"}},
    }
    stored = tf_keras.src.engine.base_layer.TensorFlowOpLayer(node, "shuffle")
    model = tf_keras.Model(wave, stored([tf_keras.layers.Reshape((3, 3, 4))(spectrum[..., :4])]))
    model.save("m.h5")
    check(model, source="m.h5")


def test_a_class_with_no_build_that_takes_no_name():
    class Block(keras.layers.Layer):
        def __init__(self, units):
            super().__init__()
            self.inner = keras.layers.Dense(units)

        def call(self, x):
            return self.inner(x)

        def compute_output_shape(self, shape):
            return shape

    model = chain(keras, (3,), Block(3))
    model(normal(2, 3))
    shaken(model).save("m.keras")
    check(model, source="m.keras", layers={"Block": Block})


def test_the_gradient_of_a_strided_pointwise_kernel_does_not_end_the_process():
    check(chain(tf_keras, (60, 60, 8), tf_keras.layers.Conv2D(16, 1, 2)))
