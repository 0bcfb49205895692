"""The command, its files, and the faults that its proof must catch."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tf_keras
import torch

import porter
from examples import BLOCK, ROOT
from helpers import run
from porter.catalogue.registry import Registry
from porter.jobs.translate import translate as translating
from porter.jobs.translate.draft import Draft
from porter.jobs.translate.request import TranslateRequest
from translation_kit import Translated, chain, normal

PLUGIN = """
from porter.plugin import Translator, hookimpl

@hookimpl
def porter_layers():
    return [Translator({kind!r}, lambda code, step, x: f{expression!r})]
"""


def cnn():
    n = tf_keras.layers
    return chain(
        tf_keras, (6, 6, 6), n.Conv2D(6, 3, 1, "same", name="conv"), n.Activation("tanh"), n.Conv2D(6, 1, name="last")
    )


def test_the_command_writes_a_class_that_needs_only_torch():
    n = tf_keras.layers
    chain(
        tf_keras, (7, 7, 3), n.Lambda(lambda x: x / 2, name="scale"), n.Conv2D(2, 3, 2, "same"), n.Flatten(), n.Dense(2)
    ).save("m.h5")
    Path("mine.py").write_text("def scale(x):\n    return x / 2\n")
    done = run("translate", "m.h5", "-o", "out/net.pt", "--layer", "scale=mine.py:scale", "--report", "r.html")
    assert (
        done.out.startswith("Proven: the new class Net gives the same outputs as m.h5")
        and "(batch, 3, 7, 7)" in done.out
    )
    assert sorted(path.name for path in Path("out").iterdir()) == ["net.pt", "net.pt.porter.json", "net_pt.py"]
    assert "Proven" in Path("r.html").read_text()
    for command in (["check", "--isolated"], ["format", "--check", "--isolated", "--line-length=120"]):
        subprocess.run([sys.executable, "-m", "ruff", *command, "out/net_pt.py"], check=True)
    code = "import sys, torch; sys.modules.update(porter=None, tensorflow=None); import net_pt\n"
    code += "net_pt.load()(torch.ones(1, 3, 7, 7))"
    subprocess.run([sys.executable, "-c", code], cwd="out", check=True)
    assert "dense" in run("inspect", "out/net.pt").out


def test_the_result_has_the_fields_of_a_port():
    result = Translated(cnn()).result
    assert set(result.to_json()) == set(porter.port("s3fd", out="s3fd.pt", verify=False).to_json())
    assert json.loads(result.record.read_text())["parity"]["passed"] is True


def with_fault(monkeypatch, old, new):
    original = Draft.text

    def text(draft, weights):
        written, name = original(draft, weights)
        assert old in written
        return written.replace(old, new), name

    monkeypatch.setattr(Draft, "text", text)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("torch.tanh", "torch.sigmoid", "activation"),
        ("return self.last(x)", "return self.last(x).permute(0, 2, 3, 1)", ""),
        ("self.conv(x)", "self.conv(x.permute(0, 3, 1, 2))", ""),
        ("self.conv(x)", "self.conv(x).detach()", "would train differently"),
        ("model.eval()", "model.eval().requires_grad_(False)", "would train differently"),
    ],
)
def test_a_wrong_translation_fails_and_writes_nothing(monkeypatch, old, new, words):
    with_fault(monkeypatch, old, new)
    result = porter.translate(cnn(), "net.pt")
    assert result.passed is False and words in str(result) and not list(Path().iterdir())


def test_the_seeded_inputs_have_masked_steps(monkeypatch):
    with_fault(monkeypatch, "mask=", "mask=True | ")
    model = chain(tf_keras, (None, 3), tf_keras.layers.Masking(-7), tf_keras.layers.GRU(2))
    assert porter.translate(model, "net.pt").passed is False


def test_a_model_that_ignores_its_input_is_inconclusive():
    model = cnn()
    model.set_weights([np.zeros_like(values) for values in model.get_weights()])
    assert porter.translate(model, "net.pt").cause.kind == "inconclusive"


def test_a_long_mean_is_no_fault_but_a_short_one_is(monkeypatch):
    n = tf_keras.layers
    model = chain(tf_keras, (96, 96, 2), n.Conv2D(3, 1), n.GlobalAveragePooling2D())
    Translated(model)
    with_fault(monkeypatch, ".mean(", "[:, :, 1:].mean(")
    assert porter.translate(model, "other.pt").passed is False


def test_a_reference_is_judged_too():
    model, x = cnn(), normal(2, 6, 6, 6)
    np.savez("r.npz", input0=x, output0=model(x))
    assert "r.npz" in Translated(model, reference="r.npz").result.report.oracle
    np.savez("r.npz", input=x, last=model(x[::-1]))
    assert porter.translate(model, "other.pt", reference="r.npz").passed is False
    np.savez("r.npz", input=x)
    with pytest.raises(porter.PorterError, match="outputs are last"):
        porter.translate(model, "other.pt", reference="r.npz")


def test_the_users_inputs_go_by_name():
    a, b = tf_keras.Input((2,), name="a"), tf_keras.Input((3,), name="b")
    model = tf_keras.Model([a, b], tf_keras.layers.Dense(2)(tf_keras.layers.Concatenate()([a, b])))
    np.savez("x.npz", b=normal(5, 3), a=normal(5, 2))
    assert Translated(model, inputs="x.npz").result.report.samples["count"] == 5
    with pytest.raises(porter.PorterError, match="a, b"):
        porter.translate(model, "other.pt", inputs=normal(5, 2))


def test_an_edited_class_is_not_replaced_and_no_verify_says_so():
    cnn().save("m.h5")
    assert porter.translate("m.h5", "net.pt", verify=False).passed is None
    assert porter.translate("m.h5", "net.pt").passed
    Path("net_pt.py").write_text("# mine")
    with pytest.raises(porter.PorterError, match="--force"):
        porter.translate("m.h5", "net.pt")
    assert Path("net_pt.py").read_text() == "# mine" and torch.load("net.pt")["conv.weight"].shape == (6, 6, 3, 3)


@pytest.mark.parametrize(
    ("expression", "passed"), [("2 * torch.sigmoid(2 * {x}) - 1", True), ("torch.sigmoid({x})", False)]
)
def test_a_plugins_translator_comes_first_and_is_proven(expression, passed):
    Path("plugin.py").write_text(PLUGIN.format(kind="Activation", expression=expression))
    result = translating.run(Registry([Path("plugin.py")]), TranslateRequest(cnn(), Path("net.pt")))
    assert result.passed is passed and (not passed or "sigmoid" in result.loader.read_text())


@pytest.mark.parametrize(
    ("source", "out", "words"),
    [
        ("gone.h5", "net.pt", "does not exist"),
        ("w.npy", "net.pt", "only weights"),
        ("w.npy", "net.onnx", "End its name in .pt"),
    ],
)
def test_bad_input(source, out, words):
    np.save("w.npy", np.ones(2))
    assert words in run("translate", source, "-o", out, status=2).err


def test_the_docs_show_the_code_that_comes_out():
    blocks = dict(reversed(BLOCK.findall((ROOT / "docs/translate.md").read_text(encoding="utf-8"))))
    exec(blocks["python"], {})
    assert blocks["py"] in Translated("digits.keras").text


@pytest.mark.parametrize("divisor", [lambda x: x.shape[1] * x.shape[2], lambda x: x.shape[0]], ids=["size", "batch"])
def test_a_size_that_python_code_baked_in_fails(divisor):
    class Pool(tf_keras.Model):
        def call(self, x):
            return tf_keras.backend.sum(x, (1, 2)) / divisor(x)

    result = porter.translate(Pool(), "net.pt", inputs=normal(2, 8, 8, 3))
    assert result.passed is False and "--only-given-inputs" in str(result)


@pytest.mark.parametrize(("inputs", "words"), [(np.full((2, 6, 6, 6), np.nan), "NaN"), (normal(2, 3, 6, 6), "layout")])
def test_inputs_that_cannot_be_right_are_refused(inputs, words):
    with pytest.raises(porter.PorterError, match=words):
        porter.translate(cnn(), "net.pt", inputs=inputs)


def test_channels_first_runs_on_any_processor_with_onednn(monkeypatch):
    import keras

    layer = keras.layers.Conv2D(2, 3, data_format="channels_first")
    keras.Sequential([keras.Input((3, 8, 7)), layer]).save("first.keras")
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "1")
    done = run("translate", "first.keras", "-o", "first.pt")
    assert done.out.startswith("Proven") and "CUDA" not in done.err
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "0")
    assert "Set TF_ENABLE_ONEDNN_OPTS=1" in run("translate", "first.keras", "-o", "other.pt", status=2).err
