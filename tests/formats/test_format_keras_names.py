"""Real names, against the names in the Keras model that wrote the file; and what such files hold beside weights."""

import zipfile

import h5py
import keras
import numpy as np
import pytest
import tf_keras

import porter
from formats_kit import command, read, sample
from porter.frameworks.keras.layers import variables

pytestmark = pytest.mark.filterwarnings("ignore")
BOTH = pytest.mark.parametrize("library", [tf_keras, keras], ids=["2", "3"])


def numbered(model):
    for number, weight in enumerate(model.weights):
        weight.assign(np.full(weight.shape, number, "float32"))
    return model


def names_of(model, path):
    """The model's own name for each tensor, and the real name that porter gives it."""
    model.save_weights(path) if "weights" in path else model.save(path)
    own = {float(np.ravel(weight)[0]): name for name, weight in variables(model).items()}
    checkpoint = porter.open(path)
    return {own[float(checkpoint[name].flat[0])]: checkpoint.real_names[name] for name in checkpoint}


def assert_never_wrong(names):
    for own, real in names.items():
        for wanted, found in zip(own.split("/"), real.split("/"), strict=True):
            assert found == wanted or found.isdigit() or found.startswith("#"), f"{own} is called {real}"


def varied(library):
    layers = library.layers
    stack = [
        layers.DepthwiseConv2D(2, name="depthwise"),
        layers.SeparableConv2D(3, 2, name="separable"),
        layers.BatchNormalization(center=False, name="scaled"),
        layers.LayerNormalization(scale=False, name="shifted"),
        layers.Reshape((4, 3)),
        layers.LSTM(2, name="memory"),
    ]
    return numbered(library.Sequential([library.Input((4, 4, 2)), *stack]))


@pytest.fixture(scope="module")
def models():
    return {library: varied(library) for library in (tf_keras, keras)}


@BOTH
@pytest.mark.parametrize("path", ["model.h5", "model.keras", "model.weights.h5"])
def test_no_name_is_wrong(models, library, path):
    names = names_of(models[library], path)
    assert_never_wrong(names)
    assert names["separable/pointwise_kernel"].endswith("/pointwise_kernel")


def test_diff_pairs_varied_layers_across_versions(models):
    models[tf_keras].save("2.h5")
    models[tf_keras].save("2.keras")
    models[keras].save("3.keras")
    for pair in (("2.h5", "3.keras"), ("2.keras", "2.h5"), ("3.keras", "2.keras")):
        assert command("diff", *pair, "--json").json["same"] == 12


@BOTH
def test_a_shared_layer_does_not_shift_the_names(library):
    shared, second, third = (library.layers.Dense(2, name=name) for name in ("shared", "second", "third"))
    inner = library.Sequential([library.Input((2,)), shared, second, third], name="inner")
    start = library.Input((2,))
    names = names_of(numbered(library.Model(start, inner(shared(start)))), "model.keras")
    assert len(names) == 6
    assert_never_wrong(names)


def test_groups_that_are_numbered_with_gaps():
    stack = [tf_keras.layers.Dense(2, name=name) for name in "abc"]
    numbered(tf_keras.Sequential([tf_keras.Input((2,)), *stack])).save("model.keras")
    with zipfile.ZipFile("model.keras") as archive:
        archive.extractall()
    with h5py.File("model.weights.h5", "r+") as file:
        file.move("layers/dense_2", "layers/dense_4")
        file.move("layers/dense_1", "layers/dense_2")
    with zipfile.ZipFile("gaps.keras", "w") as archive:
        archive.write("config.json")
        archive.write("model.weights.h5")
    assert porter.open("gaps.keras").real_names["layers/dense_2/vars/0"] == "b/kernel"


class Block(keras.layers.Layer):
    def __init__(self, layers=2, **options):
        super().__init__(**options)
        self.cell, self.embedding = keras.layers.Dense(layers), keras.layers.Dense(layers, use_bias=False)

    def call(self, x):
        return self.embedding(self.cell(x))


def test_a_users_attributes_and_config_give_no_roles():
    model = numbered(keras.Sequential([keras.Input((3,)), Block(layers=2)]))
    assert_never_wrong(names_of(model, "model.keras"))


@pytest.mark.parametrize("path", ["model.h5", "model.keras", "model.weights.h5"])
def test_keras_2_bfloat16(path):
    model = tf_keras.Sequential([tf_keras.Input((3,)), tf_keras.layers.Dense(2, use_bias=False, dtype="bfloat16")])
    model.save_weights(path) if "weights" in path else model.save(path)
    (found,) = read(path).values()
    assert found.dtype.name == "bfloat16" and found.tobytes() == model.get_weights()[0].tobytes()


def test_diff_when_a_real_name_repeats():
    model = tf_keras.Sequential([tf_keras.Input((3,)), tf_keras.layers.Dense(2, name="head")])
    model.totals = [tf_keras.backend.variable(0.0, name="total") for _ in range(2)]
    model.save_weights("model.ckpt")
    porter.save({"head/kernel": model.get_weights()[0], "head/bias": np.float32([1, 2])}, "other.npz")
    found = command("diff", "model.ckpt", "other.npz", "--json", status=1).json
    assert (found["same"], len(found["changed"]), len(found["only_a"])) == (1, 1, 2)


@pytest.mark.parametrize("kind", ["records", "raw", "ragged", "attribute", "link"])
def test_what_hdf5_holds_beside_plain_arrays_is_never_the_same(kind):
    with h5py.File("data.h5", "w") as file:
        file["w"] = sample()
        if kind == "attribute":
            file["w"].attrs["other"] = sample()
        elif kind == "link":
            file["other"] = h5py.SoftLink("/gone")
        else:
            dtype = {"records": "f4,f4", "raw": "V2", "ragged": h5py.vlen_dtype("f4")}[kind]
            file.create_dataset("other", (2,), dtype)
    assert "other" in command("diff", "data.h5", "data.h5", status=2).err


@BOTH
def test_an_array_in_the_config_is_mentioned(library):
    norm = library.layers.Normalization(mean=[0.5] * 6, variance=[2.0] * 6, name="fixed")
    library.Sequential([library.Input((6,)), norm, library.layers.Dense(1)]).save("model.keras")
    assert "These layers have one: fixed." in "".join(porter.open("model.keras").notes)


def test_the_assets_of_an_archive(models):
    models[keras].save("model.keras")
    with zipfile.ZipFile("model.keras", "a") as archive:
        archive.writestr("assets/vocabulary.txt", "a\nb")
        archive.writestr("assets/table.bin", np.ones(4).tobytes())
    checkpoint = porter.open("model.keras")
    assert list(checkpoint.unreadable) == ["assets/table.bin"]
    assert checkpoint.notes == ["The archive's other files were not read: assets/vocabulary.txt."]


def test_load_into_takes_a_position_for_a_role(models):
    models[keras].save_weights("model.weights.h5")
    twin = keras.models.clone_model(models[keras])
    porter.load_into(twin, "model.weights.h5")
    np.testing.assert_equal(twin.get_weights(), models[keras].get_weights())
