"""porter new, and the kit's power to fail a bad plugin."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import files_here, run
from porter.catalogue.registry import Registry
from porter.testing import plugin_checks


def test_a_new_plugin_installs_ports_and_passes_its_tests(tmp_path):
    run("new", "my-net", "-o", "plugin")
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", tmp_path, "./plugin"], check=True
    )
    assert "my-net" in run("list", path=tmp_path).out
    assert run("port", "my-net", "--from", "tf", path=tmp_path).out.startswith("Proven")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"],
        cwd="plugin",
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert "8 passed" in done.stdout, done.stdout


def test_a_name_that_is_no_identifier_is_refused():
    assert "cannot name a plugin" in run("new", 'x"; import os', status=2).err
    assert files_here() == []


def spoiled(file, old, new):
    run("new", "bad", "-o", ".")
    path = Path("porter_bad", file)
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    registry = Registry([Path("porter_bad/__init__.py")])
    return registry, registry.architecture("bad")


def test_the_kit_fails_a_tensor_that_no_probe_notices():
    _, architecture = spoiled(
        "torch_model.py",
        "return self.head(self.norm(self.conv(x)).relu().mean((2, 3)))",
        "return self.norm(self.conv(x)).relu().mean((2, 3)) @ self.head.weight.T + 0 * self.head.bias",
    )
    with pytest.raises(AssertionError, match="would notice a wrong head.bias"):
        plugin_checks.mutation(architecture, architecture.choose("torch")[0])


def test_the_kit_fails_a_wrong_layout_and_says_why():
    registry, architecture = spoiled("__init__.py", "o i h w -> h w i o", "o i h w -> w h i o")
    with pytest.raises(AssertionError, match="part at conv.*weights-permuted"):
        plugin_checks.parity(registry, architecture, "keras", "torch", Path())


def test_the_kit_fails_a_rule_that_matches_nothing():
    _, architecture = spoiled(
        "__init__.py",
        '*KERAS.dense("{dense}"),',
        '*KERAS.dense("{dense}"), Map("{conv}.bais", "b"),',
    )
    with pytest.raises(AssertionError, match="match no tensor"):
        plugin_checks.accounting(architecture, architecture.choose("keras")[0])
