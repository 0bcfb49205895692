"""Keras files and hub folders open as their own models, and none of their code is run."""

import json
import shutil
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest

from helpers import error
from porter import PorterError
from porter.frameworks.framework import Opening
from porter.frameworks.keras import Keras
from porter.frameworks.torch import Torch

X = np.random.default_rng(0).normal(size=(2, 6, 6, 3)).astype("f4")


@pytest.fixture(params=["keras", "tf_keras"])
def library(request):
    return __import__(request.param)


def small(keras, *more, dtype=None, with_operations=False):
    x = fed = keras.Input((6, 6, 3))
    if with_operations:
        x = x * 2.0 - 1.0
    x = keras.layers.Conv2D(4, 3, activation="relu", dtype=dtype)(x)
    for layer in more:
        x = layer(x)
    return keras.Model(fed, keras.layers.Dense(2, dtype=dtype)(keras.layers.GlobalAveragePooling2D(dtype=dtype)(x)))


def opened(framework, path, **given):
    assert framework.holds_model(Path(path))
    model = framework.open_model(Path(path), Opening(**given))
    assert framework.owns(model)
    return model


def refusal(framework, path, **given):
    with pytest.raises(PorterError) as caught:
        opened(framework, path, **given)
    assert not Path("ran").exists()
    return str(caught.value)


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_a_keras_file_opens_in_the_keras_that_wrote_it_whatever_its_name(library, name):
    # Keras 3 cannot read back an operation between layers from HDF5.
    model = small(library, with_operations=(library.__name__, name) != ("keras", "model.h5"))
    model.compile("adam", loss=lambda true, predicted: predicted)
    if name.endswith(".h5"):
        model.compile("adam", "mse")
    model.save(name)
    shutil.copy(name, "download")
    for path in (name, "download"):
        again = opened(Keras(), path)
        assert isinstance(again, library.Model) and error(model(X), again(X)) == 0


def test_an_architecture_in_json_needs_its_weights(library):
    model = small(library)
    Path("model.json").write_text(model.to_json())
    model.save_weights("model.weights.h5")
    model.save("whole.h5")
    small(library, library.layers.Dense(4)).save_weights("other.weights.h5")
    assert not Keras().holds_model(Path("model.weights.h5"))
    for weights in ("model.weights.h5", "whole.h5"):
        assert error(model(X), opened(Keras(), "model.json", weights=Path(weights))(X)) == 0
    assert "--weights" in refusal(Keras(), "model.json")
    assert "cannot load other.weights.h5" in refusal(Keras(), "model.json", weights=Path("other.weights.h5"))
    assert "weights of its own" in refusal(Keras(), "whole.h5", weights=Path("model.weights.h5"))
    assert "--start" in refusal(Keras(), "whole.h5", end=["dense"])


def test_a_16_bit_keras_model_is_widened(library):
    narrow, wide = small(library, dtype="mixed_float16"), small(library)
    wide.set_weights(narrow.get_weights())
    narrow.save("model.keras")
    assert error(wide(X), opened(Keras(), "model.keras")(X)) < 1e-6


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_a_lambda_is_not_run(library, name):
    small(library, library.layers.Lambda(lambda x: (open("ran", "w").close(), x)[1], name="mine")).save(name)  # noqa: PTH123
    Path("ran").unlink()
    assert "mine (Lambda)" in refusal(Keras(), name)


def layer(kind, module="keras.layers", **config):
    return {"class_name": kind, "module": module, "config": config}


def function(module, name):
    return layer("Activation", activation={"class_name": "function", "module": module, "config": name})


HAZARDS = {
    "module planted": layer("Dense", "planted", units=1),
    "function touch": function("planted", "touch"),
    "function eval": function("builtins", "eval"),
    "function get_file": function("keras.utils", "get_file"),
    "bytecode": layer("Activation", activation={"class_name": "__lambda__", "config": {"value": []}}),
    "loads another file": layer("TFSMLayer", filepath="elsewhere"),
    "unpickles": layer("TimeDistributed", layer=layer("TorchModuleWrapper")),
    "vocabulary": layer("StringLookup", vocabulary="words.txt"),
    "tf.io.write_file": layer("TFOpLambda", function="io.write_file"),
    "an operation": layer("TensorFlowOpLayer", node_def={"op": "ReadFile"}),
    "does not have": layer("Mine", None),
    "is a class": layer("Dense") | {"registered_name": "Lambda"},
}


