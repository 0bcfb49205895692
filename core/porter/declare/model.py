"""One flavour of an architecture, with every setting decided."""

from dataclasses import dataclass
from typing import Any

from porter.declare.architecture import Architecture
from porter.declare.flavour import Flavour
from porter.declare.layers import Layer, Settings
from porter.declare.probes import Probe, Tap


@dataclass(frozen=True)
class Model:
    architecture: Architecture
    flavour: Flavour
    settings: Settings

    def _has(self, part: str | None) -> bool:
        return part is None or bool(self.settings.get(part))

    def layers(self) -> list[Layer]:
        return [layer for layer in self.architecture.layers(self.settings) if self._has(layer.part)]

    def probes(self) -> list[Probe]:
        return [probe for probe in self.architecture.probes(self.settings) if self._has(probe.part)]

    def taps(self) -> dict[str, Tap]:
        taps = {tap.probe: tap for tap in self.flavour.taps(self.settings)}
        return {probe.name: taps[probe.name] for probe in self.probes() if probe.name in taps}

    def shape(self, sizes: tuple[int | str, ...]) -> tuple[int, ...]:
        return tuple(self.settings[size] if isinstance(size, str) else size for size in sizes)

    def changed(self, **settings: Any) -> "Model":
        return Model(self.architecture, self.flavour, {**self.settings, **settings})

    def __str__(self) -> str:
        size = [f"{key} {self.settings[key]}" for key in self.architecture.sizes[0]]
        return ", ".join([self.architecture.name, *size, self.flavour.name])
