"""`port auto`, and Keras models with a head of their own around a known backbone. All weights are untrained."""

from pathlib import Path

import keras
import numpy as np
import pytest
import tf_keras
import torch

import porter
from helpers import error, files_here, run
from oracles.keras_applications import calibrated, loader_of, pictures, shaken

IMAGES = pictures(6, (64, 64))
UNSEEN = pictures(2, (64, 64), seed=1)


def backbone(library, name="MobileNetV2", **arguments):
    library.backend.clear_session()
    narrow = {"alpha": 0.35} if name.startswith("MobileNet") else {}
    shape = {} if "input_tensor" in arguments else {"input_shape": (64, 64, 3)}
    return getattr(library.applications, name)(weights=None, include_top=False, **shape | narrow | arguments)


def head(library, features):
    layers = library.layers
    hidden = layers.Dense(16, activation="relu")(layers.GlobalAveragePooling2D()(features))
    return layers.Dense(3)(layers.Dropout(0.2)(hidden))


def nested(library, name="MobileNetV2"):
    """As in Keras's guide to transfer learning."""
    base = backbone(library, name)
    calibrated(shaken(base), IMAGES / 127.5 - 1)
    base.trainable = False
    images = library.Input((64, 64, 3))
    scaled = library.layers.Rescaling(1 / 127.5, -1)(library.layers.RandomFlip("horizontal")(images))
    return library.Model(images, head(library, base(scaled, training=False)))


def inlined(library, name="MobileNetV2", **arguments):
    base = backbone(library, name, **arguments)
    return calibrated(shaken(library.Model(base.input, head(library, base.output))), IMAGES)


def in_sequence(library, name="MobileNetV2"):
    layers = library.layers
    top = [layers.Conv2D(8, 1), layers.BatchNormalization(), layers.Flatten(), layers.Dense(3)]
    model = library.Sequential([library.Input((64, 64, 3)), backbone(library, name), *top])
    return calibrated(shaken(model), IMAGES)


def pooled_inside(library, name="MobileNetV3Small"):
    """The nested model has steps of its own on both sides of the backbone."""
    base = backbone(library, name, pooling="max")
    return calibrated(shaken(library.Sequential([library.Input((64, 64, 3)), base, library.layers.Dense(3)])), IMAGES)


def ported(model, file="model.keras", arch="auto", **options):
    (model.export if file == "exported" else model.save)(file)
    result = porter.port(arch, file, out="net.pt", force=True, **options)
    assert result.passed, str(result)
    net = loader_of("net.pt").load()
    with torch.no_grad():
        assert error(model(UNSEEN, training=False), net(torch.from_numpy(UNSEEN).permute(0, 3, 1, 2))) < 1e-4
    return net


def library_of(module):
    return type(module).__module__.partition(".")[0]


@pytest.mark.parametrize(
    ("library", "make", "file", "to"),
    [
        (keras, nested, "model.keras", "timm"),
        (tf_keras, inlined, "model.h5", "torchvision"),
        (keras, pooled_inside, "model.keras", "timm"),
        pytest.param(tf_keras, nested, "saved_model", "timm", marks=pytest.mark.nightly),
        pytest.param(keras, inlined, "exported", "torchvision", marks=pytest.mark.nightly),
        pytest.param(keras, inlined, "model.h5", "timm", marks=pytest.mark.nightly),
        pytest.param(keras, in_sequence, "model.keras", "torchvision", marks=pytest.mark.nightly),
        pytest.param(tf_keras, nested, "model.keras", "timm", marks=pytest.mark.nightly),
        pytest.param(tf_keras, in_sequence, "model.h5", "timm", marks=pytest.mark.nightly),
    ],
)
def test_the_backbone_is_the_librarys_class(library, make, file, to):
    net = ported(make(library), file, to=to)
    assert library_of(net.backbone) == to
    assert any(weight.requires_grad for weight in net.backbone.parameters()) == (make is not nested)


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("name", "library", "make"),
    [
        ("VGG16", keras, in_sequence), ("VGG16", tf_keras, inlined), ("DenseNet121", tf_keras, nested),
        ("MobileNet", keras, inlined), ("MobileNetV3Small", tf_keras, inlined), ("MobileNetV3Small", keras, nested),
        ("EfficientNetB0", keras, inlined), ("EfficientNetB0", tf_keras, in_sequence),
        ("EfficientNetV2B0", keras, in_sequence), ("ResNet50V2", keras, inlined), ("ConvNeXtTiny", keras, nested),
        ("ConvNeXtTiny", tf_keras, inlined), ("ResNet50", keras, nested),
    ],
)  # fmt: skip
def test_each_family_is_found(name, library, make):
    assert library_of(ported(make(library, name)).backbone) in ("timm", "torchvision")


