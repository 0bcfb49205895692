"""No command replaces or removes a file that it reads, and an output never stands beside another model's files."""

import json
import os
import random
import shutil
import subprocess
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path

import numpy as np
import pytest

import porter
from helpers import COMMAND, run
from language_kit import copied
from porter.cli.app import _run
from porter.support.modules import execute

LLAMA = "llama-two-shards"
MODELS = """
import torch
from safetensors.torch import load_file

import parts_pt

STORED = "by_c.safetensors"

def source():
    model = parts_pt.net()
    model.load_state_dict(torch.load(".".join(["computed", "pt"])))
    model.load_state_dict(load_file(STORED))
    return model

def target():
    return parts_pt.net()

def result():
    return torch.load("result.pt")
"""
PARTS = "from torch import nn\n\ndef net():\n    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))\n"


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def converting(lab):
    porter.save({"a": np.ones(400), "b": np.zeros(500)}, "whole.npz")
    run("convert", "whole.npz", "w.safetensors", "--max-shard-size", "4000")
    Path("whole.npz").unlink()
    return ["convert", "w.safetensors.index.json"], ["w.safetensors"]


def porting_a_folder(lab):
    (copied(LLAMA) / "tokenizer.model").write_text("a vocabulary")
    return ["port", "llama", LLAMA, "--no-verify", "-o"], [LLAMA, f"{LLAMA}/../{LLAMA}"]


def porting_to_ranks(lab):
    copied(LLAMA)
    return ["port", "llama", f"{LLAMA}/consolidated.00.pth", "--to", "meta", "--no-verify", "-o"], [LLAMA]


def porting_with_a_plugin_file(lab):
    shutil.copy(lab.zoo / "weights/net.safetensors", "net.safetensors")
    shutil.copy(lab.site / "tiny.py", "lab_plugin.py")
    Path("plugin_npz.py").write_text("from lab_plugin import porter_architectures, porter_frameworks")
    np.savez("rows.npz", np.random.default_rng(0).normal(size=(5, 6)))
    return ["port", "tiny", "net.safetensors", "--plugin-file", "plugin_npz.py", "--input", "rows.npz", "-o"], [
        "plugin.npz"
    ]


def recording(lab):
    command, _ = porting_with_a_plugin_file(lab)
    porter.save(dict(porter.open("net.safetensors")), "net.npz")
    Path("net.safetensors").unlink()
    return ["record", "tiny", "net.npz", *command[3:]], []


def matching(lab):
    import torch

    Path("models.py").write_text(MODELS)
    Path("parts_pt.py").write_text(PARTS)
    state = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2)).state_dict()
    for name in ("computed.pt", "by_c.safetensors"):
        porter.save(state, name)
    np.savez("x.npz", np.random.default_rng(0).normal(size=(5, 3)))
    shutil.copy("x.npz", "own.npz")
    return ["match", "models.py:source", "models.py:target", "--input", "x.npz", "--target-input", "own.npz", "-o"], []


def translating(lab):
    import keras
    import torch

    model = keras.Sequential(
        [keras.Input((3,)), keras.layers.Lambda(lambda x: 2 * x, name="twice"), keras.layers.Dense(2)]
    )
    model.save("model.keras")
    Path("layers_pt.py").write_text("from helper_pt import FACTOR\n\ndef twice(x):\n    return FACTOR * x\n")
    Path("helper_pt.py").write_text("FACTOR = 2\n")
    torch.save({"input": torch.randn(4, 3)}, "x.pt")
    command = ["translate", "model.keras", "--layer", "twice=layers_pt.py:twice", "--input", "x.pt", "-o"]
    return command, ["layers.pt", "helper.pt"]


def editing(lab):
    import onnx

    graph = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 17]> g (float[N,3] x) => (float[N,3] y) {y = Tanh(x)}'
    )
    onnx.save(graph, "model.onnx")
    np.save("x.npy", np.random.default_rng(0).normal(size=(4, 3)).astype("f4"))
    Path("recipe.toml").write_text('version = 1\n[[edit]]\nkind = "rename"\ntensor = "y"\nto = "z"\n')
    return ["onnx", "edit", "model.onnx", "--recipe", "recipe.toml", "--input", "x.npy", "-o"], []


WRITERS = [
    converting,
    porting_a_folder,
    porting_to_ranks,
    porting_with_a_plugin_file,
    recording,
    matching,
    translating,
    editing,
]


@pytest.fixture
def command_line(monkeypatch, in_process):
    """Runs a command in this process, which has the frameworks loaded already."""
    monkeypatch.setattr("porter.cli.app._handle_signals", lambda _: None)
    monkeypatch.setattr("os.environ", os.environ.copy())
    monkeypatch.syspath_prepend(Path.cwd())
    yield lambda *words: _run(list(map(str, words)))
    # Its file goes with the working folder.
    sys.modules.pop("lab_plugin", None)


