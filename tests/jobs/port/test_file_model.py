"""The model that a file holds is the check on its plugin's rebuild."""

import json
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import porter
from helpers import error, python, run
from porter.catalogue.registry import Registry
from porter.frameworks.keras import Keras, config_check
from porter.jobs.port import file_model, lookup
from porter.jobs.port.live_source import LiveSource
from porter.proof import cases
from porter.proof.hosted import Hosted

nightly = pytest.mark.nightly


def source_at(path, arch="resnet", **options):
    registry = Registry()
    return lookup.find(registry, registry.architecture(arch), path, None, options)[0]


@contextmanager
def rebuilt(source):
    with Hosted(source.model) as side:
        source.fill(side)
        yield side


def checked(source, **flags):
    with rebuilt(source) as side:
        found = file_model.check(side, source, **flags)
    return found.description, " ".join(found.notes)


def tiny(keras, *, before=(), pool="GlobalAveragePooling2D", after=(), activation=None, epsilon=1e-3, **call):
    x = fed = keras.Input((8, 8, 3))
    for layer in before:
        x = layer(x)
    x = keras.layers.Conv2D(4, 3, name="conv")(x)
    x = keras.layers.BatchNormalization(name="norm", epsilon=epsilon)(x, **call)
    x = getattr(keras.layers, pool)()(x)
    if activation != "no head":
        x = keras.layers.Dense(2, activation, name="head")(x)
    for layer in after:
        x = layer(x)
    return keras.Model(fed, x)


def structure(stored, built):
    names = {f"{layer.name}/kernel": f"{layer.name}/kernel" for layer in built.layers if layer.weights}
    return config_check.structure(json.loads(stored.to_json()), json.loads(built.to_json()), names, "file")


def test_only_the_same_config_spares_the_loading():
    import keras

    built = tiny(keras)
    assert structure(tiny(keras), built).identical
    found = structure(tiny(keras, activation="sigmoid"), built)
    assert found.identical and found.view == "sigmoid"
    for changes in (
        {"activation": "relu"},
        {"training": True},
        {"epsilon": 1e-2},
        {"pool": "GlobalMaxPooling2D"},
        {"before": [keras.layers.Rescaling(2.0)]},
        {"after": [keras.layers.UnitNormalization()]},
    ):
        assert not structure(tiny(keras, **changes), built).identical, changes
    found = structure(tiny(keras, pool="GlobalMaxPooling2D", activation="no head"), tiny(keras, activation="no head"))
    assert "GlobalMaxPooling2D" in found.other_end


@pytest.mark.parametrize(("library", "name"), [("keras", "a.keras"), ("keras", "a.h5"), ("tf_keras", "a.h5")])
def test_layers_that_scale_pixels_become_the_preprocessing(library, name):
    keras = __import__(library)
    layers, pixels = keras.layers, np.random.default_rng(0).uniform(0, 255, (2, 8, 8, 3)).astype("f4")

    def setting(*before):
        tiny(keras, before=before).save(name)
        return Keras().settings_in(porter.open(name)).get("preprocess")

    adapted = layers.Normalization()
    adapted.adapt(pixels)
    stated = layers.Normalization(mean=[0.5, 0.4, 0.3], variance=[0.04, 0.09, 0.01])
    for before in ([layers.RandomFlip(), layers.Rescaling(1 / 255, 0.1), stated], [adapted]):
        found, expected = setting(*before), pixels
        for layer in before:
            expected = layer(expected, training=False) if isinstance(layer, layers.RandomFlip) else layer(expected)
        assert error(expected, (pixels - found["mean"]) / found["std"]) < 1e-6
    assert setting() is None
    assert setting(layers.Rescaling(2.0, -1.0)) is None
    assert setting(layers.Rescaling(1 / 255), layers.Activation("tanh")) is None


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    import timm
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("timm")
    save_file(timm.create_model("resnet18", num_classes=5).state_dict(), folder / "model.safetensors")
    return folder


def timm_source(folder, **unread):
    """As if the plugin had not read some of the config."""
    config = {"architecture": "resnet18", "num_classes": 5}
    (folder / "config.json").write_text(json.dumps(config))
    source = source_at(folder)
    (folder / "config.json").write_text(json.dumps(config | unread))
    return source


@pytest.mark.usefixtures("in_process")
class TestHubFolders:
    def test_a_right_rebuild_is_confirmed(self, resnet):
        description, notes = checked(timm_source(resnet))
        assert "own model" in description and not notes

    @pytest.mark.parametrize(
        ("unread", "words"), [({"architecture": "resnetblur18"}, "BlurPool2d"), ({"global_pool": "max"}, "MaxPool2d")]
    )
    def test_what_the_plugin_did_not_read_stops_the_port(self, resnet, unread, words):
        with pytest.raises(porter.PorterError, match=f"not the network.*{words}"):
            checked(timm_source(resnet, **unread))

    def test_a_model_that_may_not_be_opened_stops_all_but_a_port_of_its_weights(self, resnet):
        source = timm_source(resnet, auto_map={"AutoModel": "mine.Model"})
        with pytest.raises(porter.PorterError, match=r"(?s)auto_map.*--option weights_only=true"):
            checked(source)
        description, notes = checked(replace(source, is_part=True))
        assert "own model" not in description and "not checked" in notes and "auto_map" in notes

    def test_a_config_that_the_tensors_do_not_fit_is_no_model(self, resnet):
        description, notes = checked(timm_source(resnet, num_classes=12345))
        assert "own model" not in description and "not checked" in notes

    def test_a_trait_that_the_user_gave_is_not_refused(self, resnet):
        source = timm_source(resnet)
        description, notes = checked(replace(source, model=source.model.changed(pool="same"), overruled=["pool"]))
        assert "own model" not in description and "without the pool" in notes


