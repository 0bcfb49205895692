"""What the format tests share: the command in this process, the stored cases and sample arrays."""

import contextlib
import io
import json
import shutil
from pathlib import Path

import ml_dtypes  # noqa: F401 - teaches numpy the names of its dtypes
import numpy as np
import pytest

import porter
from helpers import DATA, Done
from porter.catalogue import files
from porter.catalogue.registry import Registry
from porter.cli.app import _run
from porter.formats.dtypes import EXTENDED, NUMPY

CASES = DATA / "checkpoints"
DTYPES = NUMPY + EXTENDED
# `porter.open` looks for plugins each time, which would be most of the damage tests' time.
REGISTRY = Registry()


def command(*arguments, status=0):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        found = _run(list(map(str, arguments)))
    assert found == status, out.getvalue()[-2000:] + err.getvalue()[-2000:]
    return Done(found, out.getvalue(), err.getvalue())


def case(name):
    """Copy a stored case into the working folder, and give its description."""
    shutil.copytree(CASES / name, ".", dirs_exist_ok=True)
    return json.loads(Path("case.json").read_text(encoding="utf-8"))


def sample(dtype="float32", shape=(2, 3), seed=0):
    """Random bits, so that NaN payloads and subnormals must survive too."""
    count, rng = int(np.prod(shape)), np.random.default_rng(seed)
    if dtype == "bool":
        return rng.integers(0, 2, count).astype(bool).reshape(shape)
    return np.frombuffer(bytearray(rng.bytes(count * np.dtype(dtype).itemsize)), dtype).reshape(shape)


def read(path):
    return dict(files.open_with(REGISTRY, path))


def refused(path, cause):
    with pytest.raises(porter.PorterError, match=cause):
        read(path)


def written(name, data):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(data)
    return name
