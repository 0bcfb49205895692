"""The commands inspect, convert and diff."""

from pathlib import Path
from typing import Annotated

import typer

from porter.cli import shared, terminal
from porter.cli.shared import Force, Json, PluginFiles
from porter.support import text

_PATH = "A file, a folder, a TensorFlow prefix or hf://OWNER/REPO[/FILE]."


def inspect(
    context: typer.Context,
    path: Annotated[str, typer.Argument(help=_PATH)],
    pattern: Annotated[
        str | None, typer.Option("--filter", metavar="GLOB", help="Only these tensors, unfolded.")
    ] = None,
    values: Annotated[bool, typer.Option("--values", help="Print values; with --json, all of them.")] = False,
    stats: Annotated[bool, typer.Option("--stats", help="Range, mean, spread and NaN counts.")] = False,
    sha256: Annotated[bool, typer.Option("--sha256", help="Hash each tensor's bytes.")] = False,
    plugin_files: PluginFiles = None,
    as_json: Json = False,
) -> None:
    """Show what a checkpoint holds, without its framework.

    Example: porter inspect model.ckpt --filter '*/weights' --stats
    """
    from porter.catalogue import files
    from porter.checkpoints.inspect import describe
    from porter.cli import contents

    registry = shared.registry(context, plugin_files)
    checkpoint = files.open_with(registry, path)
    found = describe(registry, checkpoint, pattern, sha256=sha256, stats=stats, values=values and as_json)
    fold = not (pattern or stats or sha256 or values)
    terminal.finish(found, as_json, contents.of_checkpoint(found, checkpoint if values else None, fold=fold))


def convert(
    context: typer.Context,
    path: Annotated[str, typer.Argument(help=_PATH)],
    out: Annotated[Path, typer.Argument(help="Ends in .pt, .safetensors, .npz, .ckpt (TensorFlow), .npy or .pkl.")],
    select: Annotated[str | None, typer.Option(metavar="KEY", help="Keep only what is under this key.")] = None,
    strip_prefix: Annotated[list[str] | None, typer.Option(metavar="P", help="Such as module. Repeatable.")] = None,
    dtype: Annotated[str | None, typer.Option(metavar="T", help="Cast floats, such as to float16.")] = None,
    max_shard_size: Annotated[str | None, typer.Option(metavar="SIZE", help="For safetensors. [default: 50GB]")] = None,
    force: Force = False,
    plugin_files: PluginFiles = None,
    as_json: Json = False,
) -> None:
    """Put a checkpoint in another container. Layouts stay as they are.

    Example: porter convert ckpt.t7 net.safetensors --select net
    """
    from porter.checkpoints import convert as converting

    done = converting.convert(
        shared.registry(context, plugin_files), path, out.expanduser(),
        select=select, prefixes=strip_prefix or (), dtype=dtype, shard_size=max_shard_size, force=force,
    )  # fmt: skip
    overflow = [f"{count:,} values of {name} are too large for {dtype}" for name, count in done["overflow"].items()]
    lines = [
        f"Wrote {done['tensors']:,} tensors to {', '.join(done['files'])} ({done['format']})",
        *text.entry("overflow", overflow),
        *text.entry("note", done["notes"]),
    ]
    terminal.finish(done, as_json, lines)


def diff(
    context: typer.Context,
    first: Annotated[str, typer.Argument(metavar="A", help=_PATH)],
    second: Annotated[str, typer.Argument(metavar="B", help="Another, in any format.")],
    tolerance: Annotated[
        float | None, typer.Option(metavar="T", help="Allow this relative error. [default: equal bits]")
    ] = None,
    plugin_files: PluginFiles = None,
    as_json: Json = False,
) -> None:
    """Compare two checkpoints tensor by tensor. Exits with 1 if they differ.

    Example: porter diff before.pt after.safetensors
    """
    from porter.catalogue import files
    from porter.checkpoints import diff as diffing
    from porter.cli import contents
    from porter.parity.tally import checked_tolerance

    checked_tolerance(tolerance)
    registry = shared.registry(context, plugin_files)
    found = diffing.diff(files.open_with(registry, first), files.open_with(registry, second), tolerance)
    terminal.finish(found, as_json, contents.of_diff(found, first, second))
