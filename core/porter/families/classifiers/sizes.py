"""A family's units in each of its sizes, and which size a checkpoint is."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property

from porter.declare.layers import Layer, Settings
from porter.families.classifiers.units import Unit, kind_of, layer_of, name_of

#: The name of the width multiplier, which may have any value.
ALPHA = "alpha"
_WIDEST, _HALVINGS = 8.0, 20


class Sizes:
    def __init__(self, units: Callable[[Settings], Iterable[Unit]], sizes: Sequence[Settings]) -> None:
        self._make = units
        self.sizes = sizes
        self._units: dict[tuple[object, ...], dict[str, Unit]] = {}
        self._layers: dict[tuple[object, ...], list[Layer]] = {}

    def _key(self, settings: Settings) -> tuple[object, ...]:
        return tuple(settings[name] for name in self.sizes[0])

    def units(self, settings: Settings) -> dict[str, Unit]:
        """Return the units of this size by their canonical names."""
        key = self._key(settings)
        if key not in self._units:
            self._units[key] = {name_of(unit): unit for unit in self._make(settings)}
        return self._units[key]

    @cached_property
    def one_of_each_kind(self) -> list[Unit]:
        """Pick a unit of each kind. The first size and the last must between them have every kind."""
        units = [unit for size in (self.sizes[0], self.sizes[-1]) for unit in self.units(size).values()]
        return list({kind_of(unit): unit for unit in units}.values())

    def layers(self, settings: Settings) -> list[Layer]:
        key = self._key(settings)
        if key not in self._layers:
            self._layers[key] = list(map(layer_of, self.units(settings).values()))
        return self._layers[key]

    def _element_counts(self, size: Settings, counts: Mapping[str, int]) -> dict[str, int]:
        """Count the elements that this size gives each weight that the checkpoint has."""
        found = {}
        for unit in self._make(size):
            name = f"{name_of(unit)}.weight"
            if name in counts and not unit.top and unit.form != "separable":
                found[name] = math.prod(map(int, unit.shape))
        return found

    def measure(self, named: Settings, counts: Mapping[str, int]) -> Settings:
        """Implement `Architecture.measure`: choose the size that best fits the weights' element counts."""

        def misfits(size: Settings) -> int:
            return sum(count != counts[name] for name, count in self._element_counts(size, counts).items())

        own = {name: named[name] for name in self.sizes[0]}
        if not misfits(own):
            return own
        others = [size for size in self.sizes if self.units(size).keys() == self.units(own).keys()]
        if ALPHA in own:
            others = [{**own, ALPHA: alpha} for alpha in self._alphas(own, counts)]
        return min([own, *others], key=misfits)

    def _alphas(self, own: Settings, counts: Mapping[str, int]) -> list[float]:
        """List width multipliers near the smallest that gives the checkpoint's element count, roundest first."""
        wanted = sum(counts[name] for name in self._element_counts(own, counts))
        low, high = 0.0, _WIDEST
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            if sum(self._element_counts({**own, ALPHA: middle}, counts).values()) < wanted:
                low = middle
            else:
                high = middle
        return [math.ceil(low * steps) / steps for steps in (4, 20, 100, 1000, 10000)] + [high]
