"""InceptionV3 and ResNet, judged by what Keras and tf_slim recorded themselves, and by trained models."""

import json
import runpy
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

import porter
from classifier_kit import photos, through_loader, trained_logits
from helpers import error, run
from porter.catalogue.registry import Registry
from porter.jobs.port.lookup import find, reference
from porter.mapping.plan import retarget
from proof_kit import proven_plan

nightly = pytest.mark.nightly
FORMS = {"keras": ["model.h5", "model.weights.h5", "model.keras"], "slim": ["model.ckpt", "v1"]}
SOURCES = ["keras-resnet50", "slim-resnet_v1_50", "keras-inception_v3", "slim-inception_v3"]
IN_CI = {
    ("keras-resnet50", "model.h5", "torchvision"),
    ("keras-resnet50", "model.keras", "transformers"),
    ("slim-inception_v3", "model.ckpt", "timm"),
}


def architecture(source):
    return "resnet" if "resnet" in source else "inception_v3"


@pytest.mark.parametrize(
    ("source", "form", "target"),
    [
        pytest.param(*case, marks=[] if case in IN_CI else [nightly])
        for source in SOURCES
        for form in FORMS[source.partition("-")[0]]
        for target in ["torchvision", "timm", *["transformers"] * ("resnet" in source)]
        for case in [(source, form, target)]
    ],
)
def test_upstream_sources_port_to_pytorch(upstream, source, form, target):
    import torch

    folder = upstream(source, "--ckpt-v1") if form == "v1" else upstream(source)
    path, reference = folder / form.replace("v1", "model.ckpt"), np.load(folder / "reference.npz")
    result = run(
        "port", architecture(source), path, "--to", target, "--reference", folder / "reference.npz", "--json"
    ).json
    assert len({probe["name"] for probe in result["probes"]}) >= (70 if "resnet" in source else 109)
    assert max(probe["error"] for probe in result["probes"]) < 5e-5
    assert result["unproven"] == []
    assert result["needs_patch"] is ((source, target) != ("keras-resnet50", "transformers"))
    assert result["stock"]["default_error"] > 0.1

    model = runpy.run_path(result["loader"])["load"]()
    assert type(model).__module__.startswith(target)
    outputs = model(torch.from_numpy(reference["input"]).permute(0, 3, 1, 2))
    logits = getattr(outputs, "logits", outputs)
    assert error(reference["logits"], logits.detach()) < 5e-5
    logits.square().sum().backward()
    assert all(one.grad.abs().sum() > 0 for name, one in model.named_parameters() if "Aux" not in name)
    assert sum(isinstance(one, torch.nn.BatchNorm2d) for one in model.modules()) >= 53


@pytest.mark.parametrize(
    ("source", "target", "removals"),
    [
        ("keras-resnet50", "torchvision", [({"stride": "3x3"}, "layer2.0.conv1"), ("bias", "conv1")]),
        ("slim-resnet_v1_50", "transformers", [({"stride": "3x3"}, "layer1.2.conv2"), ({"pool": "symmetric"}, "pool")]),
        pytest.param(
            "slim-inception_v3", "torchvision", [({"pool_padding": "counted"}, "Mixed_5b.branch_pool")], marks=nightly
        ),
    ],
)
@pytest.mark.usefixtures("in_process")
def test_without_one_patch_or_fold_the_proof_fails_at_its_layer(upstream, source, target, removals):
    registry, folder = Registry(), upstream(source)
    found = registry.architecture(architecture(source))
    opened, _ = find(registry, found, folder / FORMS[source.partition("-")[0]][0], None, None)
    plan = opened.plan(retarget(opened.model, found.choose(target)[0]))
    with proven_plan(plan, reference(registry, folder / "reference.npz", [opened.model])) as first_failure:
        for removal, probe in removals:
            unfolded = removal == "bias" and {"bn1.running_mean": opened.read("conv1_bn/moving_mean")}
            assert (first_failure({}, unfolded) if unfolded else first_failure(removal)).probe == probe


def test_traits_travel_with_the_port(upstream):
    folder = upstream("keras-resnet50")
    reference = ["--reference", folder / "reference.npz"]
    run("port", "resnet", folder / "model.h5", "--no-verify", "-o", "first.pt")
    shutil.copy("first.pt", "bare.pt")
    for source in ("first.pt", "bare.pt"):
        onward = run("port", "resnet", source, "--to", "timm", "--dry-run", "--json").json
        assert (onward["settings"]["stride"], onward["settings"]["preprocess"]["channels"]) == ("1x1", "bgr")
    assert "its record" in run("verify", "resnet", "first.pt", *reference).out
    stock = run("verify", "resnet", "bare.pt", *reference, "--json", "--report", "r.html", status=1).json
    assert "layer2.0.bn1" in Path("r.html").read_text()
    assert stock["first_divergence"] == "layer2.0.bn1" and "default settings" in stock["notes"][0]
    assert stock["cause"]["kind"] == "stride" and "stride=1x1" in stock["cause"]["message"]


