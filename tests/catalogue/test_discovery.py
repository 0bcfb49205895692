"""Discovery through entry points: one plugin's fault stops no other."""

import pytest

from helpers import FRAMEWORKS, files_here, python, run

VARIANT = """
from dataclasses import replace
from pathlib import Path
import porter_s3fd
from porter.plugin import *
torch = replace(porter_s3fd.face_alignment, model=Path(porter_s3fd.__file__).with_name("face_alignment_model.py"))
base = replace(porter_s3fd.s3fd, name="mine", flavours=[torch])
def rules(*rules): return replace(base, flavours=[replace(torch, rules=list(rules))])
@hookimpl
def porter_architectures(): return [{}]
"""


def install(folder, code):
    (folder / "stranger.py").write_text(code)
    (info := folder / "stranger-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: stranger\nVersion: 1")
    (info / "entry_points.txt").write_text("[porter]\na-stranger = stranger")


def test_a_strangers_plugin_is_found_with_no_framework(tmp_path):
    install(tmp_path, VARIANT.format("base"))
    listed = run("list", "--json", path=tmp_path, without=FRAMEWORKS).json
    assert {"mine", "s3fd"} <= {one["name"] for one in listed["architectures"]}
    assert listed["problems"] == []


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("import not_installed", "not_installed"),
        ("raise SystemExit(4)", "SystemExit"),
        ("", "implements no hook"),
        ("from porter.plugin import *\n@hookimpl\ndef porter_architecture(): ...", "porter_architecture"),
        (VARIANT.format("1 / 0"), "ZeroDivisionError"),
        (VARIANT.format("'mine'"), "list of Architecture"),
        (VARIANT.format("replace(base, name='s3fd')"), "already has"),
        (VARIANT.format("replace(base, flavours=[replace(torch, framework='paddle')])"), "flavours.0.framework"),
        (VARIANT.format("rules(*torch.rules[:2])"), "no rule for conv3_3_norm.weight"),
        (VARIANT.format("rules(*torch.rules, torch.rules[0])"), "two rules"),
        (VARIANT.format("rules(Map('{conv}.weight', 'w', 'o i -> i x'))"), "each axis once"),
    ],
)
def test_a_faulty_plugin_is_named_and_stops_no_other(tmp_path, code, words):
    install(tmp_path, code)
    done = run("list", path=tmp_path)
    assert "a-stranger" in done.err and words in done.err
    assert "deepfacelab" in done.out and "mine" not in done.out


def test_a_plugin_that_names_its_architecture_loads_only_when_asked_for(tmp_path):
    install(tmp_path, "open('loaded', 'w').close()" + VARIANT.format("base"))
    (tmp_path / "stranger-1.dist-info/entry_points.txt").write_text("[porter.architectures]\nmine = stranger")
    run("port", "s3fd", "--dry-run", path=tmp_path)
    assert "loaded" not in files_here()
    assert "mine" in run("list", "mine", path=tmp_path).out
    assert "loaded" in files_here()


def test_a_port_imports_no_other_architecture():
    code = "import porter, sys; porter.port('vgg', verify=False); print(*(m for m in sys.modules if 'porter_' in m))"
    assert python(code).split() == ["porter_vgg", "porter_jax", "porter_mlx"]


def test_the_plugins_of_frameworks_import_no_framework():
    code = "import sys, porter_jax, porter_mlx; print(*{'jax', 'flax', 'mlx'} & set(sys.modules))"
    assert python(code).split() == []


def test_an_entry_point_under_another_name_is_still_found(tmp_path):
    install(tmp_path, VARIANT.format("base"))
    (tmp_path / "stranger-1.dist-info/entry_points.txt").write_text("[porter.architectures]\nold = stranger")
    assert "face-alignment" in run("list", "mine", path=tmp_path).out


def test_auto_does_not_choose_between_two_plugins_that_fit_alike(tmp_path):
    install(tmp_path, VARIANT.format("base"))
    run("port", "s3fd", "--no-verify", "-o", "face.pt")
    assert "fits s3fd and mine alike" in run("port", "auto", "face.pt", path=tmp_path, status=2).err
