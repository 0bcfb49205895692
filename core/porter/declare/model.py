"""One flavour of an architecture, with every setting decided."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from porter.declare.architecture import Architecture
from porter.declare.conventions import Conventions
from porter.declare.flavour import Flavour, conventions_of
from porter.declare.inputs.images import Images
from porter.declare.inputs.kind import Arrays, InputKind
from porter.declare.layers import Layer, Settings
from porter.declare.probes import Probe, Tap
from porter.support.arrays import Array


@dataclass(frozen=True)
class Model:
    architecture: Architecture
    flavour: Flavour
    settings: Settings

    @property
    def conventions(self) -> Conventions:
        return conventions_of(self.flavour)

    @property
    def input_kind(self) -> InputKind:
        return self.architecture.inputs or (Images() if self.flavour.preprocess else Arrays())

    def _has(self, part: str | None) -> bool:
        return part is None or bool(self.settings.get(part))

    def layers(self) -> list[Layer]:
        return [layer for layer in self.architecture.layers(self.settings) if self._has(layer.part)]

    def probes(self) -> list[Probe]:
        return [probe for probe in self.architecture.probes(self.settings) if self._has(probe.part)]

    def taps(self) -> dict[str, Tap]:
        taps = {tap.probe: tap for tap in self.flavour.taps(self.settings)}
        return {
            probe.name: replace(taps[probe.name], _last=probe.last) for probe in self.probes() if probe.name in taps
        }

    def unpaired_probes(self) -> set[str]:
        """The inner probes that no other flavour taps, so that no port compares them."""
        others = [flavour for flavour in self.architecture.flavours if flavour.name != self.flavour.name]
        if not others:
            return set()
        tapped = {
            tap.probe for flavour in others if flavour.offers(self.settings) for tap in flavour.taps(self.settings)
        }
        return {probe.name for probe in self.probes() if not probe.output and probe.name not in tapped}

    def shape(self, sizes: tuple[int | str, ...]) -> tuple[int, ...]:
        return tuple(self.settings[size] if isinstance(size, str) else size for size in sizes)

    def in_own_layout(self, canonical: Array) -> Array:
        """Canonical inputs and activations have their channels first."""
        if self.conventions.channels_last and canonical.ndim >= 4:
            return np.moveaxis(canonical, 1, -1)
        return canonical

    def in_canonical_layout(self, values: Array, probe: Probe | None = None) -> Array:
        if self.conventions.channels_last and values.ndim >= 4:
            values = np.moveaxis(values, -1, 1)
        if probe and probe.vector and values.shape[2:] == (1, 1):
            return values[:, :, 0, 0]
        if probe and probe.last:
            return values[:, -probe.last :]
        return values

    def canonical_shape(self, shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return (shape[0], shape[-1], *shape[1:-1]) if self.conventions.channels_last and len(shape) >= 4 else shape

    def changed(self, **settings: Any) -> "Model":
        return Model(self.architecture, self.flavour, {**self.settings, **settings})

    def without_omitted_parts(self) -> "Model":
        omitted = self.flavour.omits(self.settings) if self.flavour.omits else ()
        return self.changed(**dict.fromkeys(omitted, False))

    def __str__(self) -> str:
        size = [f"{key} {self.settings[key]}" for key in self.architecture.sizes[0]]
        return ", ".join([self.architecture.name, *size, self.flavour.name])
