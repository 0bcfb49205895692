"""ONNX files from ONNX Runtime's own quantizers, with their rounding taken out."""

import copy

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper, numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.float16 import convert_float_to_float16
from torch import nn

import porter
from helpers import error
from porter.running.rounding import RoundedWeight
from porter.verdict.standard import Standard
from runtimes import Recurrent, images, seeded, tokens

BATCH, IDS = images(size=8), tokens()


def cnn(activation=nn.ReLU6):
    layers = [nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), activation(), nn.MaxPool2d(2), nn.Conv2d(16, 16, 3)]
    return seeded(nn.Sequential(*layers, activation(), nn.Flatten(), nn.Linear(64, 10)))


def encoder(approximate="none"):
    layers = [nn.Embedding(500, 64), nn.Linear(64, 64), nn.GELU(approximate), nn.LayerNorm(64), nn.Linear(64, 10)]
    return seeded(nn.Sequential(*layers))


def exported(model, inputs, path="float.onnx"):
    torch.onnx.export(model, (torch.as_tensor(inputs),), path, input_names=["x"], dynamic_axes={"x": [0]}, dynamo=False)
    return path


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = ({"x": images(64, 8, seed)} for seed in range(1, 5))

    def get_next(self):
        return next(self.batches, None)


def static(model, **options):
    usual = {"activation_type": QuantType.QUInt8, "reduce_range": True}
    quantization.quantize_static(exported(model, BATCH), "lossy.onnx", Calibration(), **usual | options)
    return "lossy.onnx"


def dynamic(model, inputs=IDS, **options):
    quantization.quantize_dynamic(exported(model, inputs), "lossy.onnx", weight_type=QuantType.QUInt8, **options)
    return "lossy.onnx"


def four_bits(model, **options):
    quantizer = MatMulNBitsQuantizer(onnx.load(exported(model, IDS)), block_size=32, **options)
    quantizer.process()
    quantizer.model.save_model_to_file("lossy.onnx")
    return "lossy.onnx"


def edited(path, change):
    model = onnx.load(path)
    change(model.graph)
    onnx.save(model, path)
    return path


def compare(source, target, inputs, precision="quantized"):
    return porter.compare(source, target, inputs, precision=precision)


def assert_only_rounded(source, path, inputs):
    report = compare(source, path, inputs)
    assert report.passed, str(report)
    expected = source(torch.as_tensor(inputs)).detach().numpy()
    (actual,) = onnxruntime.InferenceSession(path).run(None, {"x": inputs})
    assert report.loss.error == pytest.approx(error(expected, actual), rel=0.02)
    assert report.loss.error > 1e-3 and report.loss.worst_layers(1)[0].added > 1e-3


@pytest.mark.parametrize(
    "options",
    [
        {"quant_format": QuantFormat.QOperator},
        {"quant_format": QuantFormat.QOperator, "per_channel": True},
        {"extra_options": {"AddQDQPairToWeight": True}},
        {"activation_type": QuantType.QInt8, "extra_options": {"ActivationSymmetric": True}},
        {"activation_type": QuantType.QUInt16},
    ],
)
def test_static(options):
    assert_only_rounded(cnn(), static(cnn(), **options), BATCH)
    assert compare(cnn(), static(cnn(nn.ELU), **options), BATCH).cause.kind == "activation"


def test_a_relu6_that_the_quantizer_has_absorbed():
    """The range of the first ends at 6, and those of the others below it."""
    loud, plain = cnn(), cnn(nn.ReLU)
    for model in (loud, plain):
        model[1].weight.data *= 6
    assert_only_rounded(loud, static(loud), BATCH)
    assert compare(loud, static(plain), BATCH).cause.kind == "activation"


@pytest.mark.parametrize(
    "convert",
    [
        dynamic,
        four_bits,
        lambda model: four_bits(model, is_symmetric=True),
        lambda model: four_bits(model, quant_format=QuantFormat.QDQ),
    ],
)
def test_weights_alone(convert):
    assert_only_rounded(encoder(), convert(encoder()), IDS)
    assert compare(encoder(), convert(encoder("tanh")), IDS).cause.kind == "activation"


def test_dynamic_convolutions():
    assert_only_rounded(cnn(), dynamic(cnn(), BATCH), BATCH)


def test_without_the_flag_the_cause_is_the_quantization():
    cause = porter.compare(encoder(), dynamic(encoder()), IDS).cause
    assert cause.kind == "precision" and "add --precision quantized" in cause.message


def test_two_exchanged_rows_of_a_quantized_table():
    other = encoder()
    other[0].weight.data[[300, 301]] = other[0].weight.data[[301, 300]]
    report = compare(encoder(), dynamic(other), IDS)
    assert report.cause.kind == "weights-differ" and "rows 300, 301" in report.cause.message


def test_integers_that_are_read_with_another_scale():
    def change(graph):
        reader = [node for node in graph.node if node.op_type == "DequantizeLinear"][-1]
        scale = numpy_helper.to_array(next(tensor for tensor in graph.initializer if tensor.name == reader.input[1]))
        graph.initializer.append(numpy_helper.from_array(np.asarray(scale * np.float32(1.005)), "other_scale"))
        reader.input[1] = "other_scale"

    report = compare(cnn(), edited(static(cnn()), change), BATCH)
    assert report.passed is False and not report.is_inconclusive


