"""Edits, checked here in onnxruntime apart from porter's own proof."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper, parser

import porter
from helpers import error, files_here, run
from porter.frameworks.onnx.session import Session
from porter.jobs.onnx import edit as edit_job
from porter.onnx import Batch, Cut, Insert, Preprocess, Remove, Rename, SetAttribute, edit
from porter.support.errors import PorterError

pytestmark = pytest.mark.quick

FACE = """<ir_version: {ir}, opset_import: ["": 11], metadata_props: ["licence": "mine"], producer_name: "maker">
face (float[1,3,4,5] input_xxx{listed}) => (float[1,2,20] score) {{
    features = Conv(input_xxx, kernel)
    [twin] kept = Relu(features)
    [other] dropped = Dropout(kept)
    flat = Reshape(dropped, shape)
    [last] score = Softmax<axis=1>(flat)
}}"""
CONTROL = """<ir_version: 8, opset_import: ["": 16, "local": 1]>
control (float[2] x, bool flag) => (float[2] y, float[2] looped) <int64 two = {2}, bool yes = {1}> {
    a = local.Twice(x)
    b = Neg(a)
    y = If(flag) <then_branch = t () => (float[2] inner) { inner = Add(b, x) },
                  else_branch = e () => (float[2] other) { other = Abs(b) }>
    looped = Loop(two, yes, b) <body = l (int64 i, bool go, float[2] x) => (bool on, float[2] more) {
        on = Identity(go)
        more = Mul(x, x)
    }>
}
<domain: "local", opset_import: ["": 16]>
Twice (v) => (w) { w = Add(v, v) }"""
KERNEL = np.random.default_rng(0).normal(size=(2, 3, 1, 1)).astype(np.float32)
X = np.random.default_rng(1).uniform(0, 255, (1, 3, 4, 5)).astype(np.float32)
ONNX_DATA = Path(onnx.__file__).parent / "backend/test/data"


def face(ir=6, change=None, **options):
    model = parser.parse_model(FACE.format(ir=ir, listed=", float[2,3,1,1] kernel, int64[3] shape" * (ir < 4)))
    shape = np.array([1, 2, 20])
    model.graph.initializer.extend([numpy_helper.from_array(KERNEL, "kernel"), numpy_helper.from_array(shape, "shape")])
    if change:
        change(model.graph)
    onnx.save(model, "face.onnx", **options)
    return "face.onnx"


def name_alike(graph):
    graph.node[2].name = "twin"


def outputs(path, **feed):
    return onnxruntime.InferenceSession(path).run(None, feed)


def edited(path, *edits):
    result = edit(path, edits, "out.onnx", force=True)
    assert result.passed, result.report.cause
    onnx.checker.check_model("out.onnx", full_check=True)
    return onnx.load("out.onnx"), result


@pytest.mark.parametrize("ir", [3, 6])
def test_rename_and_preprocess_keep_versions_and_make_no_cycle(ir):
    flags = ["--rename", "input_xxx=data", "--mean", "127.5", "--std", "127.5", "--remove", "dropped"]
    assert run("onnx", "edit", face(ir), "-o", "fixed.onnx", *flags, "--json").json["moved"] == {"score": 0}
    model = onnx.load("fixed.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert (model.ir_version, model.opset_import[0].version, model.producer_name) == (ir, 11, "maker")
    assert model.metadata_props[0].value == "mine"
    assert [node.op_type for node in model.graph.node] == ["Sub", "Div", "Conv", "Relu", "Reshape", "Softmax"]
    assert error(outputs("face.onnx", input_xxx=(X - 127.5) / 127.5)[0], outputs("fixed.onnx", data=X)[0]) < 1e-6


def test_preprocessing_has_one_order_whatever_the_flags():
    flags = [
        "--std",
        "50,60,70",
        "--mean",
        "104, 117, 123",
        "--swap-rb",
        "--input-layout",
        "NHWC",
        "--input-dtype",
        "uint8",
    ]
    run("onnx", "edit", face(), "-o", "fixed.onnx", *flags)
    pixels = X.transpose(0, 2, 3, 1).astype(np.uint8)
    prepared = ((pixels[..., ::-1] - np.float32([104, 117, 123])) / np.float32([50, 60, 70])).transpose(0, 3, 1, 2)
    assert error(outputs("face.onnx", input_xxx=prepared)[0], outputs("fixed.onnx", input_xxx=pixels)[0]) < 1e-6


def test_a_wrong_edit_fails_its_proof_and_writes_nothing(monkeypatch):
    def careless(draft, step):
        right(draft, step)
        next(node for node in draft.graph if node.op_type == "Sub").op_type = "Add"

    right = edit_job._APPLY[Preprocess]
    monkeypatch.setitem(edit_job._APPLY, Preprocess, careless)
    result = edit(face(), [Preprocess(mean=0.5)], "out.onnx")
    assert (result.passed, result.report.first_divergence, files_here()) == (False, "features", ["face.onnx"])


def test_stale_shapes_and_unsorted_nodes_are_mended():
    def spoil(graph):
        graph.value_info.append(onnx.helper.make_tensor_value_info("kept", 1, [1, 2, 4, 5]))
        name_alike(graph)
        graph.node.reverse()

    model, result = edited(
        face(change=spoil), SetAttribute(node="features", name="dilations", value=[2, 2]), Batch(size="N")
    )
    assert model.graph.node[0].op_type == "Conv" and result.moved["score"] < 1e-6
    assert {info.name: info.type.tensor_type.shape.dim[0].dim_param for info in model.graph.value_info}["kept"] == "N"


@pytest.mark.parametrize("size", [4, "batch"])
def test_a_new_batch_size_reaches_the_reshapes(size):
    edited(face(), Batch(size=size))
    batch = np.concatenate([X * scale for scale in (0.01, 0.02, 0.03, 0.04)])
    assert error(outputs("face.onnx", input_xxx=batch[2:3])[0], outputs("out.onnx", input_xxx=batch)[0][2:3]) < 1e-6


def test_removing_the_last_node_keeps_the_outputs_name():
    model, result = edited(face(), Remove(node="last"))
    assert [output.name for output in model.graph.output] == ["score"] and result.moved["score"] > 0.5
    assert (
        error(
            np.maximum(np.einsum("oi,nihw->nohw", KERNEL[..., 0, 0], X), 0).reshape(1, 2, 20),
            outputs("out.onnx", input_xxx=X)[0],
        )
        < 1e-6
    )


def test_a_cut_prunes_what_it_leaves_dead():
    model, _ = edited(face(3), Cut(tensor="kept"))
    assert [[one.name for one in part] for part in (model.graph.input, model.graph.initializer)] == [
        ["input_xxx", "kernel"],
        ["kernel"],
    ]
    assert len(model.graph.node) == 2


def test_bodies_follow_a_rename_and_keep_their_own_names():
    onnx.save(parser.parse_model(CONTROL), "control.onnx")
    model, _ = edited("control.onnx", Rename(tensor="x", to="inner"), Rename(tensor="b", to="c"), Remove(node="a"))
    assert len(model.functions) == 1
    x = np.float32([1, 2])
    assert np.array_equal(outputs("out.onnx", inner=x, flag=np.array(False)), [x, x**4])
    assert np.array_equal(outputs("out.onnx", inner=x, flag=np.array(True))[0], [0, 0])
    edited("control.onnx", Cut(tensor="y"), Preprocess(mean=1), Remove(node="other"))
    assert np.array_equal(outputs("out.onnx", x=x, flag=np.array(False))[0], -2 * (x - 1))


def test_a_recipe_inserts_operators_with_their_constants():
    recipe = """version = 1
