"""ONNX files, judged by ONNX Runtime or by the torch model that they were exported from."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from onnxruntime import quantization
from torch import nn

import porter
from onnx_translation_kit import Checked, normal, saved
from porter.frameworks.onnx.lowering import reader

pytestmark = pytest.mark.filterwarnings("ignore")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).reshape(x.shape[0], -1, 3, 2, 8).permute(2, 0, 3, 1, 4)
        mixed = (q @ k.transpose(-1, -2) / 8**0.5).softmax(-1) @ v
        return x + nn.functional.gelu(self.out(mixed.transpose(1, 2).flatten(2)))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.Sequential(*(Block() for _ in range(4))), nn.Linear(16, 5)

    def forward(self, x):
        return self.head(self.blocks(x).mean(1))


def cnn(seed):
    torch.manual_seed(seed)
    layers = [nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 6, 3), nn.BatchNorm2d(6)]
    model = nn.Sequential(*layers, nn.ReLU(), nn.Flatten(), nn.Linear(96, 4), nn.Softmax(1))
    model(torch.randn(4, 3, 8, 8) + 1)
    return model.eval()


def exported(model, *shape, **options):
    torch.onnx.export(model.eval(), (torch.randn(shape),), "model.onnx", **{"dynamo": False, **options})
    return "model.onnx"


@pytest.mark.parametrize("options", [{"opset_version": 13}, {"dynamo": True}], ids=["old exporter", "new exporter"])
def test_an_exported_model_comes_back_with_its_layers_and_names_for_any_batch(options):
    torch.manual_seed(0)
    source, x = Encoder(), normal(3, 6, 16)
    translated = Checked(exported(source, 1, 6, 16, **options))
    assert (translated.kinds.count("LayerNorm"), translated.kinds.count("Linear")) == (4, 9)
    assert translated.text.count("nn.Module)") == 2
    assert "F.scaled_dot_product_attention" in translated.text and "F.gelu" in translated.text
    # Other weights show that each name leads to its own layer.
    for tensor in source.parameters():
        tensor.data += 0.1 * torch.randn_like(tensor)
    translated.model.load_state_dict(source.state_dict())
    np.testing.assert_allclose(translated(x)[0], source(torch.tensor(x)).detach(), atol=1e-5)


def test_a_file_without_names_has_its_repeats_found():
    model = onnx.load(exported(Encoder(), 1, 6, 16, opset_version=13))
    for tensor in model.graph.initializer:
        tensor.CopyFrom(onnx.numpy_helper.from_array(normal(*tensor.dims, seed=len(tensor.name)) / 4, tensor.name))
    numbers = {}
    for node in model.graph.node:
        node.name = ""
        for side in (node.input, node.output):
            side[:] = [numbers.setdefault(name, str(len(numbers))) for name in side]
    for named in (*model.graph.initializer, *model.graph.input, *model.graph.output):
        named.name = numbers[named.name]
    onnx.save(model, "model.onnx")
    translated = Checked("model.onnx").agrees_on(normal(1, 6, 16))
    assert translated.kinds.count("AttentionBlock") == 4 and translated.text.count("nn.Module)") == 2


def test_a_batch_is_not_freed_if_the_samples_would_mix():
    text = "g (float[1,4] x) => (float[1,4] y) { m = ReduceMax(x) \n y = Sub(x, m) }"
    assert Checked(saved(text)).result._inputs == ["x: (1, 4)"]


def test_a_wrong_reader_fails_the_proof(monkeypatch):
    monkeypatch.setitem(reader._BY_DOMAIN[""], "Tanh", lambda node, x: node.graph.apply("softsign", x))
    result = porter.translate(saved("g (float[n,4] x) => (float[n,4] y) { y = Tanh(x) }"), "net.pt")
    assert result.passed is False and not Path("net.pt").exists()


BRANCH = """g (float[n,4] x, int64 rate) => (float[n,4] y) {
    fast = Constant <value_int = 16000> ()
    is_fast = Equal(rate, fast)
    y = If (is_fast) <then_branch = a () => (float[n,4] z) { z = MatMul(x, w) },
                      else_branch = b () => (float[n,4] z) { t = MatMul(x, v) \n z = Tanh(t) }>
}"""


def test_both_branches_are_translated_and_proven(monkeypatch):
    source = saved(BRANCH, w=normal(4, 4), v=normal(4, 4, seed=1))
    Checked(source).agrees_on(normal(2, 4), np.int64(16000)).agrees_on(normal(2, 4), np.int64(3))
    monkeypatch.setitem(reader._BY_DOMAIN[""], "Tanh", lambda node, x: node.graph.apply("softsign", x))
    assert porter.translate(source, "other.pt").passed is False


def test_the_verdict_names_a_branch_that_no_input_took():
    text = """g (float[n,4] x) => (float[n,4] y) {
        top = ReduceMax <keepdims = 0> (x)
        limit = Constant <value_float = 1e30> ()
        is_huge = Greater(top, limit)
        y = If (is_huge) <then_branch = a () => (float[n,4] z) { z = Tanh(x) },
                          else_branch = b () => (float[n,4] z) { z = MatMul(x, w) }>
    }"""
    result = porter.translate(saved(text, w=normal(4, 4)), "net.pt")
    assert "no input took the branch then" in str(result) and "branch otherwise" not in str(result)


def test_loops_that_count_and_loops_that_test():
    counted = """g (float[t,2,4] x) => (float[2,4] last, float[t,2,4] all) {
        count = Shape <end = 1> (x)
        rounds = Squeeze(count)
        last, all = Loop (rounds, , start)
        <body = b (int64 i, bool c, float[2,4] h) => (bool d, float[2,4] k, float[2,4] o) {
            row = Gather(x, i)
            mixed = MatMul(h, w)
            k = Mul(row, mixed)
            o = Tanh(k)
            d = Identity(c)
        }>
    }"""
    translated = Checked(saved(counted, w=normal(4, 4) / 2, start=normal(2, 4))).agrees_on(normal(5, 2, 4))
    assert "unroll(" in translated.text
    testing = """g (float[2,4] x) => (float[2,4] y) {
        go = Constant <value = bool {1}> ()
        y = Loop (, go, x) <body = b (int64 i, bool c, float[2,4] h) => (bool d, float[2,4] k) {
            half = Constant <value_float = 0.5> ()
            k = Mul(h, half)
            size = ReduceL1 <keepdims = 0> (k)
            d = Greater(size, half)
        }>
    }"""
    assert "repeat_while(" in Checked(saved(testing)).agrees_on(100 * normal(2, 4)).text


def test_functions_and_external_data():
    text = """g (float[n,4] x) => (float[n,300] y) { h = local.Leak <slope = 0.3> (x) \n y = MatMul(h, w) }
    <domain: "local", opset_import: ["" : 18]> Leak <slope> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }"""
    onnx.save(onnx.load(saved(text, w=normal(4, 300))), "model.onnx", save_as_external_data=True, location="data")
    assert Checked("model.onnx").agrees_on(normal(2, 4)).kinds == ["Linear"]


def test_the_runtimes_fused_operators():
    text = """g (int32[n,t] ids, int32[n,t] kinds) => (float[n,t,8] y) {
        x, count = com.microsoft.EmbedLayerNormalization (ids, kinds, words, places, segments, gamma, beta)
        a = com.microsoft.Attention <num_heads = 2, unidirectional = 1> (x, qkv, qkv_bias)
        s = com.microsoft.SkipLayerNormalization <epsilon = 1e-5> (a, x, gamma, beta, bias)
        m = com.microsoft.MultiHeadAttention <num_heads = 4> (s, x, a, qkv_bias)
        p = com.microsoft.FusedMatMul <alpha = 0.5, transB = 1> (m, square)
        f = com.microsoft.FastGelu (p, bias)
        q = com.microsoft.QuickGelu (f)
        y = com.microsoft.BiasGelu (q, beta)
    }"""
    shapes = {
        "words": (20, 8),
        "places": (64, 8),
        "segments": (2, 8),
        "qkv": (8, 24),
        "qkv_bias": (24,),
        "square": (8, 8),
    }
    shapes |= dict.fromkeys(("gamma", "beta", "bias"), (8,))
    source = saved(text, **{name: normal(*shape, seed=seed) / 2 for seed, (name, shape) in enumerate(shapes.items())})
    ids = np.arange(10, dtype=np.int32).reshape(2, 5)
    Checked(source).agrees_on(ids, ids % 2)


def test_a_norm_whose_statistics_are_computed():
    text = """g (float[1,3,4,4] x) => (float[1,3,4,4] y) {
        c = Conv(x, w)
        mean = ReduceMean <keepdims = 0, axes = [0, 2, 3]> (c)
        variance = ReduceSumSquare <keepdims = 0, axes = [0, 2, 3]> (c)
        y = BatchNormalization(c, gamma, gamma, mean, variance)
    }"""
    Checked(saved(text, 13, w=normal(3, 3, 1, 1), gamma=normal(3))).agrees_on(normal(1, 3, 4, 4))


def test_scores_that_are_all_tiny_can_be_proven():
    text = "g (float[n,4] x) => (float[n,3] y) { h = Gemm(x, w, b) \n y = Sigmoid(h) }"
    result = Checked(saved(text, w=normal(4, 3) / 9, b=np.full(3, -13, np.float32))).result
    assert "last sigmoid in float64" in result.report.oracle


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = iter([{"x": normal(1, 3, 8, 8, seed=seed)} for seed in range(8)])

    def get_next(self):
        return next(self.batches, None)


@pytest.mark.parametrize("form", [quantization.QuantFormat.QDQ, quantization.QuantFormat.QOperator])
def test_a_quantized_file_becomes_a_float_model_with_the_relus_that_its_ranges_stood_for(form):
    source, x = cnn(0), normal(2, 3, 8, 8)
    unsigned = quantization.QuantType.QUInt8
    exported(source, 1, 3, 8, 8, input_names=["x"])
    quantization.quantize_static("model.onnx", "int8.onnx", Calibration(), form, activation_type=unsigned)
    assert "Relu" not in {node.op_type for node in onnx.load("int8.onnx").graph.node}
    translated = Checked("int8.onnx")
    assert translated.result.report.loss.error > 0
    np.testing.assert_allclose(translated(x)[0], source(torch.tensor(x)).detach(), atol=0.01)


def test_logits_and_the_note_without_them():
    source, x = cnn(0), normal(2, 3, 8, 8)
    assert "ends in a softmax" in str(Checked(exported(source, 1, 3, 8, 8)).result)
    translated = Checked("model.onnx", logits=True)
    assert "softmax(" not in translated.text and "gives logits" in str(translated.result)
    np.testing.assert_allclose(translated(x)[0], source[:-1](torch.tensor(x)).detach(), atol=1e-5)


def test_match_fills_a_class_whose_norms_the_exporter_folded():
    source, target, x = cnn(0), cnn(1), torch.tensor(normal(2, 3, 8, 8))
    found = porter.match(exported(source, 1, 3, 8, 8), target, normal(2, 3, 8, 8, seed=1))
    assert found.passed, str(found)
    assert found.key_map["7.weight"] == "7.weight"
    torch.testing.assert_close(target(x), source(x))
    target[2] = nn.SiLU()
    assert not porter.match("model.onnx", target, normal(2, 3, 8, 8)).passed


def test_match_finds_the_norms_that_a_file_spells_out():
    source, target = Encoder(), Encoder().eval()
    for tensor in source.parameters():
        tensor.data += 0.1 * torch.randn_like(tensor)
    assert porter.match(exported(source, 1, 6, 16, opset_version=13), target, normal(1, 6, 16, seed=1)).passed
    torch.testing.assert_close(target.state_dict(), source.state_dict())


def test_one_error_lists_every_operator_that_is_left_out_and_a_plugin_can_add_one():
    text = "g (float[n,2,2] x) => (float[m] y, float[n] z) { y = Unique(x) \n h = Tanh(x) \n z = local.Trace(h) }"
    with pytest.raises(porter.PorterError, match=r"(?s)Unique: it has no translator.*Trace: it has no translator"):
        porter.translate(saved(text), "net.pt")
    Path("mine.py").write_text(
        "from porter.plugin import Translator, hookimpl\n"
        "@hookimpl\n"
        "def porter_layers():\n"
        "    return [Translator('onnx.Erf', lambda code, step, x: f'1 - torch.special.erfc({x})')]\n"
    )
    saved("g (float[n,4] x) => (float[n,4] y) { y = Erf(x) }")
    arguments = ["translate", "model.onnx", "-o", "net.pt", "--plugin-file", "mine.py"]
    # It must not need TensorFlow.
    code = (
        f"import sys; sys.modules['tensorflow'] = None; from porter.cli import main; sys.argv[1:] = {arguments}; main()"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "erfc" in Path("net_pt.py").read_text()


def test_an_attribute_that_no_reader_asks_for_is_refused():
    text = "g (float[t,1,3] x) => (float[t,1,1,2] y) { y = GRU <hidden_size = 2, clip = 0.1> (x, w, r) }"
    with pytest.raises(porter.PorterError, match="GRU: it has no translator that reads its clip"):
        porter.translate(saved(text, w=normal(1, 6, 3), r=normal(1, 6, 2)), "net.pt")


BOUNDS = st.integers(-9, 9) | st.sampled_from([-(2**63), 2**63 - 1])


@settings(max_examples=25)
@given(BOUNDS, BOUNDS, st.sampled_from([-3, -1, 1, 2]), st.booleans(), st.integers(1, 8))
def test_a_slice_and_its_length_hold_for_any_bounds(start, stop, stride, is_free, length):
    text = f"""g (float[2,{"t" if is_free else length}] x) => (float[2,m] y, int64[2] shape) {{
        y = Slice(x, start, stop, axis, stride)
        shape = Shape(y)
    }}"""
    # The runtime and the specification differ on what the largest integer means for a backward slice.
    stop = min(stop, 9) if stride < 0 else stop
    source = saved(text, start=[start], stop=[stop], axis=[1], stride=[stride])
    Checked(source, verify=False).agrees_on(normal(2, length))


@settings(max_examples=25)
@given(st.data())
def test_windows_hold_for_any_settings(data):
    size, stride, dilation = (data.draw(st.integers(1, most)) for most in (3, 3, 2))
    kind = data.draw(st.sampled_from(["Conv", "ConvTranspose", "MaxPool", "AveragePool"]))
    before, after = (data.draw(st.integers(0, size - 1)) for _ in range(2))
    options = f"kernel_shape = [{size}], strides = [{stride}], pads = [{before}, {after}]"
    options += f", ceil_mode = {data.draw(st.integers(0, 1))}" if "Pool" in kind else f", dilations = [{dilation}]"
    operands = "x" if "Pool" in kind else "x, w"
    text = f"g (float[n,2,t] x) => (float[n,2,m] y) {{ y = {kind} <{options}> ({operands}) }}"
    Checked(saved(text, 22, w=normal(2, 2, size)), verify=False).agrees_on(normal(2, 2, data.draw(st.integers(6, 11))))


@pytest.mark.nightly
def test_no_conformance_case_is_wrong():
    import onnx_conformance

    outcomes = {name: outcome for name, _, outcome, _ in onnx_conformance.results()}
    assert [name for name in outcomes if outcomes[name] == "wrong"] == []
    assert list(outcomes.values()).count("right") > 1605


def test_other_external_weights_do_not_replace_a_translation():
    torch.onnx.export(nn.Linear(32, 32), (torch.zeros(2, 32),), "model.onnx", dynamo=False)
    onnx.save(onnx.load("model.onnx"), "model.onnx", save_as_external_data=True, location="weights")
    for _ in range(2):
        porter.translate("model.onnx", "out.pt", verify=False)
    Path("weights").write_bytes(bytes(Path("weights").stat().st_size))
    with pytest.raises(porter.PorterError, match="--force"):
        porter.translate("model.onnx", "out.pt", verify=False)
