"""`porter match --plugin` writes a package that needs no file of its author's, or refuses."""

import ast
import json
import runpy
import shutil
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

import porter
from helpers import run
from porter.catalogue.registry import Registry
from porter.jobs.match.plugin import isolated_build, writer
from porter.jobs.match.plugin.model_modules import ModelModule
from porter.support import tidying
from porter.support.errors import PorterError
from porter.support.modules import build_from

X = np.random.default_rng(0).normal(size=(4, 6)).astype("float32")
TORCH = Registry().frameworks["torch"]
HEAD = """
import json, os
from pathlib import Path
import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn
import kit.parts
from kit import build as head

def net(width=8):
    return nn.Sequential(kit.parts.build(width), nn.Tanh(), head(width))

def fill(model, state):
    model.load_state_dict(state)
    return model

def other():
    import keras
    return keras.saving.load_model("elsewhere.keras")

if __name__ == "__main__":
    raise SystemExit(other())

def build():
"""
LOADING = {
    "pt": "model = net(); model.load_state_dict(torch.load('w.pt')); return model.eval()",
    "safetensors": "return fill(net(), load_file(str(Path(__file__).parent / 'w.safetensors')))",
    "npz": """model = net()
    with np.load('w.npz') as stored, torch.no_grad():
        for name, weight in model.named_parameters():
            weight.copy_(torch.tensor(stored[name]))
    return model""",
    "json": """with open('config.json') as file:
        config = json.load(file)
    model = net(**config)
    if os.path.exists('w.pt'):
        model.load_state_dict(torch.load('w.pt'))
    return model""",
    "a size from the weights": "state = torch.load('w.pt'); return fill(net(state['0.bias'].shape[0]), state)",
}


@pytest.fixture
def author(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("author/kit").mkdir(parents=True)
    monkeypatch.chdir("author")
    Path("kit/__init__.py").write_text("from .parts import nn\n\ndef build(width):\n    return nn.Linear(width, 3)\n")
    Path("kit/parts.py").write_text("from torch import nn\nN = 6\n\ndef build(l):\n    return nn.Linear(N, l)\n")
    state = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)).state_dict()
    torch.save(state, "w.pt")
    save_file(state, "w.safetensors")
    np.savez("w.npz", **state)
    np.save("x.npy", X)
    Path("config.json").write_text(json.dumps({"width": 8}))
    yield
    for name in ("kit", "kit.parts"):
        sys.modules.pop(name, None)


def module_for(body):
    Path("original.py").write_text(f"{HEAD}    {body}\n")
    return ModelModule("original.py:build", True, TORCH, TORCH.runner(build_from("original.py:build")), X)


def assert_tidy(folder):
    for words in (["check"], ["format", "--check"]):
        done = subprocess.run([sys.executable, "-m", "ruff", *words, folder], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout
    lines = [line for file in Path(folder).rglob("*.py") for line in file.read_text(encoding="utf-8").splitlines()]
    assert max(map(len, lines)) <= 120


@pytest.mark.parametrize("kind", LOADING)
def test_model_code_holds_its_siblings_and_reads_no_file(author, kind):
    code = next(module_for(LOADING[kind]).versions())
    assert not any(word in code for word in ("kit", "keras", "w.pt", "w.npz", "w.safetensors", "json")), code
    scope = {}
    exec(code, scope)
    assert scope["build"]({})[2].weight.shape == (3, 8)


def test_small_weights_in_json_are_not_taken_for_settings(author):
    Path("bias.json").write_text("[0.1234, 0.5678, 0.9012]")
    body = "model = net(); model[2].bias.data = torch.tensor(json.load(open('bias.json'))); return model"
    assert not any("1234" in code for code in module_for(body).versions())


def test_a_model_built_around_a_stored_array_gets_a_stand_in(author):
    body = "model = net(); model.register_buffer('mean', torch.tensor(np.load('x.npy'))); return model"
    *_, code = module_for(body).versions()
    scope = {}
    exec(code, scope)
    assert torch.equal(scope["build"]({}).mean, torch.ones(4, 6))


def test_a_model_that_only_a_file_describes_is_refused_by_that_files_name(author):
    torch.save(nn.Linear(6, 3), "whole.pt")
    with pytest.raises(PorterError, match="would need whole.pt"):
        isolated_build.proven_code(None, module_for("return torch.load('whole.pt', weights_only=False)"))


def written(source, target, spoil=lambda: None):
    found = porter.match(source, target, X)
    spoil()
    return writer.package(found, ("torch.nn:Tanh", "torch.nn:Tanh"), (TORCH, TORCH), "mine")


def test_rules_that_do_not_give_the_placed_tensors_are_refused():
    source, target = nn.Sequential(nn.Linear(6, 3)), nn.Sequential(nn.Linear(6, 3))
    with pytest.raises(PorterError, match="the target's 0.weight"):
        written(source, target, lambda: target[0].weight.data.neg_())
    with pytest.raises(PorterError, match="the source's spare"):
        written(source, target, lambda: source.register_buffer("spare", torch.ones(2)))


def test_any_name_stays_text_and_finds_its_tensors(monkeypatch):
    monkeypatch.setattr(isolated_build, "proven_code", lambda *_: "")
    names = ['a"b', "it's", "{KIND}", "b\\n", "c\nd", "\U00020bb7\u2028", "e (1)", "e (2)", "output_0", "long " * 40]
    source = nn.Sequential(*(nn.Linear(6, 6) for _ in names))
    files = written(source, nn.Sequential(OrderedDict((name, nn.Linear(6, 6)) for name in names)))
    writer.scaffold.write(Path("mine"), files)
    assert_tidy("mine")
    rows = runpy.run_path("mine/porter_mine/__init__.py")["ROWS"].values()
    assert [row.modules[1][0] for row in rows] == names


@given(st.text())
def test_text_is_read_back_as_it_was(value):
    assert ast.literal_eval(tidying.text(value)) == value


def match(source, status=0):
    words = ["--input", "x.npy", "-o", "../net.pt", "--plugin", "../porter-mine"]
    return run("match", source, "original.py:net", *words, status=status)


def test_a_model_that_computes_otherwise_without_its_file_is_refused(author):
    np.save("slope.npy", np.float32([0.3] * 20))
    body = "model = net(); model[1] = nn.LeakyReLU(); model[1].negative_slope = np.load('slope.npy')[0]; return model"
    Path("original.py").write_text(f"{HEAD}    {body}\n")
    error = match("original.py:build", status=2).err
    assert "would need slope.npy" in error and "other outputs" in error
    assert not Path("../porter-mine").exists() and not Path("../net.pt.keymap.json").exists()


@pytest.mark.nightly
@pytest.mark.parametrize("source", ["original.py:build", "trained.keras", "trained.h5"])
def test_a_plugin_ports_after_its_authors_folder_is_gone(author, monkeypatch, source):
    import keras

    Path("original.py").write_text(f"{HEAD}    {LOADING['json']}\n")
    if source.startswith("trained"):
        keras.Sequential([keras.Input((6,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(3)]).save(source)
    match(source)
    if source.startswith("trained"):
        shutil.copy(source, "..")
    monkeypatch.chdir("..")
    shutil.rmtree("author")
    assert_tidy("porter-mine")
    weights = [source] if source.startswith("trained") else ["net.pt", "--from", "rewrite"]
    plugin = "porter-mine/porter_mine/__init__.py"
    assert run("port", "mine", *weights, "--plugin-file", plugin, "--json").json["passed"]
