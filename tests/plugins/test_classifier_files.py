"""Files as people really have them give the same tensors as a fresh save, or are refused by name."""

import re
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

import porter
from helpers import TESTS, run, same_bits
from porter.catalogue.registry import Registry
from porter.mapping.sample import sample_model, sample_tensors


def sample(name, flavour, **size):
    architecture = Registry().architecture(name)
    return sample_tensors(sample_model(architecture, architecture.choose(flavour)[0], size or None))


def ported(name, path, **options):
    """The tensors and the settings that a port to torchvision would write."""
    result = porter.port(name, path, to="torchvision", out="out.pt", verify=False, force=True, options=options)
    return dict(porter.open(result.output)), result.to_json()["settings"]


def saved(tensors, path="clean.npz"):
    porter.save(tensors, path)
    return path


def headless(tensors):
    return {name: value for name, value in tensors.items() if not name.startswith("fc.")}


@pytest.mark.parametrize(
    ("version", "source", "builder"),
    [
        pytest.param("2", "keras-inception_v3", "InceptionV3", marks=pytest.mark.nightly),
        pytest.param("3", "keras-inception_v3", "InceptionV3", marks=pytest.mark.nightly),
        pytest.param("2", "keras-resnet50", "ResNet50", marks=pytest.mark.nightly),
        pytest.param("3", "keras-resnet50", "ResNet50", marks=pytest.mark.nightly),
    ],
)
def test_every_way_that_keras_saves(upstream, tmp_path, version, source, builder):
    name, clean = "resnet" if "resnet" in source else "inception_v3", upstream(source) / "model.h5"
    subprocess.run(
        [sys.executable, TESTS / "oracles/keras_forms.py", version, builder, clean, tmp_path],
        check=True,
        capture_output=True,
    )
    expected = ported(name, clean)[0]
    forms = [path for path in tmp_path.glob("full*") if not re.search(r"\.data-|_\d{5}", path.name)]
    assert len(forms) >= 3
    for path in forms:
        same_bits(ported(name, path)[0], expected)
    same_bits(ported(name, tmp_path / "notop.weights.h5")[0], headless(expected))
    for path in tmp_path.glob("tuned*"):
        with pytest.raises(porter.PorterError, match=r"(?s)mine/kernel.*--option leave"):
            porter.port(name, path, to="slim", verify=False)
        same_bits(ported(name, path, leave="mine/*")[0], headless(expected))
    assert run("port", name, tmp_path / "tuned.keras", "--option", "leave=*", "--json").json["passed"]


def released_h5(tensors, spell):
    """As Keras 1 and 2 saved weights. `spell` gives the layer's name and the variable's."""
    layers = {}
    for name, value in tensors.items():
        layer, variable = spell(*name.split("/"))
        layers.setdefault(layer, {})[variable] = value
    with h5py.File("released.h5", "w") as file:
        file.attrs["layer_names"] = np.array(list(layers), "S")
        for layer, variables in layers.items():
            file.create_group(layer).attrs["weight_names"] = np.array(list(variables), "S")
            file[layer].update(variables)
    return "released.h5"


def test_the_released_keras_inception_counts_from_1():
    def spell(layer, role):
        kind, number = re.fullmatch(r"(.*?)(?:_(\d+))?", layer).groups("0")
        if kind == "predictions":
            return layer, f"predictions_1/{role}:0"
        return f"{kind}_{int(number) + 1}", f"{kind}_{int(number) + 1}/{role}:0"

    tensors = sample("inception_v3", "keras")
    same_bits(ported("inception_v3", released_h5(tensors, spell))[0], ported("inception_v3", saved(tensors))[0])


def test_the_released_keras_resnets():
    def current(layer, role):
        layer = layer.replace("predictions", "probs")
        return layer, f"{layer}/{role}:0"

    def older(layer, role):
        if found := re.fullmatch(r"conv(\d)_block(\d)_(\d)_(conv|bn)", layer):
            branch = ["1", "2a", "2b", "2c"][int(found[3])]
            layer = f"{found[4].replace('conv', 'res')}{found[1]}{'abcdef'[int(found[2]) - 1]}_branch{branch}"
        layer = {"conv1_conv": "conv1", "conv1_bn": "bn_conv1", "predictions": "fc1000"}.get(layer, layer)
        role = {"kernel": "W", "bias": "b", "moving_mean": "running_mean", "moving_variance": "running_std"}.get(
            role, role
        )
        return layer, f"{layer}_{role}:0"

    tensors = sample("resnet", "keras")
    expected = ported("resnet", saved(tensors))[0]
    for spell, epsilon in ((current, 1.001e-5), (older, 1e-3)):
        actual, settings = ported("resnet", released_h5(tensors, spell))
        same_bits(actual, expected)
        assert settings["epsilon"] == epsilon


