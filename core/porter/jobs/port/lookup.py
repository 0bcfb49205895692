"""What the user names as a source: a checkpoint, a zoo entry, or nothing."""

import os
from collections.abc import Mapping

from porter.catalogue import files
from porter.catalogue.registry import Registry
from porter.declare.architecture import Architecture, sample_flavour
from porter.declare.spellings import spelled
from porter.formats.checkpoint import Checkpoint
from porter.jobs.port import source as sources
from porter.jobs.port.options import Options, parse
from porter.jobs.port.source import Source
from porter.support.errors import PorterError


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
) -> tuple[Source, Options]:
    """The options are those `given`, over any that a zoo entry has. `opened` saves opening the path again."""
    options = parse(architecture, given)
    if max(std := options.preprocess.get("std", [1])) < 1:
        scaled = spelled([255 * number for number in std])
        raise PorterError(f"mean and std are for pixels of 0..255, not 0..1. Multiply both by 255: std={scaled}")
    if path is None:
        return sources.sample(architecture, sample_flavour(architecture, flavour), options), options
    if is_entry(path):
        from porter.jobs.port import zoo_source

        return zoo_source.named(registry, architecture, os.fspath(path), flavour, given)
    checkpoint = files.open_with(registry, path, companions(architecture)) if opened is None else opened
    return sources.recognised(architecture, checkpoint, os.fspath(path), flavour, options), options
