"""What is given to the wrong command is pointed to the right one."""

import shlex
from pathlib import Path

import pytest

from helpers import run
from porter.cli import directions

EXPORT = "porter onnx export mine.py:net --input X.npy -o model.onnx"


@pytest.fixture(autouse=True)
def named_files():
    Path("folder").mkdir()
    Path("folder/config.json").write_text('{"model_type": "distilbert"}')
    for name in ("mine.py", "w.pt", "m.onnx", "m.gguf", "x.npy", "folder/model.safetensors"):
        Path(name).write_text("x")


@pytest.mark.parametrize(
    "typed",
    [
        "export mine.py:net",
        "port mine.py:net --to onnx",
        "port auto mine.py:net --to=onnx",
        "convert mine.py:net model.onnx",
    ],
)
def test_a_guessed_command_names_the_export(typed):
    assert EXPORT in run(*typed.split(), status=2).err


@pytest.mark.parametrize(
    ("typed", "advised"),
    [
        ("translate folder -o a.onnx", "porter onnx export folder -o a.onnx"),
        ("onnx export w.pt --input x.npy -o a.onnx", "porter onnx export model.py:load --input x.npy -o a.onnx"),
        ("port auto m.onnx", "porter translate m.onnx -o model.pt"),
        ("compare folder m.gguf --input x.npy", "porter verify auto m.gguf --against folder"),
        ("verify m.onnx --against mine.py:net", "porter compare mine.py:net m.onnx --input X.npy"),
        ("convert w.pt 'a b.gguf'", "porter port auto w.pt --to gguf"),
    ],
)
def test_the_advice_fits_what_was_named(typed, advised):
    assert advised in directions.after(shlex.split(typed))


def test_the_command_that_failed_is_not_advised():
    assert "port auto" not in directions.after(["port", "auto", "w.pt"])
