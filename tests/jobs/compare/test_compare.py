"""porter.compare on models with no plugin, and the commands and pages around it."""

import copy
from pathlib import Path

import keras
import numpy as np
import pytest
import torch
from torch import nn

import faults
import porter
from faults import cnn
from helpers import run, same_bits

MODELS = """
import torch
from torch import nn
def build(padding):
    print("noise on stdout")
    torch.manual_seed(0)
    layers = {"<b>conv": nn.Conv2d(3, 4, 3, padding=1, padding_mode=padding)}
    layers |= {"pool": nn.AdaptiveAvgPool2d(2), "flat": nn.Flatten()}
    return nn.Sequential(__import__("collections").OrderedDict(layers, fc=nn.Linear(16, 5))).eval()
def original(): return build("zeros")
def wrong(): return build("reflect")
def squeezing():
    model = original()
    model.register_forward_hook(lambda module, inputs, output: output.squeeze())
    return model
"""


@pytest.mark.quick
@pytest.mark.parametrize(
    "case", [pytest.param(case, id=case.name, marks=[pytest.mark.nightly] * case.slow) for case in faults.cases()]
)
def test_each_planted_fault_and_correct_pair(case):
    report = porter.compare(*case.build(0))
    assert report.passed is (case.kind is None), report.cause
    assert (report.cause and report.cause.kind) == case.kind, report.cause
    assert case.layer in (None, report.first_divergence)


def test_both_models_are_left_as_they_were():
    source, target, inputs = cnn.pair(after=lambda model: model.train())(0)
    before, weights, attributes = (
        copy.deepcopy(target.state_dict()),
        source.get_weights(),
        [set(vars(one)) for one in source.layers],
    )
    assert porter.compare(source, target, inputs).cause.kind == "training-mode"
    same_bits(target.state_dict(), before)
    assert target.training and not any(one._forward_hooks or one._forward_pre_hooks for one in target.modules())
    assert all(np.array_equal(one, other) for one, other in zip(weights, source.get_weights(), strict=True))
    assert not any("call" in set(vars(one)) - old for one, old in zip(source.layers, attributes, strict=True))


def test_outputs_that_ignore_the_input_are_no_pass():
    model = nn.Linear(3, 2)
    nn.init.zeros_(model.weight)
    for inputs in (np.eye(3), np.ones((1, 3))):
        assert "do not depend on the input" in porter.compare(model, model, inputs).cause.message


def test_a_fault_behind_a_saturated_softmax_is_found():
    torch.manual_seed(0)
    source = nn.Sequential(nn.Linear(4, 3), nn.Softmax(1))
    source[0].bias.data = torch.tensor([200.0, 0, 1])
    target = copy.deepcopy(source)
    target[0].bias.data = torch.tensor([200.0, 1, 0])
    assert torch.equal(source(torch.eye(4)), target(torch.eye(4)))
    assert porter.compare(source, target, np.eye(4)).first_divergence == "0"


def test_a_high_cosine_similarity_is_no_pass():
    inputs = np.random.default_rng(0).normal(size=(4, 100))
    assert porter.compare(lambda x: x, lambda x: x + 0.1 * np.roll(x, 1), inputs).cause.kind == "unknown"


def test_a_missing_residual_is_placed_and_not_given_a_wrong_cause():
    class Block(nn.Module):
        def __init__(self, skip):
            super().__init__()
            torch.manual_seed(0)
            self.inner, self.head, self.skip = nn.Linear(4, 4), nn.Linear(4, 2), skip

        def forward(self, x):
            return self.head(torch.relu(self.inner(x) + x if self.skip else self.inner(x)))

    report = porter.compare(Block(True), Block(False), np.random.default_rng(0).normal(size=(5, 4)))
    assert (report.first_divergence, report.cause.kind) == ("head", "operation")
    assert "add" in report.cause.message


def test_an_axis_in_doubt_is_asked_for():
    source = keras.Sequential([keras.Input((4, 4)), keras.layers.Rescaling(2.0), keras.layers.Conv1D(2, 1)])
    inputs = np.random.default_rng(0).normal(size=(2, 4, 4))
    with pytest.raises(porter.PorterError, match="target_inputs"):
        porter.compare(source, nn.Conv1d(4, 2, 1), inputs)
    assert porter.compare(source, nn.Conv1d(4, 2, 1), inputs, target_inputs=inputs.swapaxes(1, 2)).passed is False


