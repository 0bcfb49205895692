"""Keras's files, against Keras 2 and 3, and HDF5 itself, against h5py."""

import zipfile
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
import tf_keras

import porter
from formats_kit import case, command, read, refused, sample
from helpers import same_bits

pytestmark = pytest.mark.filterwarnings("ignore")


def build(library):
    """A model, and its weights by their real names."""
    layers = library.layers
    inner = library.Sequential(
        [library.Input((4,)), layers.Dense(3, name="hidden"), layers.Dense(3, use_bias=False, name="last")],
        name="inner",
    )
    stack = [
        layers.Conv2D(2, 2, name="stem"),
        layers.BatchNormalization(scale=False, name="norm"),
        layers.Conv2D(4, 1, use_bias=False, name="mix"),
        layers.GlobalAveragePooling2D(),
        inner,
        layers.Dense(2, name="head"),
    ]
    value = images = library.Input((4, 4, 3))
    for layer in stack:
        value = layer(value)
    model = library.Model(images, value)
    names = "stem/kernel stem/bias norm/beta norm/moving_mean norm/moving_variance mix/kernel"
    names += " inner/hidden/kernel inner/hidden/bias inner/last/kernel head/kernel head/bias"
    rng = np.random.default_rng(0)
    model.set_weights([rng.random(one.shape, np.float32) for one in model.get_weights()])
    return model, dict(zip(names.split(), model.get_weights(), strict=True))


@pytest.fixture(scope="module")
def models():
    return {2: build(tf_keras), 3: build(keras)}


def by_real_name(path):
    checkpoint = porter.open(path)
    return {checkpoint.real_names[name]: checkpoint[name] for name in checkpoint}


@pytest.mark.parametrize(
    ("version", "method", "path", "options"),
    [
        (2, "save", "model.h5", {}),
        (2, "save_weights", "weights.h5", {}),
        (2, "save", "model.keras", {}),
        (3, "save", "model.h5", {}),
        (3, "save", "model.keras", {}),
        (3, "save", "unzipped", {"zipped": False}),
        (3, "save_weights", "model.weights.h5", {}),
        (3, "save_weights", "model.weights.json", {"max_shard_size": 1e-7}),
    ],
)
def test_every_way_of_saving_gives_the_real_names(models, version, method, path, options):
    model, wanted = models[version]
    getattr(model, method)(path, **options)
    if (version, method) == (3, "save_weights"):
        # Without the config, nothing says whether a norm has its scale or its shift.
        wanted = {name.replace("beta", "0"): values for name, values in wanted.items()}
    same_bits(by_real_name(path), wanted)


@pytest.mark.parametrize("path", ["model.weights.h5", "model.ckpt"])
def test_keras_2_files_that_lack_some_names(models, path):
    model, wanted = models[2]
    model.save_weights(path)
    assert sorted(one.tobytes() for one in read(path).values()) == sorted(one.tobytes() for one in wanted.values())


@pytest.mark.parametrize("library", [tf_keras, keras], ids=["2", "3"])
def test_a_nested_model_of_one_layer(library):
    inner = library.Sequential([library.layers.Dense(3, use_bias=False, name="hidden")], name="inner")
    library.Sequential([library.Input((2,)), inner], name="outer").save("model.h5")
    assert list(by_real_name("model.h5")) == ["inner/hidden/kernel"]


def test_diff_pairs_one_model_across_layouts(models):
    models[2][0].save("old.h5")
    models[3][0].save("new.keras")
    assert command("diff", "old.h5", "new.keras", "--json").json["same"] == 11


def test_an_archive_saved_on_windows(models):
    model, wanted = models[3]
    model.save("model.keras")
    with zipfile.ZipFile("model.keras") as archive:
        archive.extractall()
    with h5py.File("windows.h5", "w") as new:
        for name, values in read("model.weights.h5").items():
            group, _, number = name.rpartition("/vars/")
            new[group.replace("/", "\\") + f"/vars/{number}"] = values
    with zipfile.ZipFile("windows.keras", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write("config.json")
        archive.write("windows.h5", "model.weights.h5")
    same_bits(by_real_name("windows.keras"), wanted)


def test_keras_3_bfloat16():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, name="head", dtype="bfloat16")])
    model.save_weights("model.weights.h5")
    same_bits(
        by_real_name("model.weights.h5"), dict(zip(["head/kernel", "head/bias"], model.get_weights(), strict=True))
    )


