"""Run and tap a Keras model."""

import json
import zipfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from porter.declare.probes import Tap
from porter.frameworks.keras import tracing
from porter.frameworks.keras.layers import intercepted, variables, walk
from porter.running.arrays import copied
from porter.running.outputs import pick
from porter.running.protocol import Call, Inputs, Trace
from porter.support.arrays import Array


class KerasRunner:
    style = "keras"

    def __init__(self, model: Any) -> None:
        self.model = model
        self._layers = dict(walk(model))
        self._called: set[str] = set()

    def tap(self, batch: Array, taps: Sequence[Tap]) -> dict[str, Array]:
        values: dict[str, Array] = {}
        inner: dict[str, list[Tap]] = {}
        for tap in taps:
            if tap.output is None:
                inner.setdefault(tap.at, []).append(tap)

        def watch(name: str) -> Callable[..., Any]:
            def around(call: Any, *args: Any, **kwargs: Any) -> Any:
                result = call(*args, **kwargs)
                self._called.add(name)
                for tap in inner.get(name, []):
                    values.setdefault(tap.probe, copied(pick(args[0] if tap.before else result, 0)))
                return result

            return around

        with ExitStack() as stack:
            for name, layer in self._layers.items():
                stack.enter_context(intercepted(layer, watch(name)))
            outputs = self.model(batch, training=False)
        for tap in taps:
            if tap.output is not None and (value := pick(outputs, tap.output)) is not None:
                values[tap.probe] = copied(value)
        return values

    def unexercised(self) -> list[str]:
        return [name for name in variables(self.model) if name.rpartition("/")[0] not in {*self._called, ""}]

    def weights(self) -> dict[str, Array]:
        return {name: copied(variable) for name, variable in variables(self.model).items()}

    def assign(self, weights: Mapping[str, Array]) -> None:
        known = variables(self.model)
        for name, values in weights.items():
            known[name].assign(values)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(variable.shape) for name, variable in variables(self.model).items()}

    def dtypes(self) -> dict[str, str]:
        return {name: getattr(one.dtype, "name", str(one.dtype)) for name, one in variables(self.model).items()}

    def shared(self) -> dict[str, str]:
        return {}

    def modules(self) -> list[str]:
        return list(self._layers)

    def trace(self, inputs: Inputs, weights: Mapping[str, Array] | None = None, *, inner: bool = True) -> Trace:
        return tracing.trace(self.model, inputs, weights, inner)

    def rerun(self, call: Call, weights: Mapping[str, Array] | None = None, **config: Any) -> list[Array]:
        return tracing.rerun(call, weights, config)

    def save(self, path: str, note: str) -> None:
        """Keras ignores the note, which keeps the traits with the weights."""
        (self.model.save_weights if path.endswith(".weights.h5") else self.model.save)(path)
        if path.endswith(".h5"):
            import h5py

            with h5py.File(path, "r+") as file:
                file.attrs["porter"] = note
        else:
            with zipfile.ZipFile(path, "a") as archive:
                archive.writestr("porter.json", note)

    def config(self) -> Any:
        return json.loads(self.model.to_json())
