"""The command onnx edit."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from porter.cli import shared, terminal
from porter.cli.shared import Force, Json
from porter.support import text

if TYPE_CHECKING:
    from porter.onnx.editing import Edited


def edit(
    model: Annotated[str, typer.Argument(metavar="IN", help="An ONNX file, or hf://OWNER/REPO[/FILE].")],
    out: Annotated[Path, typer.Option("-o", "--output", help="The file to write.")],
    rename: Annotated[list[str] | None, typer.Option(metavar="OLD=NEW", help="Rename a tensor. Repeatable.")] = None,
    remove: Annotated[
        list[str] | None, typer.Option(metavar="NODE", help="By its name or its output's. Repeatable.")
    ] = None,
    mean: Annotated[str | None, typer.Option(metavar="M", help="Subtract this: 127.5, or 104,117,123.")] = None,
    std: Annotated[str | None, typer.Option(metavar="S", help="Then divide by this.")] = None,
    swap_rb: Annotated[bool, typer.Option("--swap-rb", help="Exchange red and blue, before the mean.")] = False,
    input_layout: Annotated[str | None, typer.Option(metavar="nhwc", help="Take images with channels last.")] = None,
    input_dtype: Annotated[str | None, typer.Option(metavar="uint8", help="Take images as bytes.")] = None,
    preprocess: Annotated[
        str | None,
        typer.Option(metavar="INPUT", help="The input that those five flags apply to, if there are several."),
    ] = None,
    cut: Annotated[list[str] | None, typer.Option(metavar="TENSOR", help="End the graph here. Repeatable.")] = None,
    batch: Annotated[str | None, typer.Option(metavar="N|NAME", help="A batch size, or a name for any.")] = None,
    recipe: Annotated[
        Path | None, typer.Option(metavar="R.toml", help="A list of edits, made before the flags'.")
    ] = None,
    inputs: Annotated[Path | None, typer.Option("--input", metavar="PATH", help="Prove on this .npy or .npz.")] = None,
    only_given_inputs: shared.OnlyGivenInputs = False,
    no_verify: Annotated[bool, typer.Option("--no-verify", help="Write the model without proving it.")] = False,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Edit an ONNX graph, and prove the edit in onnxruntime.

    Example: porter onnx edit face.onnx -o fixed.onnx --rename input_xxx=data --mean 127.5 --std 127.5
    """
    from porter.onnx import editing
    from porter.onnx.edits import Preprocess, PreprocessByFlags
    from porter.onnx.recipe import parse_edit, read_recipe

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

    entries: list[dict[str, object]] = [{"kind": "remove", "node": old_names.get(name, name)} for name in remove or ()]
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
        model, edits, out, inputs=inputs, verify=not no_verify, force=force, only_given_inputs=only_given_inputs
    )
    terminal.finish(result.to_json(), as_json, _lines(result))


def _lines(result: "Edited") -> Iterator[str]:
    from porter.reports import verdict

    if result.passed is None:
        yield "Edited, but NOT PROVEN: --no-verify skipped the proof"
    elif result.moved:
        yield from verdict.of_report(result.report, "what lies upstream of the changes is equal")
    else:
        yield from verdict.of_report(result.report, "the edited model equals the original")
    moved = []
    for name, error in result.moved.items():
        moved.append(f"{name}: its shape changed" if error is None else f"{name}: by {error:.2g}")
    yield from text.entry("moved", moved)
    yield from text.entry("wrote", [str(result.output or "nothing")])
