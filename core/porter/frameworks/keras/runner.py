"""Run and tap a Keras model."""

import json
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path

from porter.declare.probes import Tap
from porter.frameworks.keras import CONVENTIONS, running, tracing
from porter.frameworks.keras.layers import Layer, intercepted, variables, walk
from porter.running.calling import into_model
from porter.running.operations import Made, SinkMaker
from porter.running.outputs import pick
from porter.running.runner import Runner, Variable, Weights
from porter.running.trace import Call, Trace
from porter.support.arrays import Array, Inputs, copied


class KerasRunner(Runner):
    conventions = CONVENTIONS

    def __init__(self, model: Layer) -> None:
        self._model = model
        self._layers = dict(walk(model))
        self._called: set[str] = set()

    def trace(self, inputs: Inputs, weights: Weights | None = None, *, inner: bool = True) -> Trace:
        return tracing.trace(self._model, inputs, weights, inner)

    def trace_second_call(self, first: Inputs, inputs: Inputs, *, inner: bool = True) -> Trace:
        return tracing.trace(self._model, inputs, None, inner, first)

    def watch_operations(self, inputs: Inputs, make_sink: SinkMaker[Made], *, fused: bool) -> Made:
        if running.backend_of(self._model) != "tensorflow":
            return super().watch_operations(inputs, make_sink, fused=fused)
        from porter.frameworks.keras import operations

        return operations.watch(self._model, inputs, make_sink)

    @contextmanager
    def seeded(self) -> Iterator[None]:
        with super().seeded(), ExitStack() as stack:
            running.keep_seeds(self._model, stack)
            yield

    def restoring_state(self) -> AbstractContextManager[None]:
        return running.restoring_state(self._model)

    @contextmanager
    def widened(self, bits: int = 32) -> Iterator[bool]:
        with ExitStack() as stack:
            yield running.widen(self._model, bits, stack)

    @contextmanager
    def in_inference(self) -> Iterator[bool]:
        with running.as_in_predict():
            yield False

    def rerun(self, call: Call, weights: Weights | None = None, **config: object) -> list[Array]:
        if call.handle is None:
            return super().rerun(call, weights, **config)
        return tracing.rerun(call, weights, config)

    def tap(self, inputs: Inputs, taps: Sequence[Tap]) -> dict[str, Array]:
        values: dict[str, Array] = {}
        inner: dict[str, list[Tap]] = {}
        for tap in taps:
            if tap.output is None:
                inner.setdefault(tap.at, []).append(tap)

        def watch(name: str, call: Callable[..., object], /, *positional: object, **named: object) -> object:
            result = into_model(call, *positional, **named)
            self._called.add(name)
            for tap in inner.get(name, []):
                values.setdefault(tap.probe, copied(pick(positional[0] if tap.before else result, 0)))
            return result

        with ExitStack() as stack:
            # The first run also learns which layers are called.
            for name, layer in self._layers.items() if inner or not self._called else ():
                stack.enter_context(intercepted(layer, partial(watch, name)))
            outputs = running.call(self._model, running.as_tensors(self._model, inputs), training=False)
        for tap in taps:
            if tap.output is not None and (value := pick(outputs, tap.output)) is not None:
                values[tap.probe] = copied(value)
        return values

    def unexercised(self) -> list[str]:
        called = {*self._called, ""}
        return [name for name in variables(self._model) if name.rpartition("/")[0] not in called]

    def input_names(self) -> dict[str, bool]:
        return {tensor.name: False for tensor in getattr(self._model, "inputs", None) or ()}

    def input_shapes(self) -> list[tuple[int | None, ...]]:
        return [tuple(tensor.shape) for tensor in getattr(self._model, "inputs", None) or ()]

    def places(self) -> list[str]:
        return list(self._layers)

    def weights(self) -> dict[str, Array]:
        return {name: copied(variable) for name, variable in variables(self._model).items()}

    def assign(self, weights: Weights) -> None:
        known = variables(self._model)
        for name, values in weights.items():
            known[name].assign(values)
        running.refresh_statistics(self._model)

    def variables(self) -> dict[str, Variable]:
        return {
            name: Variable(tuple(variable.shape), getattr(variable.dtype, "name", str(variable.dtype)))
            for name, variable in variables(self._model).items()
        }

    def config(self) -> Mapping[str, object]:
        return dict(json.loads(self._model.to_json()))

    def save(self, path: Path, note: str) -> None:
        """Keras ignores the note, which keeps the traits with the weights."""
        if path.name.endswith(".weights.h5"):
            self._model.save_weights(str(path))
        else:
            self._model.save(str(path))
        if path.suffix == ".h5":
            import h5py

            with h5py.File(path, "r+") as file:
                file.attrs["porter"] = note
        else:
            with zipfile.ZipFile(path, "a") as archive:
                archive.writestr("porter.json", note)
