"""`porter zoo add` and `update`: the only code that writes an entry or its reference."""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tomlkit

from porter import hashing, progress
from porter.errors import PorterError
from porter.porting import recording, zoo_source
from porter.porting.oracles import recorded
from porter.porting.source import Source
from porter.registry import Registry
from porter.regress import jobs
from porter.regress.jobs import Limits
from porter.regress.result import Result
from porter.regress.run import one_by_one
from porter.staging import staged
from porter.zoo import catalogue, weights
from porter.zoo import entry as entries
from porter.zoo.entry import Entry


@dataclass(frozen=True)
class Stored:
    entry: Entry
    assumptions: list[str]
    results: list[Result]


def add(registry: Registry, name: str, given: dict[str, Any], reference: Path | None, force: bool) -> Stored:
    """`given` are the entry's fields."""
    if not entries.NAME.fullmatch(name):
        raise PorterError(f"{name!r} cannot name an entry. Use letters, digits, '.', '-' and '_'.")
    path = catalogue.writable_folder(registry) / f"{name}.toml"
    if not registry.zoo and catalogue.files(registry).get(name, path) != path:
        raise PorterError(f"there is an entry {name} already. Choose another name.")
    try:
        is_path = entries.kind_of(given["source"]) == "path"
    except ValueError as error:
        raise PorterError(f"the source {error}.") from None
    fields = {key: value for key, value in given.items() if value not in (None, [], {})}
    fields |= {"source": _as_stored(given["source"], path.parent)} if is_path else {}
    document = tomlkit.document()
    document.update({"version": entries.VERSION, **fields})
    try:
        return _store(registry, entries.checked(path, fields), document, reference, lambda _: force)
    except PorterError as error:
        # The fields came from the command line, not from that file.
        raise type(error)(str(error).removeprefix(f"{path}: ")) from None


def update(registry: Registry, name: str, reference: Path | None, new_weights: bool) -> Stored:
    entry = catalogue.find(registry, name)
    document = tomlkit.parse(entries.text_of(entry.path))
    own = [entry.path, *([entry.located(entry.fields.reference.file)] if entry.fields.reference else [])]
    if new_weights:
        entry = replace(entry, fields=entry.fields.model_copy(update={"sha256": None}))
    document.pop("verified", None)
    return _store(registry, entry, document, reference, lambda path: path in own)


def _as_stored(source: str, folder: Path) -> str:
    """Relative where the two will move together: inside the zoo, or inside its git repository."""
    path, folder = (Path(os.path.abspath(Path(one).expanduser())) for one in (source, folder))  # noqa: PTH100 - links must stay
    root = next((one for one in (folder, *folder.parents) if (one / ".git").exists()), folder)
    return (Path(os.path.relpath(path, folder)) if path.is_relative_to(root) else path).as_posix()


def _store(
    registry: Registry, entry: Entry, document: Any, given: Path | None, may_replace: Callable[[Path], bool]
) -> Stored:
    reference_name = f"{entry.name}.npz"
    spared: list[Path] = []
    with staged(entry.path, sources=spared, may_replace=may_replace) as stage:
        stage.check(entry.path.name)
        if not (given and given.resolve() == (stage.destination / reference_name).resolve()):
            stage.check(reference_name)
        source = _open(registry, entry)
        spared += source.checkpoint.files
        entry = replace(entry, fields=entry.fields.model_copy(update={"flavour": source.model.flavour.name}))
        targets = jobs.targets_of(registry, entry)
        versions = _write_reference(registry, source, given, stage.folder / reference_name)
        _describe(document, source, entry, targets)
        document["reference"] = {"file": reference_name, "versions": _inline(versions)}
        document.pop("baselines", None)
        final = entries.checked(entry.path, document.unwrap())
        results = _try(registry, final, targets, stage.folder / reference_name)
        if passed := [one for one in results if one.status == "passed"]:
            document["baselines"] = {one.target: {**one.made, "versions": _inline(one.versions)} for one in passed}
        (stage.folder / entry.path.name).write_text(tomlkit.dumps(document), encoding="utf-8")
        stage.commit()
    return Stored(final, source.assumptions(), results)


def _open(registry: Registry, entry: Entry) -> Source:
    zoo_source.flavour_of(registry, entry)
    progress.say(f"Reading {entry.fields.source}")
    checkpoint = (weights.checked if entry.fields.sha256 else weights.unchecked)(registry, entry)
    return zoo_source.of_checkpoint(registry, entry, checkpoint)


def _write_reference(registry: Registry, source: Source, given: Path | None, path: Path) -> dict[str, str]:
    """Gives the versions that recorded it, as far as they are known."""
    if not given:
        return recording.record_sampled(registry, source, path)
    provenance = recorded(registry, given, [source.model]).provenance
    shutil.copyfile(given, path)
    return dict(provenance.get("versions", {}))


def _describe(document: Any, source: Source, entry: Entry, targets: list[str]) -> None:
    untrained = source.untrained or (source.record and source.record.document["source"].get("untrained"))
    document["architecture"] = source.model.architecture.name
    document["flavor" if "flavor" in document else "flavour"] = source.model.flavour.name
    document["sha256"] = hashing.of_checkpoint(source.checkpoint)
    document["license" if "license" in document else "licence"] = entry.fields.licence
    if untrained:
        document["trained"] = False
    document["targets"] = targets


def _inline(values: dict[str, str]) -> Any:
    table = tomlkit.inline_table()
    table.update(values)
    return table


def _try(registry: Registry, entry: Entry, targets: list[str], reference: Path) -> list[Result]:
    staged_reference = entries.Reference(file=str(reference.absolute()))
    entry = replace(entry, fields=entry.fields.model_copy(update={"reference": staged_reference}))
    results = []
    for target in targets:
        progress.say(f"Checking {entry.name} -> {target}")
        results += [result for _, result in one_by_one([jobs.job_for(registry, entry, target, Limits())])]
    return results
