import os
import pickle

import pytest
from hypothesis import HealthCheck, settings

from oracles import make_checkpoint

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=60, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.pop("PORTER_DEBUG", None)


@pytest.fixture(autouse=True)
def empty_working_folder(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("work"))
    monkeypatch.setenv("PORTER_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture(scope="session")
def s3fd_tensors():
    return make_checkpoint.tensors(0)


@pytest.fixture(scope="session")
def s3fd_file(s3fd_tensors, tmp_path_factory):
    path = tmp_path_factory.mktemp("s3fd") / "S3FD.npy"
    path.write_bytes(pickle.dumps(s3fd_tensors, 4))
    return path
