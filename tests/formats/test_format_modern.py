"""Distributed checkpoints, .pt2, Flax, GGUF and joblib, as their own libraries write them; and formats only named."""

import argparse
import gzip
import io
import json
import pickle
import shutil
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import porter
from formats_kit import REGISTRY, command, read, refused, sample, written
from helpers import DATA, FRAMEWORKS, run, same_bits
from porter.catalogue import files
from porter.formats.spans import Span

pytestmark = pytest.mark.filterwarnings("ignore")
SAMPLES = DATA / "formats"
CASES = {path.parent.name: json.loads(path.read_bytes()) for path in sorted(SAMPLES.glob("*/case.json"))}


def opened(path):
    return files.open_with(REGISTRY, path)


def path_of(name):
    return SAMPLES / name / CASES[name]["path"]


def ramps(name):
    return {
        key: (np.arange(np.prod(shape)).reshape(shape) / 4).astype(dtype)
        for key, (shape, dtype) in CASES[name]["tensors"].items()
    }


def lists(state):
    return {name: values.tolist() for name, values in state.items()}


def annotated(**attributes):
    """A tensor that only the audit of the whole pickle finds."""
    carrier = torch.zeros(1)
    carrier.__dict__.update(attributes)
    return argparse.Namespace(carrier=carrier)


def test_no_sample_is_missing():
    assert len(CASES) == 19


@pytest.mark.parametrize("name", CASES)
def test_sample(name):
    checkpoint, wanted = opened(path_of(name)), ramps(name)
    same_bits(dict(checkpoint), wanted)
    assert list(checkpoint.unreadable) == CASES[name]["unreadable"]
    for key, tensor in checkpoint.tensors.items():
        assert b"".join(map(bytes, tensor.chunks())) == wanted[key].tobytes()


@pytest.mark.parametrize("name", ["distributed_two_ranks", "flax_chunked"])
def test_no_library_of_the_format_is_needed(name):
    absent = (*FRAMEWORKS, "jax", "flax", "msgpack", "gguf", "joblib")
    assert len(run("inspect", path_of(name), "--sha256", "--json", without=absent).json["tensors"]) == len(ramps(name))


@pytest.mark.parametrize("name", ["distributed_two_ranks", "export", "flax_chunked", "gguf_split", "joblib_lone"])
def test_listing_reads_no_tensor(name, monkeypatch):
    monkeypatch.setattr("porter.formats.checkpoint.Tensor.read", None)
    sizes, stream = [], Span._stream
    monkeypatch.setattr(Span, "_stream", lambda span, *rest: sizes.append(span.size) or stream(span, *rest))
    checkpoint = opened(path_of(name))
    assert not {tensor.nbytes for tensor in checkpoint.tensors.values()} & set(sizes)


@settings(max_examples=200)
@given(st.sampled_from(sorted(CASES)), st.data())
def test_a_cut_file_is_refused_and_a_flipped_one_raises_nothing_else(name, data):
    shutil.rmtree("case", ignore_errors=True)
    folder = Path(shutil.copytree(SAMPLES / name, "case", ignore=shutil.ignore_patterns("case.json")))
    file = data.draw(st.sampled_from(sorted(path for path in folder.rglob("*") if path.is_file())))
    whole = file.read_bytes()
    at, flip = data.draw(st.integers(0, len(whole) - 1)), data.draw(st.integers(0, 255) | st.just(0))
    file.write_bytes(whole[:at] + bytes([whole[at] ^ flip]) + whole[at + 1 :] if flip else whole[:at])
    try:
        found = read(folder / CASES[name]["path"])
    except porter.PorterError:
        return
    if not flip:  # only padding was cut
        same_bits(found, ramps(name))


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith(("joblib", "flax", "gguf_aligned"))])
def test_a_second_save_to_the_file_is_reported(name):
    checkpoint = opened(written("twice", path_of(name).read_bytes() * 2))
    same_bits(dict(checkpoint), ramps(name))
    assert len(checkpoint.unreadable) == len(CASES[name]["unreadable"]) + 1


