"""Run and tap a Keras model."""

import json
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import h5py
import keras
import numpy as np

from porter.mapping.architecture import Tap
from porter.parity.measure import Array
from porter.runners.outputs import pick


def children(layer: Any) -> list[Any]:
    # Keras has no public way to list a plain layer's children, in version 2 or 3.
    return list(layer._flatten_layers(include_self=False, recursive=False))


def walk(model: Any, scope: str = "") -> Iterator[tuple[str, Any]]:
    """Every layer, under its path from the model."""
    for layer in children(model):
        yield scope + layer.name, layer
        yield from walk(layer, f"{scope}{layer.name}/")


def own_variables(layer: Any) -> list[Any]:
    inherited = {id(variable) for child in children(layer) for variable in child.weights}
    return [variable for variable in layer.weights if id(variable) not in inherited]


def short_name(variable: Any) -> str:
    return str(variable.name).rpartition("/")[2].removesuffix(":0")


def copied(tensor: Any) -> Array:
    values = np.array(tensor.numpy() if hasattr(tensor, "_keras_mask") else keras.ops.convert_to_numpy(tensor))
    return values.astype(np.float32) if "float16" in values.dtype.name else values


@contextmanager
def intercepted(layer: Any, around: Callable[..., Any]) -> Iterator[None]:
    """Route the layer's calls through `around(call, *args, **kwargs)`, and leave the layer as it was."""
    call, own = layer.call, vars(layer).get("call")
    vars(layer)["call"] = lambda *args, **kwargs: around(call, *args, **kwargs)
    try:
        yield
    finally:
        del vars(layer)["call"]
        if own is not None:
            vars(layer)["call"] = own


class KerasRunner:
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

    def _variables(self) -> Iterator[tuple[str, str, Any]]:
        for name, layer in self._layers.items():
            for variable in own_variables(layer):
                yield name, f"{name}/{short_name(variable)}", variable

    def unexercised(self) -> list[str]:
        return [name for layer, name, _ in self._variables() if layer not in self._called]

    def weights(self) -> dict[str, Array]:
        return {name: copied(variable) for _, name, variable in self._variables()}

    def save(self, path: str, note: str) -> None:
        """Keras ignores the note, which keeps the traits with the weights."""
        (self.model.save_weights if path.endswith(".weights.h5") else self.model.save)(path)
        if path.endswith(".h5"):
            with h5py.File(path, "r+") as file:
                file.attrs["porter"] = note
        else:
            with zipfile.ZipFile(path, "a") as archive:
                archive.writestr("porter.json", note)

    def config(self) -> Any:
        return json.loads(self.model.to_json())
