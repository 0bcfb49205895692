"""With `precision`, a lossy target passes if rounding explains its error, and fails if it has a fault as well."""

import copy

import numpy as np
import onnx
import pytest
import torch
import transformers
from onnx import numpy_helper
from onnxruntime import quantization
from torch import nn

import porter
from helpers import error, run
from runtimes import (
    SIZES,
    Case,
    Holding,
    Recurrent,
    check_loss,
    computed,
    dump,
    dynamically_quantized,
    exported,
    fails,
    gpt2,
    halved,
    hooked,
    images,
    llama,
    logits,
    only_rounded,
    onnx_case,
    passes,
    program,
    save,
    seeded,
    tiny_gpt2,
    tiny_llama,
    tiny_resnet,
    tiny_vit,
    tokens,
    weights_of,
)

SQUARE_CONV = "/stages.1/layers.0/layer/layer.1/convolution/Conv"


def bfloat16_llama(scale=None, depth=3, sharpness=1):
    """A bfloat16 copy, whose second attention may have another scale. Both sides' queries grow by `sharpness`."""
    source, ids = tiny_llama(depth), tokens()
    for layer in source.model.layers:
        layer.self_attn.q_proj.weight.data *= sharpness
    copies = [copy.deepcopy(source).bfloat16()]
    if scale:
        copies.append(copy.deepcopy(copies[0]))
        copies[1].model.layers[1].self_attn.scaling = scale
    loss = check_loss("bfloat16", logits(source, ids), *(logits(model, ids) for model in copies))
    return Case(source, copies[-1], ids, loss)


def loud_llama():
    """Two copies of a Llama whose second MLP holds products above 65504: in bfloat16, and in float16."""
    source, ids = tiny_llama(), tokens()
    mlp = source.model.layers[1].mlp
    mlp.gate_proj.weight.data *= 256
    mlp.up_proj.weight.data *= 256
    mlp.down_proj.weight.data /= 1024
    wide, narrow = copy.deepcopy(source).bfloat16(), copy.deepcopy(source).half()
    overflowed = []

    def watch(module, arguments, result):
        if torch.is_tensor(result) and not result.isfinite().all():
            overflowed.append(module)

    with torch.nn.modules.module.register_module_forward_hook(watch):
        assert np.isnan(logits(narrow, ids)).any()
    assert overflowed[0] is narrow.model.layers[1].mlp.down_proj
    loss = check_loss("bfloat16", logits(source, ids), logits(wide, ids))
    return Case(source, wide, ids, loss), Case(source, narrow, ids, np.nan)


def float16_resnet():
    source, batch = tiny_resnet(), images()
    return onnx_case(source, batch, "float16", halved(source, batch, "half.onnx"))


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = ({"x": images(32, seed=seed)} for seed in range(1, 9))

    def get_next(self):
        return next(self.batches, None)


def qdq_resnet(spoil=None):
    """Quantized by channel, and calibrated on other images; `spoil` edits the graph about its one 16×16 convolution."""
    source, batch = tiny_resnet(), images()
    # Seven bits of weight keep ONNX Runtime's sums from overflowing on processors without VNNI.
    options = {"quant_format": quantization.QuantFormat.QDQ, "per_channel": True, "reduce_range": True}
    quantization.quantize_static(exported(source, batch, "float.onnx"), "first.onnx", Calibration(), **options)
    if spoil is None:
        return onnx_case(source, batch, "quantized", "first.onnx")
    model = onnx.load("first.onnx")
    (conv,) = (node for node in model.graph.node if node.name.endswith(SQUARE_CONV))
    spoil(model.graph, conv)
    onnx.save(model, "second.onnx")
    return onnx_case(source, batch, "quantized", "first.onnx", "second.onnx")


def stored(graph, name):
    return next(tensor for tensor in graph.initializer if tensor.name == name)


def store(tensor, values):
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(values), tensor.name))


def shrink_range(graph, conv):
    (quantizer,) = (node for node in graph.node if conv.output[0] in node.input)
    scale = stored(graph, quantizer.input[1])
    store(scale, numpy_helper.to_array(scale) / np.float32(10))