def test_the_background_class_can_be_dropped(upstream):
    folder = upstream("slim-inception_v3")
    arguments = ["--option", "background=drop", "--reference", folder / "reference.npz"]
    assert "dropped" in run("port", "inception_v3", folder, *arguments).out
    biases = porter.open(folder)["InceptionV3/Logits/Conv2d_1c_1x1/biases"]
    assert np.array_equal(porter.open("inception_v3.pt")["fc.bias"], biases[1:])


def test_a_keras_config_that_differs_from_the_flavour_is_refused(upstream):
    with (
        zipfile.ZipFile(upstream("keras-resnet50") / "model.keras") as old,
        zipfile.ZipFile("edited.keras", "w") as new,
    ):
        config = json.loads(old.read("config.json"))
        next(one for one in config["config"]["layers"] if one["name"] == "conv4_block2_1_relu")["config"][
            "activation"
        ] = "elu"
        new.writestr("config.json", json.dumps(config))
        new.writestr("model.weights.h5", old.read("model.weights.h5"))
    assert "conv4_block2_1_relu has activation=elu" in run("port", "resnet", "edited.keras", status=2).err


TRAINED = {
    "timm/resnet18.a1_in1k": ["transformers", "torchvision"],
    "timm/resnet50.a1_in1k": ["keras", "slim", "torchvision", "transformers"],
    "microsoft/resnet-50": ["slim", "keras", "torchvision", "timm"],
}


@pytest.mark.parametrize(
    ("name", "target"),
    [
        pytest.param(name, target, marks=[nightly] * (bool(position) or "18" not in name))
        for name, targets in TRAINED.items()
        for position, target in enumerate(targets)
    ],
)
def test_trained_models_keep_their_top_5(name, target):
    result = run("port", "resnet", f"hf://{name}", "--to", target, "--json").json
    assert result["assumptions"] == []
    expected, actual = trained_logits(name, photos(224)).numpy(), through_loader(result["loader"], photos(224))
    assert error(expected, actual) < 5e-5
    assert np.array_equal(np.argsort(-expected)[:, :5], np.argsort(-actual)[:, :5])


@pytest.mark.nightly
@pytest.mark.parametrize("out", ["net.weights.h5", "net.keras", "net.ckpt"])
def test_torchvisions_inception_reaches_tensorflow_with_its_gamma_and_input(out):
    import torch
    import torchvision

    run("port", "inception_v3", "--from", "torchvision", "--to", "torchvision", "--no-verify", "-o", "sample.pt")
    model = torchvision.models.inception_v3(transform_input=True, init_weights=False).eval()
    model.load_state_dict(torch.load("sample.pt"))
    model.fc = torch.nn.Linear(2048, 7)
    torch.save({name: one for name, one in model.state_dict().items() if "tracked" not in name}, "tuned.pth")
    result = run("port", "inception_v3", "tuned.pth", "-o", out, "--json").json
    assert result["needs_patch"] and "transform_input=true" in " ".join(result["assumptions"])
    released = torchvision.models.Inception_V3_Weights.DEFAULT.transforms(resize_size=299)
    with torch.no_grad():
        expected = model(released(torch.from_numpy(photos(299)).permute(0, 3, 1, 2)))
    assert error(expected, through_loader(result["loader"], photos(299))) < 5e-5


@pytest.mark.parametrize(("name", "library"), [("resnet", "resnet50"), ("inception_v3", "inception_v3")])
def test_preprocess_equals_keras_own(name, library):
    import keras

    result = run("port", name, "--from", "keras", "--no-verify", "--json").json
    expected = getattr(keras.applications, library).preprocess_input(photos(64).astype(np.float32))
    assert error(expected, runpy.run_path(result["loader"])["preprocess"](photos(64)).permute(0, 2, 3, 1)) < 1e-6


def test_preprocess_equals_what_slim_was_fed(upstream):
    result = run("port", "resnet", upstream("slim-resnet_v1_50"), "--no-verify", "--json").json
    actual = runpy.run_path(result["loader"])["preprocess"](photos(224)[:2]).permute(0, 2, 3, 1)
    # The reference's photos were not rounded to whole pixel values.
    assert np.abs(np.load(upstream("slim-resnet_v1_50") / "reference.npz")["input"] - actual.numpy()).max() < 1.001


FLAVOURS = {one.name: [flavour.name for flavour in one.flavours] for one in Registry().architectures()}


@nightly
@pytest.mark.parametrize(
    ("name", "source", "target"),
    [(name, a, b) for name in ("resnet", "inception_v3") for a in FLAVOURS[name] for b in FLAVOURS[name] if a != b],
)
def test_every_flavour_ports_to_every_other(name, source, target):
    result = run("port", name, "--from", source, "--to", target, "--json").json
    assert max(probe["error"] for probe in result["probes"]) < 5e-5
    assert result["unproven"] == [] and Path(result["loader"]).exists()


@nightly
@pytest.mark.parametrize(
    ("name", "target"), [(name, target) for name in ("resnet", "inception_v3") for target in FLAVOURS[name]]
)
def test_a_model_without_its_top(name, target):
    run("port", name, "--from", "keras", "--to", "torchvision", "--no-verify", "-o", "whole.pt")
    result = run("port", name, "whole.pt", "--to", target, "--option", "leave=fc.*", "--json").json
    assert result["probes"][-1]["name"] == "features" and result["settings"]["top"] is False
