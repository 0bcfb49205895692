"""Read and lay out a reference: a file with inputs, and the activations that a source computed from them."""

import json
from collections.abc import Container, Mapping, Sequence
from typing import Any

from porter.declare.inputs.batch import Batch
from porter.declare.inputs.kind import ONLY_INPUT
from porter.declare.listing import Listing
from porter.declare.model import Model
from porter.formats.checkpoint import Checkpoint
from porter.proof import observation
from porter.proof.declared import FlavourOracle, Observations
from porter.proof.observation import Observation, viewed
from porter.proof.recording import Recording
from porter.support.arrays import Array, Inputs, only
from porter.support.errors import PorterError, some

VERSION = 1
NOTE = "__porter__"


def provenance(metadata: Mapping[str, Any], label: str) -> dict[str, Any]:
    try:
        note: dict[str, Any] = json.loads(metadata.get(NOTE, "{}"))
        newer = note.get("version", VERSION) > VERSION
    except (ValueError, TypeError, AttributeError):
        raise PorterError(
            f"{label} has a {NOTE} key that is not porter's. Record it again, or remove the key."
        ) from None
    if newer:
        raise PorterError(f"{label} is a reference of version {note['version']}. Upgrade porter to read it.")
    return note


class Reference(Recording[Observations], FlavourOracle):
    """A recording of one flavour's model, read from a file."""

    def __init__(
        self,
        answers: Sequence[tuple[Batch, Observations]],
        model: Model,
        provenance: dict[str, Any],
        label: str,
        notes: Sequence[str],
    ) -> None:
        super().__init__(answers, f"the activations recorded in {label}", notes)
        self.model = model
        self.provenance = provenance

    @property
    def probes(self) -> set[str]:
        return {seen.probe for _, observations in self.answers for seen in observations}


def read(arrays: Checkpoint, label: str, models: Sequence[Model]) -> Reference:
    """`models` are the flavours that it may have been recorded from, the likeliest first."""
    origin = provenance(arrays.metadata, label)
    architecture = models[0].architecture.name
    if origin.get("architecture", architecture) != architecture:
        raise PorterError(f"{label} was recorded from {origin['architecture']}, not {architecture}.")
    if "cases" not in origin:
        return _read_plain(arrays, origin, models, label)
    try:
        return _read_sampled(arrays, origin, models, label)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise PorterError(f"{label} is a damaged reference ({error!r}). Restore it, or record it again.") from None


def _read_sampled(arrays: Checkpoint, origin: dict[str, Any], models: Sequence[Model], label: str) -> Reference:
    """Read a zoo entry's reference, which has every case, with whole outputs and a sample of each inner probe."""
    model = max(models, key=lambda model: model.flavour.name == origin["flavour"])
    as_fed = model.changed(preprocess=origin["settings"]["preprocess"])
    places = {probe: tap.at for probe, tap in model.taps().items()}
    answers = []
    for number, case in enumerate(origin["cases"]):
        batch = as_fed.input_kind.unpack(as_fed, str(case["name"]), number, case["size"], arrays)
        observations = [
            Observation(probe, places.get(probe, probe), values, drawn_from=shape)
            for probe, (values, shape) in observation.unpacked(arrays[f"values{number}"], case["probes"]).items()
        ]
        answers.append((batch, observations))
    notes = [f"{label} holds whole outputs, but only {observation.SAMPLE_SIZE} values of each inner layer."]
    samples = [seen.values for _, observations in answers for seen in observations if seen.drawn_from]
    if any(values is not None and values.size > observation.SAMPLE_SIZE for values in samples):
        notes.append(f"Of its largest outputs, it holds {observation.OUTPUT_SAMPLE_SIZE:,} values each.")
    return Reference(answers, model, origin, label, notes)