def test_weights_that_were_changed_beyond_rounding_are_inconclusive():
    """SmoothQuant moves a factor for each channel from a norm into the next layer, and computes the same."""
    smoothed, factors = encoder(), torch.linspace(0.5, 2, 64)
    for tensor in smoothed[3].parameters():
        tensor.data /= factors
    smoothed[4].weight.data *= factors
    report = compare(encoder(), dynamic(smoothed), IDS)
    assert report.is_inconclusive and "cannot tell" in report.cause.message
    assert compare("float.onnx", "lossy.onnx", IDS).passed
    smoothed[2] = nn.Tanh()
    assert compare(encoder(), dynamic(smoothed), IDS).cause.kind == "activation"


@pytest.mark.parametrize("bidirectional", [False, True])
def test_a_dynamic_lstm(bidirectional):
    source, inputs = seeded(Recurrent(nn.LSTM(8, 16, batch_first=True, bidirectional=bidirectional))), BATCH[:, 0, :5]
    assert_only_rounded(source, dynamic(source, inputs), inputs)


def test_an_operator_that_cannot_be_expanded_is_inconclusive():
    quantizer = MatMulBnb4Quantizer(onnx.load(exported(encoder(), IDS)), MatMulBnb4Quantizer.NF4, 32)
    quantizer.process()
    quantizer.model.save_model_to_file("lossy.onnx")
    report = compare(encoder(), "lossy.onnx", IDS)
    assert report.is_inconclusive and "MatMulBnb4" in report.cause.message


def test_an_activation_that_only_a_range_shows():
    loud, clamped, rectified = cnn(nn.ReLU), cnn(), nn.Sequential(*cnn(), nn.ReLU())
    for model in (loud, clamped):
        model[1].weight.data *= 3
    assert compare(loud, static(clamped), BATCH).cause.kind == "activation"
    assert compare(cnn(), static(rectified), BATCH).cause.kind == "activation"


def test_a_matrix_of_which_half_is_clipped():
    clipped = encoder()
    clipped[1].weight.data.clamp_(-0.08, 0.08)
    assert compare(encoder(), dynamic(clipped), IDS).cause.kind == "weights-differ"


def test_both_sides_lossy():
    onnx.save(convert_float_to_float16(onnx.load(exported(encoder(), IDS)), keep_io_types=True), "half.onnx")
    assert compare("half.onnx", dynamic(encoder()), IDS).passed
    assert compare("half.onnx", dynamic(encoder("tanh")), IDS).passed is False


def test_steps_so_coarse_that_nothing_is_left():
    def change(graph):
        last = [node for node in graph.node if node.op_type == "QuantizeLinear"][-1]
        scale = next(tensor for tensor in graph.initializer if tensor.name == last.input[1])
        scale.CopyFrom(numpy_helper.from_array(np.asarray(numpy_helper.to_array(scale) * np.float32(200)), scale.name))

    report = compare(cnn(), edited(static(cnn()), change), BATCH)
    assert (report.passed, report.cause.kind) == (False, "precision") and report.loss.error > 0.7


def test_an_overflow_that_the_processor_hides():
    loud = copy.deepcopy(encoder())
    loud[0].weight.data *= 300
    loud[1].weight.data *= 300
    onnx.save(convert_float_to_float16(onnx.load(exported(loud, IDS)), keep_io_types=True), "half.onnx")
    report = compare(loud, "half.onnx", IDS, "float16")
    assert (report.passed, report.cause.kind) == (False, "non-finite")


def test_a_branch_with_quantized_weights():
    weight = np.random.default_rng(0).normal(size=(8, 40)).astype("f4")

    def saved(path, nodes, constants):
        def branch(name):
            product = helper.make_node("MatMul", ["x", "w"], [name])
            stored = [numpy_helper.from_array(values, key) for key, values in constants.items()]
            return helper.make_graph(
                [*nodes, product], name, [], [helper.make_tensor_value_info(name, 1, None)], stored
            )

        choice = helper.make_node("If", ["flag"], ["y"], then_branch=branch("one"), else_branch=branch("other"))
        ends = [[helper.make_tensor_value_info(name, 1, ["n", size])] for name, size in (("x", 8), ("y", 40))]
        graph = helper.make_graph([choice], "main", *ends, [numpy_helper.from_array(np.array(True), "flag")])
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path)
        return path

    stored = {"levels": np.rint(weight / 0.03).astype("i1"), "scale": np.float32(0.03)}
    lossy = saved("lossy.onnx", [helper.make_node("DequantizeLinear", list(stored), ["w"])], stored)
    source = nn.Linear(8, 40, bias=False)
    source.weight.data = torch.as_tensor(weight.T.copy())
    assert compare(source, lossy, BATCH[:, 0, 0]).passed


@given(st.integers(0, 1000), st.sampled_from([7, 127]), st.floats(1e-4, 10))
def test_a_weight_is_the_rounding_of_its_original_and_of_no_other(seed, top, size):
    original = (size * np.random.default_rng(seed).normal(size=(8, 32))).astype("f4")
    scale = np.abs(original).max(1, keepdims=True) / np.float32(top)
    weight = RoundedWeight.of_levels("w", "", np.rint(original / scale).astype("i1"), scale, np.zeros(()))
    assert weight.steps_from(original).max() <= Standard.most_steps < weight.steps_from(original + scale).max()
    assert RoundedWeight.of_grid("w", "", weight.values).steps_from(original).max() <= Standard.most_steps
    halved = RoundedWeight.of_floats("w", "", original.astype("f2"), "float16")
    assert halved.steps_from(original).max() <= Standard.most_steps < halved.steps_from(original * 1.01).max()
