"""`porter record`: run a source once, and keep what it computed."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from porter.catalogue import files
from porter.catalogue.registry import Registry
from porter.declare.inputs import reading
from porter.declare.inputs.batch import Batch
from porter.formats.checkpoint import Array, Checkpoint, Tensor
from porter.frameworks.framework import needs
from porter.jobs.delivery import Output, delivery, hand_over
from porter.jobs.port import file_model
from porter.jobs.port.source import Source
from porter.proof import cases, observation
from porter.proof import reference as references
from porter.proof.hosted import Hosted, Values
from porter.support import progress, reads, requirements
from porter.support.arrays import Shape, concatenated, listed, sample_count
from porter.support.errors import PorterError

#: A reference holds one batch, and every probe of it.
MAX_SAMPLES = 16


def one_batch(source: Source, inputs: files.PathLike | None) -> tuple[Batch, list[str]]:
    """The first case, or as many of the user's samples as share the first one's size."""
    batches = cases.for_flavour(source.model, source.with_tokenizer(inputs))
    first = next(batches)
    taken, notes = [first.inputs], []
    for batch in batches if inputs else ():
        count = sum(sample_count(part) or 0 for part in taken)
        if _sample_shapes(batch) != _sample_shapes(first) or count >= MAX_SAMPLES:
            notes.append(f"A reference holds one batch, so only the first {count} inputs were used.")
            break
        taken.append(batch.inputs)
    return Batch(first.case, concatenated(taken)), notes


def _sample_shapes(batch: Batch) -> list[Shape]:
    return [values.shape[1:] for values in listed(batch.inputs)]


def observe(source: Source, *batches: Batch) -> Iterator[Values]:
    requirements.require(needs(source.model.flavour), f"running {source.label}")
    with Hosted(source.model) as hosted:
        progress.say(f"Starting {source.model.flavour.name}")
        source.fill(hosted)
        source.notes += file_model.check(hosted, source).notes
        for batch in batches:
            tapped = hosted.start(batch)()
            if broken := [probe for probe, values in tapped.items() if not np.isfinite(values).all()]:
                raise PorterError(
                    f"{source.label} gives NaN or infinity at {broken[0]}, so it is no reference. Check its weights."
                )
            yield tapped


def provenance(source: Source) -> dict[str, Any]:
    model = source.model
    return {
        "version": references.VERSION,
        "architecture": model.architecture.name,
        "flavour": model.flavour.name,
        "settings": model.settings,
        "assumed": source.assumed,
        "source_sha256": source.sha256,
        "versions": requirements.versions(*needs(model.flavour)),
    }


def write(registry: Registry, path: Path, arrays: dict[str, Array], note: dict[str, Any]) -> None:
    checkpoint = Checkpoint({key: Tensor.of(values) for key, values in arrays.items()})
    checkpoint.metadata[references.NOTE] = json.dumps(note)
    files.write(registry.formats["npz"], checkpoint, path)


def record(registry: Registry, source: Source, out: Path, inputs: files.PathLike | None, force: bool) -> dict[str, Any]:
    if out.suffix != ".npz":
        raise PorterError(f"a reference is an .npz file, but {out} is not named like one. Try -o {out.stem}.npz")
    source.require_stated()
    batch, notes = one_batch(source, inputs)
    output = _ReferenceFile(registry, source, out)
    with delivery(output, will_read=[*source.checkpoint.files, *reading.files_of(inputs)], force=force) as stage:
        (values,) = observe(source, batch)
        arrays = references.recorded(source.model, batch.inputs, values)
        write(registry, stage.folder / out.name, arrays, {**provenance(source), "content": _content(arrays)})
        hand_over(output, stage)
    return {
        "output": str(out),
        "keys": list(arrays),
        "inputs": list(references.input_keys(source.model)),
        "assumptions": source.assumptions(),
        "notes": source.notes + notes,
    }


def record_sampled(registry: Registry, source: Source, path: Path) -> dict[str, str]:
    """Write the small reference of a zoo entry, and give the versions of the libraries that recorded it."""
    model = source.model
    packed = [model.input_kind.pack(model, case, number) for number, case in enumerate(model.architecture.cases)]
    whole = {probe.name for probe in model.probes() if probe.output or probe.vector}
    arrays: dict[str, Array] = {}
    described = []
    for number, values in enumerate(observe(source, *(case.batch for case in packed))):
        case = packed[number]
        arrays |= case.arrays
        arrays[f"values{number}"], index = observation.packed(values, whole)
        described.append({"name": case.batch.case, "size": case.size, "probes": index})
    note = {**provenance(source), "cases": described}
    write(registry, path, arrays, note)
    return dict(note["versions"])


def _content(arrays: Mapping[str, Array]) -> str:
    return hashlib.sha256("".join(key + Tensor.of(arrays[key]).sha256() for key in arrays).encode()).hexdigest()


class _ReferenceFile(Output):
    def __init__(self, registry: Registry, source: Source, path: Path) -> None:
        super().__init__(path)
        self._registry = registry
        self._source = source

    def is_from_earlier_run(self, path: Path) -> bool:
        try:
            with reads.apart():
                earlier = files.open_with(self._registry, path)
            note = references.provenance(earlier.metadata, str(path))
            return note.get("source_sha256") == self._source.sha256 and note.get("content") == _content(earlier)
        except PorterError:
            return False
