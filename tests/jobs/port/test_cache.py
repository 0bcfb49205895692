"""Cached activations are used only where a fresh run would give the same."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import porter
from helpers import run
from zoo_kit import weights

# Each derived input has an entry of its own.
ONE_ENTRY = "--only-given-inputs"


@pytest.fixture
def port(lab, tmp_path, monkeypatch):
    """Ports, and says whether the source's library was imported."""
    monkeypatch.setenv("PORTER_CACHE", str(tmp_path / "cache"))
    lab.change("oldlib", "import numpy", "open('started', 'w').close()\nimport numpy")
    porter.save(weights(), "net.npz")

    def source_ran(*flags, status=0):
        Path("started").unlink(missing_ok=True)
        done = run("port", "tiny", "net.npz", "--force", *flags, path=lab.site, status=status)
        assert ("from the cache" in done.out) != Path("started").exists()
        return Path("started").exists()

    return source_ran


def entries():
    return list(Path(os.environ["PORTER_CACHE"], "activations").iterdir())


def test_only_the_same_weights_input_code_and_versions_hit(lab, port):
    assert port() and not port()
    porter.save(weights(1), "net.npz")
    assert port()
    np.save("rows.npy", np.eye(6, dtype="float32")[:4])
    assert port("--input", "rows.npy")
    (lab.site / "oldlib-1.dist-info/METADATA").write_text("Name: oldlib\nVersion: 2")
    assert port()
    lab.change("tiny", "import *", "import *\nedited = True")
    assert port()
    lab.change("oldlib", "np.tanh(", "np.sin(")
    assert port(status=1)


def test_another_copy_of_the_library_first_on_the_path_is_a_miss(lab, port):
    assert port()
    Path("oldlib.py").write_text((lab.site / "oldlib.py").read_text().replace("np.tanh(", "np.sin("))
    assert port(status=1)


@pytest.mark.parametrize("action", ["import runpy; runpy.run_path('stray.py')", "import os; os.utime(__file__)"])
def test_code_that_is_off_the_path_or_changes_meanwhile_is_not_cached(lab, port, action):
    Path("stray.py").touch()
    lab.change("oldlib", "import numpy", f"{action}\nimport numpy")
    assert port() and not Path(os.environ["PORTER_CACHE"], "activations").exists()


def test_a_hit_still_fails_a_wrong_target_and_a_damaged_entry_is_made_again(lab, port):
    assert port(ONE_ENTRY)
    lab.change("newlib", "np.tanh(", "np.sin(")
    # The cache gives the verdict. The source starts all the same, to be traced for the cause.
    said = run("port", "tiny", "net.npz", "--force", path=lab.site, status=1).out
    assert "from the cache" in said and "A bug in porter" not in said
    for entry in entries():
        data = bytearray(entry.read_bytes())
        data[500] ^= 1
        entry.write_bytes(data)
    assert port(status=1)


def test_two_porters_share_a_cache_that_keeps_to_its_limit(lab, port, monkeypatch):
    def other(name):
        run("port", "tiny", "net.npz", "-o", name, ONE_ENTRY, path=lab.site)

    with ThreadPoolExecutor(2) as both:
        list(both.map(other, ["a.safetensors", "b.safetensors"]))
    (entry,) = entries()
    monkeypatch.setenv("PORTER_CACHE_GIB", str(1.5 * entry.stat().st_size / 2**30))
    porter.save(weights(1), "net.npz")
    assert port(ONE_ENTRY) and len(entries()) == 1 and not entry.exists()
    monkeypatch.setenv("PORTER_CACHE_GIB", "0")
    assert port()
    monkeypatch.setenv("PORTER_CACHE_GIB", "lots")
    assert "PORTER_CACHE_GIB is 'lots'" in run("port", "tiny", "net.npz", "--force", path=lab.site, status=2).err


def test_a_source_that_starts_late_and_fails_is_no_refusal_of_a_derived_input(lab, port):
    lab.change("oldlib", "import numpy", "import os\nassert not os.path.exists('broken')\nimport numpy")
    assert port(ONE_ENTRY)
    Path("broken").touch()
    assert "AssertionError" in run("port", "tiny", "net.npz", "--force", path=lab.site, status=2).err
    assert len(entries()) == 1
