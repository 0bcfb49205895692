"""numpy's files, safetensors and ONNX, against their libraries."""

import json
import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

import porter
from formats_kit import DTYPES, command, read, refused, sample, written
from helpers import files_here, same_bits
from porter.formats.dtypes import EXTENDED, NUMPY

SAFE = [dtype for dtype in DTYPES if dtype != "complex128"]
ODD = {
    "scalar": sample(shape=()),
    "empty": sample(shape=(0, 2)),
    "fortran": np.asfortranarray(sample(shape=(20, 30))),
    "permuted": sample(shape=(2, 3, 4)).transpose(1, 2, 0),
}
ARRAYS = {dtype: sample(dtype) for dtype in NUMPY} | ODD


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_a_single_array(version):
    with Path("one.npy").open("wb") as file:
        np.lib.format.write_array(file, np.arange(6, dtype=">i4").reshape(2, 3).T, version)
    same_bits(read("one.npy"), {"tensor": np.arange(6, dtype="i4").reshape(2, 3).T})


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(save):
    # Large enough for several chunks.
    wanted = ARRAYS | {"a/large": np.arange(1_200_000)}
    others = {"title": "é", "records": np.zeros(2, "i4,f4"), "days": np.zeros(2, "M8[D]")}
    save("all.npz", **wanted, **others, nested={"w": sample()}, raw=sample("bfloat16"))
    checkpoint = porter.open("all.npz")
    same_bits(checkpoint, wanted | {"nested/w": sample()})
    assert checkpoint.metadata == {"title": "é"}
    assert (list(checkpoint.objects), list(checkpoint.unreadable)) == (["days"], ["records", "raw"])


class Settings(dict):
    pass


@pytest.mark.parametrize("protocol", range(6))
def test_raw_pickles(protocol):
    tree = {"all": ARRAYS, "half": sample("bfloat16"), "list": [sample()], "own": Settings(w=sample())}
    tree["own"].comment = "a subclass with both items and attributes"
    plain = {"step": np.int64(3), "name": np.str_("é"), "labels": np.array(["a", "bc"]), "tags": {7}}
    checkpoint = porter.open(written("all.pkl", pickle.dumps(tree | plain, protocol)))
    wanted = {f"all/{name}": one for name, one in ARRAYS.items()}
    same_bits(checkpoint, wanted | {"half": tree["half"], "list/0": sample(), "own/w": sample()})
    assert checkpoint.metadata == {"step": 3, "name": "é", "labels": ["a", "bc"], "tags": [7]}


def test_a_saved_dict():
    np.save("dict.npy", {"conv1": {"weights": sample()}, "fc": [sample(seed=1)]})
    same_bits(read("dict.npy"), {"conv1/weights": sample(), "fc/0": sample(seed=1)})


@pytest.mark.filterwarnings("error")
def test_numpy_reads_what_porter_writes():
    for name in ("out.npz", "out.npy", "out.pkl"):
        porter.save(ARRAYS, name)
    with np.load("out.npz") as archive:
        same_bits(archive, ARRAYS)
    same_bits(np.load("out.npy", allow_pickle=True).item(), ARRAYS)
    same_bits(pickle.loads(Path("out.pkl").read_bytes()), ARRAYS)
    np.save("one.npy", ODD["fortran"])
    command("convert", "one.npy", "again.npy")
    same_bits({"w": np.load("again.npy")}, {"w": ODD["fortran"]})


@pytest.mark.parametrize(
    ("ending", "dtype"),
    [(".npz", dtype) for dtype in EXTENDED]
    + [(".npy", "bfloat16"), (".pkl", "bfloat16"), (".safetensors", "complex128")],
)
def test_a_dtype_that_the_format_lacks_is_refused_by_name(ending, dtype):
    with pytest.raises(porter.PorterError, match=rf"cannot hold w \({dtype}\)") as caught:
        porter.save({"fine": sample(), "w": sample(dtype)}, f"out{ending}")
    assert ("--dtype" in str(caught.value)) == ("float" in dtype)
    assert files_here() == []


def test_safetensors_keeps_every_dtype_both_ways():
    wanted = {dtype: sample(dtype) for dtype in SAFE}
    porter.save(wanted, "out.safetensors")
    loaded = safetensors.torch.load_file("out.safetensors")
    for dtype, values in wanted.items():
        assert loaded[dtype].dtype == getattr(torch, dtype)
        assert loaded[dtype].view(torch.uint8).numpy().tobytes() == values.tobytes()
    safetensors.torch.save_file(loaded, "theirs.safetensors", {"epoch": "3"})
    same_bits(read("theirs.safetensors"), wanted)
    assert porter.open("theirs.safetensors").metadata == {"epoch": "3"}


def test_arrays_are_made_contiguous_and_a_scalar_stays_one():
    porter.save(ODD | {"epoch": 3, "big": np.arange(3, dtype=">i4")}, "out.safetensors")
    same_bits(safetensors.numpy.load_file("out.safetensors"), ODD | {"big": np.arange(3, dtype="i4")})
    with safetensors.safe_open("out.safetensors", "np") as file:
        assert file.metadata() == {"format": "pt", "epoch": "3"}