def scale_along_inputs(graph, conv):
    (dequantizer,) = (node for node in graph.node if conv.input[1] in node.output)
    kernel, scales = (stored(graph, name) for name in dequantizer.input[:2])
    steps = numpy_helper.to_array(scales)
    values = numpy_helper.to_array(kernel) * steps[:, None, None, None]
    store(kernel, np.round(values / steps[None, :, None, None]).clip(-64, 64).astype("i1"))


def about_square_conv():
    """The convolution, the nodes that quantize its result, and the node that dequantizes its kernel."""
    graph = onnx.load("second.onnx").graph
    (conv,) = (node for node in graph.node if node.name.endswith(SQUARE_CONV))
    (dequantizer,) = (node for node in graph.node if conv.input[1] in node.output)
    return Holding(SQUARE_CONV, dequantizer.name, *dequantizer.output)


class TestOnlyRounded:
    def test_bfloat16_copy(self):
        """A deep Llama in bfloat16 is right, yet loses more than a faulty one below: no fixed limit suits both."""
        case = bfloat16_llama(depth=16, sharpness=3)
        assert case.loss > 1.2 * bfloat16_llama(scale=9**-0.5).loss
        only_rounded(case, "bfloat16")

    def test_bfloat16_dump_from_the_command(self):
        """A GPT-2 computed in bfloat16 and saved as float32; a dump's loss leaves no room for doubt."""
        case = dump(tiny_gpt2(), gpt2, tokens(), "dump.npz", dtype="bfloat16")
        case.source.save_pretrained("model")
        np.save("ids.npy", case.inputs)
        arguments = ("model", case.target, "--input", "ids.npy", "--precision", "bfloat16", "--json")
        report = run("compare", *arguments).json
        assert report["passed"] is True
        assert report["loss"]["error"] == pytest.approx(case.loss, rel=0.05)
        only_rounded(case, "bfloat16", within=1.05)

    def test_onnx_float16(self):
        """A ResNet after ONNX Runtime's conversion to float16."""
        only_rounded(float16_resnet(), "float16", within=2)

    def test_onnx_dynamic_quantization(self):
        """A ViT after quantize_dynamic."""
        source, batch = tiny_vit(), images()
        case = onnx_case(source, batch, "quantized", dynamically_quantized(source, batch, "small.onnx"))
        only_rounded(case, "quantized")

    def test_onnx_static_quantization(self):
        """A ResNet after quantize_static. That it saturates on inputs far outside its calibration is no fault."""
        only_rounded(qdq_resnet(), "quantized")


class TestFaultBesideRounding:
    def test_attention_scale_in_bfloat16(self):
        """One attention divides by √9 for √8, which leaves the output only twice as far off as rounding does."""
        attention = "model.layers.1.self_attn"
        right, wrong = bfloat16_llama(), bfloat16_llama(scale=9**-0.5)
        passes(right, precision="bfloat16")
        fails(wrong, {attention, f"{attention}.o_proj"}, {"attention"}, precision="bfloat16")

    def test_rope_base_in_a_bfloat16_dump(self):
        """The runtime's RoPE has a base of 500000 for 10000."""
        case = dump(tiny_llama(), llama, tokens(), "dump.npz", dtype="bfloat16", wrong_at="q_turned-0", base=5e5)
        fails(case, {"q_turned-0", "k_turned-0"}, {"positions", "unknown"}, precision="bfloat16")

    def test_scales_on_the_wrong_axis(self):
        """One square kernel was divided by its scales along the input channels, and is multiplied along the outputs."""
        case = qdq_resnet(scale_along_inputs)
        report = fails(case, about_square_conv(), precision="quantized")
        assert report.cause.kind != "precision"


class TestOutOfRange:
    def test_float16_overflow(self):
        """A product in one MLP is too large for float16, though bfloat16 holds it."""
        wide, narrow = loud_llama()
        passes(wide, precision="bfloat16")
        fails(narrow, {"model.layers.1.mlp", "model.layers.1.mlp.down_proj"}, precision="float16")

    def test_calibration_range_too_small(self):
        """The range of one convolution's result is a tenth of what it should be."""
        case = qdq_resnet(shrink_range)
        fails(case, about_square_conv(), precision="quantized")


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.LayerNorm(96), nn.Linear(96, 10)).eval()