def test_the_trainer_drops_the_first_row_of_each_batch():
    import transformers

    model = nn.Linear(4, 3)

    def through_trainer(pack):
        class Own(transformers.Trainer):
            def compute_loss(self, model, inputs, return_outputs=False, **_):
                logits = model(inputs["x"])
                return logits.sum(), pack(logits)

        options = {
            "per_device_eval_batch_size": 32,
            "use_cpu": True,
            "disable_tqdm": True,
            "remove_unused_columns": False,
        }
        trainer = Own(model, transformers.TrainingArguments("out", label_names=["labels"], report_to=[], **options))
        return lambda x: trainer.predict([{"x": torch.tensor(row), "labels": 0} for row in x]).predictions

    inputs = np.random.default_rng(0).normal(size=(97, 4))
    report = porter.compare(model, through_trainer(lambda logits: logits), inputs)
    assert report.cause.kind == "rows-lost"
    assert "93 results for 97 samples: the first row of each batch is missing; return a dict" in report.cause.message
    assert porter.compare(model, through_trainer(lambda logits: {"logits": logits}), inputs).passed


@pytest.fixture
def folder():
    Path("models.py").write_text(MODELS)
    Path("data").mkdir()
    for number, sample in enumerate(np.random.default_rng(0).normal(size=(20, 3, 8, 8))):
        np.save(f"data/{number}.npy", sample)


def test_a_folder_runs_in_batches_with_a_last_one_of_one(folder):
    result = run("compare", "models:original", "models.py:original", "--input", "data", "--json").json
    assert (result["samples"]["count"], result["samples"]["top1_agreement"]) == (20, 1)
    lost = run("compare", "models:original", "models:squeezing", "--input", "data", status=1)
    assert "rows-lost" in lost.out and "noise on stdout" not in lost.out


@pytest.mark.parametrize(
    ("factory", "words"),
    [("models", "MODULE:FACTORY"), ("absent.py:f", "does not exist"), ("os:getpid", "of the type int")],
)
def test_a_bad_factory_is_named(folder, factory, words):
    assert words in run("compare", factory, factory, "--input", "data", status=2).err


def test_the_report_in_a_browser(folder, browser):
    run("compare", "models:original", "models:wrong", "--input", "data", "--report", "r.html", status=1)
    page, requests = browser("r.html")
    assert "<b>conv" in page.inner_text("#verdict") and page.locator("b").count() == 0
    assert page.inner_text("#cause").startswith("padding")
    assert page.locator("svg circle").count() >= 3
    assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [8, 4]
    assert len(requests) == 1


class Step(nn.Module):
    def __init__(self, layer, before=lambda x: x, after=lambda x: x):
        super().__init__()
        self.layer, self.before, self.after = layer, before, after

    def forward(self, x):
        return self.after(self.layer(self.before(x)))


def sequences(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


def test_a_stray_transpose_around_a_dense_layer_is_no_convention():
    source, linear = keras.Sequential([keras.Input((6, 6)), keras.layers.Dense(5)]), nn.Linear(6, 5)
    assert porter.match(source, linear, sequences(3, 6, 6)).passed
    report = porter.compare(source, Step(linear, after=lambda x: x.transpose(1, 2)), sequences(3, 6, 6))
    assert (report.passed, report.cause.kind) == (False, "output-structure")
    with pytest.raises(porter.PorterError, match="stray transpose"):
        porter.compare(source, Step(linear, before=lambda x: x.transpose(1, 2)), sequences(3, 6, 6))


def test_integer_outputs_must_be_equal():
    layer = nn.Linear(6, 9)
    one, same, other = (Step(layer, after=lambda x, n=n: x.argmax(-1) * 1000 + n) for n in (50_000, 50_000, 50_001))
    assert porter.compare(one, same, sequences(8, 6)).passed
    assert not porter.compare(one, other, sequences(8, 6)).passed


def test_a_column_that_larger_ones_hide_fails_unless_a_tolerance_is_stated():
    layer = nn.Linear(6, 5)
    one, other = (
        Step(layer, after=lambda x, f=f: torch.cat([x[:, :4] * 6400, f(x[:, 4:])], 1))
        for f in (torch.sigmoid, nn.functional.hardsigmoid)
    )
    assert "index 4 of axis 1" in porter.compare(one, other, sequences(8, 6)).worst.note
    stated = porter.compare(one, other, sequences(8, 6), tolerance=1e-4)
    assert stated.passed and "index 4 of axis 1" in stated.notes[0]


def test_one_sample_through_a_softmax_leaves_no_note():
    model = nn.Sequential(nn.Linear(4, 3), nn.Softmax(1))
    report = porter.compare(model, model, sequences(1, 4))
    assert (report.passed, report.notes) == (True, [])


def test_a_folder_of_samples_that_all_differ_in_size():
    Path("data").mkdir()
    for size in (3, 4, 5):
        np.save(f"data/{size}.npy", sequences(size, 2))
    assert porter.compare(np.tanh, np.tanh, "data").passed