def test_sharded_safetensors():
    wanted = {f"layer.{number}": sample(shape=(100,), seed=number) for number in range(5)}
    porter.save(wanted, "in.npz")
    command("convert", "in.npz", "out/model.safetensors", "--max-shard-size", "1kB")
    index = json.loads(Path("out/model.safetensors.index.json").read_text())
    assert index["metadata"] == {"total_size": 2000}
    assert len(set(index["weight_map"].values())) == 3
    same_bits(
        {name: safetensors.numpy.load_file(f"out/{home}")[name] for name, home in index["weight_map"].items()}, wanted
    )
    for path in ("out", "out/model.safetensors", "out/model.safetensors.index.json"):
        same_bits(read(path), wanted)
    assert "is one shard" in command("inspect", "out/model-00001-of-00003.safetensors").out
    command("convert", "in.npz", "out/model.safetensors", "--force")
    assert [path.name for path in Path("out").iterdir()] == ["model.safetensors"]


def model_of(initializers, nodes=()):
    return helper.make_model(helper.make_graph(nodes, "graph", [], [], initializers))


@pytest.mark.parametrize("external", [{}, {"location": "data/all.bin"}, {"all_tensors_to_one_file": False}])
def test_onnx_raw_and_external_data(external):
    wanted = {dtype: sample(dtype) for dtype in DTYPES} | {"scalar": sample(shape=()), "empty": sample(shape=(0,))}
    wanted["int4"] = np.array([-8, 7, 1]).astype("int4")
    Path("data").mkdir()
    model = model_of([numpy_helper.from_array(values, name) for name, values in wanted.items()])
    onnx.save(model, "model.onnx", save_as_external_data=bool(external), size_threshold=1, **external)
    same_bits(read("model.onnx"), wanted)


def test_onnx_typed_fields():
    tensors = [
        helper.make_tensor(
            dtype, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), (3,), np.array([1, -2, 4]).astype(dtype)
        )
        for dtype in (*DTYPES, "int4", "uint4")
    ]
    onnx.save(model_of(tensors), "model.onnx")
    same_bits(read("model.onnx"), {one.name: numpy_helper.to_array(one) for one in tensors})


def test_onnx_subgraphs_and_constants():
    branch = helper.make_graph([], "branch", [], [], [numpy_helper.from_array(sample(), "w")])
    onnx.save(model_of([], [helper.make_node("If", ["c"], ["y"], "choose", then_branch=branch)]), "if.onnx")
    same_bits(read("if.onnx"), {"choose/then_branch/w": sample()})
    onnx.save(
        model_of([], [helper.make_node("Constant", [], ["w"], value=numpy_helper.from_array(sample()))]),
        "constant.onnx",
    )
    same_bits(read("constant.onnx"), {"w": sample()})


def external_model(path, location):
    tensor = numpy_helper.from_array(sample(), "w")
    onnx.external_data_helper.set_external_data(tensor, location)
    tensor.ClearField("raw_data")
    return written(path, model_of([tensor]).SerializeToString())


@pytest.mark.parametrize("location", ["../private", "..\\private", "{absolute}", "C:private", "link", "up/private"])
def test_companions_stay_inside_the_folder(location):
    location = location.format(absolute=Path(written("private", sample().tobytes())).absolute())
    external_model("download/model.onnx", location)
    Path("download/link").symlink_to("../private")
    Path("download/up").symlink_to("..")
    refused("download/model.onnx", "outside the checkpoint's folder")
    written("download/model.safetensors.index.json", json.dumps({"weight_map": {"w": location}}).encode())
    refused("download/model.safetensors.index.json", "outside the checkpoint's folder")


def test_the_symlinks_of_the_hub_cache_work():
    external_model("models--a--b/blobs/1", "model.onnx_data")
    written("models--a--b/blobs/2", sample().tobytes())
    snapshot = Path("models--a--b/snapshots/abc/onnx")
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to("../../../blobs/1")
    (snapshot / "model.onnx_data").symlink_to("../../../blobs/2")
    same_bits(read(snapshot.parent), {"w": sample()})


@pytest.mark.parametrize(
    ("ending", "dtypes"),
    [
        (".pt", DTYPES),
        (".safetensors", SAFE),
        (".ckpt", (*NUMPY, "bfloat16")),
        (".npz", NUMPY),
        (".npy", NUMPY),
        (".pkl", NUMPY),
    ],
)
@settings(max_examples=25)
@given(data=st.data())
def test_round_trip(ending, dtypes, data):
    names = st.text(st.characters(codec="utf-8", exclude_characters="\0\\"), min_size=1, max_size=8)
    arrays = st.builds(sample, st.sampled_from(dtypes), st.lists(st.integers(0, 7), max_size=4), st.integers(0, 9))
    wanted = data.draw(st.dictionaries(names, arrays | arrays.map(np.transpose), min_size=1, max_size=5))
    porter.save(wanted, f"out{ending}")
    same_bits(read(f"out{ending}"), wanted)