@pytest.mark.parametrize("words", HAZARDS)
def test_a_config_reaches_nothing_outside_keras(library, words, monkeypatch):
    Path("planted.py").write_text("open('ran', 'w').close()")
    monkeypatch.syspath_prepend(Path.cwd())
    config = {"class_name": "Sequential", "config": {"layers": [HAZARDS[words]]}}
    with h5py.File("model.h5", "w") as file:
        file["weight"] = np.ones(1)
    Path("model.json").write_text(json.dumps(config | {"keras_version": library.__version__}))
    assert words in refusal(Keras(), "model.json", weights=Path("model.h5"))


def test_an_archive_must_hold_every_weight_and_one_config(library):
    small(library).save("fewer.keras")
    small(library, library.layers.BatchNormalization()).save("more.keras")
    with zipfile.ZipFile("fewer.keras") as fewer, zipfile.ZipFile("more.keras") as more:
        with zipfile.ZipFile("model.keras", "w") as mixed:
            for name in ("config.json", "metadata.json", "model.weights.h5"):
                mixed.writestr(name, (fewer if name.endswith(".h5") else more).read(name))
        assert "cannot load" in refusal(Keras(), "model.keras")
        with zipfile.ZipFile("model.keras", "a") as mixed, pytest.warns(UserWarning, match="Duplicate"):
            mixed.writestr("config.json", fewer.read("config.json"))
    assert "model.keras" in refusal(Keras(), "model.keras")


def vit(kind="ViTForImageClassification", **arguments):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return getattr(transformers, kind)(transformers.ViTConfig(image_size=6, patch_size=3, **sizes), **arguments).eval()


def answer(model):
    import torch

    with torch.no_grad():
        outputs = model(torch.tensor(X).permute(0, 3, 1, 2))
    return outputs if torch.is_tensor(outputs) else outputs[0]


def edit_config(**changes):
    path = Path("folder/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_transformers_folder_opens_as_its_class_in_float32():
    model = vit().half()
    model.save_pretrained("folder", variant="fp16")
    for path in ("folder", "folder/model.fp16.safetensors"):
        again = opened(Torch(), path)
        assert type(again) is type(model) and not again.training
        assert error(answer(model.float()), answer(again)) == 0
    vit().save_pretrained("folder", variant="other")
    assert "Name one" in refusal(Torch(), "folder")
    shutil.copy("folder/model.fp16.safetensors", "folder/optimizer.safetensors")
    assert not Torch().holds_model(Path("folder/optimizer.safetensors"))


def test_a_base_model_gets_no_pooler_that_it_was_saved_without():
    vit("ViTModel", add_pooling_layer=False).save_pretrained("folder")
    assert opened(Torch(), "folder").pooler is None


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"auto_map": {"AutoModel": "planted.Model"}}, "auto_map"),
        ({"text_config": {"_attn_implementation": "someone/kernel"}}, "kernel"),
        ({"quantization_config": {"quant_method": "mxfp4"}}, "quantized"),
        ({"transformers_weights": "other.safetensors"}, "other weights"),
        ({"architectures": ["pipeline"]}, "no model of this transformers"),
        ({"num_hidden_layers": 2}, "does not fit"),
        ({"intermediate_size": 16}, "does not fit"),
    ],
)
def test_a_transformers_folder_is_refused(changes, words):
    vit().save_pretrained("folder")
    Path("folder/planted.py").write_text("open('ran', 'w').close()")
    edit_config(**changes)
    assert words in refusal(Torch(), "folder")


class Planted:
    def __reduce__(self):
        return open, ("ran", "w")


def test_pickled_code_and_adapters_are_refused():
    import torch

    vit().save_pretrained("folder")
    torch.save({**vit().state_dict(), "extra": Planted()}, "folder/pytorch_model.bin")
    assert "pickled code" in refusal(Torch(), "folder/pytorch_model.bin")
    Path("folder/adapter_config.json").write_text("{}")
    assert "adapter" in refusal(Torch(), "folder")


def test_a_timm_folder_opens_as_it_was_saved():
    import timm
    from timm.models._hub import save_for_hf

    model = timm.create_model("test_resnet", num_classes=5, global_pool="max").eval()
    save_for_hf(model, "folder", safe_serialization=True)
    assert error(answer(model), answer(opened(Torch(), "folder"))) == 0
    edit_config(model_args={})
    assert error(answer(model), answer(opened(Torch(), "folder"))) == 0
    edit_config(num_classes=6)
    assert "does not fit" in refusal(Torch(), "folder")
    edit_config(model_args={"checkpoint_path": "other.pt"})
    assert "checkpoint_path" in refusal(Torch(), "folder")
    edit_config(model_args={}, architecture="local-dir:other")
    assert "elsewhere" in refusal(Torch(), "folder")
