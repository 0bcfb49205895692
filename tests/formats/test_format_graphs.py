"""The places, other than variables and initializers, where TensorFlow and ONNX files keep weights."""

import pickle
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf
from onnx import helper, numpy_helper, parser

import porter
from formats_kit import command, read, refused

RAMP = np.arange(6, dtype="float32")


def values(path):
    return {name: tensor.tolist() for name, tensor in read(path).items()}


def save(nodes, sparse=()):
    output = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)
    weights = [numpy_helper.from_array(RAMP, "w")]
    graph = helper.make_graph(nodes, "net", [], [output], weights, sparse_initializer=sparse)
    onnx.save(helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)]), "model.onnx")
    return "model.onnx"


def test_onnx_constants_in_branches_and_functions():
    text = """<ir_version: 9, opset_import: ["": 18, "own": 1]>
    net (bool fast) => (float[2] y) <float[2] w = {1, 2}> {
        shape = Constant <value = int64[1] {2}> ()
        x = If (fast) <
            then_branch = a () => (float[2] k) { k = Constant <value = float[2] {3, 4}> () },
            else_branch = b () => (float[2] k) { k = Constant <value_floats = [5.0, 6.0]> () }>
        y = own.Scale (x)
    }
    <domain: "own", opset_import: ["": 18]>
    Scale (x) => (y) { by = Constant <value_float = 7.0> ()  y = Mul (x, by) }"""
    onnx.save(parser.parse_model(text), "model.onnx")
    wanted = {"w": [1, 2], "1/then_branch/k": [3, 4], "1/else_branch/k": [5, 6], "own.Scale/by": 7}
    assert values("model.onnx") == wanted
    assert porter.open("model.onnx").notes == ["Constants that look like shapes or axes are not listed: shape."]


def sparse(indices):
    stored = numpy_helper.from_array(np.float32([7, 8]), "s"), numpy_helper.from_array(np.int64(indices))
    return save([helper.make_node("Neg", ["s"], ["y"])], [helper.make_sparse_tensor(*stored, [2, 3])])


@pytest.mark.parametrize("indices", [[1, 5], [[0, 2], [1, 0]]])
def test_onnx_sparse_initializer(indices):
    path = sparse(indices)
    assert values(path)["s"] == (-onnxruntime.InferenceSession(path).run(None, {})[0]).tolist()


@pytest.mark.parametrize("indices", [[-1, 2], [1, 6], [[0, 3], [1, 0]], [1]])
def test_onnx_sparse_initializer_with_bad_indices(indices):
    refused(sparse(indices), "ind(ex|ices) of s")


def test_onnx_weights_in_attributes():
    nodes = [
        helper.make_node("TreeEnsembleRegressor", [], ["a"], "tree", domain="ai.onnx.ml", nodes_featureids=range(9)),
        helper.make_node("LinearRegressor", [], ["b"], "line", domain="ai.onnx.ml", coefficients=[0.5, 2.0]),
        helper.make_node("TfIdfVectorizer", [], ["c"], "words", weights=[0.25], ngram_counts=[0]),
        helper.make_node("EPContext", [], ["y"], "npu", domain="com.microsoft", ep_cache_context=b"\0\1"),
    ]
    wanted = {"tree/nodes_featureids": list(range(9)), "line/coefficients": [0.5, 2], "words/weights": [0.25]}
    assert values(save(nodes)) == {"w": RAMP.tolist(), **wanted}
    assert "npu/ep_cache_context" in command("diff", "model.onnx", "model.onnx", status=2).err


def test_a_frozen_graph_with_functions_and_attributes():
    with tf.Graph().as_default() as graph:
        tf.constant("x" * 2000, name="blob")
        tf.function(lambda x: x * tf.constant(RAMP, name="inside"), autograph=False)(tf.constant(2.0, name="two"))
    definition = graph.as_graph_def()
    custom = definition.node.add(name="custom", op="Custom")
    custom.attr["table"].tensor.CopyFrom(tf.make_tensor_proto(RAMP + 1))
    custom.attr["parts"].list.tensor.append(tf.make_tensor_proto(RAMP + 2))
    definition.node.add(name="engine", op="TRTEngineOp")
    Path("frozen.pb").write_bytes(definition.SerializeToString())
    found = {name.rpartition("/")[2]: tensor for name, tensor in values("frozen.pb").items()}
    assert found == {"two": 2, "inside": RAMP.tolist(), "table": (RAMP + 1).tolist(), "0": (RAMP + 2).tolist()}
    checkpoint = porter.open("frozen.pb")
    assert list(checkpoint.unreadable) == ["engine"] and "blob" in checkpoint.notes[0]


def test_saved_models_that_differ_only_in_a_constant():
    def export(folder, table):
        root = tf.Module()
        root.w = tf.Variable(RAMP)
        root.run = tf.function(lambda: root.w * table, input_signature=[], autograph=False)
        tf.saved_model.save(root, folder)

    export("a", RAMP)
    export("b", RAMP + 1)
    found = command("diff", "a", "b", "--json", status=1).json
    assert found["same"] == 1 and found["changed"] and not found["only_a"]


def test_arrays_that_a_checkpoint_holds_as_a_string():
    tensors = [tf.constant(RAMP), tf.constant(pickle.dumps({"table": RAMP}))]
    tf.raw_ops.SaveV2(prefix="model.ckpt", tensor_names=["w", "state"], shape_and_slices=["", ""], tensors=tensors)
    assert list(porter.open("model.ckpt").unreadable) == ["state"]
