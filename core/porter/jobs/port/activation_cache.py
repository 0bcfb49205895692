"""The cache of what a source computed, so that a second proof need not start its framework."""

import contextlib
import json
import math
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from porter.declare.inputs.batch import Batch
from porter.formats import hashes
from porter.formats.checkpoint import Checkpoint, Tensor
from porter.formats.faults import reading
from porter.formats.on_demand import NPZ
from porter.frameworks.compose import compose
from porter.frameworks.framework import needs
from porter.jobs.port import file_model
from porter.jobs.port.source import Source
from porter.proof.comparison import Look
from porter.proof.hosted import Values
from porter.proof.reference import NOTE
from porter.running.imported import ImportedCode
from porter.support import claims, folders, hashing, requirements, swapping
from porter.support.arrays import listed
from porter.support.errors import PorterError

_DEFAULT_GIB = 2


@dataclass(frozen=True)
class Computed:
    values: Values
    #: What the check of the source's own config and model had to say.
    check: file_model.ModelCheck
    #: The shapes that the source's model declares for its inputs.
    input_shapes: list[tuple[int | None, ...]]


def size_limit() -> int:
    text = os.environ.get("PORTER_CACHE_GIB", "").strip() or str(_DEFAULT_GIB)
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return int(float(text) * 2**30)
    raise PorterError(f"PORTER_CACHE_GIB is {text!r}. Set it to a number of GiB, or to 0 for no cache.")


class Cache:
    """One file a batch. Whatever is wrong with a file, or with the folder, only costs a run of the source."""

    def __init__(self, source: Source) -> None:
        model, checkpoint = source.model, source.checkpoint
        self._model = model
        self._label = source.label
        self._folder = folders.cache() / "activations"
        self._limit = size_limit()
        weights: list[object] = [source.sha256, source.stored, repr(checkpoint.config), file_model.stamps(source)]
        # They decide between a refusal and a note.
        weights += [source.is_part, source.overruled]
        # The code holds every trait and option.
        code = [compose(model), repr(model.probes()), repr(model.taps()), sys.executable]
        self._key = hashing.of_json([weights, code, requirements.versions(*needs(model.flavour))])

    def _path(self, batch: Batch, look: Look) -> Path:
        fed = listed(self._model.input_kind.to_fed(self._model, batch.inputs))
        tensors = {str(position): Tensor.of(values) for position, values in enumerate(fed)}
        run = [look.name, batch.nudge, batch.order.name]
        return self._folder / f"{hashing.of_json([self._key, hashes.of_tensors(tensors), run])}.npz"

    def get(self, batch: Batch, look: Look) -> Computed | None:
        path, probes = self._path(batch, look), {probe.name: probe for probe in self._model.probes()}
        try:
            with reading(path):
                arrays = NPZ.read(path)
                note = json.loads(arrays.metadata[NOTE])
                if note["notes"] and note["label"] != self._label:
                    return None  # they name the file
                # A version does not change when a library or a plugin is edited in place.
                if not ImportedCode(**note["code"]).is_current():
                    return None
                values = {name: self._model.in_canonical_layout(arrays[name], probes[name]) for name in note["probes"]}
            os.utime(path)
            check = file_model.ModelCheck(note["description"], note["notes"])
            return Computed(values, check, [tuple(shape) for shape in note["input_shapes"]])
        except (PorterError, OSError, LookupError, ValueError):
            return None

    def put(self, batch: Batch, look: Look, computed: Computed, code: ImportedCode) -> None:
        tensors = {name: Tensor.of(self._model.in_own_layout(values)) for name, values in computed.values.items()}
        note = json.dumps(
            {
                "probes": list(tensors),
                **vars(computed.check),
                "input_shapes": computed.input_shapes,
                "label": self._label,
                "code": vars(code),
            }
        )
        size = sum(tensor.nbytes for tensor in tensors.values()) + 4 * len(note)
        if size > self._limit:
            return
        with contextlib.suppress(PorterError, OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            with claims.claimed(self._folder) as scratch:
                assert NPZ.write
                NPZ.write(Checkpoint(tensors, {NOTE: note}), Path(scratch, "partial"))
                Path(scratch, "partial").replace(self._path(batch, look))
            self._evict()

    def _evict(self) -> None:
        """Remove the least recently used files until the rest fit."""
        used = 0
        for status, path in _newest_first(self._folder.glob("*.npz")):
            used += status.st_size
            if used > self._limit:
                path.unlink(missing_ok=True)
        swapping.clear_abandoned(self._folder)


def _newest_first(paths: Iterable[Path]) -> list[tuple[os.stat_result, Path]]:
    found = []
    for path in paths:
        with contextlib.suppress(OSError):  # another porter has just removed it
            found.append((path.stat(), path))
    return sorted(found, key=lambda file: -file[0].st_mtime_ns)
