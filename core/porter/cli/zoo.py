"""The commands zoo list, fetch, add and update."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import click

from porter.cli import shared, terminal
from porter.support import text
from porter.support.errors import PorterError

if TYPE_CHECKING:
    from porter.catalogue.entry import Entry
    from porter.zoo.curating import AddedEntry

_NAME = click.argument("name", metavar="NAME", help="The entry.")
_GIVEN_REFERENCE = click.option(
    "--reference", type=shared.PATH, metavar="R.npz", help="Store this reference instead of recording one."
)
_TRAINED = {True: "trained", False: "untrained", None: "unknown"}


def _described(entry: "Entry") -> dict[str, object]:
    fields = entry.fields.model_dump(exclude={"version", "baselines"})
    return {"name": entry.name, **fields, "trained": entry.trained, "file": str(entry.path)}


def _row(entry: "Entry", targets: list[str]) -> tuple[str, ...]:
    fields, weights = entry.fields, _TRAINED[entry.trained]
    if not fields.verified:
        weights += ", not yet verified"
    return entry.name, fields.architecture, fields.flavour or "", weights, fields.licence, ", ".join(targets)


@click.command("list")
@shared.ZOO
@shared.PLUGIN_FILES
@shared.JSON
def list_entries(zoo: Path | None, plugin_files: tuple[Path, ...], as_json: bool) -> None:
    """List the entries, and check each one's fields.

    Example: porter zoo list
    """
    from porter.catalogue import entry, zoos
    from porter.zoo.jobs import stated_targets

    registry = shared.registry(plugin_files, zoo)
    found, rows, mistakes = [], [], []
    for path in zoos.files(registry).values():
        try:
            read = entry.read(path)
            targets = stated_targets(registry, read)
        except PorterError as error:
            mistakes.append(str(error))
            continue
        found.append({**_described(read), "targets": targets})
        rows.append(_row(read, targets))
    heading = ("entry", "architecture", "flavour", "weights", "licence", "targets")
    lines = list(text.table([heading, *rows])) if rows or mistakes else ["No entry yet. See: porter zoo add --help"]
    terminal.finish({"entries": found}, as_json, lines, PorterError("\n".join(mistakes)) if mistakes else None)


@click.command("fetch")
@_NAME
@shared.ZOO
@shared.PLUGIN_FILES
@shared.JSON
def fetch(name: str, zoo: Path | None, plugin_files: tuple[Path, ...], as_json: bool) -> None:
    """Download an entry's weights if need be, check their hash, and print their path.

    Example: porter zoo fetch resnet18-a1
    """
    from porter.catalogue import weights, zoos

    registry = shared.registry(plugin_files, zoo)
    entry = zoos.find(registry, name)
    checkpoint = weights.checked(registry, entry)
    path = str(checkpoint.path) if checkpoint.files else None
    line = path or f"{entry.name} is an untrained sample, made from a seed. Use it as zoo:{entry.name}"
    terminal.finish({"name": entry.name, "path": path, "sha256": entry.fields.sha256}, as_json, [line])


@click.command("add")
@_NAME
@shared.ARCH
@click.argument("source", help="A path, hf://OWNER/REPO, an https URL, or sample:SEED.")
@_GIVEN_REFERENCE
@shared.FROM
@click.option("--to", multiple=True, metavar="F", help="A target; repeatable. [default: the other framework]")
@shared.OPTIONS
@click.option("--licence", "--license", help="[default: unknown]")
@click.option("--trained/--untrained", default=None, help="[default: unknown]")
@click.option("--sha256", metavar="HASH", help="The hash that the source must have.")
@shared.ZOO
@shared.FORCE
@shared.PLUGIN_FILES
@shared.JSON
def add(
    name: str,
    arch: str,
    source: str,
    reference: Path | None,
    from_: str | None,
    to: tuple[str, ...],
    option: tuple[str, ...],
    licence: str | None,
    trained: bool | None,
    sha256: str | None,
    zoo: Path | None,
    force: bool,
    plugin_files: tuple[Path, ...],
    as_json: bool,
) -> None:
    """Add an entry: hash the source, record its reference, and try each target once.

    Example: porter zoo add faces s3fd S3FD.npy --zoo team-zoo
    """
    from porter.zoo import curating

    fields = {
        "architecture": arch,
        "flavour": from_,
        "source": source,
        "sha256": sha256,
        "licence": licence,
        "trained": trained,
        "targets": ",".join(to) or None,
        "options": shared.pairs(option),
    }
    stored = curating.add(shared.registry(plugin_files, zoo), name, fields, reference, force)
    _finish("Added", stored, as_json)


@click.command("update")
@_NAME
@_GIVEN_REFERENCE
@click.option("--new-weights", is_flag=True, help="Accept a source whose hash changed.")
@click.option("--force", is_flag=True, help="Also replace a reference from elsewhere.")
@shared.ZOO
@shared.PLUGIN_FILES
@shared.JSON
def update(
    name: str,
    reference: Path | None,
    new_weights: bool,
    force: bool,
    zoo: Path | None,
    plugin_files: tuple[Path, ...],
    as_json: bool,
) -> None:
    """Record an entry's reference again, with the libraries that are installed now.

    Example: porter zoo update faces --zoo team-zoo
    """
    from porter.zoo import curating

    stored = curating.update(shared.registry(plugin_files, zoo), name, reference, new_weights, force)
    _finish("Updated", stored, as_json)


def _finish(verb: str, stored: "AddedEntry", as_json: bool) -> NoReturn:
    entry = stored.entry
    cases = [{"target": case.target, "status": case.status, "message": case.message} for case in stored.results]

    def lines() -> Iterator[str]:
        yield f"{verb} {entry.name} ({entry.fields.architecture}, {entry.fields.flavour})"
        yield from text.entry("wrote", [str(entry.path)])
        yield from text.entry("reference", [str(entry.reference_file())])
        yield from text.entry("assumed", stored.assumptions)
        for case in stored.results:
            outcome = f"to {case.target}: {case.message}" if case.message else f"to {case.target}"
            yield from text.entry(case.status, outcome.split("\n"))

    if broken := [case.target for case in stored.results if case.broken]:
        terminal.warn(f"{entry.name} was stored, but does not pass to {', '.join(broken)}")
    terminal.finish({**_described(entry), "assumptions": stored.assumptions, "cases": cases}, as_json, lines())
