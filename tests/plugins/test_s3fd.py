"""S3FD, judged by DeepFaceLab's recorded activations and by face-alignment's own class."""

import importlib.util
import pickle
import pickletools
import runpy
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import porter
from helpers import FRAMEWORKS, S3FD_REFERENCE, error, files_here, python, run, same_bits, shuffled
from porter.catalogue.registry import Registry
from porter.declare.inputs import pixels as images
from porter.jobs.port.live_source import LiveSource
from porter.jobs.port.lookup import find
from porter.mapping.plan import retarget
from porter.proof import cases
from proof_kit import proven_plan


@pytest.fixture(scope="module")
def ported(s3fd_file, tmp_path_factory):
    out = tmp_path_factory.mktemp("ported") / "s3fd.pt"
    return out, run("port", "s3fd", s3fd_file, "--from", "tf", "-o", out, "--json").json


def test_the_sample_ports_with_no_source():
    done = run("port", "s3fd", "--from", "tf")
    assert done.out.startswith("Proven")
    assert "untrained" in done.out and "porter port s3fd YOUR_FILE" in done.out
    assert len(done.out.splitlines()) <= 24
    assert "frameworks start" in done.err
    assert files_here() == ["s3fd-untrained.pt", "s3fd-untrained.pt.porter.json", "s3fd_untrained_pt.py"]


def test_a_live_port_agrees_at_34_probes_and_two_sizes(ported):
    _, result = ported
    assert (result["passed"], result["needs_patch"], result["unproven"]) == (True, False, [])
    assert len(result["probes"]) == 68
    assert max(probe["error"] for probe in result["probes"]) < 2e-5


def test_a_reference_needs_no_tensorflow(s3fd_file):
    result = run("port", "s3fd", s3fd_file, "--reference", S3FD_REFERENCE, "--json", without=["tensorflow"]).json
    assert len(result["probes"]) == 17
    assert max(probe["error"] for probe in result["probes"]) < 2e-5


def test_our_tensorflow_model_reproduces_deepfacelab(s3fd_file):
    expected = np.load(S3FD_REFERENCE)
    np.save("photos.npy", expected["input"])
    run("record", "s3fd", s3fd_file, "--input", "photos.npy", "-o", "ours.npz")
    ours = np.load("ours.npz")
    assert max(error(expected[key], ours[key]) for key in expected) < 2e-5
    assert run("port", "s3fd", s3fd_file, "--reference", "ours.npz", "--json").json["passed"]


def test_face_alignments_own_class_takes_the_result(ported):
    import torch

    package = Path(importlib.util.find_spec("face_alignment").origin).parent
    model = runpy.run_path(package / "detection/sfd/net_s3fd.py")["s3fd"]().eval()
    model.load_state_dict(torch.load(ported[0], weights_only=True), strict=True)
    expected = np.load(S3FD_REFERENCE)
    with torch.no_grad():
        outputs = model(runpy.run_path(ported[1]["loader"])["preprocess"](expected["input"]))
    for position, output in enumerate(outputs):
        name = f"{'reg' if position % 2 else 'cls'}{position // 2 + 1}"
        assert error(expected[name], (output if position % 2 else output.softmax(1)).permute(0, 2, 3, 1)) < 2e-5


def test_the_loader_needs_no_porter_and_finds_its_weights(ported):
    code = """import sys, numpy as np
sys.modules.update(porter=None, porter_s3fd=None); sys.path.insert(0, sys.argv[1])
from s3fd_pt import load, preprocess
model = load()
print(model.training, len(model(preprocess(np.zeros((1, 40, 40, 3), np.uint8)))))"""
    assert python(code, ported[0].parent).split() == ["False", "12"]


def test_porting_back_is_bit_exact_in_a_numpy_1_pickle(ported, s3fd_tensors):
    run("port", "s3fd", ported[0], "-o", "back.npy")
    data = Path("back.npy").read_bytes()
    same_bits(pickle.loads(data), s3fd_tensors)
    imports = {argument for opcode, argument, _ in pickletools.genops(data) if "GLOBAL" in opcode.name}
    assert imports == {"numpy.core.multiarray _reconstruct", "numpy ndarray", "numpy dtype"}


@pytest.mark.nightly
def test_corrupting_any_tensor_fails_at_its_layer(s3fd_file):
    registry = Registry()
    architecture = registry.architecture("s3fd")
    source, _ = find(registry, architecture, s3fd_file, None, None)
    plan = source.plan(retarget(source.model, architecture.choose("torch")[0]))
    np.save("small.npy", images.synthetic((64, 64)))
    with ExitStack() as stack:
        oracle = LiveSource(source, cases.restartable(source.model, "small.npy"), stack)
        first_failure = stack.enter_context(proven_plan(plan, oracle))
        assert len(plan.shapes()) == 65
        for name in plan.shapes():
            assert first_failure({}, {name: shuffled(plan.tensor(name))}).at == name.rpartition(".")[0]


def test_a_failed_proof_writes_nothing(s3fd_tensors, tmp_path):
    wrong = s3fd_tensors | {"fc7/bias:0": shuffled(s3fd_tensors["fc7/bias:0"])}
    porter.save(wrong, tmp_path / "wrong.npz")
    result = run("port", "s3fd", tmp_path / "wrong.npz", "--reference", S3FD_REFERENCE, "--json", status=1).json
    assert (result["passed"], result["first_divergence"], result["output"]) == (False, "fc7", None)
    assert files_here() == []


def test_verify_places_a_fault_on_the_users_images(ported, s3fd_file):
    state = dict(porter.open(ported[0]))
    porter.save(state | {"conv3_2.weight": state["conv3_2.weight"].swapaxes(2, 3)}, "mine.pth")
    Path("photos/cats").mkdir(parents=True)
    Image.fromarray(images.synthetic((70, 50))[0]).convert("P").save("photos/cats/a.PNG")
    Image.fromarray(images.synthetic((20, 90))[1]).convert("L").save("photos/b.jpg")
    Path("photos/._b.jpg").write_text("left by a desktop")
    result = run("verify", "s3fd", "mine.pth", "--against", s3fd_file, "--input", "photos", "--json", status=1).json
    assert (result["first_divergence"], result["cause"]["kind"]) == ("conv3_2", "weights-permuted")
    assert result["samples"]["count"] == 2
    assert "no record" in result["notes"][0]


@pytest.mark.parametrize("ending", [".npy", ".npz", ".pkl", ".safetensors", ".pt"])
def test_every_container_and_flat_biases_give_the_same_port(ported, s3fd_tensors, ending):
    porter.save(
        {name: value.ravel() if "bias" in name else value for name, value in s3fd_tensors.items()}, f"in{ending}"
    )
    done = run("port", "s3fd", f"in{ending}", "--no-verify", without=FRAMEWORKS)
    assert "NOT PROVEN" in done.out
    same_bits(porter.open("s3fd.pt"), porter.open(ported[0]))


def test_dry_run_prints_every_tensor(s3fd_file, s3fd_tensors):
    out = run("port", "s3fd", s3fd_file, "--dry-run", without=FRAMEWORKS).out
    assert all(name in out for name in s3fd_tensors)
    assert "h w i o -> o i h w" in out
    assert files_here() == []
