"""The commands port, verify, record and list."""

from pathlib import Path
from typing import Annotated

import typer

from porter.cli import shared, terminal
from porter.cli.shared import (
    Arch,
    Force,
    From,
    Input,
    Json,
    OptionList,
    PluginFiles,
    ReferenceFile,
    ReportFile,
    Tolerance,
    Zoo,
)
from porter.support import text

_SOURCE = "A file, a folder, a TensorFlow prefix, hf://OWNER/REPO or zoo:NAME."


def port(
    context: typer.Context,
    arch: Arch,
    source: Annotated[str | None, typer.Argument(help=f"{_SOURCE} [default: an untrained sample]")] = None,
    from_: From = None,
    to: Annotated[str | None, typer.Option(metavar="F", help="A flavour, or tf, torch or onnx.")] = None,
    out: Annotated[Path | None, typer.Option("-o", "--output", help="Its ending picks the format.")] = None,
    reference: ReferenceFile = None,
    inputs: Input = None,
    option: OptionList = None,
    opset: Annotated[int | None, typer.Option(metavar="N", help="For --to onnx. [default: 18]")] = None,
    into: Annotated[str | None, typer.Option(metavar="MODULE:FACTORY", help="Port to your own class.")] = None,
    tolerance: Tolerance = None,
    only_given_inputs: shared.OnlyGivenInputs = False,
    report_file: ReportFile = None,
    no_verify: Annotated[bool, typer.Option("--no-verify", help="Write the port without proving it.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan and write nothing.")] = False,
    force: Force = False,
    zoo: Zoo = None,
    plugin_files: PluginFiles = None,
    as_json: Json = False,
) -> None:
    """Port a model's weights to another library, and prove the result.

    Example: porter port s3fd S3FD.npy --from tf -o s3fd.pt
    """
    from porter.porting import port as porting
    from porter.porting.request import Request
    from porter.reports import verdict

    shared.check_report(report_file)
    request = Request(
        to,
        out,
        reference,
        inputs,
        tolerance,
        not no_verify,
        dry_run,
        force,
        into,
        opset,
        only_given_inputs=only_given_inputs,
    )
    result = porting.run(
        shared.registry(context, plugin_files, zoo), arch, source, from_, shared.pairs(option), request
    )
    lines = list(verdict.of_plan(result) if dry_run else verdict.of_port(result))
    shared.write_report(report_file, result.report, lines[0], result._plan.steps, verdict.facts(result))
    terminal.finish(result.to_json(), as_json, lines)


def verify(
    context: typer.Context,
    arch: Arch,
    checkpoint: Annotated[str, typer.Argument(help="The ported weights.")],
    against: Annotated[str | None, typer.Option(metavar="SOURCE", help=_SOURCE)] = None,
    reference: ReferenceFile = None,
    from_: From = None,
    to: Annotated[str | None, typer.Option(metavar="F", help="The checkpoint's flavour. [default: detected]")] = None,
    inputs: Input = None,
    option: OptionList = None,
    tolerance: Tolerance = None,
    only_given_inputs: shared.OnlyGivenInputs = False,
    report_file: ReportFile = None,
    zoo: Zoo = None,
    plugin_files: PluginFiles = None,
    as_json: Json = False,
) -> None:
    """Prove a checkpoint that is already ported, by porter or by hand.

    Example: porter verify s3fd s3fd.pt --against S3FD.npy
    """
    from porter.porting.verify import Question, run
    from porter.reports import verdict

    shared.check_report(report_file)
    registry = shared.registry(context, plugin_files, zoo)
    question = Question(
        arch, checkpoint, against, reference, from_, to, inputs, shared.pairs(option), tolerance, only_given_inputs
    )
    report = run(registry, question)
    lines = list(verdict.of_report(report, f"{checkpoint} equals {against or reference}"))
    shared.write_report(report_file, report, lines[0])
    terminal.finish(report.to_json(), as_json, lines)


def record(
    context: typer.Context,
    arch: Arch,
    source: Annotated[str, typer.Argument(help=_SOURCE)],
    out: Annotated[Path, typer.Option("-o", "--output", metavar="R.npz", help="The reference to write.")],
    from_: From = None,
    inputs: Input = None,
    option: OptionList = None,
    force: Force = False,
    zoo: Zoo = None,
    plugin_files: PluginFiles = None,
    as_json: Json = False,
) -> None:
    """Record a source's activations, to prove ports where its framework is not installed.

    Example: porter record s3fd S3FD.npy -o reference.npz
    """
    from porter.porting import finding, recording

    registry = shared.registry(context, plugin_files, zoo)
    found, _ = finding.find(registry, registry.architecture(arch), source, from_, shared.pairs(option))
    done = recording.record(registry, found, out, inputs, force)
    count = len(done["keys"]) - len(done["inputs"])
    lines = [
        f"Recorded the input and {count} activations of {source} ({found.model}) in {out}",
        *text.entry("assumed", done["assumptions"]),
        *text.entry("note", done["notes"]),
    ]
    terminal.finish(done, as_json, lines)


def list_architectures(
    context: typer.Context,
    arch: Annotated[str | None, typer.Argument(help="Show this one's flavours, sizes and options.")] = None,
    plugin_files: PluginFiles = None,
    as_json: Json = False,
) -> None:
    """List the installed architectures and their flavours.

    Example: porter list s3fd
    """
    from porter.cli import catalogue

    registry = shared.registry(context, plugin_files)
    found = list(map(catalogue.describe, [registry.architecture(arch)] if arch else registry.architectures()))
    problems = [{"plugin": plugin, "message": message} for plugin, message in registry.problems]
    lines = catalogue.details(found[0]) if arch else catalogue.overview(found)
    terminal.finish({"architectures": found, "problems": problems}, as_json, lines)
