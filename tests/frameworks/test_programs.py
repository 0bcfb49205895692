"""`run:COMMAND` as a side of a comparison."""

import gc
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from torch import nn

import porter
from helpers import run
from runtimes import (
    broken_program,
    fails,
    images,
    llama,
    passes,
    program,
    resnet,
    script,
    tiny_llama,
    tiny_resnet,
    tokens,
)

ROWS = np.random.default_rng(0).normal(size=(3, 4)).astype("f4")
TANH = """
import sys
import numpy as np
x = np.load(sys.argv[1] + "/input0.npy")
{}
np.save(sys.argv[2] + "/output.npy", np.tanh(x))
"""


def test_a_right_program_passes_on_derived_inputs_too():
    case = program(tiny_resnet(), resnet, images())
    case.source.save_pretrained("model")
    np.save("batch.npy", case.inputs)
    report = run("compare", "model", case.target, "--input", "batch.npy", "--json").json
    assert report["passed"] is True and "a batch of one" in report["derived"]


def test_a_window_wakes_on_a_longer_input():
    windowed = program(tiny_llama(), llama, tokens(), window=12)
    passes(windowed, only_given_inputs=True)
    assert "a window of 12" in fails(windowed, {"mixed-0"}, {"attention"}).cause.message


@pytest.mark.nightly
def test_a_window_of_a_thousand_tokens_is_found_with_the_default_budget():
    fails(program(tiny_llama(), llama, tokens(), window=1000), {"mixed-0"}, {"attention"})


def test_a_program_as_the_source():
    assert porter.compare(script(TANH.format("")), nn.Sequential(nn.Tanh()), ROWS).passed
    assert porter.compare(script(TANH.format("")), nn.Sequential(nn.Softsign()), ROWS).cause.kind == "activation"


def test_one_that_takes_a_single_shape_gets_a_note():
    report = porter.compare(nn.Tanh(), script(TANH.format("assert len(x) == 3")), ROWS)
    assert report.passed and "Only the source runs on a batch of one" in str(report)


def test_the_error_shows_its_stderr():
    with pytest.raises(porter.PorterError, match="exit status 3.\nIts stderr ends:\n  tensor 17 has an unknown type"):
        broken_program(nn.Tanh(), ROWS, "tensor 17 has an unknown type", status=3).compare()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("import os; os.abort()", "was ended by a signal"),
        ("sys.exit()", "wrote no .npy file"),
        ("np.save(sys.argv[2] + '/y.npy', x); sys.exit()", "no array called output"),
        ("open(sys.argv[2] + '/output.npy', 'w').close(); sys.exit()", r"\{output\}/output.npy is empty"),
    ],
)
def test_a_program_that_leaves_no_result(line, words):
    with pytest.raises(porter.PorterError, match=words):
        porter.compare(nn.Tanh(), script(TANH.format(line)), ROWS)


def test_a_hang_ends_with_its_children():
    hang = """
import subprocess, time
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
open("child", "w").write(str(child.pid))
print("waiting for the GPU", file=sys.stderr, flush=True)
time.sleep(600)
"""
    with pytest.raises(porter.PorterError, match="(?s)did not end within 4 seconds.*--timeout.*waiting for the GPU"):
        porter.compare(nn.Tanh(), script(TANH.format(hang)), ROWS, timeout=4)
    child = int(Path("child").read_text())
    # A killed process ends only when it is next scheduled.
    with suppress(psutil.NoSuchProcess):
        _, alive = psutil.wait_procs([psutil.Process(child)], timeout=5)
        assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("run:./nowhere {input} {output}", "cannot start ./nowhere"),
        ("run:./engine {input}", r"does not pass \{output\}"),
        ("run:./engine '{input} {output}", "Check its quotes"),
    ],
)
def test_a_bad_command(command, words):
    with pytest.raises(porter.PorterError, match=words):
        porter.compare(nn.Tanh(), command, ROWS)


def test_no_shell_reads_the_command_and_no_folder_stays(monkeypatch):
    scratch = Path("a $scratch; folder").absolute()
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    target = script(TANH.format("assert sys.argv[3:] == [';', 'touch', '$HOME']")) + " ; touch $HOME"
    assert porter.compare(nn.Tanh(), target, ROWS).passed
    gc.collect()
    assert not list(scratch.glob("porter-*"))


def test_a_module_called_run_still_gives_factories():
    Path("run.py").write_text("import numpy as np\n\n\ndef build():\n    return np.tanh\n")
    np.save("batch.npy", ROWS)
    assert run("compare", "run:build", script(TANH.format("")), "--input", "batch.npy").out.startswith("Proven")
