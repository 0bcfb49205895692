"""The commands for models that have no plugin."""

import contextlib
import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

import click

from porter.cli import shared, terminal
from porter.support import text

_MODEL = "MODULE:FACTORY, a saved model, an ONNX file or hf://OWNER/REPO."
_ANY_MODEL = "MODULE:FACTORY, a saved model, hf://OWNER/REPO, a dump, or 'run:COMMAND {input} {output}'."
_FACTORY = click.argument("target", metavar="MODULE:FACTORY", help="A function that returns the model to fill.")
_INPUTS = click.option(
    "--input",
    "inputs",
    type=shared.PATH,
    required=True,
    metavar="PATH",
    help="An .npy or .npz file in the source's layout, an image, a folder, or a .txt file.",
)
_TARGET_INPUTS = click.option(
    "--target-input", "target_inputs", type=shared.PATH, metavar="PATH", help="The target's own inputs, if they differ."
)


@contextlib.contextmanager
def running_users_code() -> Iterator[None]:
    """What the models print must not end up among the results."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with contextlib.redirect_stdout(sys.stderr):
        yield


def built(*names: str) -> list[object]:
    from porter.catalogue import models
    from porter.support import progress

    progress.say("Building the models")
    return [models.named(name) for name in names]


def _next_steps(folder: Path, name: str) -> list[str]:
    quoted = shlex.quote(str(folder if folder.is_absolute() else f"./{folder}"))
    return [f"  pip install pytest -e {quoted}", f"  porter port {name}", f"  pytest {quoted}"]


@click.command("compare")
@click.argument("source", help=_ANY_MODEL)
@click.argument("target", help=_ANY_MODEL)
@_INPUTS
@click.option("--output", "outputs", multiple=True, metavar="NAME", help="Compare only this output. Repeatable.")
@shared.START
@shared.END
@shared.WEIGHTS
@_TARGET_INPUTS
@shared.TOLERANCE
@click.option(
    "--precision",
    metavar="P",
    help="The target is meant to be lossy: float16, bfloat16 or quantized. Prove it up to that, and give the loss.",
)
@shared.ONLY_GIVEN_INPUTS
@shared.BUDGET
@click.option("--timeout", type=float, metavar="SECONDS", help="For one run of a program. [default: 120]")
@shared.REPORT
@shared.JSON
def compare(
    source: str,
    target: str,
    inputs: Path,
    outputs: tuple[str, ...],
    start: tuple[str, ...],
    end: tuple[str, ...],
    weights: Path | None,
    target_inputs: Path | None,
    tolerance: float | None,
    precision: str | None,
    only_given_inputs: bool,
    budget: float,
    timeout: float | None,
    report_file: Path | None,
    as_json: bool,
) -> None:
    """Say whether two models agree, and if not, where they part and why.

    Example: porter compare models.py:original models.py:rewrite --input batch.npy
    """
    from porter.catalogue import models
    from porter.jobs.compare.compare import compare as compare_models
    from porter.verdict.text import of_report

    shared.check_report(report_file)
    shared.require_inputs(inputs, target_inputs)
    with running_users_code():
        theirs, ours = built(source, target)
        report = compare_models(
            theirs,
            ours,
            models.with_tokenizers(inputs, source, target),
            target_inputs=target_inputs,
            tolerance=tolerance,
            precision=precision,
            timeout=timeout,
            outputs=outputs,
            only_given_inputs=only_given_inputs,
            budget=budget,
            start=start,
            end=end,
            weights=weights,
        )
    lines = list(of_report(report, f"{target} gives the same outputs as {source}"))
    shared.write_report(report_file, report, lines[0], about=shared.about(source, target, inputs))
    terminal.finish(report.to_json(), as_json, lines)


@click.command("match")
@click.argument("source", help=_MODEL)
@_FACTORY
@_INPUTS
@click.option(
    "-o", "--output", "out", type=shared.PATH, required=True, help="For the target's weights: .pt, .weights.h5, ..."
)
@click.option("--plugin", type=shared.PATH, metavar="DIR", help="Also write the map as a plugin, named after DIR.")
@click.option("--hint", multiple=True, metavar="TARGET=SOURCE", help="Pair two layers. Repeatable.")
@shared.START
@shared.END
@shared.WEIGHTS
@_TARGET_INPUTS
@shared.TOLERANCE
@shared.ONLY_GIVEN_INPUTS
@shared.BUDGET
@shared.REPORT
@shared.FORCE
@shared.JSON
def match(
    source: str,
    target: str,
    inputs: Path,
    out: Path,
    plugin: Path | None,
    hint: tuple[str, ...],
    start: tuple[str, ...],
    end: tuple[str, ...],
    weights: Path | None,
    target_inputs: Path | None,
    tolerance: float | None,
    only_given_inputs: bool,
    budget: float,
    report_file: Path | None,
    force: bool,
    as_json: bool,
) -> None:
    """Find the key map from a model with weights to an empty one, fill that, and prove it.

    Example: porter match models.py:original models.py:rewrite --input batch.npy -o rewrite.pt
    """
    from porter.catalogue import models
    from porter.jobs.match import command
    from porter.verdict.text import of_report

    shared.check_report(report_file)
    shared.require_inputs(inputs, target_inputs)
    hints = shared.pairs(hint, "--hint", "TARGET=SOURCE")
    opening = models.opening(start, end, weights)
    with running_users_code():
        found, written = command.run(
            (source, target),
            inputs,
            target_inputs,
            hints,
            tolerance,
            out,
            plugin,
            force,
            only_given_inputs,
            budget,
            opening,
        )
    lines = list(of_report(found.report, f"with the matched weights, {target} gives the same outputs as {source}"))
    if found.placed:
        lines += text.entry("tensors", [f"{len(found.key_map)} of the target's were filled from the source"])
    lines += text.entry("wrote", [", ".join(map(str, filter(None, written.values()))) or "nothing"])
    if plugin and written["plugin"]:
        lines += ["Next:", *_next_steps(plugin, command.plugin_name(plugin))]
    shared.write_report(report_file, found.report, lines[0], found._steps, about=shared.about(source, target, inputs))
    terminal.finish({**written, **found.to_json()}, as_json, lines)


@click.command("new")
@click.argument("name", help="The architecture's name, such as my_net.")
@click.option("-o", "--output", "out", type=shared.PATH, metavar="DIR", help="[default: porter-NAME]")
@shared.FORCE
@shared.JSON
def new(name: str, out: Path | None, force: bool, as_json: bool) -> None:
    """Write an installable plugin around a tiny working model.

    Example: porter new my_net -o porter-my-net
    """
    from porter.catalogue import scaffold

    folder = out or Path(f"porter-{name}")
    written = scaffold.write(folder, scaffold.package(scaffold.checked_name(name)), force=force)
    lines = [f"Wrote the plugin {name} to {folder}. Next:", *_next_steps(folder, name)]
    terminal.finish({"output": str(folder), "files": list(map(str, written))}, as_json, lines)
