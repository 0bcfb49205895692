"""Damaged and hostile files: an error that names the cause, and never wrong values, code or a huge allocation."""

import gzip
import io
import json
import os
import pickle
import random
import re
import struct
import sys
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import porter
from formats_kit import case, command, read, refused, sample, written
from helpers import same_bits
from porter.formats import detect, faults, pickled

CAUSE = re.compile(
    r"damaged|truncated|incomplete|is empty|not a checkpoint|no checkpoint|no tensors|cannot read|outside"
)
# case, the file to damage, whether checksums cover it
TARGETS = [
    ("torch_views", "views.pt", True),
    ("torch_whole_module", "model.pt", True),
    ("torch_py2_net_wrapper", "ckpt.t7", False),
    ("npz_compressed", "ViT-tiny.npz", True),
    ("npz_orders", "weights.npz", True),
    ("numpy2_saved_dict", "params.npy", False),
    ("numpy1_detectron_pkl", "model_final_f10217.pkl", False),
    ("safetensors_metadata", "model.safetensors", False),
    ("safetensors_sharded_folder", "tiny-llama/model.safetensors.index.json", False),
    ("tf1_partitioned", "model.ckpt.index", True),
    ("tf1_partitioned", "model.ckpt.data-00000-of-00001", True),
    ("tf1_v1_single_file", "vgg_16.ckpt", True),
    ("tf1_frozen_graph", "frozen_model.pb", False),
    ("onnx_initializers", "model.onnx", False),
    ("onnx_external_data", "model.onnx", False),
]
# Each read of these starts a process.
SLOW_TARGETS = [("keras3_archive", "model.keras", True), ("keras22_weights", "weights.h5", False)]


def attempt(path):
    """The tensors, or None after an error that names a cause."""
    try:
        return read(path)
    except porter.PorterError as error:
        assert CAUSE.search(str(error)) and "more memory" not in str(error), error
        return None


def damage(name, file, checksummed, places):
    path = case(name)["path"]
    whole, wanted, rng = Path(file).read_bytes(), read(path), random.Random(0)
    for at in rng.sample(range(len(whole)), min(places, len(whole))):
        written(file, whole[:at])
        if (found := attempt(path)) is not None:
            # Protobuf marks no end, so a cut between two fields leaves a valid, shorter message.
            assert file.endswith((".pb", ".onnx")) or whole[at:].isspace(), at
            same_bits(found, {key: wanted[key] for key in found})
        written(file, whole[:at] + bytes([whole[at] ^ rng.choice([1 << rng.randrange(8), 255])]) + whole[at + 1 :])
        if (found := attempt(path)) is not None and checksummed:
            same_bits(found, wanted)


@pytest.mark.parametrize("target", TARGETS + SLOW_TARGETS, ids=lambda target: f"{target[0]}-{Path(target[1]).suffix}")
def test_cut_or_flipped(target):
    damage(*target, places=3 if target in SLOW_TARGETS else 60)


@pytest.mark.nightly
@pytest.mark.parametrize("target", TARGETS + SLOW_TARGETS, ids=lambda target: f"{target[0]}-{Path(target[1]).suffix}")
def test_cut_or_flipped_nearly_everywhere(target):
    damage(*target, places=100 if target in SLOW_TARGETS else 4000)


@pytest.mark.parametrize("ending", [".pt", ".safetensors", ".npz", ".npy"])
@settings(max_examples=40)
@given(place=st.integers(0, 1 << 16), claim=st.sampled_from([2**31 - 1, 2**32 - 1, 2**40, 2**63 - 1, 2**64 - 1]))
def test_a_huge_number_anywhere_allocates_little(ending, place, claim):
    if not Path(sound := f"sound{ending}").exists():
        porter.save({"w": sample(), "b": sample("int64")}, sound)
    path, data = f"model{ending}", bytearray(Path(sound).read_bytes())
    at, width = place % len(data), 4 if claim < 2**32 else 8
    data[at : at + width] = claim.to_bytes(width, "little")
    written(path, data)
    tracemalloc.start()
    try:
        attempt(path)
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("old", "new"), [(b"<f4", b"<f$"), (b"<f4", b"<V4"), (b"<f4", b"<M8"), (b"w.npy", b"w.np/")])
def test_damage_cannot_make_a_tensor_vanish(old, new):
    np.savez("model.npz", b=sample("int8"), w=sample())
    written("model.npz", new.join(Path("model.npz").read_bytes().rsplit(old, 1)))
    refused("model.npz", "damaged|truncated")


