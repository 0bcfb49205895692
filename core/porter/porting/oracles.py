"""What a port is judged against, and the references that can play that part."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from porter.catalogue import files
from porter.catalogue.registry import Registry
from porter.declare.model import Model
from porter.formats.checkpoint import Checkpoint
from porter.parity import reference as references
from porter.parity import sampled
from porter.parity.reference import Observation, Reference
from porter.porting.batches import Batch, of_images
from porter.support.errors import PorterError, some


class Oracle(Protocol):
    model: Model
    batches: Iterator[Batch]
    notes: list[str]

    @property
    def probes(self) -> set[str]:
        """Those that it can observe."""

    def start(self, batch: Batch) -> Callable[[], list[Observation]]:
        """Begin a run. Call the result to wait for it."""


def recorded(registry: Registry, path: files.PathLike, models: Sequence[Model]) -> "Recorded | Sampled":
    """`models` are the flavours that it may have been recorded from, the likeliest first."""
    label, arrays = os.fspath(path), files.open_with(registry, path)
    provenance, architecture = references.provenance(arrays.metadata, label), models[0].architecture.name
    if provenance.get("architecture", architecture) != architecture:
        raise PorterError(f"{label} was recorded from {provenance['architecture']}, not {architecture}.")
    if "cases" in provenance:
        try:
            return Sampled(arrays, provenance, models, label)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise PorterError(f"{label} is a damaged reference ({error!r}). Restore it, or record it again.") from None
    if "input" not in arrays:
        raise PorterError(
            f"{label} is no reference: it has no `input`, only {some(list(arrays))}. Make one with `porter record`."
        )
    return Recorded(arrays, provenance, models, label)


class Sampled:
    """A zoo entry's reference: every case, with whole outputs and a sample of each inner probe."""

    def __init__(self, arrays: Checkpoint, provenance: dict[str, Any], models: Sequence[Model], label: str) -> None:
        self.provenance = provenance
        self.model = max(models, key=lambda one: one.flavour.name == provenance["flavour"])
        as_fed = self.model.changed(preprocess=provenance["settings"]["preprocess"])
        taps, made = self.model.taps(), []
        self._observations: dict[str, list[Observation]] = {}
        for number, case in enumerate(provenance["cases"]):
            name, size = str(case["name"]), case["size"]
            if size:
                made.append(of_images(as_fed, name, sampled.tiled(arrays["tile"], size)))
            else:
                made.append(Batch(name, arrays[f"input{number}"]))
            self._observations[name] = [
                Observation(probe, taps[probe].at if probe in taps else probe, values, drawn_from=shape)
                for probe, (values, shape) in sampled.unpacked(arrays[f"values{number}"], case["probes"]).items()
            ]
        self.batches = iter(made)
        self.probes = {one.probe for case in self._observations.values() for one in case}
        self.notes = [f"{label} holds whole outputs, but only {sampled.SAMPLE_SIZE} values of each inner probe."]

    def start(self, batch: Batch) -> Callable[[], list[Observation]]:
        return lambda: self._observations[batch.case]


class Recorded:
    """A plain reference, under the source flavour's own names."""

    def __init__(self, arrays: Checkpoint, provenance: dict[str, Any], models: Sequence[Model], label: str) -> None:
        self.provenance = provenance
        shapes = {key: tensor.shape for key, tensor in arrays.tensors.items()}
        self._reference = max(
            (Reference(arrays, shapes, self._as_recorded(model), label) for model in models),
            key=lambda one: (
                one.model.flavour.name == self.provenance.get("flavour"),
                references.fits(one.model, arrays.tensors["input"].shape),
                len(one),
            ),
        )
        self.model = self._reference.model
        self.batches = iter([Batch("reference", self._reference.input())])
        self._reference.require_outputs()
        self._observations = self._reference.observations()
        self.probes = {observation.probe for observation in self._observations}
        unused = self._reference.unused
        self.notes = [f"Unused in {label}, as they are no probe: {some(unused, 2)}."] if unused else []

    def _as_recorded(self, model: Model) -> Model:
        """With the traits that say how the recorded model took its input."""
        settings = self.provenance.get("settings", {})
        local = [trait.name for trait in model.architecture.traits if not trait.carried]
        return model.changed(**{name: settings[name] for name in local if name in settings})

    def start(self, batch: Batch) -> Callable[[], list[Observation]]:
        return lambda: self._observations
