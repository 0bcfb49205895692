"""The commands zoo list, fetch, add and update."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from porter.cli import shared, terminal
from porter.cli.shared import Arch, Force, From, Json, OptionList, PluginFiles, Zoo
from porter.support import text
from porter.support.errors import PorterError

if TYPE_CHECKING:
    from porter.catalogue.entry import Entry
    from porter.zoo.curating import Stored

_Name = Annotated[str, typer.Argument(metavar="NAME", help="The entry.")]
_Given = Annotated[
    Path | None, typer.Option("--reference", metavar="R.npz", help="Store this reference instead of recording one.")
]
_TRAINED = {True: "trained", False: "untrained", None: "unknown"}


def _described(entry: "Entry") -> dict[str, object]:
    fields = entry.fields.model_dump(exclude={"version", "baselines"})
    return {"name": entry.name, **fields, "trained": entry.trained, "file": str(entry.path)}


def _row(entry: "Entry", targets: list[str]) -> tuple[str, ...]:
    fields, weights = entry.fields, _TRAINED[entry.trained]
    if not fields.verified:
        weights += ", not yet verified"
    return entry.name, fields.architecture, fields.flavour or "", weights, fields.licence, ", ".join(targets)


def list_entries(
    context: typer.Context, zoo: Zoo = None, plugin_files: PluginFiles = None, as_json: Json = False
) -> None:
    """List the entries, and check each one's fields.

    Example: porter zoo list
    """
    from porter.catalogue import entry, zoos
    from porter.zoo.jobs import stated_targets

    registry = shared.registry(context, plugin_files, zoo)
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


def fetch(
    context: typer.Context, name: _Name, zoo: Zoo = None, plugin_files: PluginFiles = None, as_json: Json = False
) -> None:
    """Download an entry's weights if need be, check their hash, and print their path.

    Example: porter zoo fetch resnet18-a1
    """
    from porter.catalogue import weights, zoos

    registry = shared.registry(context, plugin_files, zoo)
    entry = zoos.find(registry, name)
    checkpoint = weights.checked(registry, entry)
    path = str(checkpoint.path) if checkpoint.files else None
    line = path or f"{entry.name} is an untrained sample, made from a seed. Use it as zoo:{entry.name}"
    terminal.finish({"name": entry.name, "path": path, "sha256": entry.fields.sha256}, as_json, [line])


def add(
    context: typer.Context,
    name: _Name,
    arch: Arch,
    source: Annotated[str, typer.Argument(help="A path, hf://OWNER/REPO, an https URL, or sample:SEED.")],
    reference: _Given = None,
    from_: From = None,
    to: Annotated[
        list[str] | None, typer.Option(metavar="F", help="A target; repeatable. [default: the other framework]")
    ] = None,
    option: OptionList = None,
    licence: Annotated[str | None, typer.Option("--licence", "--license", help="[default: unknown]")] = None,
    trained: Annotated[bool | None, typer.Option("--trained/--untrained", help="[default: unknown]")] = None,
    sha256: Annotated[str | None, typer.Option(metavar="HASH", help="The hash that the source must have.")] = None,
    zoo: Zoo = None,
    force: Force = False,
    plugin_files: PluginFiles = None,
    as_json: Json = False,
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
        "targets": ",".join(to or []) or None,
        "options": shared.pairs(option),
    }
    stored = curating.add(shared.registry(context, plugin_files, zoo), name, fields, reference, force)
    _finish("Added", stored, as_json)


def update(
    context: typer.Context,
    name: _Name,
    reference: _Given = None,
    new_weights: Annotated[bool, typer.Option("--new-weights", help="Accept a source whose hash changed.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Also replace a reference from elsewhere.")] = False,
    zoo: Zoo = None,
    plugin_files: PluginFiles = None,
    as_json: Json = False,
) -> None:
    """Record an entry's reference again, with the libraries that are installed now.

    Example: porter zoo update faces --zoo team-zoo
    """
    from porter.zoo import curating

    stored = curating.update(shared.registry(context, plugin_files, zoo), name, reference, new_weights, force)
    _finish("Updated", stored, as_json)


def _finish(verb: str, stored: "Stored", as_json: bool) -> NoReturn:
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
