"""Models on a GPU. All but the first tests are skipped where there is none."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import porter
from helpers import error, is_older, python
from porter.frameworks import gpus
from porter.frameworks.torch.runner import TorchRunner

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
RANDOM = np.random.default_rng(0)
SEQUENCES = RANDOM.normal(size=(4, 12, 64)).astype("float32")
IMAGES = RANDOM.normal(size=(4, 64, 16, 16)).astype("float32")
IDS = RANDOM.integers(0, 40, (2, 9))


@pytest.fixture
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


def test_shortcuts_are_off_during_the_run_only(tf32):
    import jax

    def switches():
        return (
            torch.get_float32_matmul_precision(),
            torch.backends.cudnn.enabled,
            jax.config.jax_default_matmul_precision,
        )

    seen = set()
    assert porter.compare(lambda x: seen.add(switches()) or x, lambda x: x, np.eye(3))
    assert seen == {("highest", False, "highest")} and switches() == ("high", True, None)


@pytest.mark.skipif(is_older("torch", "2.9"), reason="older versions have only one switch")
@pytest.mark.parametrize(
    "turn_on", ["matmul.fp32_precision = 'tf32'", "backends.fp32_precision = 'tf32'", "matmul.allow_tf32 = True"]
)
def test_each_of_torchs_switches_is_left_as_it_was(turn_on):
    script = f"""
import numpy, porter
from torch import backends
matmul, seen = backends.cuda.matmul, set()
state = lambda: (matmul.fp32_precision, backends.mkldnn.matmul.fp32_precision)
def states():
    general, now = backends.fp32_precision, state()
    backends.fp32_precision = "ieee"
    after_a_change, backends.fp32_precision = state(), general
    return now, after_a_change
{turn_on}
before = states()
porter.compare(lambda x: seen.add(matmul.fp32_precision) or x, lambda x: x, numpy.eye(3))
print(*seen, states() == before)
"""
    assert python(script).split() == ["ieee", "True"]


def test_a_derived_input_that_the_gpu_has_no_room_for_is_skipped():
    table = nn.Embedding(50, 8)

    def on_small_gpu(ids):
        if ids.max() >= 40:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        return table(torch.as_tensor(ids))

    report = porter.compare(table, on_small_gpu, IDS)
    assert report.passed and "the GPU runs out of memory" in str(report), str(report)


class Positions(nn.Module):
    def __init__(self, words=50, places=16):
        super().__init__()
        self.words, self.places, self.out = nn.Embedding(words, 8), nn.Embedding(places, 8), nn.Linear(8, 4)

    def forward(self, ids):
        return self.out(self.words(ids) + self.places(torch.arange(ids.shape[1], device=ids.device)))


MODELS = {
    "cnn": (lambda: nn.Sequential(nn.Conv2d(64, 64, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 8, 3)), IMAGES),
    "lstm": (lambda: nn.LSTM(64, 32, 2, batch_first=True, bidirectional=True), SEQUENCES),
    "gru": (lambda: nn.GRU(64, 32, batch_first=True), SEQUENCES),
    "transformer": (lambda: nn.TransformerEncoderLayer(64, 4, 128, activation="gelu", batch_first=True), SEQUENCES),
    "positions": (Positions, IDS),
}


def built(name, seed=0):
    torch.manual_seed(seed)
    return MODELS[name][0]().eval(), MODELS[name][1]


def assert_gpu_still_works():
    assert torch.ones(2, device="cuda").sum().item() == 2


@needs_gpu
@pytest.mark.parametrize("name", MODELS)
def test_a_copy_on_the_gpu_is_proven_and_a_changed_one_is_not(name, tf32):
    model, inputs = built(name)
    on_gpu = copy.deepcopy(model).cuda()
    for pair in ((model, on_gpu), (on_gpu, model)):
        report = porter.compare(*pair, inputs)
        assert report.passed, str(report)
    [*on_gpu.parameters()][-1].data += 1e-3
    assert porter.compare(model, on_gpu, inputs).passed is False
    assert_gpu_still_works()


@needs_gpu
@pytest.mark.parametrize("name", MODELS)
def test_a_model_on_the_gpu_is_matched_and_exported(name):
    (source, inputs), target = built(name), built(name, seed=1)[0].cuda()
    matched = porter.match(source, target, inputs)
    assert matched, str(matched.report)
    exported = porter.onnx.export(target, inputs, "out.onnx")
    assert exported.passed, str(exported.report)
    assert all(weight.is_cuda for weight in target.parameters())


@needs_gpu
@pytest.mark.parametrize("wrap", ["module", "compiled", "function"])
def test_an_index_out_of_range_is_a_finding_and_leaves_the_gpu_usable(wrap):
    source, _ = built("positions")
    short = copy.deepcopy(source).cuda()
    short.words = nn.Embedding.from_pretrained(short.words.weight[:45])
    wrapped = {
        "module": short,
        "compiled": torch.compile(short),
        "function": lambda ids: short(torch.as_tensor(ids).cuda()),
    }
    report = porter.compare(source, wrapped[wrap], IDS)
    assert report.passed is False and "index out of range" in str(report)
    assert_gpu_still_works()


@needs_gpu
def test_a_compiled_model_on_the_gpu_is_judged_by_its_compiled_code():
    def faulty_compiler(graph, _):
        return lambda *given: [output * 1.01 for output in graph(*given)]

    model, inputs = built("cnn")
    model.cuda()
    assert porter.compare(model, torch.compile(model, backend=faulty_compiler), inputs).passed is False
    assert porter.compare(model, torch.compile(model), inputs)


@needs_gpu
def test_a_gpu_as_the_default_device_and_under_autocast():
    class Autocast(nn.Sequential):
        def forward(self, x):
            with torch.autocast("cuda", torch.bfloat16):
                return super().forward(x)

    with torch.device("cuda"):
        model, inputs = built("cnn")
        report = porter.compare(model, Autocast(*model).eval(), inputs, precision="bfloat16")
        assert report.passed and report.loss.error > 1e-4, str(report)
        assert porter.onnx.export(*built("gru"), "out.onnx").passed
        changed = copy.deepcopy(model)
        changed[1].eps = 1e-3
        assert porter.compare(model, changed, inputs).cause.kind == "norm-epsilon"


@needs_gpu
@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_a_recurrent_layer_on_the_gpu_shows_its_gates(name):
    model, inputs = built(name)
    on_cpu, on_gpu = TorchRunner(model), TorchRunner(copy.deepcopy(model).cuda())
    with gpus.full_precision():
        expected, actual = (runner.replayable_operations(inputs) for runner in (on_cpu, on_gpu))
    assert {"sigmoid", "tanh"} <= {call.label for call in actual.calls}
    for name, output in expected.outputs.items():
        assert error(actual.outputs[name].outputs[0], output.outputs[0]) < 1e-6


@needs_gpu
def test_jax_on_the_gpu_is_proven_against_torch_on_the_cpu():
    import jax

    if jax.default_backend() != "gpu":
        pytest.skip("JAX has no GPU")
    layer = nn.Linear(64, 64, bias=False)
    kernel = jax.numpy.asarray(layer.weight.detach().numpy().T)
    assert porter.compare(layer, jax.jit(lambda x: x @ kernel), SEQUENCES)
    assert not porter.compare(layer, jax.jit(lambda x: jax.numpy.dot(x, kernel, precision="default")), SEQUENCES)