def test_a_slim_training_checkpoint():
    weights = sample("resnet", "slim")
    averages = {name: value * 0.5 for name, value in weights.items()}
    extras = {"global_step": np.array(9), "resnet_v1_50/mean_rgb": np.array([120, 110, 100], np.float32)}
    extras |= {f"{name}/ExponentialMovingAverage": value for name, value in averages.items()}
    extras |= {
        f"{name}/{slot}": value
        for name, value in weights.items()
        for slot in ("RMSProp", "RMSProp_1")
        if "beta" in name
    }
    saved(weights | extras, "model.ckpt")
    actual, settings = ported("resnet", "model.ckpt")
    same_bits(actual, ported("resnet", saved(weights))[0])
    assert settings["preprocess"]["mean"] == [120, 110, 100]
    same_bits(ported("resnet", "model.ckpt", ema=True)[0], ported("resnet", saved(averages))[0])


def test_two_backbones_and_tensors_of_the_users_own():
    visible = headless(sample("resnet", "torchvision", depth=18))
    other = {name: value * 2 for name, value in visible.items()}
    net = {f"visible_net.visible.{name}": value for name, value in visible.items()}
    net |= {f"thermal_net.thermal.{name}": value for name, value in other.items()}
    saved({"net": net | {"classifier.weight": np.ones((5, 512))}, "epoch": 3}, "ckpt.pt")
    with pytest.raises(porter.PorterError, match=r"--option prefix=net/visible_net\.visible\."):
        ported("resnet", "ckpt.pt")
    with pytest.raises(porter.PorterError, match=r"(?s)net/classifier\.weight.*--option leave"):
        ported("resnet", "ckpt.pt", prefix="thermal_net")
    same_bits(ported("resnet", "ckpt.pt", prefix="thermal_net", leave="*")[0], ported("resnet", saved(other))[0])


def test_a_tensor_inside_the_network_is_not_left_by_a_wildcard():
    saved(sample("resnet", "torchvision", depth=18) | {"layer3.1.attention.weight": np.ones(3)})
    with pytest.raises(porter.PorterError, match="inside the network"):
        ported("resnet", "clean.npz", leave="*")


@pytest.mark.parametrize("depth", [18, 34, 101, 152])
def test_each_size_is_detected_and_has_the_librarys_tensors(depth):
    import torch
    import torchvision

    model = torchvision.models.get_model(f"resnet{depth}", num_classes=7)
    torch.save(model.state_dict(), "in.pth")
    actual, settings = ported("resnet", "in.pth")
    assert (settings["depth"], settings["classes"]) == (depth, 7)
    same_bits(actual, model.state_dict())
    if depth < 50:
        with pytest.raises(porter.PorterError, match="These have: torchvision, timm, transformers"):
            porter.port("resnet", "in.pth", to="keras")


@pytest.mark.parametrize(
    ("relative", "words"),
    [
        ("resnext50_32x4d", "ResNeXt"),
        ("resnet50d", "ResNet-D"),
        ("resnetv2_50", "pre-activation"),
        ("seresnet18", "squeeze"),
    ],
)
def test_relatives_are_refused_by_name(relative, words):
    import timm

    with pytest.raises(porter.PorterError, match=words):
        ported("resnet", saved(timm.create_model(relative).state_dict()), leave="*")


def test_a_relative_with_the_same_tensors_is_told_by_its_config():
    saved(sample("resnet", "timm", depth=18), "model.safetensors")
    Path("config.json").write_text('{"architecture": "resnetblur18"}')
    with pytest.raises(porter.PorterError, match="resnetblur18"):
        ported("resnet", "model.safetensors")


def test_other_inceptions_are_refused_by_name():
    fid = {name: value for name, value in sample("inception_v3", "torchvision").items() if "Aux" not in name}
    fid |= {"fc.weight": np.ones((1008, 2048), np.float32), "fc.bias": np.ones(1008, np.float32)}
    for tensors, words in ((fid, "pytorch-fid"), ({"conv/conv2d_params": np.ones(3)}, "2015")):
        with pytest.raises(porter.PorterError, match=words):
            ported("inception_v3", saved(tensors))
