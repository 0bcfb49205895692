"""References: an input and the activations that the source computed from it."""

import json
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from porter.declare.inputs.kind import ONLY_INPUT
from porter.declare.listing import Listing
from porter.declare.model import Model
from porter.declare.probes import View
from porter.proof.sampled import in_rows, sample
from porter.support.arrays import Array, Inputs, only
from porter.support.errors import PorterError, some
from porter.verdict.measure import log_probabilities, log_softmax

VERSION = 1
NOTE = "__porter__"


@dataclass(frozen=True)
class Observation:
    """What the source gave at one probe, in the canonical layout."""

    probe: str
    #: The source's own name for it.
    name: str
    values: Array | None
    view: View = ""
    #: If `values` are a sample: the shape that it was drawn from.
    drawn_from: tuple[int, ...] | None = None

    def beside(self, actual: Array | None) -> tuple[Array | None, Array | None]:
        """Both sides, on the scale on which they are compared."""
        expected = self.values
        if self.drawn_from and expected is not None and actual is not None:
            if actual.shape != self.drawn_from:
                return np.broadcast_to(np.float32(0), self.drawn_from), actual
            # A NaN counts wherever it is.
            drawn = sample(actual, len(expected)) * (1 if np.isfinite(actual).all() else np.nan)
            return in_rows(expected), in_rows(drawn)
        if expected is None or actual is None or not self.view:
            return expected, actual
        if self.view == "relu":
            return expected, np.maximum(actual, 0)
        if actual.ndim < 2 or not actual.size:
            return expected, actual
        if self.view == "log_softmax":
            return expected, _log_softmax(actual)
        return log_probabilities(expected), log_softmax(actual)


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


class Reference:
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
        """In the canonical layout."""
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
                arrays[key] = model.in_own_layout(_viewed(values[probe], view))
            if not view:
                break  # the other names add nothing to this one
    return arrays


def _log_softmax(logits: Array) -> Array:
    """Over the last axis, and with no floor, as the libraries compute it."""
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)), np.float32)


def _viewed(values: Array, view: View) -> Array:
    if view == "log_softmax":
        return _log_softmax(values)
    if view == "softmax":
        return np.asarray(np.exp(log_softmax(values)), np.float32)
    return np.asarray(np.maximum(values, 0)) if view == "relu" else values
