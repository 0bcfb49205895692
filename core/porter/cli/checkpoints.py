"""The commands inspect, convert and diff."""

from pathlib import Path

import click

from porter.cli import shared, terminal
from porter.support import text

_PATH = "A file, a folder, a TensorFlow prefix or hf://OWNER/REPO[/FILE]."


@click.command("inspect")
@click.argument("path", help=_PATH)
@click.option("--filter", "pattern", metavar="GLOB", help="Only these tensors, unfolded.")
@click.option("--values", is_flag=True, help="Print values; with --json, all of them.")
@click.option("--stats", is_flag=True, help="Range, mean, spread and NaN counts.")
@click.option("--sha256", is_flag=True, help="Hash each tensor's bytes.")
@shared.PLUGIN_FILES
@shared.JSON
def inspect(
    path: str,
    pattern: str | None,
    values: bool,
    stats: bool,
    sha256: bool,
    plugin_files: tuple[Path, ...],
    as_json: bool,
) -> None:
    """Show what a checkpoint holds, without its framework.

    Example: porter inspect model.ckpt --filter '*/weights' --stats
    """
    from porter.catalogue import files
    from porter.cli import contents
    from porter.jobs.checkpoints.inspect import describe

    registry = shared.registry(plugin_files)
    checkpoint = files.open_with(registry, path)
    found = describe(registry, checkpoint, pattern, sha256=sha256, stats=stats, values=values and as_json, address=path)
    fold = not (pattern or stats or sha256 or values)
    terminal.finish(found, as_json, contents.of_checkpoint(found, checkpoint if values else None, fold=fold))


@click.command("convert")
@click.argument("path", help=_PATH)
@click.argument("out", type=shared.PATH, help="Ends in .pt, .safetensors, .npz, .ckpt (TensorFlow), .npy or .pkl.")
@click.option("--select", metavar="KEY", help="Keep only what is under this key.")
@click.option("--strip-prefix", multiple=True, metavar="P", help="Such as module. Repeatable.")
@click.option("--dtype", metavar="T", help="Cast floats, such as to float16.")
@click.option("--max-shard-size", metavar="SIZE", help="For safetensors. [default: 50GB]")
@shared.FORCE
@shared.PLUGIN_FILES
@shared.JSON
def convert(
    path: str,
    out: Path,
    select: str | None,
    strip_prefix: tuple[str, ...],
    dtype: str | None,
    max_shard_size: str | None,
    force: bool,
    plugin_files: tuple[Path, ...],
    as_json: bool,
) -> None:
    """Put a checkpoint in another container. Layouts stay as they are.

    Example: porter convert ckpt.t7 net.safetensors --select net
    """
    from porter.jobs.checkpoints import convert as converting

    done = converting.convert(
        shared.registry(plugin_files), path, out.expanduser(),
        select=select, prefixes=strip_prefix, dtype=dtype, shard_size=max_shard_size, force=force,
    )  # fmt: skip
    overflow = [f"{count:,} values of {name} are too large for {dtype}" for name, count in done["overflow"].items()]
    lines = [
        f"Wrote {done['tensors']:,} tensors to {', '.join(done['files'])} ({done['format']})",
        *text.entry("overflow", overflow),
        *text.entry("note", done["notes"]),
    ]
    terminal.finish(done, as_json, lines)


@click.command("diff")
@click.argument("first", metavar="A", help=_PATH)
@click.argument("second", metavar="B", help="Another, in any format.")
@click.option("--tolerance", type=float, metavar="T", help="Allow this relative error. [default: equal bits]")
@shared.PLUGIN_FILES
@shared.JSON
def diff(first: str, second: str, tolerance: float | None, plugin_files: tuple[Path, ...], as_json: bool) -> None:
    """Compare two checkpoints tensor by tensor. Exits with 1 if they differ.

    Example: porter diff before.pt after.safetensors
    """
    from porter.catalogue import files
    from porter.cli import contents
    from porter.jobs.checkpoints import diff as diffing
    from porter.verdict.standard import standard_for

    standard_for(tolerance)  # refuses one that is negative
    registry = shared.registry(plugin_files)
    found = diffing.diff(files.open_with(registry, first), files.open_with(registry, second), tolerance)
    terminal.finish(found, as_json, contents.of_diff(found, first, second))
