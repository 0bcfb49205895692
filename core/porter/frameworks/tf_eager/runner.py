"""Run and tap a loader's `EagerModel`."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from porter.declare.probes import Tap
from porter.frameworks.tf_eager import CONVENTIONS
from porter.running.calling import NotSupported, into_model
from porter.running.outputs import pick
from porter.running.recorder import Recorder
from porter.running.runner import Runner, Weights
from porter.running.streams import Streams
from porter.running.trace import Trace
from porter.support.arrays import Array, Inputs, copied, listed


class EagerRunner(Runner):
    conventions = CONVENTIONS
    taps_can_change_outputs = False

    def __init__(self, model: Any) -> None:
        self._model = model
        #: The weights that it has asked for, and the points that it has passed.
        self._seen: set[str] = set()

    def _call(self, inputs: Inputs) -> object:
        if isinstance(self._model.weights, Streams):
            self._model.weights.begin_run()
        if isinstance(inputs, Mapping):
            return into_model(self._model, **inputs)
        return into_model(self._model, *listed(inputs))

    def trace(self, inputs: Inputs, weights: Weights | None = None, *, inner: bool = True) -> Trace:
        if weights:
            raise NotSupported("this model runs with its own weights")
        return Recorder(CONVENTIONS).finish(self._call(inputs))

    def tap(self, inputs: Inputs, taps: Sequence[Tap]) -> dict[str, Array]:
        values: dict[str, Array] = {}
        inner = {tap.at: tap for tap in taps if tap.output is None}

        def watch(name: str, value: Any) -> None:
            self._seen.add(name)
            if value is not None and (tap := inner.get(name)):
                values[tap.probe] = copied(value[:, -tap._last :] if tap._last else value)

        self._model.watch = watch
        try:
            outputs = self._call(inputs)
        finally:
            self._model.watch = None
        for tap in taps:
            if tap.output is not None and (value := pick(outputs, tap.output)) is not None:
                values[tap.probe] = copied(value)
        return values

    def nudged(self, seed: int) -> AbstractContextManager[Any]:
        weights = self._model.weights
        return weights.nudged(seed) if isinstance(weights, Streams) else super().nudged(seed)

    def unexercised(self) -> list[str]:
        return [name for name in self._model.weights if name not in self._seen]

    def places(self) -> list[str]:
        return sorted(self._seen.difference(self._model.weights))

    def weights(self) -> dict[str, Array]:
        return self.weights_named(list(self._model.weights))

    def weights_named(self, names: Sequence[str]) -> dict[str, Array]:
        return {name: copied(self._model.weights[name]) for name in names if name in self._model.weights}

    def assign(self, weights: Weights) -> None:
        self._model.weights.update(weights)
