"""What a release has promised: its public names, and the files that users stored with it.

A line of surface.txt may go only with an upgrade step in CHANGELOG.md. A file under data/stored is never changed.
"""

import json
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import porter.onnx
import surface
from helpers import DATA, FRAMEWORKS, python, run
from zoo_kit import by_entry


@pytest.mark.quick
def test_every_documented_name_still_works():
    assert set((DATA / "surface.txt").read_text().splitlines()) - set(surface.promises()) == set()


def test_finding_the_plugins_imports_no_framework():
    code = "import sys; from porter.catalogue.registry import Registry; Registry().architectures(); print(*sys.modules)"
    assert not {*FRAMEWORKS, "onnx", "h5py"} & set(python(code).split())


@pytest.fixture
def stored():
    shutil.copytree(DATA / "stored/1", ".", dirs_exist_ok=True)


def test_a_record_a_note_and_a_reference_of_version_1(torch_lab, stored):
    assert "its record" in run("verify", "tiny", "port.pt", "--reference", "reference.npz", path=torch_lab.site).out
    Path("port.pt.porter.json").unlink()
    assert "the note that porter left" in run("port", "tiny", "port.pt", "--dry-run", path=torch_lab.site).out


def test_entries_and_a_history_of_version_1(torch_lab, stored):
    done = run("regress", "--zoo", "zoo", "--history", "history.sqlite", "--json", path=torch_lab.site)
    cases = by_entry(done.json)
    assert {name: case["status"] for name, case in cases.items()} == {"net": "passed", "vit": "passed"}
    assert [one["status"] for one in cases["net"]["recent"]] == ["passed"]
    with closing(sqlite3.connect("history.sqlite")) as history:
        history.execute("PRAGMA user_version = 99")
    assert "Upgrade porter" in run("regress", "vit", "--zoo", "zoo", "--history", "history.sqlite", status=2).err


@pytest.mark.parametrize("name", ["fresh", "matched"])
def test_a_plugin_that_version_1_wrote(stored, name):
    """By `porter new` and by `porter match --plugin`."""
    assert run("port", name, "--plugin-file", f"plugins/porter_{name}/__init__.py").out.startswith("Proven")


def test_an_entry_passes_although_its_loaders_were_written_otherwise(lab):
    entry = lab.zoo / "net.toml"
    text, changes = re.subn(r'(source|target) = "[0-9a-f]{16}"', r'\1 = "0123456789abcdef"', entry.read_text())
    entry.write_text(text)
    assert changes == 2 and lab.regress()["counts"]["passed"] == 1


def test_a_recipe_of_version_1(stored):
    kinds = [edit.kind for edit in porter.onnx.read_recipe("recipe.toml")]
    assert kinds == ["rename", "remove", "insert", "set_attribute", "cut", "batch", "preprocess"]


def test_a_key_map_is_still_written_as_in_version_1(stored):
    run("match", "models.py:source", "models.py:target", "--input", "reference.npz", "-o", "new.pt")
    old, new = (json.loads(Path(f"{name}.pt.keymap.json").read_text()) for name in ("old", "new"))
    assert {key: new[key] for key in old} == old
