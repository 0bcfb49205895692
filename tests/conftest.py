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


@pytest.fixture(autouse=True)
def empty_working_folder(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("work")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PORTER_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
    yield
    # The nightly tests write more than 40 GB in all.
    shutil.rmtree(folder, ignore_errors=True)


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
    # The cache watches a worker's imports with a hook that cannot be removed again.
    monkeypatch.setenv("PORTER_CACHE_GIB", "0")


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


@pytest.fixture(scope="session")
def _first_torch_lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torch_lab")
    Lab(folder).create(in_torch=True)
    return folder


@pytest.fixture
def torch_lab(_first_torch_lab, tmp_path):
    return Lab(shutil.copytree(_first_torch_lab, tmp_path / "lab"))


@pytest.fixture(scope="session")
def llama_cpp():
    if shutil.which("llama-results") is None:
        pytest.skip("llama.cpp's programs are not on the PATH")