ROWS = np.random.default_rng(0).normal(size=(16, 64)).astype("f4")


def with_tanh_gelu(model):
    changed = copy.deepcopy(model)
    changed[1].approximate = "tanh"
    return changed


class Autocast(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return self.model(x).float()


def on_a_grid(model):
    """With float weights that were quantized to 4 bits in blocks of 32."""
    changed = copy.deepcopy(model)
    for layer in (changed[0], changed[3]):
        blocks = layer.weight.data.reshape(-1, 32)
        steps = blocks.abs().amax(1, keepdim=True) / 7
        layer.weight.data = ((blocks / steps).round() * steps).reshape(layer.weight.shape)
    return changed


def dynamic(model):
    return torch.ao.quantization.quantize_dynamic(model, {nn.Linear})


class OwnInt8(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.register_buffer("scale", layer.weight.data.abs().amax(1, keepdim=True) / 127)
        self.register_buffer("levels", (layer.weight.data / self.scale).round().to(torch.int8))
        self.bias = layer.bias

    def forward(self, x):
        return x @ (self.levels * self.scale).T + self.bias


class TestTorch:
    @pytest.mark.parametrize(
        ("lossy", "precision"), [(Autocast, "bfloat16"), (on_a_grid, "quantized"), (dynamic, "quantized")]
    )
    def test_a_fault_far_below_the_rounding_is_found(self, lossy, precision):
        source, right = mlp(), lossy(mlp())
        with torch.no_grad():
            before = right(torch.as_tensor(ROWS))
            report = porter.compare(source, right, ROWS, precision=precision)
            assert torch.equal(right(torch.as_tensor(ROWS)), before)
            assert report.passed and report.loss.error == pytest.approx(
                error(source(torch.as_tensor(ROWS)), before), rel=1e-3
            )
        assert report.loss.error > 2e-3 and str(report).startswith("Proven up to")
        wrong = porter.compare(source, lossy(with_tanh_gelu(source)), ROWS, precision=precision)
        assert (wrong.passed, wrong.cause.kind, wrong.loss) == (False, "activation", None)

    def test_without_the_flag_the_fault_is_still_the_cause(self):
        report = porter.compare(mlp(), with_tanh_gelu(mlp()).bfloat16(), ROWS)
        assert report.cause.kind == "activation" and "--precision bfloat16" in str(report)

    def test_a_coarser_precision_than_was_stated_is_not_equal(self):
        report = porter.compare(mlp(), mlp().bfloat16(), ROWS, precision="float16")
        assert (report.passed, report.cause.kind) == (False, "precision") and "--precision bfloat16" in str(report)

    def test_another_checkpoint_that_is_as_near_as_the_rounding_fails(self):
        other = mlp()
        other[0].weight.data *= 1 + 0.02 * torch.randn(96, 64)
        assert porter.compare(mlp(), other.bfloat16(), ROWS, precision="bfloat16").passed is False

    def test_rows_that_no_input_reads_are_compared_too(self):
        source = nn.Sequential(nn.Embedding(5000, 16), nn.Linear(16, 4)).eval()
        target = copy.deepcopy(source).half()
        target[0].weight.data[[3000, 3001]] = target[0].weight.data[[3001, 3000]]
        report = porter.compare(source, target, tokens(), precision="float16")
        assert (report.passed, report.cause.kind) == (False, "weights-differ") and "3000, 3001" in report.cause.message

    def test_a_quantization_of_its_own_is_replayed(self):
        def quantized(model):
            return nn.Sequential(OwnInt8(model[0]), model[1], model[2], OwnInt8(model[3])).eval()

        report = porter.compare(mlp(), quantized(mlp()), ROWS, precision="quantized")
        assert report.passed and report.to_json()["standard"] == "rounding"
        wrong = mlp()
        wrong[1] = nn.ReLU()
        report = porter.compare(mlp(), quantized(wrong), ROWS, precision="quantized")
        assert (report.passed, report.first_divergence, report.cause.kind) == (False, "1", "activation")

    def test_the_layer_that_loses_most_is_named(self):
        target = mlp()
        target[3] = on_a_grid(mlp())[3]
        loss = porter.compare(mlp(), target, ROWS, precision="quantized").loss
        assert [layer.name for layer in loss.worst_layers(3) if layer.added > 1e-5] == ["3"]

    @pytest.mark.parametrize(
        ("options", "words"),
        [
            ({"precision": "int8"}, "float16, bfloat16, quantized"),
            ({"precision": "float16", "tolerance": 0.1}, "only one"),
        ],
    )
    def test_bad_options(self, options, words):
        with pytest.raises(porter.PorterError, match=words):
            porter.compare(mlp(), mlp(), ROWS, **options)


def test_a_keras_copy_in_float16():
    import keras

    def built(dtype, activation="gelu"):
        layers = [keras.layers.Dense(32, activation, dtype=dtype), keras.layers.Dense(10, dtype=dtype)]
        return keras.Sequential([keras.Input((64,)), *layers])

    keras.utils.set_random_seed(0)
    source, right, wrong = built("float32"), built("float16"), built("float16", "silu")
    for target in (right, wrong):
        target.set_weights(source.get_weights())
    before = right.get_weights()
    assert 1e-4 < porter.compare(source, right, ROWS, precision="float16").loss.error < 3e-3
    assert all(map(np.array_equal, before, right.get_weights()))
    assert porter.compare(source, wrong, ROWS, precision="float16").cause.kind == "activation"


def lossy_dump(source, target, inputs, kinds=None, **more):
    return Case(source, save(hooked(target, inputs, kinds) | more, "dump.npz"), inputs, 0)


class TestReplay:
    @pytest.mark.parametrize("precision", ["float16", "bfloat16"])
    @pytest.mark.parametrize(("build", "inputs"), [(tiny_llama, tokens), (tiny_resnet, images), (tiny_vit, images)])
    def test_torchs_own_16_bit_runs_pass(self, build, inputs, precision):
        narrow = build().to(getattr(torch, precision))
        report = passes(lossy_dump(build(), narrow, inputs()), precision=precision)
        assert len(report.probes) > 15 and "can hide" in str(report)

    def test_the_result_alone_is_too_coarse(self):
        source, ids = tiny_llama(), tokens()
        np.save("logits.npy", logits(tiny_llama().bfloat16(), ids))
        report = porter.compare(source, "logits.npy", ids, precision="bfloat16")
        assert report.is_inconclusive and "dump the outputs of model.layers.0." in report.cause.message

    def test_a_lookalike_is_no_fault(self):
        narrow, ids = tiny_llama().bfloat16(), tokens()
        kinds = type(narrow.model.layers[0])
        queries = hooked(narrow, ids)["at model.layers.1.self_attn.q_proj"]
        report = passes(lossy_dump(tiny_llama(), narrow, ids, kinds, scaled=queries * 0.8), precision="bfloat16")
        assert "left out: scaled" in str(report)

    def test_one_wrong_position_among_many(self):
        source, ids = tiny_llama(), tokens(8, 64)
        arrays = hooked(tiny_llama().bfloat16(), ids)
        arrays["output"][3, 40] *= 1.05
        arrays["output"][3, 40, 7] += 3
        fails(Case(source, save(arrays, "dump.npz"), ids, 0), {"output"}, precision="bfloat16")

    def test_squares_that_overflow_in_a_norm(self):
        class NarrowNorm(nn.Module):
            def forward(self, x):
                return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)

        source = nn.Sequential(mlp()[0], NarrowNorm(), mlp()[3]).eval()
        inputs = ROWS * np.where(np.arange(16) == 2, 400, 1).astype("f4")[:, None]
        fails(lossy_dump(source, copy.deepcopy(source).half(), inputs), {"at 1"}, {"non-finite"}, precision="float16")

    @pytest.mark.nightly
    def test_a_program(self):
        assert passes(
            program(tiny_llama(), llama, tokens(), dtype="bfloat16"), precision="bfloat16", budget=0.05
        ).derived
        wrong = program(tiny_llama(), llama, tokens(), dtype="bfloat16", window=12)
        fails(wrong, {"mixed-0"}, {"attention"}, precision="bfloat16", budget=0.2)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(64, 3), nn.ModuleList(nn.Linear(64, 64) for _ in range(3))

    def forward(self, x):
        result, chosen = torch.zeros_like(x), self.router(x).argmax(1)
        for number, expert in enumerate(self.experts):
            (rows,) = torch.where(chosen == number)
            result.index_add_(0, rows, expert(x[rows]))
        return result


@pytest.mark.parametrize(
    ("build", "inputs"),
    [
        (lambda: Recurrent(nn.LSTM(8, 16, batch_first=True)), ROWS.reshape(16, 8, 8)),
        (lambda: Recurrent(nn.GRU(8, 16, batch_first=True)), ROWS.reshape(16, 8, 8)),
        (Experts, ROWS),
    ],
)
def test_steps_that_write_in_place_are_replayed(build, inputs):
    source, wrong = seeded(build()), seeded(build())
    passes(lossy_dump(source, copy.deepcopy(source).half(), inputs), precision="float16")
    list(wrong.parameters())[-2].data *= 1.05
    report = lossy_dump(source, wrong.half(), inputs).compare(precision="float16")
    assert report.passed is False and not report.is_inconclusive


def test_padded_positions_may_hold_anything():
    config = transformers.BertConfig(**SIZES, vocab_size=50, num_labels=8)
    source = seeded(transformers.BertForSequenceClassification(config))
    inputs = {"input_ids": tokens(4), "attention_mask": (np.arange(12) < [[12], [7], [9], [5]]).astype(int)}
    narrow = copy.deepcopy(source).bfloat16()
    with torch.no_grad():
        result = narrow(**{name: torch.as_tensor(inputs[name]) for name in inputs}, output_hidden_states=True)
    arrays = {
        f"block{n}": state.float().numpy() * inputs["attention_mask"][..., None]
        for n, state in enumerate(result.hidden_states)
    }
    case = Case(source, save(arrays | {"output": result.logits.float().numpy()}, "dump.npz"), inputs, 0)
    assert len(passes(case, precision="bfloat16").probes) == 5


def test_torchs_static_quantization():
    source = nn.Sequential(*cnn_layers()).eval()
    target = nn.Sequential(
        torch.ao.quantization.QuantStub(), *copy.deepcopy(source), torch.ao.quantization.DeQuantStub()
    ).eval()
    target.qconfig = torch.ao.quantization.get_default_qconfig("fbgemm")
    torch.ao.quantization.prepare(target, inplace=True)(torch.as_tensor(images(64, 8, seed=1)))
    target = torch.ao.quantization.convert(target)
    assert porter.compare(source, target, images(size=8), precision="quantized").passed


def cnn_layers():
    return seeded(nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 8, 3)))