def test_joblib_that_shows_itself_late():
    whole = path_of("joblib_protocol2").read_bytes()
    text = pickle.BINUNICODE + struct.pack("<I", 2 << 20) + bytes(2 << 20) + pickle.POP
    same_bits(read(written("late.pkl", whole[:2] + text + whole[2:])), ramps("joblib_protocol2"))


@pytest.mark.skipif(not hasattr(np.dtypes, "StringDType"), reason="new in numpy 2")
def test_strings_of_any_length_in_a_pickle():
    tree = {"w": np.ones(1), "words": np.array(["a", "bc"], np.dtypes.StringDType())}
    assert opened(written("model.pkl", pickle.dumps(tree))).metadata == {"words": ["a", "bc"]}


@pytest.mark.parametrize("protocol", [0, 1, 2])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_pickled_tuple(protocol, pack):
    data = pack(pickle.dumps(((np.ones(1),), {"w": np.zeros(1)}), protocol))
    assert lists(opened(written("model.pkl", data))) == {"0/0": [1], "1/w": [0]}


def test_a_quantized_tensor_is_refused_when_read():
    with pytest.raises(porter.PorterError, match="q.weight.*Q4_0"):
        opened(path_of("gguf_quantized"))["q.weight"]
    assert "Q4_0" in command("convert", path_of("gguf_quantized"), "out.pt", status=2).err
    command("convert", path_of("gguf_quantized"), "out.pt", "--select", "a")
    assert list(read("out.pt")) == ["weight"]


def test_convert_says_that_it_leaves_out_gguf_metadata():
    assert "general.architecture" in command("convert", path_of("gguf_aligned"), "out.pt", "--json").json["notes"][0]


def test_any_part_of_a_split_gguf_gives_the_whole_or_names_what_is_missing():
    shutil.copytree(SAMPLES / "gguf_split", "parts")
    same_bits(read("parts/model-00003-of-00003.gguf"), ramps("gguf_split"))
    Path("parts/model-00002-of-00003.gguf").unlink()
    refused("parts", "model-00002-of-00003.gguf is missing")


@settings(max_examples=25)
@given(
    st.lists(st.integers(0, 3), max_size=3).map(tuple),
    st.sampled_from(["float32", "float16", "int64", "bool", "complex64"]),
    st.booleans(),
)
def test_any_distributed_tensor(shape, dtype, one_file):
    shutil.rmtree("step", ignore_errors=True)
    values = sample(dtype, shape)
    tensor = torch.from_numpy(values)
    state = {"net": {"w": tensor, "turned": tensor.permute(list(range(len(shape)))[::-1])}, "rates": [0.5]}
    dcp.save(state, storage_writer=dcp.FileSystemWriter("step", single_file_per_rank=one_file, sync_files=False))
    same_bits(read("step"), {"net.w": values, "net.turned": values.T.copy()})


def test_tensors_in_the_objects_of_a_distributed_checkpoint():
    dcp.save({"loader": annotated(scale=torch.ones(2))}, checkpoint_id="step")
    assert lists(opened("step")) == {"loader/carrier": [0], "loader/carrier.scale": [1, 1]}


@pytest.mark.skipif(torch.__version__ < "2.8", reason="older versions cannot write one")
def test_a_distributed_checkpoint_of_safetensors_is_not_called_damaged():
    kind = dcp.filesystem.SerializationFormat.SAFETENSORS
    dcp.save({"w": torch.ones(2)}, storage_writer=dcp.FileSystemWriter("step", serialization_format=kind))
    refused("step", "no tensors.*SAFETENSORS")


def test_an_incomplete_distributed_checkpoint():
    shutil.copytree(path_of("distributed_two_ranks"), "step")
    refused("step/__0_0.distcp", "Name its folder")
    Path("step/__1_0.distcp").unlink()
    refused("step", "__1_0.distcp is missing")
    Path("step/.metadata").unlink()
    refused("step", "hidden file .metadata")


