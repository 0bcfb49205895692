"""`porter record MODEL` writes what the author of another runtime needs."""

from pathlib import Path

import numpy as np
import pytest

import porter
from helpers import error, run
from porter.frameworks.framework import Opening
from porter.jobs.compare.record import record
from runtimes import hooked, tiny_llama, tokens


@pytest.fixture
def model():
    tiny_llama().save_pretrained("model")
    np.save("ids.npy", tokens())
    return tiny_llama()


def recorded(out, name="model", force=False):
    return record(name, Path("ids.npy"), Path(out), Opening(), force=force)


def test_every_layer_is_there_as_torchs_hooks_see_it(model):
    done = run("record", "model", "--input", "ids.npy", "--json").json
    assert (done["output"], done["inputs"], done["outputs"]) == ("recording.npz", ["input0"], ["logits"])
    arrays, expected = np.load("recording.npz"), hooked(model, tokens())
    assert np.array_equal(arrays["input0"], tokens()) and error(expected.pop("output"), arrays["logits"]) < 1e-6
    del expected["at model.rotary_emb"]
    assert all(error(values, arrays[name.removeprefix("at ")]) < 1e-6 for name, values in expected.items())
    assert "model.layers.0.add_1" in arrays


@pytest.mark.parametrize("out", ["steps", "steps.safetensors"])
def test_a_recording_is_a_dump(model, out):
    keys = recorded(out)["keys"]
    assert len(porter.compare(model, out, tokens()).probes) > 0.9 * len(keys)
    assert porter.compare(model, out, tokens()).passed
    model.model.norm.variance_epsilon = 1e-2
    assert porter.compare(model, out, tokens()).first_divergence.endswith("model.norm")


@pytest.mark.parametrize(
    ("out", "force", "words"),
    [
        ("mine.npz", False, "already exists"),
        ("model", True, "no empty folder"),
        ("model/model.safetensors", True, "never changes"),
        ("ids.npy", True, "format"),
    ],
)
def test_no_file_is_lost(model, out, force, words):
    Path("mine.npz").write_text("mine")
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    with pytest.raises(porter.PorterError, match=words):
        recorded(out, force=force)
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == before


def test_a_missing_input_names_both_forms():
    assert "record ARCH SOURCE" in run("record", "s3fd", status=2).err
