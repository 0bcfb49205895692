"""The commands for models that have no plugin."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from porter.cli import shared, terminal
from porter.cli.shared import Json, ReportFile, Tolerance

Model = Annotated[
    str, typer.Argument(metavar="MODULE:FACTORY", help="A function that returns a model, or an ONNX file.")
]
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


def built(*factories: str) -> list[Any]:
    from porter import progress
    from porter.modules import build_from

    progress.say("Building the models")
    return [Path(one) if one.lower().endswith(".onnx") else build_from(one) for one in factories]


def compare(
    source: Model,
    target: Model,
    inputs: Inputs,
    target_inputs: TargetInputs = None,
    tolerance: Tolerance = None,
    report_file: ReportFile = None,
    as_json: Json = False,
) -> None:
    """Say whether two models agree, and if not, where they part and why.

    Example: porter compare models.py:original models.py:rewrite --input batch.npy
    """
    from porter import comparing
    from porter.cli import verdict

    shared.check_report(report_file)
    shared.require_inputs(inputs, target_inputs)
    with running_users_code():
        theirs, ours = built(source, target)
        report = comparing.compare(theirs, ours, inputs, target_inputs=target_inputs, tolerance=tolerance)
    lines = list(verdict.of_report(report, f"{target} equals {source}"))
    shared.write_report(report_file, report, lines[0])
    terminal.finish(report.to_json(), as_json, lines)
