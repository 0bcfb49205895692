"""The commands for models that have no plugin."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from porter.cli import shared, terminal
from porter.cli.shared import Json, ReportFile, Tolerance
from porter.support import text

Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="MODULE:FACTORY, a saved model, an ONNX file or hf://OWNER/REPO.")
]
Factory = Annotated[str, typer.Argument(metavar="MODULE:FACTORY", help="A function that returns the model to fill.")]
Start = Annotated[
    list[str] | None,
    typer.Option(metavar="TENSOR", help="Feed a saved graph here, or fix TENSOR=VALUE. Repeatable."),
]
End = Annotated[list[str] | None, typer.Option(metavar="TENSOR", help="A saved graph's output. Repeatable.")]
Weights = Annotated[Path | None, typer.Option(metavar="FILE", help="For a saved model that holds no weights.")]
Inputs = Annotated[
    Path,
    typer.Option("--input", metavar="PATH", help="A .npy or .npz file, an image, or a folder, in the source's layout."),
]
TargetInputs = Annotated[
    Path | None, typer.Option("--target-input", metavar="PATH", help="The target's own inputs, if they differ.")
]


@contextlib.contextmanager
def running_users_code() -> Iterator[None]:
    """What the models print must not end up among the results."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    with contextlib.redirect_stdout(sys.stderr):
        yield


def built(*names: str) -> list[object]:
    from porter.catalogue import models
    from porter.support import progress

    progress.say("Building the models")
    return [models.named(name) for name in names]


def compare(
    source: Model,
    target: Model,
    inputs: Inputs,
    outputs: Annotated[
        list[str] | None, typer.Option("--output", metavar="NAME", help="Compare only this output. Repeatable.")
    ] = None,
    start: Start = None,
    end: End = None,
    weights: Weights = None,
    target_inputs: TargetInputs = None,
    tolerance: Tolerance = None,
    only_given_inputs: shared.OnlyGivenInputs = False,
    report_file: ReportFile = None,
    as_json: Json = False,
) -> None:
    """Say whether two models agree, and if not, where they part and why.

    Example: porter compare models.py:original models.py:rewrite --input batch.npy
    """
    from porter.matching import comparing
    from porter.reports import verdict

    shared.check_report(report_file)
    shared.require_inputs(inputs, target_inputs)
    with running_users_code():
        theirs, ours = built(source, target)
        report = comparing.compare(
            theirs,
            ours,
            inputs,
            target_inputs=target_inputs,
            tolerance=tolerance,
            outputs=outputs,
            only_given_inputs=only_given_inputs,
            start=start,
            end=end,
            weights=weights,
        )
    lines = list(verdict.of_report(report, f"{target} equals {source}"))
    shared.write_report(report_file, report, lines[0])
    terminal.finish(report.to_json(), as_json, lines)


def match(
    source: Model,
    target: Factory,
    inputs: Inputs,
    out: Annotated[Path, typer.Option("-o", "--output", help="For the target's weights: .pt, .weights.h5, ...")],
    plugin: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also write the map as a plugin, named after DIR.")
    ] = None,
    hint: Annotated[
        list[str] | None, typer.Option(metavar="TARGET=SOURCE", help="Pair two layers. Repeatable.")
    ] = None,
    start: Start = None,
    end: End = None,
    weights: Weights = None,
    target_inputs: TargetInputs = None,
    tolerance: Tolerance = None,
    only_given_inputs: shared.OnlyGivenInputs = False,
    report_file: ReportFile = None,
    force: shared.Force = False,
    as_json: Json = False,
) -> None:
    """Find the key map from a model with weights to an empty one, fill that, and prove it.

    Example: porter match models.py:original models.py:rewrite --input batch.npy -o rewrite.pt
    """
    from porter.catalogue import models
    from porter.matching import command
    from porter.reports import verdict

    shared.check_report(report_file)
    shared.require_inputs(inputs, target_inputs)
    hints = shared.pairs(hint, "--hint", "TARGET=SOURCE")
    opening = models.opening(start, end, weights)
    with running_users_code():
        found, written = command.run(
            (source, target), inputs, target_inputs, hints, tolerance, out, plugin, force, only_given_inputs, opening
        )
    lines = list(verdict.of_report(found.report, f"{target}, filled from {source}, equals it"))
    if found.placed:
        lines += text.entry("tensors", [f"{len(found.key_map)} placed"])
    lines += text.entry("wrote", [", ".join(map(str, filter(None, written.values()))) or "nothing"])
    shared.write_report(report_file, found.report, lines[0], found._steps)
    terminal.finish({**written, **found.to_json()}, as_json, lines)


def new(
    name: Annotated[str, typer.Argument(help="The architecture's name, such as my_net.")],
    out: Annotated[Path | None, typer.Option("-o", "--output", metavar="DIR", help="[default: porter-NAME]")] = None,
    force: shared.Force = False,
    as_json: Json = False,
) -> None:
    """Write an installable plugin around a tiny working model.

    Example: porter new my_net -o porter-my-net
    """
    import shlex

    from porter.catalogue import scaffold

    folder = out or Path(f"porter-{name}")
    written = scaffold.write(folder, scaffold.package(scaffold.checked_name(name)), force=force)
    quoted = shlex.quote(str(folder if folder.is_absolute() else f"./{folder}"))
    steps = [f"pip install -e {quoted}", f"porter port {name} --from tf", f"pytest {quoted}"]
    lines = [f"Wrote the plugin {name} to {folder}. Next:", *(f"  {step}" for step in steps)]
    terminal.finish({"output": str(folder), "files": list(map(str, written))}, as_json, lines)
