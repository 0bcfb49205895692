"""Large files and many tensors."""

import json
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import porter
from formats_kit import command

ENDINGS = [".pt", ".safetensors", ".npz", ".ckpt"]


def sparse_file(size):
    """`size` bytes of zeros that take no room on disk, then a small tensor."""
    header = {
        "large": {"dtype": "F32", "shape": [size // 4], "data_offsets": [0, size]},
        "last": {"dtype": "F32", "shape": [2], "data_offsets": [size, size + 8]},
    }
    text = json.dumps(header).encode()
    with Path("in.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.seek(size, 1)
        file.write(np.float32([1, 2]).tobytes())
    return "in.safetensors"


@pytest.mark.parametrize("ending", ENDINGS)
def test_convert_and_diff_stream(ending):
    path = sparse_file(64 << 20)
    tracemalloc.start()
    try:
        command("convert", path, f"out{ending}")
        command("convert", f"out{ending}", "half.safetensors", "--dtype", "float16")
        command("diff", path, f"out{ending}")
        assert tracemalloc.get_traced_memory()[1] < 40 << 20
    finally:
        tracemalloc.stop()
    assert porter.open("half.safetensors")["last"].tolist() == [1, 2]
    for file in Path().iterdir():
        file.unlink()


@pytest.mark.nightly
@pytest.mark.parametrize("ending", [".pt", ".npz"])
def test_over_4_gib(ending):
    import torch

    size, out = (4 << 30) + 4096, Path(f"out{ending}")
    try:
        command("convert", sparse_file(size), out)
        ours, theirs = (command("inspect", path, "--sha256", "--json").json for path in (out, "in.safetensors"))
        assert ours["tensors"] == theirs["tensors"]
        loaded = torch.load(out, weights_only=True, mmap=True) if ending == ".pt" else np.load(out)
        assert loaded["last"].tolist() == [1, 2]
        assert ending == ".npz" or loaded["large"].shape == (size // 4,)
    finally:
        out.unlink(missing_ok=True)


@pytest.mark.nightly
@pytest.mark.parametrize("ending", ENDINGS)
def test_100_000_tensors(ending):
    wanted = {f"layer.{number}.weight": [number, -number] for number in range(100_000)}
    porter.save({name: np.array(values) for name, values in wanted.items()}, f"many{ending}")
    assert {name: values.tolist() for name, values in porter.open(f"many{ending}").items()} == wanted
    assert "layer.{0..99999}.weight" in command("inspect", f"many{ending}").out
