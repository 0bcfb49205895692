"""A new batch size, checked here against the original on one sample at a time."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper, parser

from helpers import error, files_here
from porter.jobs.onnx.batch.rewriter import BatchRewriter
from porter.onnx import Batch, Insert, Preprocess, edit
from porter.support.errors import PorterError


def noise(*shape):
    return np.random.default_rng(len(shape) + sum(shape)).normal(size=shape).astype(np.float32)


def save(text, **weights):
    model = parser.parse_model('<ir_version: 9, opset_import: ["": 18]> net ' + text)
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(one), name) for name, one in weights.items())
    onnx.save(model, "in.onnx")
    return "in.onnx"


def output(path, feed):
    return onnxruntime.InferenceSession(path).run(None, feed)[0]


GRU = {"w": noise(1, 18, 4), "r": noise(1, 18, 6)}
STEPS = "steps = Transpose <perm = [1, 0, 2]> (x)"
# The graph, its weights, each input's batch axis, and the output's.
MODELS = {
    "a state that is listed first": (
        f"""(float[1,1,6] h, float[1,5,4] x) => (float[1,1,6] y) {{
            {STEPS} every, y = GRU <hidden_size = 6> (steps, w, r, , , h) }}""",
        GRU, {"h": 1, "x": 0}, 1,
    ),
    "a time-major sequence and a zero state": (
        "(float[5,1,4] x) => (float[5,1,1,6] y) { y = GRU <hidden_size = 6> (x, w, r, , , zero) }",
        GRU | {"zero": np.zeros((1, 1, 6), np.float32)}, {"x": 1}, 2,
    ),
    "the states of two layers in one input": (
        f"""(float[1,5,4] x, float[2,1,6] h) => (float[1,1,6] y) {{
            {STEPS} first, second = Split <num_outputs = 2> (h)
            every, last = GRU <hidden_size = 6> (steps, w, r, , , first) y = Add (last, second) }}""",
        GRU, {"x": 0, "h": 1}, 1,
    ),
    "a class token": (
        """(float[1,5,4] x) => (float[1,6,4] y) { wide = Expand (token, shape) y = Concat <axis = 1> (wide, x) }""",
        {"token": noise(1, 1, 4), "shape": [1, 1, 4]}, {"x": 0}, 0,
    ),
    "resize and expand": (
        """(float[1,1,4,4] x) => (float[1,2,8,8] y) { up = Resize (x, , , sizes) y = Expand (up, shape) }""",
        {"sizes": [1, 1, 8, 8], "shape": [1, 2, 8, 8]}, {"x": 0}, 0,
    ),
    "heads merged with the batch, and a mask for each head": (
        f"""(float[1,5,8] x) => (float[1,5,8] y) {{
            {STEPS} heads = Reshape (steps, split) q = Transpose <perm = [1, 0, 2]> (heads)
            k = Transpose <perm = [0, 2, 1]> (q) scores = MatMul (q, k) masked = Add (scores, mask)
            weights = Softmax (masked) mixed = MatMul (weights, q) back = Transpose <perm = [1, 0, 2]> (mixed)
            rows = Reshape (back, flat) projected = Gemm (rows, w) whole = Reshape (projected, joined)
            y = Transpose <perm = [1, 0, 2]> (whole) }}""",
        {"split": [5, -1, 4], "mask": noise(2, 5, 5), "flat": [5, 8], "w": noise(8, 8), "joined": [5, 1, 8]},
        {"x": 0}, 0,
    ),
    "a slice whose end is computed, as in a traced export": (
        """(float[1,5,8] x) => (float[1,20] y) {
            sizes = Shape (x) width = Gather (sizes, last) half = Div (width, last) part = Slice (x, zero, half, last)
            turned = Transpose <perm = [1, 0, 2]> (part) heads = Reshape (turned, split)
            back = Transpose <perm = [1, 0, 2, 3]> (heads) y = Flatten (back) }""",
        {"last": [2], "zero": [0], "split": [5, 1, 2, 2]}, {"x": 0}, 0,
    ),
    "a mask that is read at constant coordinates": (
        "(float[1,3] x) => (float[1,2] y) { y = GatherND (x, where) }", {"where": [[[0, 2], [0, -3]]]}, {"x": 0}, 0,
    ),
    "a row that each sample picks, as in a traced export": (
        """(float[1,5,4] x) => (float[1,4] y) {
            sums = ReduceSum <keepdims = 0> (x, last) best = ArgMax <axis = 1, keepdims = 0> (sums)
            rows = Flatten <axis = 2> (x) y = Gather (rows, best) }""",
        {"last": [2]}, {"x": 0}, 0,
    ),
    "sizes that are measured on constant indices": (
        """(float[1,3] x) => (float[1,2] y) {
            rows = Flatten <axis = 2> (x) picked = Gather (rows, where) sizes = Shape (where)
            y = Reshape (picked, sizes) }""",
        {"where": [[2, 0]]}, {"x": 0}, 0,
    ),
    "constant elements": (
        "(float[1,3] x) => (float[1,2] y) { y = GatherElements <axis = 1> (x, at) }", {"at": [[2, 0]]}, {"x": 0}, 0,
    ),
    "an assignment to a slice": (
        "(float[1,3,4] x, float[1,1,4] row) => (float[1,3,4] y) { y = ScatterND (x, where, row) }",
        {"where": [[[0, 1]]]}, {"x": 0, "row": 0}, 0,
    ),
    "a loop with a constant first state": (
        """(float[1,4] x) => (float[1,4] y, float[2,1,4] every) { y, every = Loop (turns, , zero) <
            body = turn (int64 n, bool go, float[1,4] h) => (bool again, float[1,4] next, float[1,4] kept) {
                again = Identity (go) both = Concat <axis = 1> (h, x) row = Reshape (both, wide)
                next = MatMul (row, w) kept = Identity (next) }> }""",
        {"turns": 2, "zero": np.zeros((1, 4), np.float32), "wide": [1, 8], "w": noise(8, 4)}, {"x": 0}, 0,
    ),
    "a scan over the steps": (
        """(float[1,5,4] x) => (float[1,5,4] y) { last, y = Scan (zero, x) <
            num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [1],
            body = turn (float[1,4] h, float[1,4] step) => (float[1,4] next, float[1,4] kept) {
                next = Add (h, step) kept = Reshape (next, row) }> }""",
        {"zero": np.zeros((1, 4), np.float32), "row": [1, 4]}, {"x": 0}, 0,
    ),
    "elements written over zeros": (
        "(float[1,2] x) => (float[1,3] y) { y = ScatterElements <axis = 1> (zero, at, x) }",
        {"zero": np.zeros((1, 3), np.float32), "at": [[2, 0]]}, {"x": 0}, 0,
    ),
    "a constant grid": (
        "(float[1,2,4,4] x) => (float[1,2,3,3] y) { y = GridSample (x, grid) }", {"grid": noise(1, 3, 3, 2)},
        {"x": 0}, 0,
    ),
    "copies of the whole batch": (
        """(float[1,4] x) => (float[1,2,4] y) {
            copies = Tile (x, twice) apart = Reshape (copies, sizes) y = Transpose <perm = [1, 0, 2]> (apart) }""",
        {"twice": [2, 1], "sizes": [2, 1, 4]}, {"x": 0}, 0,
    ),
    "an input without a batch": (
        "(float[1,4] x, float[4,1] w) => (float[1,1] y) { y = MatMul (x, w) }", {}, {"x": 0, "w": None}, 0,
    ),
}  # fmt: skip


@pytest.mark.parametrize("size", ["N", 4])
@pytest.mark.parametrize("name", MODELS)
def test_the_batch_is_followed(name, size):
    text, weights, axes, output_axis = MODELS[name]
    result = edit(save(text, **weights), [Batch(size=size)], "out.onnx")
    assert result.passed, result.report.cause
    feed = {}
    for fed in onnxruntime.InferenceSession("in.onnx").get_inputs():
        feed[fed.name] = noise(*(4 if axis == axes[fed.name] else length for axis, length in enumerate(fed.shape)))
    alone = [
        output("in.onnx", {key: one if axes[key] is None else one.take([n], axes[key]) for key, one in feed.items()})
        for n in range(4)
    ]
    assert error(np.concatenate(alone, output_axis), output("out.onnx", feed)) < 1e-5


def test_a_batch_of_two_is_freed_after_other_edits():
    text = "(float[2,3,4] x) => (float[6,4] y) { shifted = Add (x, same) y = Reshape (shifted, rows) }"
    path = save(text, same=np.stack([noise(3, 4)] * 2), rows=[6, 4])
    assert edit(path, [Preprocess(std=2), Insert(op="Relu", after="y"), Batch(size="N")], "out.onnx").passed
    assert output("out.onnx", {"x": noise(5, 3, 4)}).shape == (15, 4)


@pytest.mark.parametrize(
    ("text", "weights", "words"),
    [
        ("(float[1,4] x) => (float[1,4] y) { y = Softmax <axis = 0> (x) }", {}, "Softmax -> y works along"),
        ("(float[1,4] x) => (float[4] y) { y = Squeeze (x) }", {}, "Squeeze -> y works along"),
        ("(float[1,4] x) => (float[3,4] y) { y = Add (x, table) }", {"table": noise(3, 4)}, "Add -> y broadcasts"),
        ("(float[2,4] x) => (float[2,4] y) { y = Add (x, table) }", {"table": noise(2, 4)}, "reads table"),
        (
            "(float[1,4] x) => (float[1,8] y) { copies = Tile (x, twice) y = Reshape (copies, row) }",
            {"twice": [2, 1], "row": [1, 8]},
            "would merge the samples into axis 1",
        ),
    ],
)
def test_samples_that_do_not_stay_apart_are_refused(text, weights, words):
    with pytest.raises(PorterError, match=words):
        edit(save(text, **weights), [Batch(size="N")], "out.onnx", verify=False)
    assert files_here() == ["in.onnx"]


def test_the_proof_catches_a_batch_on_the_wrong_axis(monkeypatch):
    def careless(self, reshape, sizes, axis):
        sizes[:] = {"heads": [-1, 2, 4]}.get(reshape.outputs[0].name, sizes)
        return sizes[axis] if -1 in sizes else -1

    monkeypatch.setattr(BatchRewriter, "_free", careless)
    text, weights, _, _ = MODELS["heads merged with the batch, and a mask for each head"]
    path = save(text.replace("Add (scores, mask)", "Identity (scores)"), **weights | {"split": [5, 2, 4]})
    assert edit(path, [Batch(size="N")], "out.onnx").passed is False


BRANCHES = """(float[1,2,2] x, bool flag) => (float[1,4] y) {{ y = If (flag) <
    then_branch = a () => (float[1,4] flat) {{ flat = Flatten (x) }},
    else_branch = b () => (float[1,4] other) {{ row = Reshape (x, sizes) other = {} }}> }}"""


def test_both_branches_get_the_batch():
    result = edit(save(BRANCHES.format("Neg (row)"), sizes=[1, 4]), [Batch(size="N")], "out.onnx")
    assert result.passed
    assert "the other value of flag" in result.report.derived
    x = noise(4, 2, 2)
    assert np.array_equal(output("out.onnx", {"x": x, "flag": np.array(False)}), -x.reshape(4, 4))


def test_samples_that_mix_in_a_branch_are_refused():
    with pytest.raises(PorterError, match="cannot change the batch size"):
        edit(save(BRANCHES.format("Softmax <axis = 0> (row)"), sizes=[1, 4]), [Batch(size="N")], "out.onnx")


def test_the_proof_catches_a_branch_that_does_not_run(monkeypatch):
    monkeypatch.setattr(BatchRewriter, "run", lambda self: None)
    text = BRANCHES.format("Neg (row)")
    result = edit(save(text, sizes=[1, 4]), [Batch(size="N")], "out.onnx")
    assert result.passed is False
    assert "only the source runs on the other value of flag" in result.report.cause.message


def test_one_given_sample_does_not_prove_a_batch():
    path = save("(int64[1,4] x) => (float[1,4] y) { real = Cast <to = 1> (x) y = Trilu (real) }")
    np.save("one.npy", np.array([[3, 1, 4, 5]]))
    result = edit(path, [Batch(size="N")], "out.onnx", inputs="one.npy")
    assert result.passed is False
    with pytest.raises(PorterError, match="Give 3 different samples"):
        edit(path, [Batch(size="N")], "out.onnx", inputs="one.npy", only_given_inputs=True)