@pytest.mark.parametrize("gain", [150, 1000])
@pytest.mark.parametrize(("build", "network", "at"), [(tiny_llama, llama, "norm_a-0"), (tiny_gpt2, gpt2, "ln_first0")])
def test_a_runtime_whose_norms_square_in_float16(build, network, at, gain):
    source = build()
    source.get_input_embeddings().weight.data *= gain
    passes(dump(source, network, tokens(), "right.npz", dtype="float16"), precision="float16")
    arrays = computed(network, weights_of(source), tokens(), "float16", narrow_squares=True)
    fails(Case(source, save(arrays, "wrong.npz"), tokens(), 0), {at}, {"non-finite"}, precision="float16")


def test_a_source_that_cannot_be_replayed_is_inconclusive():
    np.save("result.npy", np.tanh(ROWS).astype("f2"))
    assert porter.compare(np.tanh, "result.npy", ROWS, precision="float16").is_inconclusive
    assert porter.compare(np.cos, "result.npy", ROWS, precision="float16").cause.kind != "inconclusive"


def test_a_function_in_16_bits():
    def in_float16(model):
        return lambda x: copy.deepcopy(model).half()(torch.as_tensor(x).half()).detach().numpy()

    wrong = mlp()
    wrong[1] = nn.SiLU()
    assert porter.compare(mlp(), in_float16(mlp()), ROWS, precision="float16").passed
    assert porter.compare(mlp(), in_float16(wrong), ROWS, precision="float16").cause.kind == "activation"
