"""TensorFlow Lite files, judged by the Keras model that they were converted from."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch
from torch import nn

import porter
from porter.frameworks.lite.lowering import operators
from translation_kit import Translated, chain, check, first, normal

pytestmark = pytest.mark.filterwarnings("ignore")
n = tf_keras.layers


def converted(model, *optimizations, types=(), calibrated=False):
    shape = [1, *model.input_shape[1:]]
    function = tf.function(lambda x: model(x)).get_concrete_function(tf.TensorSpec(shape))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function], model)
    converter.optimizations, converter.target_spec.supported_types = list(optimizations), list(types)
    if calibrated:
        converter.representative_dataset = lambda: ([normal(*shape, seed=seed)] for seed in range(8))
        converter.inference_input_type = converter.inference_output_type = tf.int8
    Path("model.tflite").write_bytes(converter.convert())
    return "model.tflite"


@pytest.fixture(scope="module")
def cnn():
    layers = [
        n.Conv2D(16, 3, 2, "same", activation="relu"),
        n.DepthwiseConv2D(3, depth_multiplier=2, dilation_rate=2, padding="same"),
        n.ReLU(6),
        n.Conv2DTranspose(8, 3, 2, "same"),
        n.PReLU(shared_axes=[1, 2]),
        n.AveragePooling2D(3, 2, "same"),
        n.UpSampling2D(interpolation="bilinear"),
        n.Flatten(),
        n.Dense(4, "softmax"),
    ]
    return chain(tf_keras, (8, 8, 3), *layers)


def test_a_float_file_takes_any_batch_and_needs_no_tensorflow(cnn):
    translated = check(cnn, normal(3, 8, 8, 3), source=converted(cnn))
    assert {"Conv2d", "ConvTranspose2d", "PReLU", "Linear"} <= set(translated.kinds)
    code = (
        "import sys; sys.modules['tensorflow'] = None; import porter; assert porter.translate('model.tflite', 'b.pt')"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_wrong_reader_fails_the_proof(cnn, monkeypatch):
    monkeypatch.setitem(operators._FUSED, "RELU", "silu")
    assert porter.translate(converted(cnn, tf.lite.Optimize.DEFAULT, calibrated=True), "net.pt").passed is False


@pytest.mark.parametrize(
    "options", [{"types": [tf.float16]}, {}, {"calibrated": True}], ids=["float16", "dynamic", "int8"]
)
def test_a_lossy_file_becomes_a_float_model_and_its_loss_is_stated(cnn, options):
    translated, x = Translated(converted(cnn, tf.lite.Optimize.DEFAULT, **options)), normal(2, 8, 8, 3)
    assert translated.result.report.loss is not None
    np.testing.assert_allclose(translated(first(x))[0], cnn(x), atol=0.02)


def test_sparse_weights():
    model = chain(tf_keras, (64,), n.Dense(32, "relu"), n.Dense(3))
    kernel = model.weights[0]
    kernel.assign(kernel * (normal(64, 32, seed=1) > 1))
    source = converted(model, tf.lite.Optimize.EXPERIMENTAL_SPARSITY)
    assert porter.open(source).unreadable
    check(model, source=source)


@pytest.mark.parametrize("layer", [n.LSTM, n.GRU], ids=["fused", "WHILE"])
def test_recurrent_layers(layer):
    model = chain(tf_keras, (5, 3), layer(4, return_sequences=True), n.Dense(2))
    translated = check(model, normal(3, 5, 3), source=converted(model))
    assert any(kind.startswith(layer.__name__) for kind in translated.kinds)


def test_a_bias_that_is_added_with_a_fused_activation():
    bias = normal(1, 1, 4)
    model = chain(tf_keras, (2, 6), n.Dense(4, use_bias=False), n.Lambda(lambda x: tf.nn.relu(x + bias)), n.Dense(3))
    check(model, source=converted(model))


def test_match_takes_it_as_a_source():
    model = chain(tf_keras, (8, 8, 3), n.Conv2D(4, 3), n.BatchNormalization(), n.ReLU(), n.Flatten(), n.Dense(3))
    target = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 3)).eval()
    found, x = porter.match(converted(model), target, normal(2, 8, 8, 3, seed=1)), normal(2, 8, 8, 3)
    assert found.passed, str(found)
    np.testing.assert_allclose(target(torch.tensor(first(x))).detach(), model(x), atol=1e-4)
