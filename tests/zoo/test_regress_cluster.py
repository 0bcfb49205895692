"""A real Dask scheduler and its workers, on loopback."""

import json
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

from porter.zoo import isolation
from zoo_kit import by_entry


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return found


def kill_tree(process):
    for one in [process, *process.children(recursive=True)]:
        with suppress(psutil.Error):
            one.kill()


@pytest.fixture
def cluster(lab, tmp_path):
    # A case must last long enough to be caught in the middle.
    lab.change("newlib", "import numpy", "import time\ntime.sleep(2)\nimport numpy")
    started = []

    def dask(*arguments):
        folder = tmp_path / f"machine{len(started)}"
        folder.mkdir()
        command = [sys.executable, "-m", "dask", *arguments, "--host", "127.0.0.1", "--no-dashboard"]
        command += ["--dashboard-address", "127.0.0.1:0"]
        env = lab.env() | {"PORTER_CACHE": str(folder), "TMPDIR": str(folder)}
        started.append(psutil.Popen(command, cwd=folder, env=env, stderr=subprocess.DEVNULL))
        return started[-1]

    note = tmp_path / "scheduler.json"
    scheduler = dask("scheduler", "--port", "0", "--scheduler-file", note)
    address = json.loads(until(lambda: note.exists() and note.read_text()))["address"]
    yield address, scheduler, [dask("worker", address, "--nthreads", "1", "--no-nanny") for _ in range(2)]
    for process in started:
        with suppress(psutil.Error):
            kill_tree(process)


def test_a_worker_killed_mid_case_loses_and_repeats_nothing(lab, cluster):
    address, _, workers = cluster
    lab.copy_entry("b", "c")
    # Every file of the zoo is out of the workers' reach.
    guard = f"""import sys
def guard(event, arguments):
    if event == "open" and str(arguments[0]).startswith({str(lab.zoo)!r}):
        raise PermissionError("another machine's disk")
if "regress" not in sys.orig_argv:
    sys.addaudithook(guard)
"""
    (lab.site / "sitecustomize.py").write_text(guard)
    process = lab.start("--scheduler", address)
    until(lambda: len(workers[0].children(recursive=True)) > 1)
    kill_tree(workers[0])
    out, err = process.communicate(timeout=300)
    assert process.returncode == 0, out + err
    assert {name: case["status"] for name, case in by_entry(json.loads(out)).items()} == dict.fromkeys(
        ["b", "c", "net"], "passed"
    )
    with closing(sqlite3.connect(lab.history)) as history:
        assert history.execute("SELECT entry FROM results ORDER BY entry").fetchall() == [("b",), ("c",), ("net",)]


def test_a_lost_scheduler_ends_the_run_with_every_case_reported(lab, cluster):
    address, scheduler, workers = cluster
    lab.copy_entry("b", "c", "d", "e")
    process = lab.start("--scheduler", address)
    # A starting worker may have children of its own, so they do not show that porter has connected.
    assert any(line.startswith("Running") for line in process.stderr)
    until(lambda: any(worker.children() for worker in workers))
    scheduler.kill()
    cases = by_entry(json.loads(process.communicate(timeout=120)[0]))
    assert (process.returncode, len(cases)) == (1, 5)
    assert any("scheduler was lost" in case["message"] for case in cases.values())


def test_an_unreachable_scheduler_is_a_clear_error(lab):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        assert f"cannot reach a Dask scheduler at {address}" in lab.regress("--scheduler", address, status=2)["error"]
    assert not Path(lab.history).exists()


def test_jobs_are_bounded_by_memory():
    assert [isolation.slots(gib << 30, 4, None) for gib in (1, 9, 64)] == [1, 2, 4]
    assert isolation.slots(9 << 30, 4, 1 << 30) == 4
