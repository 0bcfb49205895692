"""Export with proof, and ONNX files as a side of verify and compare."""

import runpy

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import porter
from helpers import S3FD_REFERENCE, error, run
from porter.declare.probes import Tap
from porter.frameworks.onnx.runner import OnnxRunner


@pytest.fixture(scope="module")
def exported(s3fd_file, tmp_path_factory):
    return run("port", "s3fd", s3fd_file, "-o", tmp_path_factory.mktemp("onnx") / "s3fd.onnx", "--json").json


def test_weights_that_reach_no_tap_are_unexercised():
    nodes = [onnx.helper.make_node("Mul", ["x", f"{name}.weight"], [name]) for name in ("used", "extra")]
    x, *outputs = (onnx.helper.make_tensor_value_info(name, 1, [2]) for name in ("x", "used", "extra"))
    weights = [onnx.numpy_helper.from_array(np.ones(2, np.float32), node.input[1]) for node in nodes]
    graph = onnx.helper.make_graph(nodes, "two heads", [x], outputs, weights)
    onnx.save(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 18)], ir_version=9), "m.onnx")
    runner = OnnxRunner("m.onnx")
    runner.tap(np.ones(2), [Tap("logits", "used")])
    assert runner.unexercised() == ["extra.weight"]


def test_s3fd_has_named_outputs_and_dynamic_sizes(exported):
    assert len(exported["probes"]) == 68 and exported["to"] == "onnx"
    session, reference = onnxruntime.InferenceSession(exported["output"]), np.load(S3FD_REFERENCE)
    assert [one.name for one in session.get_outputs()] == [f"{kind}{n}" for n in range(1, 7) for kind in ("cls", "reg")]
    assert session.get_inputs()[0].shape == ["batch", 3, "height", "width"]
    loader = runpy.run_path(exported["loader"])
    assert (
        error(
            reference["reg6"][:1],
            loader["load"]()(loader["preprocess"](reference["input"][:1]))[-1].transpose(0, 2, 3, 1),
        )
        < 2e-5
    )


def test_verify_takes_onnx_on_either_side(exported, s3fd_file):
    model = onnx.load(exported["output"])
    bias = next(one for one in model.graph.initializer if one.name.endswith("conv4_3.bias"))
    bias.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(bias)[::-1].copy(), bias.name))
    onnx.save(model, "wrong.onnx")
    assert (
        run("verify", "s3fd", "wrong.onnx", "--reference", S3FD_REFERENCE, "--json", status=1).json["first_divergence"]
        == "conv4_3"
    )
    run("onnx", "edit", exported["output"], "-o", "right.onnx", "--input-layout", "nhwc", "--no-verify")
    assert len(run("verify", "s3fd", s3fd_file, "--against", "right.onnx", "--json").json["probes"]) == 68


@pytest.mark.parametrize(
    ("name", "source", "opset"),
    [
        pytest.param("resnet", "slim-resnet_v1_50", 13, marks=pytest.mark.nightly),
        pytest.param("resnet", "slim-resnet_v1_50", 18, marks=pytest.mark.nightly),
        pytest.param("inception_v3", "slim-inception_v3", 20, marks=pytest.mark.nightly),
    ],
)
def test_a_patched_classifier_exports_at_the_chosen_opset(upstream, name, source, opset):
    result = run("port", name, upstream(source), "--to", "onnx", "--opset", opset, "--json").json
    assert len(result["probes"]) > 140 and onnx.load(result["output"]).opset_import[0].version == opset
    reference = np.load(upstream(source) / "reference.npz")
    logits = onnxruntime.InferenceSession(result["output"]).run(
        ["logits"], {"input": reference["input"].transpose(0, 3, 1, 2)}
    )
    assert error(reference["logits"], logits[0]) < 5e-5


def test_compare_looks_into_an_onnx_file():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.Flatten(), nn.Linear(16, 2)).eval()
    inputs = torch.randn(2, 3, 6, 6)
    torch.onnx.export(model, (inputs[:1],), "net.onnx", dynamo=False)
    assert porter.compare(model, "net.onnx", inputs) and porter.compare("net.onnx", model, inputs)
    model[2].weight.data = model[2].weight.data.transpose(2, 3)
    for report in (porter.compare(model, "net.onnx", inputs), porter.compare("net.onnx", model, inputs)):
        assert report.cause.kind == "weights-permuted" and "2" in report.first_divergence
