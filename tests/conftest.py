import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings

from helpers import TESTS
from oracles import make_checkpoint
from zoo_kit import Lab

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=60, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.pop("PORTER_DEBUG", None)

# The cheapest tests that between them reach every room.
QUICK = (
    "test_structure.py", "test_parity.py", "test_mapping.py", "test_tied.py", "test_counts.py", "test_format_cases.py",
    "test_onnx_edit.py", "test_the_public_surface", "test_links_lead_somewhere", "test_each_planted_fault",
    "test_small_models_in_both_directions", "test_it_ports_both_ways", "test_it_joins_the_zoo", "test_judging.py",
)  # fmt: skip
# Slow, and each has a quicker relative. They run nightly.
SLOW = (
    "test_upstream_sources_port_to_pytorch[slim-resnet", "test_torchvisions_inception_reaches_tensorflow",
    "test_trained_models_keep_their_top_5[timm/resnet50", "test_two_porters_share_a_cache",
    "test_a_plugin_for_inputs_by_name_folds_a_gamma", "test_the_trained_vit_ports_to_timm",
    "TestVit::test_parity_on_each_case[transformers", "test_the_found_map_equals_the_plugins[resnet",
    "test_a_hit_still_fails_a_wrong_target", "test_corrupting_any_tensor_fails_at_its_layer",
    "test_without_one_patch_or_fold_the_proof_fails_at_its_layer[slim-inception", "test_an_update_forgets",
    "test_masks_reach_every_layer_that_takes_one[keras2", "test_random_models[keras2", "test_inceptions_reference",
)  # fmt: skip


def pytest_collection_modifyitems(items):
    for item in items:
        if any(name in item.nodeid for name in QUICK):
            item.add_marker(pytest.mark.quick)
        if any(name in item.nodeid for name in SLOW):
            item.add_marker(pytest.mark.nightly)


@pytest.fixture(autouse=True)
def empty_working_folder(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("work"))
    monkeypatch.setenv("PORTER_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture(scope="session")
def upstream(tmp_path_factory):
    """A folder that the library itself wrote, with its own activations. Made once for all test processes."""
    base = tmp_path_factory.getbasetemp()
    root = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def make(flavour, *flags):
        folder = root / "".join([flavour, *flags])
        with FileLock(f"{folder}.lock"):
            if not (folder / "reference.npz").exists():
                command = [sys.executable, TESTS / "oracles/make_source.py", flavour, folder, "--all-layers", *flags]
                subprocess.run(command, check=True, capture_output=True)
        return folder

    return make


@pytest.fixture(scope="session")
def s3fd_tensors():
    return make_checkpoint.tensors(0)


@pytest.fixture(scope="session")
def s3fd_file(s3fd_tensors, tmp_path_factory):
    path = tmp_path_factory.mktemp("s3fd") / "S3FD.npy"
    path.write_bytes(pickle.dumps(s3fd_tensors, 4))
    return path


@pytest.fixture
def in_process(monkeypatch):
    """Plugins' models run in the test's own process."""
    from proof_kit import InProcess

    monkeypatch.setattr("porter.proof.hosted.Worker", InProcess)
    monkeypatch.setattr("gc.freeze", lambda: None)


@pytest.fixture
def channels_first_convolutions():
    import tensorflow as tf

    try:
        tf.nn.conv2d(tf.ones((1, 2, 3, 3)), tf.ones((1, 1, 2, 2)), 1, "VALID", "NCHW")
    except tf.errors.UnimplementedError:
        pytest.skip("on this processor, TensorFlow needs TF_ENABLE_ONEDNN_OPTS=1 for channels first")


@pytest.fixture
def browser():
    """Opens a file in headless Chromium. Gives the page, and every request that it made."""
    from playwright.sync_api import sync_playwright

    names = ("chromium", "chromium-browser", "google-chrome")
    program = next(filter(None, map(shutil.which, names)), None)
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=program, args=["--disable-quic"])

        def open_page(path):
            page, requests = chromium.new_page(), []
            page.on("request", lambda request: requests.append(request.url))
            page.goto(Path(path).absolute().as_uri())
            return page, requests

        yield open_page
        chromium.close()


@pytest.fixture(scope="session")
def _first_lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    Lab(folder).create()
    return folder


@pytest.fixture
def lab(_first_lab, tmp_path):
    return Lab(shutil.copytree(_first_lab, tmp_path / "lab"))