def _read_plain(arrays: Checkpoint, origin: dict[str, Any], models: Sequence[Model], label: str) -> Reference:
    """Read one batch under the names of the flavour that fits it best."""
    possible = [model for model in models if all(key in arrays for key in input_keys(model, arrays))]
    if not possible:
        missing = next(key for key in input_keys(models[0]) if key not in arrays)
        raise PorterError(
            f"{label} is no reference: it has no `{missing}`, only {some(list(arrays))}. Make one with `porter record`."
        )
    shapes = {key: tensor.shape for key, tensor in arrays.tensors.items()}

    def likelihood(named: _NamedArrays) -> tuple[bool, bool, int]:
        model = named.model
        fits = all(model.input_kind.fits(model, shapes[key]) for key in named.input_keys)
        return model.flavour.name == origin.get("flavour"), fits, len(named)

    best = max((_NamedArrays(arrays, shapes, _as_recorded(model, origin), label) for model in possible), key=likelihood)
    batch = Batch("reference", best.inputs())
    best.require_outputs()
    notes = (
        [f"Unused in {label}, as they name no layer that is compared: {some(best.unused, 2)}."] if best.unused else []
    )
    return Reference([(batch, best.observations())], best.model, origin, label, notes)


def _as_recorded(model: Model, origin: Mapping[str, Any]) -> Model:
    """Give the model the traits that say how the recorded one took its input."""
    settings = origin.get("settings", {})
    local = [trait.name for trait in model.architecture.traits if not trait.carried]
    return model.changed(**{name: settings[name] for name in local if name in settings})


class _NamedArrays:
    """The arrays of an `.npz`, read under one flavour's names."""

    def __init__(
        self, arrays: Mapping[str, Array], shapes: Mapping[str, tuple[int, ...]], model: Model, label: str
    ) -> None:
        self._arrays = arrays
        self.model = model
        self.label = label
        self.input_keys = input_keys(model, arrays)
        renamed = model.flavour.standardise(Listing(shapes)) if model.flavour.standardise else {}
        own = {renamed.get(key, key): key for key in arrays}
        self._keys = {
            own[key]: (probe, view)
            for probe, tap in model.taps().items()
            for key, view in tap.keys.items()
            if key in own
        }
        self.unused = [key for key in arrays if key not in self._keys and key not in (*self.input_keys, NOTE)]

    def __len__(self) -> int:
        return len(self._keys)

    def require_outputs(self) -> None:
        taps = self.model.taps()
        held = {probe for probe, _ in self._keys.values()}
        lacking = [
            next(iter(taps[probe.name].keys))
            for probe in self.model.probes()
            if probe.output and not held & {probe.name, probe.stand_in}
        ]
        if lacking:
            raise PorterError(
                f"{self.label} lacks the output {some(lacking)} of {self.model}, so it cannot prove a port. "
                f"It has {some(list(self._arrays))}. Record every output, as `porter record` does."
            )

    def inputs(self) -> Inputs:
        """The recorded inputs, in the canonical layout."""
        fed = {key: self._arrays[key] for key in self.input_keys}
        given = fed if len(fed) > 1 else fed[self.input_keys[0]]
        return self.model.input_kind.from_fed(self.model, given, f"the input in {self.label}")

    def observations(self) -> list[Observation]:
        probes = {probe.name: probe for probe in self.model.probes()}
        return [
            Observation(probe, key, self.model.in_canonical_layout(self._arrays[key], probes[probe]), view)
            for key, (probe, view) in self._keys.items()
        ]


def input_keys(model: Model, held: Container[str] = ()) -> tuple[str, ...]:
    """A reference for several inputs holds each under its own name."""
    other = model.input_kind.only_name()
    return model.input_kind.own_names(model) or (other if other in held else ONLY_INPUT,)


def recorded(model: Model, inputs: Inputs, values: Mapping[str, Array]) -> dict[str, Array]:
    """A reference's arrays, under the flavour's own names and layouts."""
    fed = model.input_kind.to_fed(model, inputs)
    arrays = dict(fed) if isinstance(fed, Mapping) else {ONLY_INPUT: only(fed)}
    for probe, tap in model.taps().items():
        for key, view in tap.keys.items():
            if probe in values:
                arrays[key] = model.in_own_layout(viewed(values[probe], view))
            if not view:
                break  # the other names add nothing to this one
    return arrays
