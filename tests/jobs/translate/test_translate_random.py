"""Random models from the supported layers, and in the nightly run, all of keras.applications."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import keras
import numpy as np
import pytest
import tf_keras
from hypothesis import given, settings
from hypothesis import strategies as st

from translation_kit import Translated, assert_close, check, first, normal, shaken

SIZES, STRIDES, FLAGS = st.integers(1, 4), st.integers(1, 2), st.booleans()
ACTIVATIONS = st.sampled_from([None, "tanh", "elu", "swish", "hard_sigmoid", "softsign"])


def image_layers(n, draw, x):
    window = (draw(SIZES), draw(SIZES))
    fits = all(size >= width for size, width in zip(x.shape[1:3], window, strict=True))
    options = {"strides": draw(STRIDES), "padding": "valid" if fits and draw(FLAGS) else "same"}
    weighted = options | {"use_bias": draw(FLAGS), "activation": draw(ACTIVATIONS)}
    return [
        lambda: n.Conv2D(draw(SIZES) + 1, window, **weighted)(x),
        lambda: n.DepthwiseConv2D(window, depth_multiplier=draw(STRIDES), **weighted)(x),
        lambda: n.SeparableConv2D(draw(SIZES) + 1, window, **weighted)(x),
        lambda: n.Conv2DTranspose(draw(SIZES) + 1, window, **weighted)(x),
        lambda: n.MaxPooling2D(window, **options)(x),
        lambda: n.AveragePooling2D(window, **options)(x),
        lambda: n.ZeroPadding2D((window, (0, 1)))(x),
        lambda: n.Multiply()([x, n.GlobalAveragePooling2D(keepdims=True)(x)]),
        lambda: n.Reshape((-1, x.shape[-1]))(x),
    ]


def sequence_layers(n, draw, x):
    def recurrent(backwards=False):
        kind = draw(st.sampled_from([n.LSTM, n.GRU, n.SimpleRNN]))
        return kind(draw(SIZES) + 1, use_bias=draw(FLAGS), return_sequences=draw(FLAGS), go_backwards=backwards)

    return [
        lambda: n.Conv1D(draw(SIZES) + 1, draw(SIZES), draw(STRIDES), draw(st.sampled_from(["same", "causal"])))(x),
        lambda: recurrent(draw(FLAGS))(x),
        lambda: n.Bidirectional(recurrent(), draw(st.sampled_from(["concat", "ave", "mul"])))(x),
        lambda: n.Add()([x, n.MultiHeadAttention(draw(STRIDES), draw(SIZES))(x, x)]),
        lambda: n.Reshape((1, *x.shape[1:]))(x),
    ]


def any_layers(n, draw, x):
    axes = list(range(1, len(x.shape)))
    return [
        lambda: n.Dense(draw(SIZES) + 1, draw(ACTIVATIONS))(x),
        lambda: n.BatchNormalization(draw(st.sampled_from(axes)), center=draw(FLAGS), scale=draw(FLAGS))(x),
        lambda: n.Concatenate(draw(st.sampled_from(axes)))([x, n.LeakyReLU(0.3)(x)]),
        lambda: n.Permute(draw(st.permutations(axes)))(x),
        lambda: n.PReLU()(x),
        lambda: n.Flatten()(x),
        lambda: n.Dropout(0.1)(x),
    ]


def translate_a_random_model(k, draw):
    x = start = k.Input(draw(st.sampled_from([(7, 6, 2), (5, 8, 1), (6, 3)])))
    for _ in range(draw(st.integers(3, 6))):
        own = {4: image_layers, 3: sequence_layers}.get(len(x.shape), any_layers)
        x = draw(st.sampled_from(draw(st.sampled_from([own, own, any_layers]))(k.layers, draw, x)))()
    shaken(k.Model(start, x)).save("model.keras" if k is keras else "model.h5")
    name = "model.keras" if k is keras else "model.h5"
    check(k.models.load_model(name, compile=False), source=name, layout=np.asarray, keep_layout=True)
    Translated(name)


@pytest.mark.parametrize("k", [pytest.param(tf_keras, marks=pytest.mark.nightly), keras], ids=["keras2", "keras3"])
@settings(max_examples=10)
@given(st.data())
def test_random_models(k, data):
    translate_a_random_model(k, data.draw)


@pytest.mark.nightly
@pytest.mark.parametrize("k", [tf_keras, keras], ids=["keras2", "keras3"])
@settings(max_examples=120)
@given(st.data())
def test_many_random_models(k, data):
    translate_a_random_model(k, data.draw)


def calibrated(model, images):
    """Each norm gets its input's statistics. Otherwise an untrained model's output hardly depends on the image."""
    norms = [layer for layer in model.layers if isinstance(layer, keras.layers.BatchNormalization)]
    for layer in model.layers:
        if isinstance(layer, keras.layers.Normalization) and layer.weights:
            layer.finalize_state()
    momenta = [layer.momentum for layer in norms]
    for layer in norms:
        layer.momentum = 0.0
    model(images, training=True)
    for layer, momentum in zip(norms, momenta, strict=True):
        layer.momentum = momentum
        layer.moving_variance.assign(layer.moving_variance + 0.1 * np.mean(layer.moving_variance.numpy()))
    return model


def translate_application(name):
    keras.utils.set_random_seed(0)
    images = 128 + 50 * normal(4, 96, 96, 3) * np.linspace(0.2, 1, 4, dtype=np.float32)[:, None, None, None]
    model = getattr(keras.applications, name)(weights=None, input_shape=(96, 96, 3), classes=10)
    calibrated(shaken(model), images).save("model.keras")
    custom = {type(layer).__name__: type(layer) for layer in model.layers if "applications" in type(layer).__module__}
    translated = Translated("model.keras", inputs=images[:2], layers=custom)
    assert_close(translated(first(images[2:])), model(images[2:]))


@pytest.mark.nightly
@pytest.mark.parametrize("name", [name for name in dir(keras.applications) if name[0].isupper()])
def test_keras_applications(name):
    # One process that ran them all would grow to 12 GB.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(translate_application, name).result()
