"""Orbax itself writes what porter reads."""

import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import porter
from formats_kit import refused
from helpers import DATA

TREE = {
    "layers": [{"kernel": np.arange(600, dtype=np.float32).reshape(20, 30)}],
    "scale": np.ones(3, ml_dtypes.bfloat16),
}


def saved(folder, tree, **options):
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)) as checkpointer:
        checkpointer.save(Path(folder).resolve(), tree, force=True)
    return folder


def contents(tensors):
    return {name: (tensors[name].dtype, tensors[name].shape, tensors[name].tobytes()) for name in tensors}


@pytest.mark.parametrize("use_ocdbt", [True, False])
@pytest.mark.parametrize("use_zarr3", [True, False])
def test_each_layout_is_read(use_ocdbt, use_zarr3):
    tree = {**TREE, "step": 7, "run": "first", "empty": None}
    found = porter.open(saved("saved", tree, use_ocdbt=use_ocdbt, use_zarr3=use_zarr3))
    assert contents(found) == contents({"layers/0/kernel": TREE["layers"][0]["kernel"], "scale": TREE["scale"]})
    assert (found.format, found.metadata) == ("orbax", {"step": 7, "run": "first"})


@settings(max_examples=10)
@given(
    st.dictionaries(
        st.sampled_from(["a", "b.c", "ü", "0"]),
        arrays(st.sampled_from(["f2", "f8", "i1", "u4", "?"]), array_shapes(min_dims=0)),
        min_size=1,
    )
)
def test_any_arrays_are_read(tree):
    assert contents(porter.open(saved("saved", tree))) == contents(tree)


def test_any_name_of_a_training_step_will_do():
    shutil.copytree(DATA / "formats/orbax", "run/100/default")
    for path in ("run", "run/100", "run/100/default/_METADATA", "run/100/default/manifest.ocdbt"):
        assert porter.open(path)["kernel"].shape == (3, 5)
    shutil.copytree(DATA / "formats/orbax", "run/100/moments")
    refused("run", "holds 2 Orbax checkpoints: default, moments")


def test_a_lost_chunk_is_not_read_as_zeros():
    Path(saved("saved", TREE, use_ocdbt=False), "layers.0.kernel/0.0").unlink()
    with pytest.raises(porter.PorterError, match="is damaged"):
        porter.open("saved")["layers/0/kernel"]


def test_a_lost_index_is_named():
    Path(saved("saved", TREE), "manifest.ocdbt").unlink()
    refused("saved", "manifest.ocdbt is missing")
