"""A plugin adds a framework and a token model, and every command works on them with no edit to the core."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

import porter
from helpers import DATA, FRAMEWORKS, error, run, same_bits
from porter.testing import plugin_tests
from zoo_kit import edit

TOY = DATA / "plugins/toy.py"
FACTORIES = """
import runpy
def source(): return runpy.run_path("in_safetensors.py")["load"]()
def target(): return runpy.run_path("unproven_pt.py")["load"]()
"""

TestToy = plugin_tests("toy", plugin_file=TOY)


def weights(depth=3):
    shapes = {"table/embeddings": (11, 4)}
    for number in range(depth):
        shapes |= {f"mix_{number}/kernel": (4, 4), f"mix_{number}/bias": (4,)}
    random = np.random.default_rng(0)
    return {name: random.normal(size=shape).astype("float32") for name, shape in shapes.items()}


IDS, KEEP = np.array([[3, 1, 4, 1], [5, 9, 2, 0]]), np.array([[1, 1, 1, 1], [1, 1, 1, 0]])


def by_hand(tensors, depth=3):
    x = tensors["table/embeddings"][IDS]
    x = x + np.stack([row[keep == 1].mean(0) for row, keep in zip(x, KEEP, strict=True)])[:, None]
    for number in range(depth):
        x = np.tanh(x @ tensors[f"mix_{number}/kernel"] + tensors[f"mix_{number}/bias"])
    return x @ tensors["table/embeddings"].T


@pytest.fixture
def toy(tmp_path):
    """Runs porter with the plugin installed in `tmp_path`."""
    shutil.copy(TOY, tmp_path)
    (tmp_path / "toy-1.dist-info").mkdir()
    (tmp_path / "toy-1.dist-info/METADATA").write_text("Name: toy\nVersion: 1")
    (tmp_path / "toy-1.dist-info/entry_points.txt").write_text("[porter]\ntoy = toy")
    porter.save(weights(), "source.npz")
    np.savez("text.npz", ids=IDS, keep=KEEP)
    return lambda *words, **options: run(*words, path=tmp_path, **options)


@pytest.mark.quick
def test_it_ports_both_ways_and_stays_tied(toy):
    import torch

    done = toy("port", "toy", "source.npz", "-o", "toy.pt")
    assert done.out.startswith("Proven") and "load()(input_ids, attention_mask)" in done.out
    loader = runpy.run_path("toy_pt.py")
    model = loader["load"]()
    assert "preprocess" not in loader and model.head.weight is model.embed.weight
    assert error(by_hand(weights()), model(torch.tensor(IDS), torch.tensor(KEEP)).detach()) < 1e-6
    toy("port", "toy", "toy.pt", "-o", "back.safetensors")
    same_bits(porter.open("back.safetensors"), weights())


def test_a_reference_holds_each_input_under_its_name(toy):
    toy("record", "toy", "source.npz", "--input", "text.npz", "-o", "r.npz", without=FRAMEWORKS)
    reference = np.load("r.npz")
    assert np.array_equal(reference["keep"], KEEP) and error(by_hand(weights()), reference["logits"]) < 1e-6
    np.savez("own.npz", ids=IDS, keep=KEEP, logits=by_hand(weights()))
    toy("port", "toy", "source.npz", "--to", "numpy", "--reference", "own.npz", "-o", "a.npz", without=FRAMEWORKS)
    np.savez("wrong.npz", ids=IDS, keep=np.ones_like(KEEP), logits=by_hand(weights()))
    toy("port", "toy", "source.npz", "--to", "numpy", "--reference", "wrong.npz", "-o", "b.npz", status=1)
    np.savez("half.npz", ids=IDS, logits=by_hand(weights()))
    assert "no `keep`" in toy("port", "toy", "source.npz", "--reference", "half.npz", status=2).err


@pytest.mark.quick
def test_it_joins_the_zoo(toy):
    toy("zoo", "add", "words", "toy", "source.npz", "--to", "numpy", "--zoo", "zoo")
    assert toy("regress", "--zoo", "zoo", "--json").json["counts"]["passed"] == 1


@pytest.mark.nightly
@pytest.mark.parametrize("opset", [17, 18])
def test_it_exports_to_onnx_with_both_inputs(toy, opset):
    toy("port", "toy", "source.npz", "-o", "toy.onnx", "--opset", opset)
    model = runpy.run_path("toy_onnx.py")["load"]()
    assert error(by_hand(weights()), model(IDS, attention_mask=KEEP)) < 1e-6


@pytest.mark.parametrize(
    ("ids", "words"), [(IDS + 7, "has 11 tokens"), (IDS / 2, "holds fractions"), (IDS[0], "(samples, length)")]
)
def test_ids_that_are_none_are_refused(toy, ids, words):
    np.save("ids.npy", ids)
    assert words in toy("port", "toy", "source.npz", "--input", "ids.npy", status=2).err


@pytest.mark.parametrize(
    ("old", "new", "place", "kind"),
    [
        ("nn.Tanh()", "nn.Softsign()", "act", "activation"),
        ('"o i -> i o"', '"o i -> o i"', "mix.0", "weights-permuted"),
    ],
)
def test_port_and_compare_give_a_planted_fault_the_same_place_and_cause(toy, tmp_path, old, new, place, kind):
    edit(tmp_path / "toy.py", old, new)
    ported = toy("port", "toy", "source.npz", "--input", "text.npz", "--json", status=1).json
    toy("port", "toy", "source.npz", "--no-verify", "--to", "numpy", "-o", "in.safetensors")
    toy("port", "toy", "source.npz", "--no-verify", "-o", "unproven.pt")
    Path("models.py").write_text(FACTORIES)
    compared = toy("compare", "models:source", "models:target", "--input", "text.npz", "--json", status=1).json
    assert (ported["first_divergence"], ported["cause"]["kind"]) == (place, kind)
    assert (ported["first_divergence"], ported["cause"]) == (compared["first_divergence"], compared["cause"])


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (
            "Tap(layer.name, layer.name)",
            'Tap(layer.name, layer.name + "s")',
            "at embeds, which its model does not have",
        ),
        ('"head", output=0', '"head", output=1', "the output 1, which its model does not give"),
        ("Tap(layer.name, layer.name)", 'Tap(layer.name, layer.name.replace("0", "1"))', "at different points"),
        ("Tap(layer.name, layer.name)", 'Tap(layer.name, layer.name.removesuffix(".0"))', "never runs"),
        ('"{dense}.bias", "{dense}.bias"', '"{dense}.bias", "{dense}.biases"', "does not load"),
        ("nn.Tanh()", "nn.Tangent()", "Tangent"),
    ],
)
def test_a_mistake_in_a_plugin_is_reported_as_that(toy, tmp_path, old, new, words):
    edit(tmp_path / "toy.py", old, new)
    done = toy("port", "toy", "source.npz", status=2)
    assert "plugin toy" in done.err and words in done.err and "Not equal" not in done.out


def test_a_reference_that_was_recorded_at_another_point_is_not_the_plugins_mistake(toy):
    toy("record", "toy", "source.npz", "-o", "r.npz")
    reference = dict(np.load("r.npz"))
    np.savez("r.npz", **reference | {"mix_0": np.tanh(reference["mix_0"])})
    assert "Not equal" in toy("port", "toy", "source.npz", "--to", "numpy", "--reference", "r.npz", status=1).out
