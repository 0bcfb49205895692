"""Open a zoo entry's checkpoint, and verify its hash every time."""

from pathlib import Path

from porter.catalogue import hub
from porter.catalogue.entry import Entry
from porter.catalogue.registry import Registry
from porter.declare.architecture import sample_flavour
from porter.declare.configs.transformers_config import TransformersConfig
from porter.formats import hashes, locate
from porter.formats.checkpoint import Checkpoint, Tensor
from porter.mapping.sample import sample_model, sample_tensors
from porter.support import hashing
from porter.support.errors import PorterError, WeightsChanged


def checked(registry: Registry, entry: Entry) -> Checkpoint:
    if not entry.fields.sha256:
        raise entry.mistake("sha256", f"there is none yet. Store it with: porter zoo update {entry.name}")
    checkpoint = unchecked(registry, entry)
    if (found := hashes.of_checkpoint(checkpoint)) != entry.fields.sha256:
        raise _changed(entry, f"{entry.fields.source} has the hash {found}, not {entry.fields.sha256}.")
    return checkpoint


def _changed(entry: Entry, how: str) -> WeightsChanged:
    advice = f"If that is meant, run: porter zoo update {entry.name} --new-weights"
    return WeightsChanged(f"{entry.path}: sha256: the weights changed. {how} {advice}")


def unchecked(registry: Registry, entry: Entry) -> Checkpoint:
    source, sha256 = entry.fields.source, entry.fields.sha256

    def read(path: Path) -> Checkpoint:
        return locate.read(path, list(registry.formats.values()))

    if entry.kind == "sample":
        return _sample(registry, entry)
    if entry.kind == "hub":
        # A port may hold the tokenizer, or carry it along.
        return read(hub.fetch(source, list(TransformersConfig.TEXT_FILES)))
    if entry.kind == "url":
        from porter.catalogue import download

        try:
            return read(download.fetch(source, sha256, read))
        except WeightsChanged as error:
            raise _changed(entry, str(error)) from None
    path = entry.located(source)
    try:
        return read(path)
    except PorterError as error:
        if sha256 and path.is_file() and _is_single_file(path) and hashing.of_file(path) != sha256:
            raise _changed(entry, f"They no longer open: {error}") from None
        raise entry.mistake("source", error) from None


def _is_single_file(path: Path) -> bool:
    """Check that the file is a whole checkpoint, so that its hash is the checkpoint's. An index or a shard is not."""
    return path.suffix not in (".index", ".json", ".onnx", ".meta") and "-of-" not in path.name


def _sample(registry: Registry, entry: Entry) -> Checkpoint:
    architecture = registry.architecture(entry.fields.architecture)
    model = sample_model(architecture, sample_flavour(architecture, entry.fields.flavour))
    tensors = sample_tensors(model, int(entry.fields.source.partition(":")[2]))
    return Checkpoint({name: Tensor.of(values) for name, values in tensors.items()}, format="sample")
