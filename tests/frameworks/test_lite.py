"""TensorFlow Lite files, as TensorFlow's own converter writes them."""

from pathlib import Path

import flatbuffers
import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from hypothesis import given
from hypothesis import strategies as st
from keras import layers

import porter
from helpers import run
from porter.formats import lite_files
from porter.frameworks.framework import Opening
from porter.jobs.compare.record import record
from runtimes import Case, Holding, converted, fails, only_rounded, passes, photos, seeded_keras, tflite_case


def cnn(activation="relu6", padded=False):
    shrink = [layers.ZeroPadding2D(1)] if padded else []
    shrink.append(layers.DepthwiseConv2D(3, 2, "valid" if padded else "same", name="shrink"))
    model = seeded_keras(
        layers.Conv2D(16, 3, padding="same", activation="relu", name="stem"),
        *shrink,
        layers.BatchNormalization(name="norm"),
        layers.Activation(activation),
        layers.Conv2D(24, 3, activation="relu", name="deep"),
        layers.Flatten(),
        layers.Dense(10, name="head"),
    )
    norm = model.get_layer("norm")
    norm.gamma.assign(np.linspace(1, 3, 16))
    norm.moving_variance.assign(np.linspace(0.5, 1.5, 16))
    return model


def in_float32(model, path):
    Path(path).write_bytes(tf.lite.TFLiteConverter.from_keras_model(model).convert())
    return path


@pytest.fixture(scope="module")
def int8(tmp_path_factory):
    return converted(cnn(), "int8", tmp_path_factory.mktemp("lite") / "int8.tflite")


def test_float32_on_either_side():
    source, path = cnn(), in_float32(cnn(), "model.tflite")
    report = passes(Case(source, path, photos(), 0))
    assert sum("stem" in probe.target for probe in report.probes) and report.derived
    passes(Case(path, source, photos(), 0))
    fails(Case(path, cnn("relu"), photos(), 0), Holding("activation"), {"activation"})


def test_other_padding_before_a_fused_activation():
    def built(*first, padding):
        return seeded_keras(*first, layers.Conv2D(8, 3, 2, padding, activation="relu", name="down"), layers.Flatten())

    target = in_float32(built(layers.ZeroPadding2D(1), padding="valid"), "padded.tflite")
    fails(Case(built(padding="same"), target, photos(), 0), Holding("down"), {"padding"})


@pytest.mark.parametrize(
    ("mode", "precision"), [("float16", "float16"), ("dynamic", "quantized"), ("int8", "quantized")]
)
def test_lossy_files_with_a_folded_norm(mode, precision):
    only_rounded(tflite_case(cnn(), mode), precision, within=1.05)


def test_a_lossy_source(int8):
    report = passes(Case(int8, cnn(), photos(), 0), precision="quantized")
    assert 1e-3 < report.loss.error < 0.1
    assert Case(int8, cnn("elu"), photos(), 0).compare(precision="quantized").passed is False


def test_both_sides_lossy(int8):
    assert passes(Case(int8, int8, photos(), 0), precision="quantized").loss.error == 0


def test_bgr_in_int8():
    faulty = cnn()
    faulty.get_layer("stem").kernel.assign(faulty.get_layer("stem").kernel.numpy()[:, :, ::-1])
    fails(tflite_case(cnn(), "int8", faulty=faulty), Holding("stem"), {"weights-permuted"}, precision="quantized")


def test_inputs_outside_the_calibration_saturate(int8):
    report = Case(cnn(), int8, 3 * photos(), 0).compare(precision="quantized")
    assert (report.passed, report.cause.kind) == (False, "precision") and "saturates" in report.cause.message


def test_two_inputs_and_a_fixed_batch():
    keras.utils.set_random_seed(0)
    image, extra = keras.Input((6,), batch_size=1, name="image"), keras.Input((4,), batch_size=1, name="extra")
    model = keras.Model([image, extra], layers.Dense(3)(layers.Concatenate()([image, extra])))
    inputs, path = (
        tuple(np.random.default_rng(0).normal(size=(3, size)) for size in (6, 4)),
        in_float32(model, "two.tflite"),
    )
    assert porter.compare(model, path, inputs).passed
    with pytest.raises(porter.PorterError, match="two.tflite takes .*, and not"):
        porter.compare(path, path, inputs[0])


def test_the_constants_are_those_that_the_runtime_reads(int8):
    interpreter, checkpoint = Interpreter(str(int8)), porter.open(int8)
    interpreter.allocate_tensors()
    details = [found for found in interpreter.get_tensor_details() if found["name"] in checkpoint]
    assert len(details) >= 8
    for found in details:
        assert np.array_equal(checkpoint[found["name"]], interpreter.get_tensor(found["index"]))
        if (scales := found["quantization_parameters"]["scales"]).size:
            assert np.array_equal(checkpoint[f"{found['name']}/scale"].ravel(), scales)


@given(st.lists(st.integers(-8, 7), min_size=1, max_size=20))
def test_4_bit_values_lie_two_to_a_byte(values):
    tensor = schema.TensorT(shape=[len(values)], type=schema.TensorType.INT4)
    packed = [(low & 15) | (high & 15) << 4 for low, high in zip(values[::2], [*values[1::2], 0], strict=False)]
    assert lite_files.decoded(tensor, np.array(packed, np.uint8)).tolist() == values


def test_inspect(int8):
    graph = run("inspect", int8, "--json").json["graph"]
    assert (graph["inputs"][0]["dtype"], graph["inputs"][0]["shape"]) == ("int8", ["?", 16, 16, 3])
    assert "CONV_2D + RELU" in run("inspect", int8).out
    assert "zoo-porter[tflite]" in run("inspect", int8, status=2, without=["ai_edge_litert"]).err


@given(st.floats(0.001, 0.99))
def test_a_truncated_file_is_named(int8, share):
    content = int8.read_bytes()
    Path("cut.tflite").write_bytes(content[: max(8, int(len(content) * share))])
    with pytest.raises(porter.PorterError, match="cut.tflite is (truncated|damaged)"):
        porter.open("cut.tflite")
    with pytest.raises(porter.PorterError, match="cut.tflite is (truncated|damaged)"):
        porter.compare("cut.tflite", np.tanh, photos())


def test_a_recording_of_a_quantized_file_holds_the_given_input(int8):
    np.save("batch.npy", photos())
    record(str(int8), Path("batch.npy"), Path("recording.npz"), Opening(), force=False)
    assert "left out" not in str(passes(Case(int8, "recording.npz", photos(), 0)))


def test_a_tensor_that_its_bytes_do_not_fit(int8):
    model = schema.ModelT.InitFromPackedBuf(int8.read_bytes(), 0)
    kernel = next(tensor for tensor in model.subgraphs[0].tensors if len(tensor.shape) == 2 and tensor.shape[0] == 10)
    kernel.shape, builder = [11, kernel.shape[1]], flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    Path("wrong.tflite").write_bytes(builder.Output())
    with pytest.raises(porter.PorterError, match="wrong.tflite is damaged"):
        porter.compare(cnn(), "wrong.tflite", photos())
