"""`porter record`: a reference for an architecture with a plugin, or the layers' values of any model."""

from pathlib import Path

import click

from porter.cli import shared, terminal
from porter.cli.compare import running_users_code
from porter.support import text
from porter.support.errors import PorterError, some, typed

_USUAL_OUTPUT = Path("recording.npz")


@click.command("record")
@click.argument(
    "model", metavar="ARCH|MODEL", help="An architecture, with a SOURCE. Alone: any model that compare takes."
)
@click.argument(
    "source", required=False, help="The architecture's weights: a file, a folder, hf://OWNER/REPO or zoo:NAME."
)
@click.option(
    "-o",
    "--output",
    "out",
    type=shared.PATH,
    metavar="R.npz",
    help="The file to write. For a MODEL, also a .safetensors or a new folder. [default: recording.npz]",
)
@shared.FROM
@shared.INPUT
@shared.OPTIONS
@shared.START
@shared.END
@shared.WEIGHTS
@shared.FORCE
@shared.ZOO
@shared.PLUGIN_FILES
@shared.JSON
def record(
    model: str,
    source: str | None,
    out: Path | None,
    from_: str | None,
    inputs: Path | None,
    option: tuple[str, ...],
    start: tuple[str, ...],
    end: tuple[str, ...],
    weights: Path | None,
    force: bool,
    zoo: Path | None,
    plugin_files: tuple[Path, ...],
    as_json: bool,
) -> None:
    """Record a model's inputs and activations, to prove or to write a port where its framework is not installed.

    Example: porter record s3fd S3FD.npy -o reference.npz
    """
    out = out or _USUAL_OUTPUT
    if source is None:
        if from_ or option or zoo or plugin_files:
            raise PorterError("--from, --option, --zoo and --plugin-file go with an architecture. Name its SOURCE too.")
        _record_any_model(model, inputs, out, (start, end, weights), force=force, as_json=as_json)
        return
    if start or end or weights:
        raise PorterError("--start, --end and --weights are for a saved model that has no plugin. Leave them out.")
    from porter.jobs.port import lookup, reference_writer

    registry = shared.registry(plugin_files, zoo)
    found, _ = lookup.find(registry, registry.architecture(model), source, from_, shared.pairs(option))
    done = reference_writer.record(registry, found, out, inputs, force)
    count = len(done["keys"]) - len(done["inputs"])
    lines = [
        f"Recorded the input and {count} activations of {source} ({found.model}) in {out}",
        *text.entry("assumed", done["assumptions"]),
        *text.entry("note", done["notes"]),
    ]
    terminal.finish(done, as_json, lines)


def _record_any_model(
    model: str,
    inputs: Path | None,
    out: Path,
    opening: tuple[tuple[str, ...], tuple[str, ...], Path | None],
    *,
    force: bool,
    as_json: bool,
) -> None:
    from porter.catalogue import models
    from porter.jobs.compare.record import record as record_layers

    if inputs is None:
        raise PorterError(
            f"to record {model}, give --input. For an architecture, name its weights too: record ARCH SOURCE."
        )
    shared.require_inputs(inputs)
    with running_users_code():
        done = record_layers(model, inputs, out, models.opening(*opening), force=force)
    count = len(done["keys"]) - len(done["inputs"]) - len(done["outputs"])
    lines = [
        f"Recorded {count} inner values of {model} in {out}",
        *text.entry("inputs", [some(done["inputs"])]),
        *text.entry("outputs", [some(done["outputs"]) or "output"]),
        "Have your runtime save its own arrays, and then run:",
        f"  {typed('compare', model, 'DUMP', '--input', inputs)}",
    ]
    terminal.finish(done, as_json, lines)
