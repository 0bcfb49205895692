"""porter as users install it: outside the checkout, in an environment of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from examples import BLOCK, ROOT

OLDEST, NEWEST = "3.11", "3.13"
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def call(*command, status=0, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **{"env": ENVIRONMENT, **options})
    assert done.returncode == status, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout + done.stderr


@pytest.fixture
def clone(tmp_path):
    for name in ("core", "plugins", "zoo"):
        shutil.copytree(ROOT / name, tmp_path / "clone" / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, tmp_path / "clone")
    return tmp_path / "clone"


def wheel(clone):
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", "dist", clone)
    return next(Path("dist").glob("*.whl"))


def git_url(clone):
    for step in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "test"]):
        call("git", *step, cwd=clone)
    return f"git+{clone.as_uri()}"


def environment(version):
    # pyenv hides the versions that are not selected.
    env, program = ENVIRONMENT | {"PYENV_VERSION": version}, shutil.which(f"python{version}")
    if not program or subprocess.run([program, "-m", "venv", "venv"], env=env, capture_output=True).returncode:
        pytest.skip(f"python{version} is not on the PATH")
    return Path("venv", "Scripts" if os.name == "nt" else "bin").absolute()


@pytest.mark.parametrize(
    ("version", "package"), [(OLDEST, wheel), pytest.param(NEWEST, git_url, marks=pytest.mark.nightly)]
)
def test_the_base_install_works_with_no_framework(version, package, clone, s3fd_file):
    scripts = environment(version)
    call(scripts / "python", "-m", "pip", "install", package(clone))
    assert not {"torch", "tensorflow", "onnxruntime"} & set(call(scripts / "python", "-m", "pip", "list").split())
    porter = scripts / "porter"
    assert "s3fd" in call(porter, "inspect", s3fd_file)
    call(porter, "convert", s3fd_file, "s3fd.npz")
    assert "NOT PROVEN" in call(porter, "port", "s3fd", "s3fd.npz", "--no-verify")
    assert "zoo-porter[tf,torch]" in call(porter, "port", "s3fd", s3fd_file, "-o", "proven.pt", status=2)
    assert "2 skipped" in call(porter, "regress", "s3fd-deepfacelab", status=1)
    call(porter, "port", "vit", "zoo:vit-timm", "--no-verify")
    call(porter, "new", "mine")
    assert Path("porter-mine/porter_mine/torch_model.py").is_file()


@pytest.mark.nightly
@pytest.mark.skipif(os.name == "nt", reason="the line is for a POSIX shell")
def test_the_readmes_first_command_proves_a_port(clone):
    line = BLOCK.search((ROOT / "README.md").read_text(encoding="utf-8"))[2]
    assert "Proven" in call("sh", "-c", line, cwd=clone)
    shutil.rmtree(clone)
