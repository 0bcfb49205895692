"""The command translate."""

import os
from pathlib import Path

import click

from porter.cli import compare, shared, terminal
from porter.proof.hunt.budget import factor_for


@click.command("translate")
@click.argument("source", help="A Keras, TensorFlow, .tflite or .onnx model, hf://OWNER/REPO or MODULE:FACTORY.")
@click.option("-o", "--output", "out", type=shared.PATH, required=True, metavar="OUT.pt", help="For the weights.")
@shared.WEIGHTS
@shared.START
@shared.END
@click.option(
    "--layer", multiple=True, metavar="NAME=MODULE:OBJECT", help="A Lambda's or custom layer's original. Repeatable."
)
@click.option("--keep-layout", is_flag=True, help="Take and give images in the source's order of axes.")
@click.option("--logits", is_flag=True, help="Leave out the softmax in which the model ends, for training.")
@shared.INPUT
@click.option("--reference", metavar="R.npz", help="Also judge by these recorded inputs and outputs.")
@shared.TOLERANCE
@shared.ONLY_GIVEN_INPUTS
@shared.BUDGET
@shared.REPORT
@click.option("--no-verify", is_flag=True, help="Write the translation without proving it.")
@shared.FORCE
@shared.PLUGIN_FILES
@shared.JSON
def translate(
    source: str,
    out: Path,
    weights: Path | None,
    start: tuple[str, ...],
    end: tuple[str, ...],
    layer: tuple[str, ...],
    keep_layout: bool,
    logits: bool,
    inputs: Path | None,
    reference: str | None,
    tolerance: float | None,
    only_given_inputs: bool,
    budget: float,
    report_file: Path | None,
    no_verify: bool,
    force: bool,
    plugin_files: tuple[Path, ...],
    as_json: bool,
) -> None:
    """Write a Keras, TensorFlow, Lite or ONNX model as a PyTorch class, and prove it.

    Example: porter translate model.h5 -o model.pt
    """
    from porter.catalogue import models
    from porter.frameworks.keras import Keras
    from porter.jobs.translate import translate as translating
    from porter.jobs.translate.request import TranslateRequest
    from porter.reports import translation

    shared.check_report(report_file)
    layers = shared.pairs(layer, "--layer", "NAME=MODULE:OBJECT")
    opening = models.opening(start, end, weights)
    request = TranslateRequest(
        source,
        out,
        opening,
        layers,
        keep_layout=keep_layout,
        logits=logits,
        inputs=inputs,
        reference=reference,
        tolerance=tolerance,
        verify=not no_verify,
        force=force,
        budget=factor_for(budget, only_given_inputs=only_given_inputs),
    )
    # Only Keras on TensorFlow shows its operations.
    os.environ.update(Keras().environment_for(own_class=models.is_factory(source)))
    with compare.running_users_code():
        result = translating.run(shared.registry(plugin_files), request)
    lines = list(translation.verdict(result))
    shared.write_report(
        report_file,
        result.report,
        lines[0],
        result._steps,
        translation.facts(result),
        about=shared.about(source, out, inputs),
    )
    terminal.finish(result.to_json(), as_json, lines)
