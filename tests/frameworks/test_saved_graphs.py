"""TensorFlow's saved graphs as models: what opens, where it is cut, and what is refused."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
from torch import nn

import porter
from helpers import run
from porter.catalogue import models
from porter.catalogue.registry import Registry
from porter.support.errors import PorterError

v1 = tf.compat.v1
REGISTRY = Registry()
RANDOM = np.random.default_rng(0)
ROWS = RANDOM.normal(size=(4, 3)).astype("f4")
MATRIX = RANDOM.normal(size=(3, 2)).astype("f4")
IMAGES = RANDOM.normal(size=(4, 8, 8, 3)).astype("f4")


def runner(path, start=None, end=None, weights=None):
    (model,) = models.opened(REGISTRY, [path], models.opening(start, end, weights))
    return REGISTRY.runner_for(model)


def outputs(model, inputs=ROWS, weights=None):
    return {name: call.outputs[0] for name, call in model.trace(inputs, weights, inner=False).outputs.items()}


def assert_gives(model, expected, inputs=ROWS, weights=None):
    (actual,) = outputs(model, inputs, weights).values()
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


@contextmanager
def frozen(shape=(None, 3)):
    """Gives the placeholder of a graph, and then writes it as g.pb and g.pbtxt."""
    with tf.Graph().as_default() as graph:
        yield v1.placeholder(tf.float32, shape, "x")
    Path("g.pb").write_bytes(graph.as_graph_def().SerializeToString())
    Path("g.pbtxt").write_text(str(graph.as_graph_def()))


def checkpoint(*, resource=False, trains=False, piped=False):
    with tf.Graph().as_default() as graph, v1.Session() as session:
        x = v1.placeholder(tf.float32, (None, 3), "x")
        if piped:
            rows = tf.data.TFRecordDataset("absent").map(lambda _: tf.zeros((1, 3)))
            x = v1.data.make_one_shot_iterator(rows).get_next()
        y = tf.matmul(x, v1.get_variable("w", initializer=MATRIX / 2, use_resource=resource), name="logits")
        if trains:
            loss = tf.reduce_mean((y - v1.placeholder(tf.float32, (None, 2), "labels")) ** 2)
            v1.train.AdamOptimizer().minimize(loss)
        session.run(v1.global_variables_initializer())
        v1.global_variables()[0].load(MATRIX)
        v1.train.Saver().save(session, "run/model.ckpt", 7)
    return graph


def saved_model(function, *specs, names=("serving_default",), **members):
    module = tf.Module()
    vars(module)["traced"] = tf.function(function).get_concrete_function(*specs or [tf.TensorSpec((None, 3))])
    for name, member in members.items():
        setattr(module, name, member)
    tf.saved_model.save(module, "saved", dict.fromkeys(names, module.traced))


def edit_meta(change):
    meta, path = v1.MetaGraphDef(), Path("run/model.ckpt-7.meta")
    meta.ParseFromString(path.read_bytes())
    change(meta, {node.name: node for node in meta.graph_def.node})
    path.write_bytes(meta.SerializeToString())


@pytest.mark.parametrize("name", ["g.pb", "g.pbtxt"])
def test_a_frozen_graph_runs_and_its_constants_are_weights(name):
    with frozen() as x:
        tf.matmul(x, tf.constant(MATRIX, name="w"))
    model = runner(name)
    assert_gives(model, 2 * ROWS @ MATRIX, weights={"w": 2 * MATRIX})
    assert_gives(model, ROWS @ MATRIX)
    model.assign({"w": -MATRIX})
    assert_gives(model, -ROWS @ MATRIX)
    assert np.array_equal(model.weights()["w"], -MATRIX)


@pytest.mark.parametrize("resource", [False, True])
def test_a_checkpoint_opens_by_any_of_its_names(resource):
    checkpoint(resource=resource)
    for name in ("run", "run/checkpoint", "run/model.ckpt-7", "run/model.ckpt-7.meta", "run/model.ckpt-7.index"):
        assert not models.is_factory(name)
        assert_gives(model := runner(name), ROWS @ MATRIX)
    assert_gives(model, 2 * ROWS @ MATRIX, weights={"w": 2 * MATRIX})
    assert np.array_equal(model.weights()["w"], MATRIX)


def test_a_training_graph_needs_its_end_and_lists_candidates():
    checkpoint(trains=True)
    with pytest.raises(PorterError, match="--end: logits"):
        runner("run")
    with pytest.raises(PorterError, match="Did you mean logits"):
        runner("run", end="logit")
    assert list(runner("run", end="logits").weights()) == ["w"]


def test_an_input_pipeline_is_refused_until_it_is_cut_off():
    checkpoint(piped=True)
    with pytest.raises(PorterError, match="--start: IteratorGetNext:0"):
        runner("run", end="logits")
    assert_gives(runner("run", "IteratorGetNext:0", "logits"), ROWS @ MATRIX)


def test_a_graph_that_is_not_frozen_takes_weights():
    Path("graph.pbtxt").write_text(str(checkpoint().as_graph_def()))
    with pytest.raises(PorterError, match="--weights"):
        runner("graph.pbtxt")
    assert_gives(runner("graph.pbtxt", weights="run"), ROWS @ MATRIX)


def test_a_signature_has_sorted_keys_and_a_tuple_keeps_its_order():
    w = tf.Variable(MATRIX)
    specs = [tf.TensorSpec((None, 3), name=name) for name in "ba"]
    saved_model(lambda b, a: {"z": (a - b) @ w, "y": a}, *specs, names=["only"], w=w)
    for inputs in ((ROWS, 3 * ROWS), {"b": 3 * ROWS, "a": ROWS}):
        found = outputs(runner("saved"), inputs)
        assert list(found) == ["y", "z"] and np.allclose(found["z"], -2 * ROWS @ MATRIX, atol=1e-5)
    with pytest.raises(PorterError, match="takes the inputs a, b"):
        outputs(runner("saved"), {"b": ROWS, "c": ROWS})
    saved_model(lambda x: (x + 1, x * 2))
    assert porter.compare("saved", lambda x: (x + 1, x * 2), ROWS)
    assert not porter.compare("saved", lambda x: (x * 2, x + 1), ROWS)


def test_several_signatures_need_a_choice():
    saved_model(lambda x: x * 2, names=["one", "two"])
    with pytest.raises(PorterError, match=r"one \(--end PartitionedCall:0\)"):
        runner("saved")
    assert_gives(runner("saved", end="PartitionedCall:0"), ROWS * 2)


def test_tables_loops_and_state():
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([0, 1], [5.0, 7.0]), 0.0)
    calls = tf.Variable(0.0)

    def function(x):
        x = tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, y * 2), (0, x))[1]
        return x + table.lookup(tf.constant(1)) + calls.assign_add(1.0)

    saved_model(function, table=table, calls=calls)
    model = runner("saved")
    for _ in range(2):
        assert_gives(model, ROWS * 4 + 8)
    second = model.trace_second_call(ROWS, ROWS).calls[-1]
    assert second.parents and np.allclose(second.outputs[0], ROWS * 4 + 9)
    assert_gives(model, ROWS * 4 + 8)


def test_switches_are_set_for_inference_or_refused_by_name():
    with frozen() as x:
        x = tf.where(v1.placeholder_with_default(True, (), "is_training"), -x, x)
        x * v1.placeholder(tf.float32, name="keep_prob") * v1.placeholder(tf.float32, (), "dropout")
    with pytest.raises(PorterError, match="--start dropout=VALUE"):
        runner("g.pb")
    assert_gives(runner("g.pb", "dropout=3"), 3 * ROWS)


def test_an_input_of_text_must_be_cut_off():
    with frozen():
        tf.negative(tf.strings.to_number(v1.placeholder(tf.string, (), "text"), name="parsed"))
    with pytest.raises(PorterError, match="text does not take numbers"):
        runner("g.pb")
    assert_gives(runner("g.pb", "parsed"), -ROWS)


def test_a_cut_at_one_of_several_outputs():
    with frozen() as x:
        tf.negative(tf.negative(tf.split(x, 3, 1)[1], "once"), "twice")
    assert_gives(runner("g.pb", "split:1", "once"), -ROWS)
    with pytest.raises(PorterError, match="do not depend on twice"):
        runner("g.pb", "twice", "once")


def test_a_graph_for_one_sample_gets_them_one_by_one():
    with frozen((1, 3)) as x:
        tf.reshape(x @ MATRIX, (1, 2))
    assert_gives(runner("g.pb"), ROWS @ MATRIX)


def write_marker():
    return tf.io.write_file("marker", "ran")


def in_a_branch(x):
    return tf.cond(x[0, 0] > -99, lambda: (write_marker(), x)[1], lambda: x)


REACHING = {
    "PyFunc": lambda x: v1.py_func(abs, [x], tf.float32),
    "PyFuncStateless": lambda x: v1.py_func(abs, [x], tf.float32, stateful=False),
    "EagerPyFunc": lambda x: tf.py_function(abs, [x], tf.float32),
    "ReadFile": lambda x: tf.io.read_file("marker"),
    "WriteFile": lambda x: write_marker(),
    "MatchingFiles": lambda x: tf.io.matching_files("*"),
    "ImmutableConst": lambda x: tf.raw_ops.ImmutableConst(dtype=tf.float32, shape=(), memory_region_name="marker"),
    "TextLineDataset": lambda x: tf.raw_ops.TextLineDataset(filenames="marker", compression_type="", buffer_size=1),
    "PrintV2": lambda x: tf.print(x, output_stream="file://marker"),
    "SaveV2": lambda x: tf.raw_ops.SaveV2(prefix="marker", tensor_names=["x"], shape_and_slices=[""], tensors=[x]),
    "RestoreV2": lambda x: tf.raw_ops.RestoreV2(prefix="m", tensor_names=["x"], shape_and_slices=[""], dtypes=[1])[0],
    "DebugIdentityV2": lambda x: tf.raw_ops.DebugIdentityV2(input=x, debug_urls=["file://marker"]),
    "CollectiveReduce": lambda x: tf.raw_ops.CollectiveReduce(
        input=x, group_size=1, group_key=1, instance_key=1, merge_op="Add", final_op="Id", subdiv_offsets=[0]
    ),
    "Abort": lambda x: tf.raw_ops.Abort(exit_without_error=True),
    "Timestamp": lambda x: tf.timestamp(),
}


@pytest.fixture
def no_session(monkeypatch):
    return lambda: monkeypatch.setattr(v1.Session, "__init__", lambda *_, **__: pytest.fail("a session was started"))


@pytest.mark.parametrize("operation", REACHING)
def test_an_operation_that_reaches_outside_is_refused(operation, no_session):
    with frozen() as x, tf.control_dependencies([REACHING[operation](x)]):
        tf.negative(x)
    no_session()
    with pytest.raises(PorterError, match=rf"g.pb: .*\({operation}\) .* does not run it"):
        runner("g.pb")


@pytest.mark.parametrize("function", [lambda x: (write_marker(), -x)[1], in_a_branch])
def test_so_is_one_in_a_function(function, no_session):
    saved_model(function)
    no_session()
    with pytest.raises(PorterError, match="WriteFile"):
        runner("saved")


def test_so_is_one_in_the_init_op(no_session):
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, (None, 3))
        signature = v1.saved_model.predict_signature_def({"x": x}, {"y": -x})
        builder = v1.saved_model.Builder("saved")
        builder.add_meta_graph_and_variables(session, ["serve"], {"serving_default": signature}, main_op=write_marker())
        builder.save()
    no_session()
    with pytest.raises(PorterError, match="WriteFile.*part of loading"):
        runner("saved")


def test_so_is_a_restore_from_another_file(no_session):
    def redirect(meta, nodes):
        nodes["save/RestoreV2"].input[0] = "save/filename/input"

    checkpoint()
    edit_meta(redirect)
    no_session()
    with pytest.raises(PorterError, match="RestoreV2.*reaches files"):
        runner("run")


def test_so_are_unknown_operations_and_calls_of_operations(no_session):
    with frozen() as x:
        tf.function(tf.negative)(tf.abs(x))
    text = Path("g.pbtxt").read_text()
    Path("custom.pbtxt").write_text(text.replace('op: "Abs"', 'op: "Homemade"'))
    Path("call.pbtxt").write_text(text.replace('name: "__inference_', 'name: "WriteFile" #', 1))
    no_session()
    with pytest.raises(PorterError, match="Homemade.* not one of TensorFlow's own"):
        runner("custom.pbtxt")
    with pytest.raises(PorterError, match="calls WriteFile"):
        runner("call.pbtxt")


def test_what_is_cut_off_does_not_run_and_devices_are_ignored():
    with frozen() as x, tf.device("/job:absent/GPU:3"):
        y = tf.negative(x, "y")
        with tf.control_dependencies([write_marker()]):
            tf.abs(y)
    assert_gives(runner("g.pb", end="y"), -ROWS)
    assert not Path("marker").exists()


def test_files_that_hold_no_whole_model():
    checkpoint()
    shutil.copytree("run", "bare", ignore=shutil.ignore_patterns("*.meta"))
    shutil.copytree("run", "lost", ignore=shutil.ignore_patterns("*.data-*"))
    with frozen() as x:
        x @ MATRIX
    Path("half.pb").write_bytes(Path("g.pb").read_bytes()[:-20])
    porter.save({"w": MATRIX}, "w.safetensors")
    expected = {"bare": "only weights", "w.safetensors": "only weights.*\n.*MODULE:FACTORY", "lost": "data file"}
    expected |= {"half.pb": "truncated", "absent.pb": "does not exist", "models.py:build": "call a factory yourself"}
    for name, words in expected.items():
        with pytest.raises(PorterError, match=words):
            runner(name)
    with pytest.raises(PorterError, match="are for a saved"):
        porter.compare(abs, abs, ROWS, end="y")


def test_a_hub_name_is_fetched_and_opened(monkeypatch):
    checkpoint()
    monkeypatch.setattr("porter.catalogue.hub.fetch", lambda *_: Path("run/model.ckpt-7.index"))
    assert not models.is_factory("hf://owner/repo")
    assert_gives(runner("hf://owner/repo"), ROWS @ MATRIX)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    layers, folder = keras.layers, tmp_path_factory.mktemp("exported")
    stack = [layers.Conv2D(4, 3), layers.BatchNormalization(), layers.ReLU(), layers.DepthwiseConv2D(3)]
    model = keras.Sequential([keras.Input((8, 8, 3)), *stack, layers.Flatten(), layers.Dense(5)])
    model.set_weights([RANDOM.uniform(0.1, 1, w.shape) - 0.5 * (w.ndim > 1) for w in model.get_weights()])
    model.export(folder / "saved", verbose=False)
    function = tf.function(lambda x: model(x)).get_concrete_function(tf.TensorSpec((None, 8, 8, 3)))
    graph = convert_variables_to_constants_v2(function).graph.as_graph_def()
    (folder / "frozen.pb").write_bytes(graph.SerializeToString())
    return folder


def rewrite():
    stack = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4, eps=1e-3), nn.ReLU(), nn.Conv2d(4, 4, 3, groups=4)]
    return nn.Sequential(*stack, nn.Flatten(), nn.Linear(64, 5)).eval()


@pytest.mark.parametrize("name", ["saved", "frozen.pb"])
def test_match_fills_from_a_graph_and_compare_places_a_fault(exported, name):
    target = rewrite()
    found = porter.match(exported / name, target, IMAGES)
    assert found.passed, found.report
    target[3].weight.data = target[3].weight.data.transpose(2, 3).contiguous()
    report = porter.compare(exported / name, target, IMAGES)
    assert not report.passed and (report.first_divergence, report.cause.kind) == ("3", "weights-permuted")


def test_a_graph_may_be_on_either_side(exported):
    assert porter.compare(exported / "saved", str(exported / "frozen.pb"), IMAGES)
    with pytest.raises(PorterError, match="to fill"):
        porter.match(rewrite(), exported / "saved", IMAGES)


def test_a_graph_with_old_branches_is_compared_but_not_matched():
    v1.disable_control_flow_v2()
    try:
        with frozen() as x:
            v1.cond(v1.placeholder(tf.bool, name="phase_train"), lambda: -x @ MATRIX, lambda: x @ MATRIX)
    finally:
        v1.enable_control_flow_v2()
    assert porter.compare("g.pb", lambda x: x @ MATRIX, ROWS)
    with pytest.raises(PorterError, match="loops or branches"):
        porter.match("g.pb", nn.Linear(3, 2), ROWS)


@pytest.mark.nightly
def test_match_from_a_cut_graph_on_the_command_line():
    checkpoint(trains=True)
    np.save("rows.npy", ROWS)
    Path("models.py").write_text("import torch\n\ndef build():\n    return torch.nn.Linear(3, 2, bias=False)")
    run("match", "run", "models.py:build", "--input", "rows.npy", "-o", "out.pt", "--start", "x", "--end", "logits")
    assert np.array_equal(torch.load("out.pt")["weight"].numpy().T, MATRIX)


def test_match_writes_no_plugin_from_a_saved_model_and_fills_none():
    np.save("rows.npy", ROWS)
    words = ["--input", "rows.npy", "-o", "out.pt"]
    assert "Leave out --plugin" in run("match", "g.pb", "models.py:build", *words, "--plugin", "mine", status=2).err
    assert "in place of g.pb" in run("match", "models.py:build", "g.pb", *words, status=2).err
