"""Each way a port can stop: a short message, the right status, and nothing left behind."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import porter
from helpers import COMMAND, FRAMEWORKS, S3FD_REFERENCE, files_here, run


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda t: t.pop("fc7/bias:0"), ["64 of 65", "missing  fc7/bias:0"]),
        (lambda t: t.update({"fc7/biases:0": t.pop("fc7/bias:0")}), ["fc7/biases:0   (same shape; renamed?)"]),
        (lambda t: t.update(extra=np.ones(3)), ["unused   extra", "--option leave"]),
        (lambda t: t.update({"fc7/bias:0": np.ones(5)}), ["fc7/bias:0 is (5,), not (1, 1, 1, 1024)"]),
        (lambda t: t.update({"fc7/bias:0": np.ones(1024, np.int8)}), ["not floats", "fc7/bias:0"]),
        (lambda t: t.update({"L2Norm3_3.weight": np.ones(3)}), ["sfd_face.pth"]),
    ],
)
def test_a_wrong_tensor_is_named(s3fd_tensors, tmp_path, change, words):
    tensors = dict(s3fd_tensors)
    change(tensors)
    porter.save(tensors, tmp_path / "bad.npz")
    done = run("port", "s3fd", tmp_path / "bad.npz", status=2)
    assert all(word in done.err for word in [*words, "bad.npz"])
    assert files_here() == []


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["s3df"], "Did you mean s3fd"),
        (["s3fd", "--to", "jax"], "face-alignment"),
        (["s3fd", "absent.npy"], "absent.npy"),
        (["s3fd", "--option", "colour=red"], "unknown s3fd option"),
        (["s3fd", "--option", "mean=1,2"], "one number or three"),
        (["s3fd", "--tolerance", "nan"], "tolerance"),
        (["s3fd", "--input", "absent"], "absent"),
        (["s3fd", "-o", "out.xyz"], ".pt"),
        (["s3fd", "-o", f"{__file__}/below/out.pt"], "cannot write"),
        (["s3fd", "--nonsense"], "porter port --help"),
    ],
)
def test_bad_usage_gives_one_json_error(arguments, words):
    done = run("port", *arguments, "--json", status=2)
    assert words in done.err and words in done.json["error"]
    assert files_here() == []


def test_a_wrong_from_names_the_real_flavour(s3fd_file):
    assert "deepfacelab (tf)" in run("port", "s3fd", s3fd_file, "--from", "torch", status=2).err


def test_a_missing_framework_names_its_extra(s3fd_file):
    done = run("port", "s3fd", s3fd_file, status=2, without=FRAMEWORKS)
    assert "zoo-porter[tf,torch]" in done.err and "--no-verify" in done.err
    assert files_here() == []


@pytest.mark.parametrize(("drop", "words"), [("reg6", "lacks the output reg6"), ("input", "no `input`")])
def test_an_incomplete_reference_is_no_proof(s3fd_file, tmp_path, drop, words):
    np.savez(tmp_path / "r.npz", **{key: value for key, value in np.load(S3FD_REFERENCE).items() if key != drop})
    assert words in run("port", "s3fd", s3fd_file, "--reference", tmp_path / "r.npz", status=2).err


@pytest.mark.parametrize(
    ("stop", "status", "words"),
    [
        (lambda parent, workers: workers[0].kill(), 3, "crashed"),
        (lambda parent, workers: os.killpg(parent.pid, signal.SIGINT), 130, "interrupted"),
        (lambda parent, workers: parent.terminate(), 130, "interrupted"),
    ],
)
def test_a_stopped_port_leaves_no_file_or_process(s3fd_file, stop, status, words):
    command = [*COMMAND, "port", "s3fd", s3fd_file, "-o", "new/s3fd.pt"]
    parent = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)
    while len(workers := psutil.Process(parent.pid).children()) < 2:
        assert parent.poll() is None
        time.sleep(0.05)
    time.sleep(0.5)
    stop(parent, workers)
    message = parent.communicate()[1]
    assert parent.returncode == status
    assert words in message and "Traceback" not in message
    assert not any(worker.is_running() for worker in workers)
    assert files_here() == []


def test_only_unchanged_files_from_the_same_source_are_replaced(s3fd_file, s3fd_tensors):
    command = ["port", "s3fd", s3fd_file, "--no-verify"]
    run(*command)
    run(*command)
    porter.save(s3fd_tensors | {"fc7/bias:0": np.ones(1024, np.float32)}, "other.npz")
    assert "--force" in run("port", "s3fd", "other.npz", "--no-verify", status=2).err
    Path("s3fd_pt.py").write_text("# my edits")
    assert "s3fd_pt.py" in run(*command, status=2).err
    assert Path("s3fd_pt.py").read_text() == "# my edits"
    run(*command, "--force")
    assert "is the source" in run("port", "s3fd", "s3fd.pt", "-o", "s3fd.pt", "--no-verify", "--force", status=2).err


def test_a_record_from_a_later_release_is_refused(s3fd_file):
    run("port", "s3fd", s3fd_file, "--no-verify")
    record = Path("s3fd.pt.porter.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"version": 99}))
    assert "Upgrade porter" in run("port", "s3fd", "s3fd.pt", "--dry-run", status=2).err


def test_an_odd_output_name_stays_text_in_the_loader(s3fd_file):
    result = run("port", "s3fd", s3fd_file, "--no-verify", "-o", '3 it\'s """; x.pt', "--json").json
    assert Path(result["loader"]).stem.isidentifier()
    compile(Path(result["loader"]).read_text(), "loader", "exec")


def test_a_std_for_pixels_of_0_to_1_is_refused():
    assert "std=58.395" in run("port", "resnet", "--option", "std=0.229", "--dry-run", status=2).err
