"""The commands port, verify, record and list."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from porter.cli import compare, shared, terminal
from porter.proof.hunt.budget import factor_for

_SOURCE = "A file, a folder, a TensorFlow prefix, hf://OWNER/REPO or zoo:NAME."


@contextmanager
def _running_keras() -> Iterator[None]:
    from porter.frameworks.keras import Keras

    # Only Keras on TensorFlow shows its operations.
    os.environ.update(Keras().environment_for(own_class=False))
    with compare.running_users_code():
        yield


@click.command("port")
@shared.ARCH
@click.argument("source", required=False, help=f"{_SOURCE} [default: an untrained sample]")
@shared.FROM
@click.option("--to", metavar="F", help="A flavour such as gguf; or tf, torch or onnx.")
@click.option("-o", "--output", "out", type=shared.PATH, help="Its ending picks the format.")
@shared.REFERENCE
@shared.INPUT
@shared.OPTIONS
@click.option("--opset", type=int, metavar="N", help="For --to onnx. [default: 18]")
@click.option("--dtype", metavar="TYPE", help="For --to gguf: f32, f16, bf16 or q8_0. [default: the source's]")
@click.option("--into", metavar="MODULE:FACTORY", help="Port to your own class.")
@click.option(
    "--layer", multiple=True, metavar="NAME=MODULE:OBJECT", help="For a fine-tuned model's Lambda or custom layer."
)
@shared.TOLERANCE
@shared.ONLY_GIVEN_INPUTS
@shared.BUDGET
@shared.REPORT
@click.option("--no-verify", is_flag=True, help="Write the port without proving it.")
@click.option("--dry-run", is_flag=True, help="Print the plan and write nothing.")
@shared.FORCE
@shared.ZOO
@shared.PLUGIN_FILES
@shared.JSON
def port(
    arch: str,
    source: str | None,
    from_: str | None,
    to: str | None,
    out: Path | None,
    reference: str | None,
    inputs: Path | None,
    option: tuple[str, ...],
    opset: int | None,
    dtype: str | None,
    into: str | None,
    layer: tuple[str, ...],
    tolerance: float | None,
    only_given_inputs: bool,
    budget: float,
    report_file: Path | None,
    no_verify: bool,
    dry_run: bool,
    force: bool,
    zoo: Path | None,
    plugin_files: tuple[Path, ...],
    as_json: bool,
) -> None:
    """Port a model's weights to another library, and prove the result.

    ARCH may be `auto`. A fine-tuned Keras model keeps its own head around the library's class.

    Example: porter port s3fd S3FD.npy --from tf -o s3fd.pt
    """
    from porter.jobs.port import route as porting
    from porter.jobs.port.job import Port
    from porter.jobs.port.request import PortRequest
    from porter.reports import port_verdict

    shared.check_report(report_file)
    request = PortRequest(
        to=to,
        out=out,
        reference=reference,
        inputs=inputs,
        tolerance=tolerance,
        verify=not no_verify,
        dry_run=dry_run,
        force=force,
        into=into,
        opset=opset,
        dtype=dtype,
        budget=factor_for(budget, only_given_inputs=only_given_inputs),
        layers=shared.pairs(layer, "--layer", "NAME=MODULE:OBJECT"),
        in_this_process=_running_keras,
    )
    result = porting.run(shared.registry(plugin_files, zoo), arch, source, from_, shared.pairs(option), request)
    about = shared.about(source or arch, result.output or out or "not written", inputs)
    if not isinstance(result, Port):
        from porter.reports import fine_tuned

        lines = list(fine_tuned.verdict(result))
        shared.write_report(report_file, result.report, lines[0], result._steps, fine_tuned.facts(result), about=about)
        terminal.finish(result.to_json(), as_json, lines)
    lines = list(port_verdict.of_plan(result) if dry_run else port_verdict.of_port(result))
    shared.write_report(
        report_file, result.report, lines[0], result._plan.steps, port_verdict.facts(result), about=about
    )
    terminal.finish(result.to_json(), as_json, lines)


@click.command("verify")
@shared.ARCH
@click.argument("checkpoint", help="The ported weights.")
@click.option("--against", metavar="SOURCE", help=_SOURCE)
@shared.REFERENCE
@shared.FROM
@click.option("--to", metavar="F", help="The checkpoint's flavour. [default: detected]")
@shared.INPUT
@shared.OPTIONS
@shared.TOLERANCE
@shared.ONLY_GIVEN_INPUTS
@shared.BUDGET
@shared.REPORT
@shared.ZOO
@shared.PLUGIN_FILES
@shared.JSON
def verify(
    arch: str,
    checkpoint: str,
    against: str | None,
    reference: str | None,
    from_: str | None,
    to: str | None,
    inputs: Path | None,
    option: tuple[str, ...],
    tolerance: float | None,
    only_given_inputs: bool,
    budget: float,
    report_file: Path | None,
    zoo: Path | None,
    plugin_files: tuple[Path, ...],
    as_json: bool,
) -> None:
    """Prove a checkpoint that is already ported, by porter or by hand.

    ARCH may be `auto`. The checkpoint may be anyone's GGUF file, which then runs in llama.cpp.

    Example: porter verify s3fd s3fd.pt --against S3FD.npy
    """
    from porter.jobs.port.request import VerifyRequest
    from porter.jobs.port.verify import run
    from porter.verdict.text import of_report

    shared.check_report(report_file)
    registry = shared.registry(plugin_files, zoo)
    request = VerifyRequest(
        arch,
        checkpoint,
        against=against,
        reference=reference,
        from_=from_,
        to=to,
        inputs=inputs,
        options=shared.pairs(option),
        tolerance=tolerance,
        budget=factor_for(budget, only_given_inputs=only_given_inputs),
    )
    report = run(registry, request)
    lines = list(of_report(report, f"{checkpoint} gives the same outputs as {against or reference}"))
    shared.write_report(report_file, report, lines[0], about=shared.about(against or reference, checkpoint, inputs))
    terminal.finish(report.to_json(), as_json, lines)


@click.command("list")
@click.argument("arch", required=False, help="Show this one's flavours, sizes and options.")
@shared.PLUGIN_FILES
@shared.JSON
def list_architectures(arch: str | None, plugin_files: tuple[Path, ...], as_json: bool) -> None:
    """List the installed architectures and their flavours.

    Example: porter list s3fd
    """
    from porter.cli import catalogue

    registry = shared.registry(plugin_files)
    found = list(map(catalogue.describe, [registry.architecture(arch)] if arch else registry.architectures()))
    problems = [{"plugin": plugin, "message": message} for plugin, message in registry.problems]
    lines = catalogue.details(found[0]) if arch else catalogue.overview(found)
    terminal.finish({"architectures": found, "problems": problems}, as_json, lines)
