"""The docs' examples run, and show what porter really prints."""

import re
import shutil
from pathlib import Path

import pytest

import surface
from examples import BLOCK, ROOT, commands, run_code, run_command
from helpers import DATA, python
from porter.cli.app import app

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SLOW_PAGES = ("port", "onnx", "export", "zoo", "debug", "applications")


@pytest.fixture
def example_files(page, s3fd_file, upstream):
    shutil.copy(s3fd_file, "S3FD.npy")
    if page.name == "runtimes.md" and not shutil.which("cc"):
        pytest.skip("its example needs a C compiler")
    if page.name == "port.md":
        shutil.copy(upstream("keras-resnet50") / "model.h5", "model.h5")
    if page.name == "formats.md":
        for path in (DATA / "checkpoints/tf1_prefix_adam_ema").glob("model.ckpt-1000.*"):
            shutil.copy(path, path.name.replace("-1000", ""))
        shutil.copy(DATA / "checkpoints/torch_py2_net_wrapper/ckpt.t7", ".")
        shutil.copy(DATA / "checkpoints/keras3_archive/model.keras", ".")


def first_words(output):
    return re.sub(r"[\d.]+(e-\d+)?", "#", output.partition("\n")[0]).split()[:4]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.nightly] * (page.stem in SLOW_PAGES))
        for page in PAGES
        if "```console" in page.read_text(encoding="utf-8")
    ],
)
def test_the_examples_run(page, example_files):
    for language, block in BLOCK.findall(page.read_text(encoding="utf-8")):
        run_code(language, block)
        for line, shown in commands(block) if language == "console" else ():
            done = run_command(line)
            assert done.returncode == shown.startswith("Not equal"), f"{line}\n{done.stdout}{done.stderr}"
            assert not shown or first_words(done.stdout) == first_words(shown), line


def test_every_field_that_a_plugin_writes_is_documented():
    code_spans = " ".join(re.findall(r"`[^`]+`", (ROOT / "docs/declarations.md").read_text(encoding="utf-8")))
    documented = {*re.findall(r"\w+", code_spans), "Hooks", "hookimpl", "Settings"}
    promised = re.findall(r"(?m)^porter\.plugin\.(\w+)(?:\((\w+))?", "\n".join(surface.every_name()))
    assert {word for pair in promised for word in pair if word} - documented == set()


def test_the_matrix_of_ports_is_current():
    pairs, grids = python((ROOT / "docs/matrix.py").read_text()).split("\n\n", 1)
    measured_cell = r"[^|\n]*\|\n"
    matrix = "".join(re.escape(row) + measured_cell for row in pairs.splitlines()) + "\n" + re.escape(grids)
    assert re.search(matrix, (ROOT / "docs/port.md").read_text())


@pytest.mark.quick
@pytest.mark.parametrize("page", PAGES, ids=lambda one: one.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w-]", "", one.lower().replace(" ", "-")) for one in headings]


def test_every_help_has_an_example_that_parses():
    def walk(command):
        yield command
        for child in getattr(command, "commands", {}).values():
            yield from walk(child)

    for command in walk(app):
        words, found = command.help.partition("Example: porter ")[2].split(), app
        while hasattr(found, "commands"):
            found = found.commands[words.pop(0)]
        assert found is command or hasattr(command, "commands")
        found.make_context("porter", words)
    assert not list(Path().iterdir())


def test_the_reference_has_every_flag_and_environment_variable():
    reference = (ROOT / "docs/commands.md").read_text(encoding="utf-8")
    flags = {word for line in surface.of_command("porter", app) for word in line.split() if word.startswith("--")}
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "core").rglob("*.py"))
    variables = set(re.findall(r"\bPORTER_[A-Z_]+", source))
    assert variables and {name for name in flags | variables if not re.search(rf"{name}\b", reference)} == set()
