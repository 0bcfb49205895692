"""Oracles that answer from a file, and so only for the inputs that it holds."""

from collections.abc import Iterator, Sequence
from typing import Any

from porter.declare.inputs.batch import Batch
from porter.declare.model import Model
from porter.formats.checkpoint import Checkpoint
from porter.proof import reference as references
from porter.proof import sampled
from porter.proof.declared import Observations
from porter.proof.reference import Observation, Reference
from porter.proof.sides import Look
from porter.running.worker import Pending
from porter.support.errors import PorterError, some


def oracle_in(arrays: Checkpoint, label: str, models: Sequence[Model]) -> "Recorded | Sampled":
    """`models` are the flavours that it may have been recorded from, the likeliest first."""
    provenance = references.provenance(arrays.metadata, label)
    architecture = models[0].architecture.name
    if provenance.get("architecture", architecture) != architecture:
        raise PorterError(f"{label} was recorded from {provenance['architecture']}, not {architecture}.")
    if "cases" in provenance:
        try:
            return Sampled(arrays, provenance, models, label)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise PorterError(f"{label} is a damaged reference ({error!r}). Restore it, or record it again.") from None
    possible = [model for model in models if all(key in arrays for key in references.input_keys(model, arrays))]
    if not possible:
        missing = next(key for key in references.input_keys(models[0]) if key not in arrays)
        raise PorterError(
            f"{label} is no reference: it has no `{missing}`, only {some(list(arrays))}. Make one with `porter record`."
        )
    return Recorded(arrays, provenance, possible, label)


class Sampled:
    """A zoo entry's reference: every case, with whole outputs and a sample of each inner probe."""

    is_live = False

    def __init__(self, arrays: Checkpoint, provenance: dict[str, Any], models: Sequence[Model], label: str) -> None:
        self.provenance = provenance
        self.model = max(models, key=lambda model: model.flavour.name == provenance["flavour"])
        as_fed = self.model.changed(preprocess=provenance["settings"]["preprocess"])
        places = {probe: tap.at for probe, tap in self.model.taps().items()}
        batches = []
        self._observations: dict[str, Observations] = {}
        for number, case in enumerate(provenance["cases"]):
            name = str(case["name"])
            batches.append(as_fed.input_kind.unpack(as_fed, name, number, case["size"], arrays))
            self._observations[name] = [
                Observation(probe, places.get(probe, probe), values, drawn_from=shape)
                for probe, (values, shape) in sampled.unpacked(arrays[f"values{number}"], case["probes"]).items()
            ]
        self.batches: Iterator[Batch] = iter(batches)
        self.probes = {observation.probe for case in self._observations.values() for observation in case}
        self.basis = f"the reference {label}"
        self.notes = [f"{label} holds whole outputs, but only {sampled.SAMPLE_SIZE} values of each inner probe."]
        seen = (observation for case in self._observations.values() for observation in case)
        if any(one.drawn_from and one.values is not None and one.values.size > sampled.SAMPLE_SIZE for one in seen):
            self.notes.append(f"Of its largest outputs, it holds {sampled.OUTPUT_SAMPLE_SIZE:,} values each.")

    def start(self, batch: Batch, look: Look) -> Pending[Observations]:
        return lambda: self._observations[batch.case]


class Recorded:
    """A plain reference, under the source flavour's own names."""

    is_live = False

    def __init__(self, arrays: Checkpoint, provenance: dict[str, Any], models: Sequence[Model], label: str) -> None:
        self.provenance = provenance
        shapes = {key: tensor.shape for key, tensor in arrays.tensors.items()}

        def likelihood(reading: Reference) -> tuple[bool, bool, int]:
            model = reading.model
            fits = all(model.input_kind.fits(model, shapes[key]) for key in reading.input_keys)
            return model.flavour.name == provenance.get("flavour"), fits, len(reading)

        reference = max(
            (Reference(arrays, shapes, self._as_recorded(model), label) for model in models), key=likelihood
        )
        self.model = reference.model
        self.batches: Iterator[Batch] = iter([Batch("reference", reference.inputs())])
        reference.require_outputs()
        self._observations = reference.observations()
        self.probes = {observation.probe for observation in self._observations}
        self.basis = f"the reference {label}"
        self.notes = []
        if reference.unused:
            self.notes.append(f"Unused in {label}, as they are no probe: {some(reference.unused, 2)}.")

    def _as_recorded(self, model: Model) -> Model:
        """With the traits that say how the recorded model took its input."""
        settings = self.provenance.get("settings", {})
        local = [trait.name for trait in model.architecture.traits if not trait.carried]
        return model.changed(**{name: settings[name] for name in local if name in settings})

    def start(self, batch: Batch, look: Look) -> Pending[Observations]:
        return lambda: self._observations
