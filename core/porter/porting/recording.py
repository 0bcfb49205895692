"""`porter record`: run a source once, and keep what it computed."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from porter.catalogue import files
from porter.catalogue.registry import Registry
from porter.declare.inputs import pixels as images
from porter.formats.checkpoint import Array, Checkpoint, Tensor
from porter.parity import reference as references
from porter.parity import sampled
from porter.porting.batches import Batch, batches, of_case, of_images
from porter.porting.sides import Side, Values, needs
from porter.porting.source import Source
from porter.support import progress, requirements
from porter.support.errors import PorterError
from porter.support.staging import staged

#: A reference holds one batch, and every probe of it.
MAX_SAMPLES = 16


def one_batch(source: Source, inputs: files.PathLike | None) -> tuple[Batch, list[str]]:
    """The first case, or as many of the user's samples as share the first one's size."""
    every = batches(source.model, inputs)
    first, notes = next(every), []
    values = [first.values]
    for batch in every if inputs else ():
        if batch.values.shape[1:] != first.values.shape[1:] or sum(map(len, values)) >= MAX_SAMPLES:
            notes.append(f"A reference holds one batch, so only the first {sum(map(len, values))} inputs were used.")
            break
        values.append(batch.values)
    return Batch(first.case, np.concatenate(values)), notes


def observe(source: Source, *every: Batch) -> Iterator[Values]:
    requirements.require(needs(source.model.flavour), f"running {source.label}")
    with Side(source.model) as side:
        progress.say(f"Starting {source.model.flavour.name}")
        side.fill(source)
        source.notes += side.check_config(source)
        for batch in every:
            values = side.start(batch, side.taps)()
            if broken := [probe for probe, one in values.items() if not np.isfinite(one).all()]:
                raise PorterError(
                    f"{source.label} gives NaN or infinity at {broken[0]}, so it is no reference. Check its weights."
                )
            yield values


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
    batch, notes = one_batch(source, inputs)
    spared = [*source.checkpoint.files, *([Path(inputs)] if inputs else [])]
    with staged(out, sources=spared, may_replace=lambda path: force or _recorded_from(registry, path, source)) as stage:
        stage.check(out.name)
        (values,) = observe(source, batch)
        arrays = references.recorded(source.model, batch.values, values)
        write(registry, stage.folder / out.name, arrays, {**provenance(source), "content": _content(arrays)})
        stage.commit()
    return {
        "output": str(out),
        "keys": list(arrays),
        "assumptions": source.assumptions(),
        "notes": source.notes + notes,
    }


def record_sampled(registry: Registry, source: Source, path: Path) -> dict[str, str]:
    """The small reference of a zoo entry. Gives the versions that recorded it."""
    model, tile = source.model, images.synthetic(sampled.TILE)
    sizes = [(case, case.size_for(model.settings)) for case in model.architecture.cases]
    every = [
        of_images(model, case.name, sampled.tiled(tile, size)) if size else of_case(model, case, seed)
        for seed, (case, size) in enumerate(sizes)
    ]
    whole = {probe.name for probe in model.probes() if probe.output or probe.vector}
    arrays, cases = {"tile": tile}, []
    for number, values in enumerate(observe(source, *every)):
        case, size = sizes[number]
        arrays[f"values{number}"], index = sampled.packed(values, whole)
        arrays |= {} if size else {f"input{number}": every[number].values}
        cases.append({"name": case.name, "size": size, "probes": index})
    note = {**provenance(source), "cases": cases}
    write(registry, path, arrays, note)
    return dict(note["versions"])


def _content(arrays: Any) -> str:
    return hashlib.sha256("".join(key + Tensor.of(arrays[key]).sha256() for key in arrays).encode()).hexdigest()


def _recorded_from(registry: Registry, path: Path, source: Source) -> bool:
    """Whether porter recorded this file from the same source, and it is unchanged."""
    try:
        earlier = files.open_with(registry, path)
        note = references.provenance(earlier.metadata, str(path))
        return note.get("source_sha256") == source.sha256 and note.get("content") == _content(earlier)
    except PorterError:
        return False
