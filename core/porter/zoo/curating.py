"""`porter zoo add` and `update`: the only code that writes an entry or its reference."""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.items import InlineTable

from porter.catalogue import entry as entries
from porter.catalogue import files, weights, zoos
from porter.catalogue.entry import Entry
from porter.catalogue.registry import Registry
from porter.jobs.port import lookup, reference_writer, zoo_source
from porter.jobs.port.source import Source
from porter.proof.reference import provenance
from porter.support import progress, reads
from porter.support.errors import PorterError
from porter.support.staging import Stage, staged
from porter.zoo import jobs
from porter.zoo.jobs import Limits
from porter.zoo.result import Result
from porter.zoo.run import one_by_one


@dataclass(frozen=True)
class AddedEntry:
    entry: Entry
    assumptions: list[str]
    results: list[Result]


def add(registry: Registry, name: str, given: dict[str, Any], reference: Path | None, force: bool) -> AddedEntry:
    """`given` are the entry's fields."""
    if f"{name}.toml" in zoos.NO_ENTRIES:
        raise PorterError(f"{name}.toml is another tool's file, so it is never read as an entry. Choose another name.")
    if not entries.NAME.fullmatch(name):
        raise PorterError(f"{name!r} cannot name an entry. Use letters, digits, '.', '-' and '_'.")
    path = zoos.writable_folder(registry) / f"{name}.toml"
    if not registry.zoo and zoos.files(registry).get(name, path) != path:
        raise PorterError(f"there is an entry {name} already. Choose another name.")
    try:
        is_path = entries.kind_of(given["source"]) == "path"
    except ValueError as error:
        raise PorterError(f"the source {error}.") from None
    fields = {key: value for key, value in given.items() if value not in (None, [], {})}
    if is_path:
        fields["source"] = _as_stored(given["source"], path.parent)
    document = tomlkit.document()
    document.update({"version": entries.VERSION, **fields})
    try:
        return _store(registry, entries.checked(path, fields), document, reference, lambda _: force)
    except PorterError as error:
        # The fields came from the command line, not from that file.
        raise type(error)(str(error).removeprefix(f"{path}: ")) from None


def update(registry: Registry, name: str, reference: Path | None, new_weights: bool, force: bool) -> AddedEntry:
    """A reference from elsewhere may be beyond making again, so only `force` replaces it."""
    entry = zoos.find(registry, name)
    document, own = tomlkit.parse(entries.text_of(entry.path)), [entry.path]
    if entry.fields.reference and (earlier := entry.located(entry.fields.reference.file)).is_file():
        if _is_sampled(registry, earlier):
            own.append(earlier)
        elif not force:
            reference = reference or earlier
    if new_weights:
        entry = entry.changed(sha256=None)
    document.pop("verified", None)
    return _store(registry, entry, document, reference, lambda path: force or path in own)


def _is_sampled(registry: Registry, path: Path) -> bool:
    try:
        with reads.apart():
            return "cases" in provenance(files.open_with(registry, path).metadata, str(path))
    except PorterError as error:
        raise PorterError(f"{error} To record it again, remove it.") from None


def _as_stored(source: str, folder: Path) -> str:
    """Relative where the two will move together: inside the zoo, or inside its git repository."""
    path, folder = (Path(os.path.abspath(Path(name).expanduser())) for name in (source, folder))  # noqa: PTH100 - links stay
    root = next((above for above in (folder, *folder.parents) if (above / ".git").exists()), folder)
    return (Path(os.path.relpath(path, folder)) if path.is_relative_to(root) else path).as_posix()


@reads.command()
def _store(
    registry: Registry,
    entry: Entry,
    document: tomlkit.TOMLDocument,
    given: Path | None,
    may_replace: Callable[[Path], bool],
) -> AddedEntry:
    with staged(entry.path, may_replace=may_replace) as stage:
        stage.check(entry.path.name)
        source = _open(registry, entry)
        entry = entry.changed(flavour=source.model.flavour.name)
        targets = jobs.targets_of(registry, entry)
        name, reference, versions = _reference(registry, entry, source, given, stage)
        same_weights = str(document.get("sha256", "")).lower().endswith(source.sha256)
        earlier = {target: kept.model_dump() for target, kept in entry.fields.baselines.items() if same_weights}
        _describe(document, source, entry, targets)
        document["reference"] = {"file": name, "versions": _inline(versions)}
        final = entries.checked(entry.path, {**document.unwrap(), "baselines": earlier})
        results = _try(registry, final, targets, reference)
        passed = {result.target: result.baseline().model_dump() for result in results if result.status == "passed"}
        _keep_baselines(document, earlier | passed, targets)
        (stage.folder / entry.path.name).write_text(tomlkit.dumps(document), encoding="utf-8")
        stage.commit()
    return AddedEntry(final, source.assumptions(), results)


def _keep_baselines(document: tomlkit.TOMLDocument, baselines: dict[str, dict[str, Any]], targets: list[str]) -> None:
    document.pop("baselines", None)
    kept = {target: baselines[target] for target in targets if target in baselines}
    for baseline in kept.values():
        baseline["versions"] = _inline(baseline["versions"])
    if kept:
        document["baselines"] = kept


def _open(registry: Registry, entry: Entry) -> Source:
    zoo_source.flavour_of(registry, entry)
    progress.say(f"Reading {entry.fields.source}")
    checkpoint = (weights.checked if entry.fields.sha256 else weights.unchecked)(registry, entry)
    return zoo_source.of_checkpoint(registry, entry, checkpoint)


def _reference(
    registry: Registry, entry: Entry, source: Source, given: Path | None, stage: Stage
) -> tuple[str, Path, dict[str, str]]:
    """Its name in the entry, where it is for now, and the versions that recorded it, as far as they are known."""
    stated, name = entry.fields.reference, f"{entry.name}.npz"
    versions = dict(lookup.reference(registry, given, [source.model]).provenance.get("versions", {})) if given else {}
    if given and stated and given.resolve() == entry.located(stated.file).resolve():
        return stated.file, given, versions or stated.versions
    if entry.located(name).resolve() in [file.resolve() for file in source.checkpoint.files]:
        name = f"{entry.name}.reference.npz"
    if given and given.resolve() == entry.located(name).resolve():
        return name, given, versions
    stage.check(name)
    if given:
        shutil.copyfile(given, stage.folder / name)
    else:
        source.require_stated()
        versions = reference_writer.record_sampled(registry, source, stage.folder / name)
    return name, stage.folder / name, versions


def _describe(document: tomlkit.TOMLDocument, source: Source, entry: Entry, targets: list[str]) -> None:
    untrained = source.untrained or (source.record and source.record.document["source"].get("untrained"))
    document["architecture"] = source.model.architecture.name
    document["flavor" if "flavor" in document else "flavour"] = source.model.flavour.name
    document["sha256"] = source.sha256
    document["license" if "license" in document else "licence"] = entry.fields.licence
    if untrained:
        document["trained"] = False
    document["targets"] = targets


def _inline(values: dict[str, str]) -> InlineTable:
    table = tomlkit.inline_table()
    table.update(values)
    return table


def _try(registry: Registry, entry: Entry, targets: list[str], reference: Path) -> list[Result]:
    staged_reference = entries.ReferenceFields(file=str(reference.absolute()))
    entry = entry.changed(reference=staged_reference)
    results = []
    for target in targets:
        progress.say(f"Checking {entry.name} -> {target}")
        results += [result for _, result in one_by_one([jobs.job_for(registry, entry, target, Limits())])]
    return results
