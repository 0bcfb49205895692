"""Each way in which a case can end, told apart by the real command."""

import ast
import json
import signal
import sqlite3
import time
from contextlib import closing
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest

import porter
from porter.support import hashing
from porter.zoo import blame
from zoo_kit import by_entry, edit, weights

DRIFT = ("np.tanh(", "1.01 * np.tanh(")


def only(document):
    (case,) = document["cases"]
    return case


def stored_files(lab):
    return {path: path.read_bytes() for path in lab.zoo.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("library", "kind"), [("oldlib", "source-drift"), ("newlib", "target-drift")])
def test_a_library_that_drifts_is_named_with_its_layer_and_versions(lab, library, kind):
    before = stored_files(lab)
    lab.change(library, *DRIFT, version="2.0")
    case = only(lab.regress(status=1))
    assert (case["status"], case["kind"], case["first_divergence"]) == ("failed", kind, "second")
    assert case["newly_broken"] and case["changed_versions"] == {library: ["1.0", "2.0"]}
    assert stored_files(lab) == before


def test_both_libraries_drifting_alike_is_no_pass(lab):
    lab.change("oldlib", *DRIFT)
    lab.change("newlib", *DRIFT)
    assert only(lab.regress(status=1))["kind"] == "source-drift"


@pytest.mark.parametrize(
    ("old", "new", "layer"),
    [
        ('new, "o i -> o i"', 'new, "o i -> i o"', "first"),
        ("return newlib.Net().eval()", "net = newlib.Net(); net.sign = -1; return net", "first"),
    ],
)
def test_a_changed_key_map_or_model_is_the_ports_fault(lab, old, new, layer):
    lab.change("tiny", old, new)
    case = only(lab.regress(status=1))
    assert (case["status"], case["kind"], case["first_divergence"]) == ("failed", "port-broke", layer)
    assert case["source_error"] < 1e-6 < 1e-4 < case["target_error"]


def test_changed_weights_fail_until_they_are_accepted(lab):
    porter.save(weights(1), lab.zoo / "weights/net.safetensors")
    case = only(lab.regress(status=1))
    assert (case["status"], case["kind"]) == ("failed", "weights-changed")
    assert "--new-weights" in lab.run("zoo", "update", "net", status=2).err
    assert "passed" in lab.run("zoo", "update", "net", "--new-weights").out


def test_a_pasted_hash_does_not_make_new_weights_a_drift(lab):
    before = hashing.of_file(path := lab.zoo / "weights/net.safetensors")
    porter.save(weights(1), path)
    edit(lab.zoo / "net.toml", before, hashing.of_file(path))
    assert only(lab.regress(status=1))["kind"] == "weights-changed"


def test_an_update_forgets_no_earlier_pass(lab):
    lab.change("newlib", *DRIFT, version="2.0")
    assert "does not pass to new" in lab.run("zoo", "update", "net").err
    assert only(lab.regress(status=1))["kind"] == "target-drift"


def test_a_plugin_that_breaks_replaces_the_last_green_report(lab):
    lab.change("tiny", "newlib.Net()", "newlib.Net(3)")
    assert only(lab.regress(status=1))["kind"] == "port-broke"
    lab.change("tiny", "from pathlib import Path", "from numpy import gone")
    assert only(lab.regress("--junit", "run.xml", status=1))["kind"] == "could-not-run"
    assert ElementTree.parse("run.xml").getroot().get("errors") == "1"


def test_code_is_hashed_by_its_structure():
    one, same, other = (blame._structure(ast.parse(code)) for code in ("(y + 1) * 2", "((y+1)) * 2  # !", "y + 1 * 2"))
    assert one == same != other


def test_missing_files_and_a_typo_are_errors_that_cost_no_other_case(lab):
    lab.copy_entry("gone", "typo", "unrecorded")
    edit(lab.zoo / "gone.toml", "net.safetensors", "gone.safetensors")
    edit(lab.zoo / "typo.toml", "licence", "lisence")
    edit(lab.zoo / "unrecorded.toml", "net.npz", "lost.npz")
    cases = by_entry(lab.regress(status=1))
    assert cases.pop("net")["status"] == "passed"
    assert {(case["status"], case["kind"]) for case in cases.values()} == {("error", "could-not-run")}
    assert "typo.toml: lisence" in cases["typo"]["message"]