def test_a_changed_backbone_is_not_proven():
    model = inlined(keras)
    model.get_layer("block_5_expand_relu").max_value = 1.0
    model.save("model.keras")
    result = porter.port("auto", "model.keras", out="net.pt")
    assert result.passed is False
    assert "porter translate model.keras" in str(result)
    assert files_here() == ["model.keras"]


@pytest.mark.nightly
def test_a_padding_that_a_saved_model_does_not_state_is_tried_at_odd_sizes():
    inlined(keras, input_shape=(None, None, 3)).export("exported")
    assert porter.port("auto", "exported", out="net.pt").passed is False
    assert porter.port("auto", "exported", out="net.pt", options={"padding": "end"}).passed


@pytest.mark.nightly
def test_a_saved_model_of_one_size_is_checked_at_that_size():
    model = calibrated(shaken(backbone(keras, pooling="avg")), IMAGES)
    model.export("exported")
    assert "agrees with the file's own model" in porter.port("mobilenet_v2", "exported").report.oracle


def test_the_command_for_a_lambda_keeps_the_backbone():
    base, images = backbone(keras), keras.Input((64, 64, 3))
    keras.Model(images, head(keras, base(keras.layers.Lambda(lambda x: x / 2, name="lambda")(images)))).save("m.keras")
    with pytest.raises(porter.PorterError, match=r"porter port mobilenet_v2 .*--layer lambda=mine\.py:my_lambda"):
        porter.port("auto", "m.keras")


def test_several_maps_of_a_backbone_are_left_to_translate():
    base = backbone(keras)
    outputs = [head(keras, base.get_layer(name).output) for name in ("block_6_expand_relu", "out_relu")]
    keras.Model(base.input, outputs).save("model.keras")
    with pytest.raises(porter.PorterError, match=r"(?s)several of its mobilenet_v2's maps.*porter translate"):
        porter.port("auto", "model.keras", out="net.pt")


def test_the_command_that_inspect_gives_ports_it():
    nested(keras).save("my model.keras")
    found = run("inspect", "my model.keras", "--json", without=("keras", "torch")).json
    assert found["command"] == "porter port mobilenet_v2 'my model.keras'"
    done = run("port", "mobilenet_v2", "my model.keras", "--report", "report.html")
    assert done.out.startswith("Proven")
    assert "the library's own class, as `.backbone`" in done.out
    assert "mobilenet_v2" in Path("report.html").read_text(encoding="utf-8")


def test_no_match_names_the_nearest_and_points_to_translate():
    base = backbone(keras)
    keras.Model(base.input, base.get_layer("block_12_add").output).save("cut.keras")
    with pytest.raises(porter.PorterError, match=r"(?s)nearest  mobilenet_v2.*missing.*porter translate cut\.keras"):
        porter.port("auto", "cut.keras")
    porter.save({"w": np.ones(3, np.float32)}, "w.npz")
    with pytest.raises(porter.PorterError, match="nearest  none"):
        porter.port("auto", "w.npz")