class Exported(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)
        self.second.weight = self.first.weight
        self.register_buffer("column", torch.rand(3, 4)[:, 2])
        self.register_buffer("row", torch.rand(2, 3, dtype=torch.float16)[1])
        self.register_buffer("empty", torch.rand(0, 3))
        self.register_buffer("mask", torch.rand(3), persistent=False)
        self.shift = torch.rand(3)

    def forward(self, x):
        return self.second(self.first(x)) * self.column * self.row * self.mask + self.shift


@pytest.fixture(scope="module")
def program():
    return torch.export.export(Exported(), (torch.zeros(2, 3),))


def test_an_exported_program(program):
    torch.export.save(program, "model.pt2", extra_files={"notes": "text"})
    checkpoint = opened("model.pt2")
    assert (lists(checkpoint), checkpoint.unreadable) == (lists(program.state_dict | program.constants), {})
    assert "mask" in checkpoint.notes[-1] and "shift" in checkpoint.notes[-1]
    with zipfile.ZipFile("model.pt2", "a") as archive:
        archive.writestr("model/data/other/0", bytes(8))
    assert [name.removeprefix("model/") for name in opened("model.pt2").unreadable] == ["data/other/0"]


@pytest.mark.skipif(torch.__version__ < "2.8", reason="older versions cannot write them")
def test_several_exported_programs(program):
    from torch.export.pt2_archive._package import package_pt2

    package_pt2("model.pt2", exported_programs={"a": program, "b": program})
    state = lists(program.state_dict | program.constants)
    assert lists(opened("model.pt2")) == {f"{owner}/{name}": state[name] for owner in "ab" for name in state}


# The layouts that torch.export.load still takes: what marks each, its weights and its constants.
OLDER_LAYOUTS = [
    ["serialized_exported_program.json", *(f"serialized_{part}.{ending}" for part in ("state_dict", "constants"))]
    for ending in ("pt", "json")
] + [["m/archive_format", "m/data/weights/model.pt", "m/data/constants/model.pt"]]


@pytest.mark.parametrize("members", OLDER_LAYOUTS)
def test_older_exported_programs(program, members):
    from torch._export.serde.serialize import serialize

    parts = serialize(program)
    with zipfile.ZipFile("model.pt2", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in zip(members, (parts.exported_program, parts.state_dict, parts.constants), strict=True):
            archive.writestr(name, data)
    checkpoint = opened("model.pt2")
    assert (lists(checkpoint), checkpoint.unreadable) == (lists(program.state_dict | program.constants), {})


def field(number, payload):
    """A protobuf field of fewer than 128 bytes."""
    key = number << 3 | 2
    return bytes([key] if key < 128 else [key & 127 | 128, key >> 7]) + bytes([len(payload)]) + payload


def torch_package():
    with torch.package.PackageExporter(buffer := io.BytesIO()) as exporter:
        exporter.extern("**")
        exporter.save_pickle("model", "model.pkl", {"w": torch.ones(1)})
    return buffer.getvalue()


LAYER = field(1, b"fc") + field(2, b"InnerProduct") + field(7, field(5, bytes(8)))
FOREIGN = [
    *(("Caffe", field(1, name) + field(100, LAYER)) for name in (b"", b"LeNet", b"VGG_ILSVRC_16_layers")),
    ("Caffe", field(100, LAYER)),
    ("Caffe", field(1, b"CaffeNet") + field(2, field(2, b"data") + field(4, b"fc"))),
    ("Caffe", field(1, b"CaffeNet") + field(2, field(1, LAYER))),
]


@pytest.mark.parametrize(("what", "data"), FOREIGN, ids=[what for what, _ in FOREIGN])
def test_a_format_that_is_not_read_is_named(what, data):
    written("folder/net", data)
    for path in ("folder", "folder/net"):
        refused(path, f"is a {what} model, which porter does not read")


def test_a_torch_package_is_named():
    refused(written("model.pt", torch_package()), "is a torch.package, which porter does not read")
