"""The Keras applications, judged by what Keras, timm and torchvision compute themselves."""

import keras
import numpy as np
import pytest
import tf_keras
import timm
import torch
import torchvision

import porter
from classifier_kit import photos, through_loader, trained_logits
from helpers import error, run
from oracles.keras_applications import application, loader_of, pictures, preprocessed

nightly = pytest.mark.nightly
NO_TOP = {"include_top": False}
ANY_SIZE = {"input_shape": (None, None, 3)}
IN_CI = [
    (keras, "MobileNetV2", "model.weights.h5", "torchvision", {"alpha": 0.35}),
    (tf_keras, "MobileNetV3Small", "model.h5", "timm", {"alpha": 0.75, "pooling": "max", **NO_TOP}),
]
VARIANTS = [
    (keras, "VGG19", "model.keras", "torchvision", NO_TOP),
    (keras, "DenseNet121", "model.h5", "timm", {"pooling": "max", **NO_TOP}),
    (keras, "MobileNet", "model.keras", "timm", {"alpha": 0.6, **ANY_SIZE, **NO_TOP}),
    (keras, "MobileNetV2", "model.keras", "timm", {"alpha": 1.3, **ANY_SIZE, **NO_TOP}),
    (keras, "MobileNetV3Large", "model.keras", "timm", {"minimalistic": True}),
    (keras, "EfficientNetB1", "model.weights.h5", "torchvision", {"classes": 3}),
    (keras, "EfficientNetV2S", "model.keras", "torchvision", {"pooling": "avg", **NO_TOP}),
    (keras, "ConvNeXtTiny", "model.keras", "torchvision", NO_TOP),
    (keras, "NASNetLarge", "model.weights.h5", "timm", {}),
    (tf_keras, "NASNetLarge", "model.h5", "timm", NO_TOP),
]
# Keras 2's .weights.h5 has only positions, so each family's order of layers is at stake.
BY_POSITION = [
    (tf_keras, name, "model.weights.h5", "timm", {})
    for name in (
        "VGG16", "DenseNet121", "MobileNet", "MobileNetV2", "MobileNetV3Large", "EfficientNetB0", "EfficientNetV2B0",
        "Xception", "InceptionResNetV2", "ResNet50V2", "ConvNeXtTiny",
    )
]  # fmt: skip


def saved(model, file):
    (model.save_weights if "weights" in file else model.save)(file)
    return file


@pytest.mark.parametrize(
    ("library", "name", "file", "to", "arguments"),
    [*IN_CI, *(pytest.param(*case, marks=nightly) for case in [*VARIANTS, *BY_POSITION])],
)
def test_the_port_computes_what_keras_does(library, name, file, to, arguments):
    size = (96, 96) if name.startswith("VGG") or "weights" in file else (97, 114)
    model, images = application(library, name, size, **arguments), pictures(2, size, seed=1).astype(np.uint8)
    expected = np.asarray(model(preprocessed(library, name, np.float32(images)), training=False))
    loader = loader_of(porter.port("auto", saved(model, file), to=to, verify=False).output)
    net = loader.load()
    with torch.no_grad():
        actual = net(loader.preprocess(images))
    assert type(net).__module__.startswith(to)
    assert error(expected, actual.movedim(1, -1)) < 5e-5 < error(expected[0], expected[1]) / 100


@nightly
def test_nasnet_by_position_is_refused_and_not_guessed():
    saved(application(tf_keras, "NASNetLarge"), "model.weights.h5")
    with pytest.raises(porter.PorterError):
        porter.port("nasnet", "model.weights.h5", verify=False)


def settled(model):
    """With norms that hold their input's statistics, and no weight left at a value that hides a mistake."""
    with torch.no_grad():
        for weight in model.parameters():
            weight.copy_(torch.rand_like(weight) * 0.6 + 0.3) if weight.squeeze().ndim == 1 else None
        for layer in model.modules():
            layer.momentum = 1.0
        model.train()(torch.from_numpy(pictures(6, (128, 128)) / 64 - 2).permute(0, 3, 1, 2))
    return model.eval()


@nightly
@pytest.mark.parametrize(
    ("library", "name"),
    [
        (timm, "mobilenetv1_100"), (timm, "resnetv2_50"), (timm, "legacy_xception"), (timm, "nasnetalarge"),
        (torchvision, "mobilenet_v2"), (torchvision, "mobilenet_v3_large"), (torchvision, "efficientnet_v2_s"),
        (torchvision, "convnext_tiny"), (torchvision, "densenet121"),
    ],
)  # fmt: skip
def test_a_stock_class_reaches_keras(library, name):
    torch.manual_seed(0)
    model = settled((timm.create_model if library is timm else torchvision.models.get_model)(name, num_classes=5))
    torch.save(model.state_dict(), "model.pth")
    result = porter.port(
        "auto", "model.pth", from_=library.__name__, out="model.keras", options={"mean": 128, "std": 64}
    )
    assert result.passed, str(result)
    images = pictures(2, (101, 112), seed=1).astype(np.uint8)
    with torch.no_grad():
        expected = model(torch.from_numpy(np.float32(images) / 64 - 2).permute(0, 3, 1, 2))
    assert error(expected, through_loader(result.loader, images)) < 1e-4


@nightly
@pytest.mark.parametrize(
    "name",
    [
        "convnext_tiny.fb_in1k", "densenet121.ra_in1k", "efficientnet_b0.ra_in1k", "inception_resnet_v2.tf_in1k",
        "mobilenetv2_100.ra_in1k", "mobilenetv3_small_100.lamb_in1k", "tf_efficientnetv2_b0.in1k", "vgg16.tv_in1k",
    ],
)  # fmt: skip
def test_trained_timm_models_keep_their_top_5_in_keras(name):
    result = run("port", "auto", f"hf://timm/{name}", "--to", "keras", "--json").json
    assert result["passed"] and result["assumptions"] == []
    expected, actual = (
        trained_logits(f"timm/{name}", photos(224)).numpy(),
        through_loader(result["loader"], photos(224)),
    )
    assert error(expected, actual) < 5e-5
    assert np.array_equal(np.argsort(-expected)[:, :5], np.argsort(-actual)[:, :5])


def test_the_wrong_architecture_points_to_the_right_one():
    torch.save(timm.create_model("mobilenetv2_050").state_dict(), "model.pth")
    with pytest.raises(porter.PorterError, match=r"porter port mobilenet_v2 model\.pth"):
        porter.port("mobilenet", "model.pth")


@pytest.mark.filterwarnings("error:The structure of")
def test_a_keras_port_takes_a_plain_array():
    torch.save(timm.create_model("mobilenetv2_035", num_classes=3).state_dict(), "model.pth")
    loader = loader_of(porter.port("auto", "model.pth", out="model.weights.h5", verify=False).output)
    assert loader.load()(loader.preprocess(pictures(1, (64, 64)).astype(np.uint8))).shape == (1, 3)


def test_list_says_which_sizes_are_free():
    assert "size=Small|Large minimal=false|true alpha=any" in run("list", "mobilenet_v3").out
