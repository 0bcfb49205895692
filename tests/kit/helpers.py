"""Run the real command, as a user would."""

import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from packaging.version import Version

TESTS = Path(__file__).parents[1]
DATA = TESTS / "data"
S3FD_REFERENCE = DATA / "deepfacelab-seed0.npz"
FRAMEWORKS = ("torch", "tensorflow", "keras", "onnxruntime")
COMMAND = [sys.executable, "-m", "porter"]


@dataclass
class Done:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def run(*arguments, status=0, without=(), path=None, cwd=None, command=COMMAND):
    """`without` makes modules look uninstalled. `path` adds a folder of installed packages."""
    with tempfile.TemporaryDirectory() as site:
        Path(site, "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({list(without)}))")
        env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, [without and site, path])))}
        done = subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True, env=env, cwd=cwd)
    assert "Traceback" not in done.stderr
    assert done.returncode == status, done.stdout[-3000:] + done.stderr[-3000:]
    return Done(done.returncode, done.stdout, done.stderr)


def python(code, *arguments):
    done = subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def error(expected, actual):
    """Relative L2, computed apart from porter's own."""
    expected, actual = np.asarray(expected, np.float64), np.asarray(actual, np.float64)
    assert expected.shape == actual.shape
    return np.linalg.norm(expected - actual) / np.linalg.norm(expected)


def same_bits(one, other):
    assert sorted(one) == sorted(other)
    for name in one:
        a, b = np.asarray(one[name]), np.asarray(other[name])
        assert (a.shape, a.dtype, a.tobytes()) == (b.shape, b.dtype, b.tobytes()), name


def shuffled(values, seed=0):
    """A permutation that moves every value."""
    order = np.random.default_rng(seed).permutation(values.size)
    moved = np.empty(values.size, values.dtype)
    moved[order] = values.ravel()[np.roll(order, 1)]
    return moved.reshape(values.shape)


def files_here():
    return sorted(path.name for path in Path().iterdir())


def is_older(package, version):
    return Version(importlib.metadata.version(package)) < Version(version)


NEEDS_NEW_KERAS = pytest.mark.skipif(is_older("keras", "3.16"), reason="older versions cannot build or trace its model")
