"""Output appears whole or not at all, whatever happens to the process, its streams or its source."""

import json
import os
import signal
import stat
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import porter
from helpers import COMMAND, files_here, python, run
from porter.support import claims, reads
from porter.support.staging import staged

pytestmark = pytest.mark.skipif(os.name == "nt", reason="they use POSIX signals and descriptors")

NAMES = ["out.npz", "out_npz.py", "out.npz.porter.json"]
KILLED = """
import os, pathlib, sys
import numpy, porter
from porter.support.staging import staged

moves, replace = [], pathlib.Path.replace
def dying(*arguments):
    if len(moves) == int(sys.argv[1]):
        os.kill(os.getpid(), 9)
    moves.append(replace(*arguments))

with staged(pathlib.Path("out.npz"), may_replace=lambda _: True) as stage:
    numpy.savez(stage.folder / "out.npz", version=2)
    for name in sys.argv[2:]:
        (stage.folder / name).write_text("2")
    pathlib.Path.replace = dying
    stage.commit()
"""


def versions():
    def read(path):
        return int(np.load(path)["version"] if path.suffix == ".npz" else path.read_text())

    return [read(path) if path.exists() else None for path in map(Path, NAMES)]


def killed_after(moves):
    np.savez(NAMES[0], version=1)
    for name in NAMES[1:]:
        Path(name).write_text("1")
    assert subprocess.run([sys.executable, "-c", KILLED, str(moves), *NAMES[1:]]).returncode == -signal.SIGKILL


@pytest.mark.parametrize("moves", [0, 1, 3, 5])
def test_a_kill_during_the_swap_leaves_no_weights_with_other_companions(moves):
    killed_after(moves)
    assert versions()[0] is None or len(set(versions())) == 1
    porter.open("out.npz")
    assert versions() == [2 if moves else 1] * 3
    porter.save({"a": np.ones(2)}, "other.npz")
    assert files_here() == sorted([*NAMES, "other.npz"])


def test_a_swap_is_not_finished_over_a_file_that_was_written_since():
    killed_after(3)
    Path("out_npz.py").write_text("7")
    porter.save({"a": np.ones(2)}, "other.npz")
    assert versions()[:2] == [None, 7]


def test_a_live_stage_is_left_alone_and_writers_take_turns():
    with staged(Path("w.npz")) as stage:
        (stage.folder / "w.npz").write_text("first")
        with claims.turn(stage.folder):
            rival = threading.Thread(target=porter.save, args=({"a": np.ones(2)}, "w.npz"))
            rival.start()
            rival.join(0.5)
            assert not Path("w.npz").exists()
        rival.join()
        with pytest.raises(porter.PorterError, match="already exists"):
            stage.commit()
    assert list(porter.open("w.npz")) == ["a"] and files_here() == ["w.npz"]


@reads.command()
def test_a_source_that_changes_is_not_written_out():
    source = Path("in.bin")
    source.write_text("one")
    reads.add(source)
    with pytest.raises(porter.PorterError, match="in.bin changed"), staged(Path("out")) as stage:
        (stage.folder / "out").touch()
        source.write_text("another")
        stage.commit()
    assert files_here() == ["in.bin"]


def test_a_tensor_that_changes_between_two_chunks_is_not_read():
    np.save("in.npy", np.zeros(1 << 21, np.float32))
    os.utime("in.npy", (1e9, 1e9))
    chunks = porter.open("in.npy").tensors["tensor"].chunks()
    next(chunks)
    np.save("in.npy", np.ones(1 << 21, np.float32))
    with pytest.raises(porter.PorterError, match="changed while it was read"):
        next(chunks)


def test_files_get_the_permissions_of_any_new_file():
    with staged(Path("out")) as stage:
        (stage.folder / "out").touch(0o600)
        stage.commit()
    Path("plain").touch()
    assert stat.S_IMODE(Path("out").stat().st_mode) == stat.S_IMODE(Path("plain").stat().st_mode)


@pytest.mark.parametrize(
    ("redirection", "status"), [(">&-", 0), ("2>&-", 0), ("2>/dev/full", 0), (">/dev/full", 2), (">/dev/full 2>&1", 2)]
)
def test_a_closed_or_full_stream(redirection, status):
    np.save("a.npy", np.ones(3))
    command = ["sh", "-c", f'"$@" {redirection}', "sh", *COMMAND, "convert", "a.npy", "b.npz"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status and "Traceback" not in done.stderr
    assert porter.open("b.npz")["tensor"].tolist() == [1, 1, 1]


def test_ctrl_c_during_the_imports_shows_no_traceback():
    code = (
        "import os, runpy, signal, sys\n"
        "signal.signal(2, signal.default_int_handler)\n"  # a background job starts with it ignored
        "sys.addaudithook(lambda event, given: event == 'import' and given[0] == 'click' and os.kill(os.getpid(), 2))\n"
        "runpy.run_module('porter', run_name='__main__')"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (-signal.SIGINT, "")


@pytest.mark.nightly
def test_a_loader_leaves_the_environment_as_it_was():
    run("port", "resnet", "--from", "keras", "--to", "slim", "--no-verify", "-o", "net.ckpt")
    code = "import os; before = dict(os.environ); import net_ckpt; net_ckpt.load(); print(dict(os.environ) == before)"
    assert python(code).strip() == "True"


def test_the_users_keras_settings_do_not_change_a_saved_model():
    import keras

    model = keras.Sequential([keras.Input((4, 4, 4)), keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(2)])
    config = json.loads(model.to_json())
    del config["config"]["layers"][1]["config"]["data_format"]
    Path("net.json").write_text(json.dumps(config))
    model.save_weights("net.weights.h5")
    inputs = np.random.default_rng(0).normal(size=(2, 4, 4, 4))
    keras.config.set_image_data_format("channels_first")
    try:
        assert porter.compare("net.json", model, inputs, weights="net.weights.h5")
        assert keras.config.image_data_format() == "channels_first"
    finally:
        keras.config.set_image_data_format("channels_last")