def test_the_layouts_of_keras_1_and_of_the_released_files():
    layers = {"res2a": ["res2a_W:0", "res2a_b:0"], "predictions": ["predictions_1/kernel:0"], "pool": []}
    with h5py.File("old.h5", "w") as file:
        file.attrs["layer_names"] = np.array(list(layers), "S")
        for layer, weights in layers.items():
            file.create_group(layer).attrs["weight_names"] = np.array(weights, "S")
            for weight in weights:
                file[layer][weight] = sample()
    assert sorted(by_real_name("old.h5")) == ["predictions/kernel", "res2a/res2a_W", "res2a/res2a_b"]


def test_inspect_shows_the_real_name_beside_the_stored_one():
    case("keras3_archive")
    rows = [line.split() for line in command("inspect", "model.keras", "--filter", "conv1/*").out.splitlines()]
    assert rows[-2] == ["layers/conv2d/vars/0", "3×2×3×5", "float32", "conv1/kernel"]


@pytest.mark.parametrize("options", [{}, {"userblock_size": 512, "libver": "latest"}])
def test_every_way_that_hdf5_stores_a_dataset(options):
    wanted = {name: sample(name) for name in ("bool", "float16", "complex64", "uint64")}
    wanted |= {"scalar": sample(shape=()), "empty": sample(shape=(0, 2)), "big": np.arange(3, dtype="i4")}
    with h5py.File("data.h5", "w", **options) as file:
        for name, values in wanted.items():
            file[name] = values.astype(">i4") if name == "big" else values
        file.create_dataset("packed", data=sample(shape=(9, 9)), chunks=(2, 4), compression="gzip", fletcher32=True)
        file.create_dataset("unwritten", (2,), "f4", fillvalue=7)
        file["group/soft"], file["group/loop"], file["title"] = h5py.SoftLink("/scalar"), file["/"], "text"
    wanted |= {"packed": sample(shape=(9, 9)), "unwritten": np.float32([7, 7]), "group/soft": wanted["scalar"]}
    checkpoint = porter.open("data.h5")
    same_bits(checkpoint, wanted)
    assert checkpoint.metadata == {"title": "text"}


def test_datasets_are_listed_in_numeric_order():
    with h5py.File("data.h5", "w") as file:
        for number in range(12):
            file[f"vars/{number}"] = sample()
    assert list(porter.open("data.h5")) == [f"vars/{number}" for number in range(12)]


@pytest.mark.parametrize("kind", ["link", "external", "virtual"])
def test_hdf5_cannot_reach_another_file(kind):
    with h5py.File("private.h5", "w") as file:
        file["secret"] = sample()
    private = str(Path("private.h5").absolute())
    Path("download").mkdir()
    with h5py.File("download/model.h5", "w") as file:
        if kind == "link":
            file["w"] = h5py.ExternalLink(private, "secret")
        elif kind == "external":
            file.create_dataset("w", (8,), "u1", external=[(private, 0, 8)])
        else:
            layout = h5py.VirtualLayout((2, 3), "f4")
            layout[:] = h5py.VirtualSource(private, "secret", (2, 3))
            file.create_virtual_dataset("w", layout)
    refused("download/model.h5", "another file")


def test_hdf5_limits():
    with h5py.File("huge.h5", "w") as file:
        file.create_dataset("w", (1 << 40,), "f4", chunks=(8,))
    refused("huge.h5", "past a limit: its .* bytes claim to hold")
    with h5py.File("deep.h5", "w") as file:
        file["a/" * 150 + "w"] = sample()
    refused("deep.h5", "nested more than 100 deep")