def test_a_run_that_checks_nothing_fails(lab):
    document = lab.regress(without=["newlib"], status=1)
    assert (document["passed"], only(document)["status"]) == (False, "skipped")
    edit(lab.zoo / "net.toml", "version = 1", "verified = false")
    document = lab.regress(status=1)
    assert (document["cases"], document["left_out"]) == ([], ["net"])


def misbehave_on(lab, seed, action):
    """Adds the entry `bad`, on whose weights the target library does `action`."""
    porter.save(weights(seed), lab.zoo / "weights/bad.safetensors")
    lab.copy_entry("bad")
    edit(lab.zoo / "bad.toml", "net.safetensors", "bad.safetensors")
    digest = hashing.of_file
    edit(lab.zoo / "bad.toml", *(digest(lab.zoo / f"weights/{name}.safetensors") for name in ("net", "bad")))
    mark = float(weights(seed)["first.bias"][0])
    lab.change(
        "newlib", "pass", f"import os, time\n        if float(self.weights['first.bias'][0]) == {mark}: {action}"
    )


@pytest.mark.parametrize(
    ("action", "flags", "words"),
    [
        ("os.abort()", [], "crashed"),
        ("os.kill(os.getppid(), 9); time.sleep(600)", [], "crashed"),
        ("time.sleep(600)", ["--timeout", "10"], "timed out"),
        ("held = b'x' * (2 << 30); time.sleep(600)", ["--memory", "1.5"], "out of memory"),
    ],
)
def test_a_crash_a_hang_or_a_lack_of_memory_costs_one_case(lab, action, flags, words):
    misbehave_on(lab, 1, action)
    cases = by_entry(lab.regress("--jobs", 2, *flags, status=1))
    assert (cases["net"]["status"], cases["bad"]["status"]) == ("passed", "error")
    assert words in cases["bad"]["message"] and cases["bad"]["versions"]["newlib"] == "1.0"


@pytest.mark.parametrize("jobs", ["1", "2"])
def test_an_interrupted_run_keeps_its_results_and_leaves_no_process(lab, jobs):
    misbehave_on(lab, 1, "time.sleep(600)")
    process = lab.start("net", "bad", "--junit", "run.xml", "--jobs", jobs)
    assert any("passed: net" in line for line in process.stderr)
    time.sleep(1)
    children = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGINT)
    document = json.loads(process.communicate(timeout=60)[0])
    assert (process.returncode, document["passed"], only(document)["entry"]) == (130, False, "net")
    with closing(sqlite3.connect(lab.history)) as history:
        assert history.execute("SELECT entry, status FROM results").fetchall() == [("net", "passed")]
    assert [case.find("error") is None for case in ElementTree.parse("run.xml").iter("testcase")] == [True, False]
    alive = psutil.wait_procs(children, timeout=10)[1]
    assert children and all(one.status() == psutil.STATUS_ZOMBIE for one in alive)


def test_history_shows_creep_then_a_break_in_every_output(lab, browser):
    # Against noise, this drift would fail at once.
    lab.change("tiny", "[case], flavours)", "[case], flavours, tolerance=1e-4)")
    assert not only(lab.regress())["creeping"]
    lab.change("newlib", "np.tanh(", "1.00004 * np.tanh(", version="1.1")
    case = only(lab.regress())
    assert (case["status"], case["creeping"]) == ("passed", True)

    hostile = '<script>document.title="run"</script>&\x01'
    lab.change("newlib", "pass", f"raise ValueError({hostile!r})", version="1.2")
    done = lab.run("regress", "--history", lab.history, "--junit", "run.xml", "--report", "run.html", status=1)
    assert "newly broken" in done.out and "newlib 1.1 -> 1.2" in done.out
    suite = ElementTree.parse("run.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("errors"), suite.get("failures")) == ("1", "1", "0")
    assert hostile[:-1] in suite.find("testcase/error").get("message")

    page, requests = browser("run.html")
    assert page.title().startswith("Broken") and len(requests) == 1
    assert hostile[:-1] in page.inner_text(".cause")
    page.click("#matrix a")
    assert page.url.endswith("#case-0")
    heights = [dot.bounding_box()["y"] for dot in page.query_selector_all("circle")]
    assert len(heights) == 3 and heights == sorted(heights, reverse=True)
    assert not only(lab.regress(status=1))["newly_broken"]


def test_a_file_that_is_no_history_is_left_alone(lab):
    Path(lab.history).write_text("my notes, which are long enough to be taken for a header of a database" * 3)
    assert "cannot use the history" in lab.regress(status=2)["error"]
    assert Path(lab.history).read_text().startswith("my notes")