def test_inspect_reads_headers_only_and_data_is_verified_when_read():
    for name in ("bad_torch_flipped_byte", "bad_tf_flipped_byte"):
        path = case(name)["path"]
        command("inspect", path)
        for arguments in (["inspect", path, "--stats"], ["convert", path, "out.npz"], ["diff", path, path]):
            assert "checksum" in command(*arguments, status=2).err
        with pytest.raises(porter.PorterError, match="checksum"):
            porter.save(porter.open(path), "out.npz")
        assert not Path("out.npz").exists()


def test_a_file_that_changes_after_it_was_opened():
    porter.save({"w": sample()}, "model.safetensors")
    checkpoint = porter.open("model.safetensors")
    porter.save({"w": sample(shape=(9,))}, "model.safetensors")
    with pytest.raises(porter.PorterError, match="changed while it was read"):
        checkpoint["w"]


def safetensors_of(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def entry(shape, begin, end, dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


def npy_of(descr, shape, data=b""):
    buffer = io.BytesIO()
    np.lib.format.write_array_header_1_0(buffer, {"descr": descr, "fortran_order": False, "shape": shape})
    return buffer.getvalue() + data


def doubled(value, times):
    for _ in range(times):
        value = [value, value]
    return value


BAD_FILES = {
    "is empty": b"",
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
    "git annex get": b"/annex/objects/SHA256E-s1--0.pt\n",
    "is a web page": b"\xef\xbb\xbf\n<!DOCTYPE html><title>Virus scan warning</title>",
    "Unpack it first": gzip.compress(b"weights"),
    "is text.*Entry not found": b"Entry not found",
    "starts with zeros": bytes(4096),
    "GGUF version 1": b"GGUF\1\0\0\0",
    "header claims 1,099,511,627,776 bytes": struct.pack("<Q", 1 << 40) + b'{"a":1}',
    "its data ends at": safetensors_of({"w": entry([1 << 40], 0, 1 << 40)}),
    "overlaps": safetensors_of({"a": entry([2], 0, 2), "b": entry([2], 1, 3)}, b"123"),
    "belong to no tensor": safetensors_of({"a": entry([2], 0, 2)}, b"123"),
    "does not match its 2 bytes": safetensors_of({"a": entry([1], 0, 2)}, b"12"),
    "shape is not valid": safetensors_of({"a": entry([-1, -2], 0, 2)}, b"12"),
    "unknown dtype Q9": safetensors_of({"a": entry([2], 0, 2, "Q9")}, b"12"),
    "only: tensor of dtype F4": safetensors_of({"a": entry([4], 0, 2, "F4")}, b"12"),
    "a name twice": safetensors_of(b'{"a":1,"a":2}'),
    "structure is not valid": safetensors_of(b'{"a":' + b"[" * 100_000),
    "needs 4,398,046,511,232 bytes": npy_of("<f4", (1 << 40,)),
    "claims the shape": npy_of("<f4", (1 << 40, 1 << 40)),
    "names no dtype": npy_of("<04", (1,)),
    "not valid text": npy_of("<U1", (1,), b"\xff" * 4),
    "runs past the end": b"\x80\x04\x8e" + struct.pack("<Q", 1 << 60),
    "nested more than 100 deep": b"\x80\x02" + b"]" * 50_000 + b"a" * 49_999 + b".",
    "expand to more than": pickle.dumps(doubled([1], 60)),
    "from outside the file": pickle.dumps(sample(), 5, buffer_callback=lambda _: None),
    "both be named a/b": pickle.dumps({"a/b": sample(), "a": {"b": sample()}}),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_each_fault_is_named(cause):
    message = command("inspect", written("model.pth", BAD_FILES[cause]), status=2).err
    assert re.search(cause, message) and "model.pth" in message, message


def test_limits_on_header_size_and_tensor_count(monkeypatch):
    with Path("model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", faults.MAX_HEADER_BYTES + 1) + b'{"')
        file.truncate(faults.MAX_HEADER_BYTES + 9)
    refused("model.safetensors", "over the limit of 268,435,456")
    porter.save(dict.fromkeys("abc", sample()), "model.npz")
    monkeypatch.setattr(detect, "MAX_TENSORS", 2)
    refused("model.npz", "more than 2 tensors")


def test_a_zip_member_cannot_claim_more_than_deflate_allows():
    with zipfile.ZipFile("model.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("w.npy", npy_of("|u1", (1 << 40,)))
        archive.infolist()[0].file_size = (1 << 40) + 128
    refused("model.npz", "claims to inflate")


@pytest.mark.parametrize(
    ("member", "data"),
    [
        ("archive/data.pkl", b"\x80\x02" + b"N" * 500_000),
        ("config.json", b"[" + b"[]," * 200_000 + b"0]"),
        ("w.npy", npy_of("|S1", (500_000,), bytes(500_000))),
    ],
    ids=["pickle", "json", "strings"],
)
def test_what_is_parsed_cannot_inflate_far(member, data, monkeypatch):
    monkeypatch.setattr(faults, "PARSED_ALLOWANCE", 1000)
    with zipfile.ZipFile("model", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(member, data)
        if member == "config.json":
            archive.writestr("model.weights.h5", b"")
    refused("model", "past a limit: .*(inflates|instructions)")


@pytest.mark.parametrize(
    ("shared", "maker"),
    [
        (pickle.dumps(bytes(64_000), 3), b"cbuiltins\nbytearray\n"),
        (pickle.dumps([(number, 0) for number in range(500)], 3), b"ccollections\nOrderedDict\n"),
    ],
    ids=["bytes", "dict"],
)
def test_a_shared_value_cannot_be_copied_without_end(shared, maker, monkeypatch):
    monkeypatch.setattr(pickled, "MAX_VALUES", 50_000)
    written("model", shared[:-1] + b"0(" + (maker + b"h\x00\x85R") * 200 + b"l.")
    refused("model", "expand to more than 50,000 values")


def test_odd_but_harmless_values_can_be_shown():
    loop = {"w": sample(), "huge": 1 << 20_000, "rows": np.empty((1 << 40, 0)), "nan": float("nan"), "raw": b"\xff"}
    loop["self"] = loop
    written("model.pkl", pickle.dumps(loop))
    found = command("inspect", "model.pkl", "--values", "--stats", "--json").json
    assert found["objects"] == {"huge": "integer of 20,001 bits", "self": "a reference to its own container"}
    assert found["tensors"][1]["values"] == []
    assert "nan = nan" in command("inspect", "model.pkl", "--values").out


PAYLOADS = {
    "os.system": b"cos\nsystem\n(Vtouch marker\ntR",
    "builtins.eval": b"\x8c\x08builtins\x8c\x04eval\x93Vopen('marker','w')\n\x85R",
    "io.FileIO": b"(Vmarker\nVw\niio\nFileIO\n",
    "_io.FileIO": b"(c_io\nFileIO\nVmarker\nVw\no",
    "numpy.save": b"cnumpy\nsave\nVmarker\nK\x01\x86R",
    "planted.Thing": b"cplanted\nThing\n)\x81}b",
}


@pytest.mark.parametrize("container", ["pickle", "npy", "torch"])
@pytest.mark.parametrize("name", PAYLOADS)
def test_a_pickle_runs_and_imports_nothing(name, container, monkeypatch):
    written("planted.py", b"open('marker', 'w')")
    monkeypatch.syspath_prepend(Path.cwd())
    data = pickle.dumps({"w": sample()}, 3)[:-1] + b"Vhook\n" + PAYLOADS[name] + b"s."
    if container == "torch":
        with zipfile.ZipFile("model", "w") as archive:
            archive.writestr("archive/data.pkl", data)
    else:
        written("model", npy_of("|O", (), data) if container == "npy" else data)
    checkpoint = porter.open("model")
    same_bits(checkpoint, {"w": sample()})
    assert checkpoint.objects == {"hook": name}
    porter.save(checkpoint, "clean.pkl")
    assert name.rpartition(".")[2].encode() not in Path("clean.pkl").read_bytes()
    assert not list(Path().glob("marker*")) and "planted" not in sys.modules


def test_paths_that_name_no_checkpoint():
    for name in ("a.npz", "b.pt"):
        porter.save({"w": sample()}, name)
    os.mkfifo("pipe")
    Path("link").symlink_to("gone")
    refused(".", "holds 2 checkpoints: a.npz, b.pt")
    refused("a.npy", "Did you mean a.npz")
    refused("pipe", "is a pipe")
    refused("link", "is a link to gone")
    refused("https://example.invalid/model.pt", "is a URL")