@nightly
def test_the_finding_is_cached_with_the_activations(resnet):
    timm_source(resnet)
    reports = [porter.port("resnet", resnet, to="torchvision", out="out.pt").report for _ in range(2)]
    assert "own model" in reports[0].oracle and reports[1].oracle == reports[0].oracle
    source = source_at(resnet)
    with ExitStack() as stack:
        live = LiveSource(source, cases.restartable(source.model, None), stack, cached=True)
        live.get_ready()
        assert live._hosted is None and live.description == reports[0].oracle


@pytest.fixture(scope="module", params=["keras", "tf_keras"])
def backbone(request):
    keras = __import__(request.param)
    keras.utils.set_random_seed(0)
    return keras, keras.applications.ResNet50(weights=None, input_shape=(64, 64, 3), include_top=False)


@nightly
@pytest.mark.usefixtures("in_process")
class TestKerasFiles:
    @pytest.fixture(autouse=True)
    def _library(self, backbone):
        self.keras, self.base = backbone
        self.layers = self.keras.layers

    def saved(self, *layers, **options):
        self.keras.Sequential([self.keras.Input((64, 64, 3)), *layers]).save("model.h5")
        return source_at("model.h5", **options)

    def test_layers_before_and_after(self):
        layers, base, pool = self.layers, self.base, self.layers.GlobalAveragePooling2D()
        head = layers.Dense(5, "sigmoid", name="predictions")
        network = self.keras.Model(base.input, head(layers.GlobalAveragePooling2D()(base.output)))
        source = self.saved(layers.Rescaling(1 / 127.5, -1), network)
        description, notes = checked(source)
        assert "own model" in description and "apply the sigmoid" in notes and "preprocess() does the same" in notes
        assert "the proof is of the logits" in checked(source, is_port=True)[1]
        with pytest.raises(porter.PorterError, match="Rescaling"):
            checked(source_at("model.h5", std="100,100,100"))
        with pytest.raises(porter.PorterError, match="UnitNormalization"):
            checked(self.saved(base, pool, layers.UnitNormalization()))

    def test_other_pooling(self):
        layers = self.base, self.layers.GlobalMaxPooling2D()
        for before in ([], [self.layers.Lambda(lambda x: x)]):
            with pytest.raises(porter.PorterError, match="GlobalMaxPooling2D"):
                checked(self.saved(*before, *layers))
        description, notes = checked(self.saved(*layers, self.layers.Dense(2048, name="mine"), leave="*"))
        assert "as far as layer4.2" in description and "goes on otherwise" in notes and "GlobalMaxPooling2D" in notes

    def test_no_pooling(self):
        description, notes = checked(self.saved(self.base))
        assert "as far as layer4.2" in description and "on to features" in notes


def test_a_worker_ignores_keras_json_unless_the_class_is_the_users():
    assert {"KERAS_HOME", "TF_USE_LEGACY_KERAS"} <= set(Keras().environment_for(own_class=False))
    assert not {"KERAS_HOME", "TF_USE_LEGACY_KERAS"} & set(Keras().environment_for(own_class=True))


@pytest.mark.parametrize("library", ["keras", "tf_keras"])
def test_a_loader_fills_the_users_class_in_either_keras(library):
    from porter.frameworks.keras.pieces import fill_either_keras

    keras = __import__(library)
    one, other = (keras.Sequential([keras.Input((8, 8, 3)), keras.Model(inner.input, inner.output, name="inner")])
                  for inner in (tiny(keras), tiny(keras)))  # fmt: skip
    weights, x = Keras().runner(one).weights(), np.ones((1, 8, 8, 3), "f4")
    assert error(one(x), fill_either_keras(other, weights)(x)) == 0
    with pytest.raises(KeyError, match="inner/conv/kernel"):
        fill_either_keras(other, {name: values for name, values in weights.items() if name != "inner/conv/kernel"})


@nightly
def test_the_users_keras_settings(upstream, monkeypatch):
    source = upstream("keras-resnet50") / "model.h5"
    Path("keras.json").write_text('{"image_data_format": "channels_first"}')
    with monkeypatch.context() as patch:
        patch.setenv("KERAS_HOME", str(Path.cwd()))
        assert "layer for layer" in run("port", "resnet", source, "-o", "out.pt").out
    Path("mine.py").write_text(
        "import tensorflow as tf\n\ndef build():\n    return tf.keras.applications.ResNet50(\n"
        "        weights=None, input_tensor=tf.keras.Input((None, None, 3)), classifier_activation=None)\n"
    )
    monkeypatch.setenv("TF_USE_LEGACY_KERAS", "1")
    run("port", "resnet", source, "--to", "keras", "--into", "mine.py:build", "-o", "own.npz")
    assert "tf_keras" in python("import own_npz; print(type(own_npz.load()))")
