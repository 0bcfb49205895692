"""Open what the user names as a source: a checkpoint, a zoo entry, a reference, or nothing for the sample."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from porter.catalogue import files
from porter.catalogue.registry import Registry
from porter.declare.architecture import Architecture, sample_flavour
from porter.declare.model import Model
from porter.declare.spellings import spelled
from porter.formats.checkpoint import Checkpoint
from porter.jobs.port import recognition
from porter.jobs.port.options import Options, parse
from porter.jobs.port.source import Source
from porter.support.errors import PorterError

if TYPE_CHECKING:
    from porter.proof.reference import Reference


def is_entry(path: files.PathLike) -> bool:
    return os.fspath(path).startswith(files.ZOO)


def companions(architecture: Architecture) -> list[str]:
    """Globs of the files that its flavours read beside the weights, or carry along."""
    names = [name for flavour in architecture.flavours for others in flavour.carries.values() for name in others]
    return [*names, "*_config.json", "*params.json"] if names else []


def find(
    registry: Registry,
    architecture: Architecture,
    path: files.PathLike | None,
    flavour: str | None,
    given: Mapping[str, object] | None,
    opened: Checkpoint | None = None,
    *,
    for_graph: bool = False,
) -> tuple[Source, Options]:
    """The options are those `given`, over any that a zoo entry has. `opened` saves opening the path again."""
    options = replace(parse(architecture, given), for_graph=for_graph)
    if max(std := options.preprocess.get("std", [1])) < 1:
        scaled = spelled([255 * number for number in std])
        raise PorterError(f"mean and std are for pixels of 0..255, not 0..1. Multiply both by 255: std={scaled}")
    if path is None:
        return recognition.sample(architecture, sample_flavour(architecture, flavour), options), options
    if is_entry(path):
        from porter.jobs.port import zoo_source

        return zoo_source.named(registry, architecture, os.fspath(path), flavour, given)
    checkpoint = files.open_with(registry, path, companions(architecture)) if opened is None else opened
    return recognition.recognised(architecture, checkpoint, os.fspath(path), flavour, options), options


def reference(registry: Registry, path: files.PathLike, models: Sequence[Model]) -> "Reference":
    """`models` are the flavours that it may have been recorded from, the likeliest first."""
    from porter.proof import reference as references

    return references.read(files.open_with(registry, path), os.fspath(path), models)
