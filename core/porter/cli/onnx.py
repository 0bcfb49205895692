"""The commands onnx export and onnx edit."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from porter.cli import shared, terminal
from porter.support import text

if TYPE_CHECKING:
    from porter.jobs.onnx.edit import Edited
    from porter.jobs.onnx.export.job import Exported


@click.command("export")
@click.argument("model", help="MODULE:FACTORY, or the folder or hf://OWNER/REPO of a timm or transformers model.")
@click.option("-o", "--output", "out", type=shared.PATH, required=True, help="The .onnx file to write.")
@click.option(
    "--input",
    "inputs",
    type=shared.PATH,
    metavar="PATH",
    help="An .npy, .npz or .txt file, an image, or a folder. [default: made from a library's config]",
)
@click.option("--opset", type=int, default=18, metavar="N", help="The version of ONNX's operators. [default: 18]")
@shared.TOLERANCE
@shared.ONLY_GIVEN_INPUTS
@shared.BUDGET
@shared.REPORT
@shared.FORCE
@shared.JSON
def export(
    model: str,
    out: Path,
    inputs: Path | None,
    opset: int,
    tolerance: float | None,
    only_given_inputs: bool,
    budget: float,
    report_file: Path | None,
    force: bool,
    as_json: bool,
) -> None:
    """Export a torch model to ONNX, and prove the file on each axis that it leaves free.

    Example: porter onnx export models.py:build --input x.npy -o model.onnx
    """
    from porter.cli.compare import running_users_code
    from porter.jobs.onnx.export import job

    shared.check_report(report_file)
    shared.require_inputs(inputs)
    with running_users_code():
        result = job.export(
            model,
            inputs,
            out,
            opset=opset,
            tolerance=tolerance,
            force=force,
            only_given_inputs=only_given_inputs,
            budget=budget,
        )
    lines = list(_lines_of_export(result, f"{out} gives the same outputs as {model}, in onnxruntime"))
    facts = [f"The {axis} is fixed, since {reason}" for axis, reason in result.fixed.items()]
    shared.write_report(report_file, result.report, lines[0], facts=facts, about=shared.about(model, out, inputs))
    terminal.finish(result.to_json(), as_json, lines)


def _signature(shapes: Mapping[str, Sequence[int | str]]) -> list[str]:
    """Tensors of one shape share a line, and the layers of a cache are folded into one name."""
    from porter.mapping import names

    by_shape: dict[str, list[str]] = {}
    for name, shape in shapes.items():
        by_shape.setdefault(", ".join(map(str, shape)), []).append(name)
    return [f"{', '.join(names.brief(alike))}: ({shape})" for shape, alike in by_shape.items()]


def _lines_of_export(result: "Exported", claim: str) -> Iterator[str]:
    from porter.verdict.text import of_report

    headline, *findings = of_report(result.report, claim)
    yield headline
    yield from text.entry("fixed", [f"the {axis}, since {reason}" for axis, reason in result.fixed.items()])
    if result.passed:
        yield from text.entry("inputs", _signature(result.inputs))
        yield from text.entry("outputs", _signature(result.outputs))
    yield from findings
    yield from text.entry("wrote", [str(result.output or "nothing")])


@click.command("edit")
@click.argument("model", metavar="IN", help="An ONNX file, or hf://OWNER/REPO[/FILE].")
@click.option("-o", "--output", "out", type=shared.PATH, required=True, help="The file to write.")
@click.option("--rename", multiple=True, metavar="OLD=NEW", help="Rename a tensor. Repeatable.")
@click.option("--remove", multiple=True, metavar="NODE", help="By its name or its output's. Repeatable.")
@click.option("--mean", metavar="M", help="Subtract this: 127.5, or 104,117,123.")
@click.option("--std", metavar="S", help="Then divide by this.")
@click.option("--swap-rb", is_flag=True, help="Exchange red and blue, before the mean.")
@click.option("--input-layout", metavar="nhwc", help="Take images with channels last.")
@click.option("--input-dtype", metavar="uint8", help="Take images as bytes.")
@click.option("--preprocess", metavar="INPUT", help="The input that those five flags apply to, if there are several.")
@click.option("--cut", multiple=True, metavar="TENSOR", help="End the graph here. Repeatable.")
@click.option("--batch", metavar="N|NAME", help="A batch size, or a name for any.")
@click.option("--recipe", type=shared.PATH, metavar="R.toml", help="A list of edits, made before the flags'.")
@click.option("--input", "inputs", type=shared.PATH, metavar="PATH", help="Prove on this .npy, .npz or .txt file.")
@shared.ONLY_GIVEN_INPUTS
@shared.BUDGET
@click.option("--no-verify", is_flag=True, help="Write the model without proving it.")
@shared.FORCE
@shared.JSON
def edit(
    model: str,
    out: Path,
    rename: tuple[str, ...],
    remove: tuple[str, ...],
    mean: str | None,
    std: str | None,
    swap_rb: bool,
    input_layout: str | None,
    input_dtype: str | None,
    preprocess: str | None,
    cut: tuple[str, ...],
    batch: str | None,
    recipe: Path | None,
    inputs: Path | None,
    only_given_inputs: bool,
    budget: float,
    no_verify: bool,
    force: bool,
    as_json: bool,
) -> None:
    """Edit an ONNX graph, and prove the edit in onnxruntime.

    Example: porter onnx edit face.onnx -o fixed.onnx --rename input_xxx=data --mean 127.5 --std 127.5
    """
    from porter.jobs.onnx import edit as editing
    from porter.jobs.onnx.edits import Preprocess, PreprocessByFlags
    from porter.jobs.onnx.recipe import parse_edit, read_recipe

    renames = shared.pairs(rename, "--rename", "OLD=NEW")
    # Renames come last, so the other flags may use either name.
    old_names = {new: old for old, new in renames.items()}
    steps = {
        "input": preprocess and old_names.get(preprocess, preprocess),
        "input_dtype": input_dtype,
        "input_layout": input_layout,
        "swap_rb": swap_rb or None,
        "mean": mean,
        "std": std,
    }
    preprocessing = {name: value for name, value in steps.items() if value is not None}

    entries: list[dict[str, object]] = [{"kind": "remove", "node": old_names.get(name, name)} for name in remove]
    if cut:
        entries.append({"kind": "cut", "tensor": [old_names.get(name, name) for name in cut]})
    if batch is not None:
        entries.append({"kind": "batch", "size": batch})
    if preprocessing:
        entries.append({"kind": "preprocess", **preprocessing})
    entries += [{"kind": "rename", "tensor": old, "to": new} for old, new in renames.items()]

    edits = read_recipe(recipe) if recipe else []
    for entry in entries:
        parsed = parse_edit(entry, "the flags")
        edits.append(PreprocessByFlags(**parsed.model_dump()) if isinstance(parsed, Preprocess) else parsed)
    result = editing.edit(
        model,
        edits,
        out,
        inputs=inputs,
        verify=not no_verify,
        force=force,
        only_given_inputs=only_given_inputs,
        budget=budget,
    )
    terminal.finish(result.to_json(), as_json, _lines_of_edit(result))


def _lines_of_edit(result: "Edited") -> Iterator[str]:
    from porter.verdict.text import of_report

    if result.passed is None:
        yield "Edited, but NOT PROVEN: --no-verify skipped the proof"
    elif result.moved:
        yield from of_report(
            result.report, "every tensor that the edits should not change is the same as in the original"
        )
    else:
        yield from of_report(result.report, "the edited model gives the same outputs as the original")
    moved = []
    for name, error in result.moved.items():
        moved.append(f"{name}: its shape changed" if error is None else f"{name}: by a relative error of {error:.2g}")
    yield from text.entry("moved", moved)
    yield from text.entry("wrote", [str(result.output or "nothing")])
