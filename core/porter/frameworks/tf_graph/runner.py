"""Run and tap a TensorFlow 1 graph, held by a loader's `GraphModel`."""

from collections.abc import Sequence
from typing import Any

from porter.declare.probes import Tap
from porter.frameworks.tf_graph import CONVENTIONS
from porter.running.calling import NotSupported, into_model
from porter.running.outputs import pick
from porter.running.recorder import Recorder
from porter.running.runner import Runner, Weights
from porter.running.trace import Trace
from porter.support.arrays import Array, Inputs, only


class GraphRunner(Runner):
    conventions = CONVENTIONS

    def __init__(self, model: Any) -> None:
        self._model = model
        self._operations = {operation.name: operation for operation in model.graph.get_operations()}
        self._variables = {variable.op.name: variable for variable in model.graph.get_collection("variables")}
        self._tapped: list[Any] = []

    def trace(self, inputs: Inputs, weights: Weights | None = None, *, inner: bool = True) -> Trace:
        if weights:
            raise NotSupported("a TensorFlow graph runs with its own weights")
        return Recorder(CONVENTIONS).finish(into_model(self._model, only(inputs)))

    def _tensor(self, tap: Tap) -> Any:
        if tap.output is not None:
            return pick(self._model.outputs, tap.output)
        collected = self._model.graph.get_collection(tap.at)
        operation = collected[0].op if collected else self._operations.get(tap.at)
        if operation is None:
            return None
        return operation.inputs[0] if tap.before else operation.outputs[0]

    def tap(self, inputs: Inputs, taps: Sequence[Tap]) -> dict[str, Array]:
        wanted = {tap.probe: tensor for tap in taps if (tensor := self._tensor(tap)) is not None}
        self._tapped = self._tapped or list(wanted.values())
        return dict(into_model(self._model.session.run, wanted, {self._model.input: only(inputs)}))

    def unexercised(self) -> list[str]:
        upstream: set[str] = set()
        pending = [tensor.op for tensor in self._tapped]
        while pending:
            operation = pending.pop()
            if operation.name not in upstream:
                upstream.add(operation.name)
                pending += [tensor.op for tensor in operation.inputs]
        return [name for name in self._variables if name not in upstream]

    def places(self) -> list[str]:
        collections = [key for key in self._model.graph.get_all_collection_keys() if isinstance(key, str)]
        return [*collections, *self._operations]

    def assign(self, weights: Weights) -> None:
        setters = {name: self._variables[name.removesuffix(":0")].initializer for name in weights}
        feed = {setter.inputs[1]: weights[name] for name, setter in setters.items()}
        self._model.session.run(list(setters.values()), feed)

    def weights(self) -> dict[str, Array]:
        return dict(self._model.session.run(self._variables))