@pytest.mark.parametrize("writer", WRITERS, ids=lambda writer: writer.__name__)
def test_no_command_changes_a_file_that_it_reads(writer, lab, command_line, monkeypatch):
    for name in ("oldlib", "newlib"):
        module = execute(lab.site / f"{name}.py")
        module.__spec__ = ModuleSpec(name, None)
        monkeypatch.setitem(sys.modules, name, module)
    command, aims = writer(lab)
    before, generator = contents(), random.Random(0)
    ending = {recording: ".npz", editing: ".onnx", converting: ".npz", porting_with_a_plugin_file: ".npz"}.get(
        writer, ".pt"
    )
    assert command_line(*command, f"elsewhere/new{ending}") == 0
    aims += [*before, *(path.with_name(f"beside{ending}") for path in before)]
    Path("link").symlink_to(".")
    aims += [Path("link", path) for path in before]
    attempts = [(aim, flags) for aim in dict.fromkeys(aims) for flags in ([], ["--force"])]
    for aim, flags in generator.sample(attempts, len(attempts)):
        status = command_line(*command, aim, *flags)
        assert status in (0, 2), (aim, flags)
        assert [path for path in before if not path.exists() or path.read_bytes() != before[path]] == [], (aim, flags)


def test_a_file_that_only_other_code_names_may_be_replaced(command_line):
    command, _ = matching(None)
    for _ in range(2):
        assert command_line(*command, "result.pt", "--force") == 0


def test_the_class_given_with_into_stays():
    copied(LLAMA)
    Path("mine.py").write_text("from model_pt import build")
    Path("model_pt.py").write_text("def build(): ...")
    done = run("port", "llama", LLAMA, "--into", "mine:build", "-o", "model.pt", "--force", status=2)
    assert "model_pt.py is the source or another input" in done.err and "Writing" not in done.err


def test_saving_one_rank_leaves_the_others():
    for rank in range(2):
        porter.save({"w": np.full(2, rank, "f4")}, f"meta/consolidated.0{rank}.pth")
    assert len(list(Path("meta").iterdir())) == 2


@pytest.mark.parametrize("name", ["w.safetensors", "W.SAFETENSORS"])
def test_only_the_shards_that_the_index_names_are_removed(name):
    np.savez("old.npz", a=np.zeros(40), b=np.zeros(50))
    run("convert", "old.npz", name)
    run("convert", "old.npz", name, "--max-shard-size", "500", "--force")
    assert not Path(name).exists()
    stranger = Path(name).with_stem(f"{Path(name).stem}-00001-of-00007")
    stranger.write_text("of another model")
    porter.save({"a": np.ones(3)}, name)
    assert {path.name for path in Path().iterdir()} == {"old.npz", name, stranger.name}


def test_another_models_tokenizer_goes_if_porter_put_it_there_and_else_stops_the_port():
    (copied(LLAMA) / "tokenizer.model").write_text("the first model's")
    porter.port("llama", LLAMA, out="out", verify=False)
    shutil.copytree(LLAMA, "second", ignore=shutil.ignore_patterns("tokenizer.model"))
    for shard in Path("second").glob("*.pth"):
        porter.save({name: 2 * values for name, values in porter.open(shard).items()}, shard)
    porter.port("llama", "second", out="out", verify=False, force=True)
    assert not Path("out/tokenizer.model").exists()
    Path("out/tokenizer.json").write_text(json.dumps({"model": {"vocab": {}}}))
    porter.port("llama", "second", out="out", verify=False)
    with pytest.raises(porter.PorterError, match=r"out holds tokenizer\.json, which porter did not write"):
        porter.port("llama", LLAMA, out="out", verify=False, force=True)
    assert Path("out/tokenizer.json").exists()


def test_a_taken_folder_is_refused_before_any_work():
    Path("out").mkdir()
    Path("out/config.json").write_text("{}")
    done = run("port", "llama", copied(LLAMA), "-o", "out", status=2)
    assert "config.json already exists" in done.err and "Writing" not in done.err


def test_an_output_folder_on_another_disk():
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs none out && "$@" && "$@" --force && ls -A out', "sh"]
    Path("out").mkdir()
    if not shutil.which("unshare") or subprocess.run([*mounted, "sh", "-c", "true"], capture_output=True).returncode:
        pytest.skip("cannot mount a private tmpfs")
    command = [*COMMAND, "port", "llama", copied(LLAMA), "-o", "out", "--no-verify", "--json"]
    done = subprocess.run([*mounted, *command], capture_output=True, text=True)
    assert done.stdout.endswith("}\nconfig.json\nmodel.safetensors\n"), done.stderr
