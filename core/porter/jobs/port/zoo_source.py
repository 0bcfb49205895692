"""A zoo entry as the source of a port."""

from collections.abc import Mapping
from dataclasses import replace

from porter.catalogue import weights, zoos
from porter.catalogue.entry import Entry
from porter.catalogue.registry import Registry
from porter.declare.architecture import Architecture, sample_flavour
from porter.declare.flavour import Flavour
from porter.formats.checkpoint import Checkpoint
from porter.jobs.port import recognition
from porter.jobs.port.options import Options, parse
from porter.jobs.port.source import Source
from porter.support.errors import PorterError


def architecture_of(registry: Registry, entry: Entry) -> Architecture:
    try:
        return registry.architecture(entry.fields.architecture)
    except PorterError as error:
        raise entry.mistake("architecture", error) from None


def flavour_of(registry: Registry, entry: Entry) -> Flavour | None:
    """None if only the tensors can tell."""
    architecture, name = architecture_of(registry, entry), entry.fields.flavour
    try:
        if entry.kind == "sample":
            return sample_flavour(architecture, name)
        return architecture.choose(name)[0] if name else None
    except PorterError as error:
        raise entry.mistake("flavour", error) from None


def options_of(registry: Registry, entry: Entry, given: Mapping[str, object] | None = None) -> Options:
    """What is `given` overrides the entry's own."""
    architecture = architecture_of(registry, entry)
    try:
        parse(architecture, entry.fields.options)
    except PorterError as error:
        raise entry.mistake("options", error) from None
    return parse(architecture, {**entry.fields.options, **(given or {})})


def named(
    registry: Registry, architecture: Architecture, name: str, flavour: str | None, given: Mapping[str, object] | None
) -> tuple[Source, Options]:
    entry = zoos.find(registry, name)
    if (own := architecture_of(registry, entry).name) != architecture.name:
        raise PorterError(f"{name} is an entry of {own}, not of {architecture.name}. See: porter zoo list")
    source = open_entry(registry, entry, given)
    if flavour and source.model.flavour not in architecture.choose(flavour):
        raise PorterError(f"{name} is in the flavour {source.model.flavour.name}, not {flavour}. Leave --from out.")
    return source, options_of(registry, entry, given)


def open_entry(registry: Registry, entry: Entry, given: Mapping[str, object] | None = None) -> Source:
    flavour_of(registry, entry)
    return of_checkpoint(registry, entry, weights.checked(registry, entry), given)


def of_checkpoint(
    registry: Registry, entry: Entry, checkpoint: Checkpoint, given: Mapping[str, object] | None = None
) -> Source:
    architecture, options = architecture_of(registry, entry), options_of(registry, entry, given)
    label = f"zoo:{entry.name}"
    if entry.kind == "sample":
        flavour = sample_flavour(architecture, entry.fields.flavour)
        return replace(recognition.sample(architecture, flavour, options, checkpoint), label=label)
    source = recognition.recognised(architecture, checkpoint, label, entry.fields.flavour, options)
    return replace(source, untrained=entry.trained is False)