[[edit]]
kind = "insert"
op = "Clip"
after = "features"
constants = ["", 2]
[[edit]]
kind = "insert"
op = "ArgMax"
after = "score"
attributes = { axis = 2, keepdims = 0 }
"""
    Path("r.toml").write_bytes(recipe.replace("\n", "\r\n").encode("utf-8-sig"))
    assert "score: its shape changed" in run("onnx", "edit", face(), "-o", "out.onnx", "--recipe", "r.toml").out
    features = np.clip(np.einsum("oi,nihw->nohw", KERNEL[..., 0, 0], X / 255), 0, 2)
    assert np.array_equal(outputs("out.onnx", input_xxx=X / 255)[0], features.reshape(1, 2, 20).argmax(2))
    model, _ = edited(face(), Insert(op="Mul", before="kept", constants=[2]))
    assert next(node for node in model.graph.node if node.op_type == "Mul").output == ["kept"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--remove", "twin"], "ambiguous: it could be Relu -> kept, Dropout -> dropped"),
        (["--rename", "input_xx=data"], "Did you mean input_xxx"),
        (["--rename", "kept=flat"], "already is a tensor flat"),
        (["--mean", "1,2"], "no axis of 2 channels"),
        (["--std", "0"], "std must not be 0"),
        (["--recipe", "r.toml"], "r.toml, edit 2 (rename): to: Field required"),
        ([], "no edit"),
    ],
)
def test_a_bad_edit_is_named_and_writes_nothing(flags, words):
    Path("r.toml").write_text('[[edit]]\nkind = "batch"\nsize = 2\n[[edit]]\nkind = "rename"\ntensor = "flat"')
    assert words in run("onnx", "edit", face(change=name_alike), "-o", "out.onnx", *flags, status=2).err
    assert files_here() == ["face.onnx", "r.toml"]


def test_external_data_stays_external_and_is_not_appended_to():
    def enlarge(graph):
        graph.initializer.append(numpy_helper.from_array(np.ones(5000, np.float32), "spare"))

    face(change=enlarge, save_as_external_data=True, size_threshold=0, location="face.data")
    for name in ("first", "second"):
        edited("face.onnx", Rename(tensor="score", to=name))
        assert Path("out.onnx.data").stat().st_size == 20_000
    Path("face.data").unlink()
    assert porter.open("out.onnx")["spare"].sum() == 5000


def test_inspect_shows_the_names():
    out = run("inspect", face(3)).out
    assert all(words in out for words in ("IR 3; opset ai.onnx 11", "input_xxx: float32 1×3×4×5", "kept -> dropped"))


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(
            path,
            id=path.stem,
            marks=[] if "squeezenet" in path.stem or "shuffle" in path.stem else [pytest.mark.nightly],
        )
        for path in sorted(ONNX_DATA.glob("light/*.onnx"))
    ],
)
def test_onnxs_own_models(path):
    name = run("inspect", path, "--json").json["graph"]["inputs"][0]["name"]
    steps = Preprocess(mean=[104, 117, 123], std=58, swap_rb=True, input_layout="nhwc", input_dtype="uint8")
    edited(path, steps, Rename(tensor=name, to="pixels"), Batch(size="N"))
    assert len(outputs("out.onnx", pixels=np.zeros((2, 224, 224, 3), np.uint8))[0]) == 2


def test_a_sentence_encoder_from_the_hub():
    source = "hf://Xenova/all-MiniLM-L6-v2"
    flags = ["--rename", "last_hidden_state=tokens", "--rename", "input_ids=ids", "--batch", "2"]
    assert run("onnx", "edit", source, "-o", "out.onnx", *flags, "--json").json["passed"]
    ids, ones = np.array([[101, 7592, 102], [101, 2088, 102]]), np.ones((2, 3), np.int64)
    rest = {"attention_mask": ones, "token_type_ids": ones * 0}
    assert (
        error(outputs(porter.open(source).path, input_ids=ids, **rest)[0], outputs("out.onnx", ids=ids, **rest)[0])
        < 1e-5
    )


def test_the_flags_ask_which_input_and_a_recipe_takes_the_only_image():
    text = "net (float[1,3,2,2] image, float[1,2] scale) => (float[1,3,2,2] y) { y = Add(image, scale) }"
    onnx.save(parser.parse_model('<ir_version: 8, opset_import: ["": 16]>' + text), "two.onnx")
    command = ["onnx", "edit", "two.onnx", "-o", "out.onnx", "--std", "2"]
    assert "image, scale all are. Name one with --preprocess" in run(*command, status=2).err
    feed = {"image": np.full((1, 3, 2, 2), 8, np.float32), "scale": np.float32([[2, 2]])}
    run(*command, "--preprocess", "scale")
    assert (outputs("out.onnx", **feed)[0] == 9).all()
    edited("two.onnx", Preprocess(std=2))
    assert (outputs("out.onnx", **feed)[0] == 6).all()


def test_external_data_is_followed_to_the_hubs_blobs_and_nowhere_else():
    face(save_as_external_data=True, size_threshold=0, location="face.data")
    snapshot, blobs = Path("repo/snapshots/abc"), Path("repo/blobs")
    snapshot.mkdir(parents=True)
    blobs.mkdir()
    for name, blob in (("face.onnx", "1"), ("face.data", "2")):
        Path(name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    edited(snapshot / "face.onnx", Rename(tensor="kept", to="positive"))
    assert np.array_equal(Session(snapshot / "face.onnx").initializer("kernel"), KERNEL)
    (blobs / "2").rename("elsewhere")
    (snapshot / "face.data").unlink()
    (snapshot / "face.data").symlink_to("../../../elsewhere")
    for opening in (Session, lambda path: edited(path, Rename(tensor="kept", to="positive"))):
        with pytest.raises(PorterError, match="outside the checkpoint's folder"):
            opening(snapshot / "face.onnx")


def test_weights_are_copied_where_the_kernel_cannot(monkeypatch):
    def refuse(*_):
        raise OSError

    def enlarge(graph):
        graph.initializer.append(numpy_helper.from_array(np.arange(5000, dtype=np.float32), "spare"))

    monkeypatch.setattr("os.copy_file_range", refuse, raising=False)
    edited(face(change=enlarge, save_as_external_data=True, location="face.data"), Rename(tensor="score", to="p"))
    assert np.array_equal(porter.open("out.onnx")["spare"], np.arange(5000))


def test_an_edit_sees_the_names_that_earlier_ones_left():
    steps = [Remove(node="flat"), Rename(tensor="kept", to="flat"), Rename(tensor="features", to="shape")]
    model, _ = edited(face(), *steps, Insert(op="Neg", after="flat", name="minus"), Remove(node="minus"))
    assert [node.output[0] for node in model.graph.node] == ["shape", "flat", "dropped", "score"]
    with pytest.raises(PorterError, match="kept"):
        edited(face(), *steps, Cut(tensor="kept"))
