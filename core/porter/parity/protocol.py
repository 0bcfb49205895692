"""What porter asks of a running model, in its own process or behind a proxy."""

from collections.abc import Sequence
from typing import Protocol

from porter.mapping.architecture import Tap
from porter.parity.measure import Array


class Runner(Protocol):
    def tap(self, batch: Array, taps: Sequence[Tap]) -> dict[str, Array]:
        """Run the model. Gives copies of the values by probe, leaving out those that it did not compute."""

    def unexercised(self) -> list[str]:
        """The weights that reached no tap in the first run."""

    def weights(self) -> dict[str, Array]:
        """Copies of the weights, under the flavour's names."""
