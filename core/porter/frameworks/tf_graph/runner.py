"""Run and tap a TensorFlow 1 graph, held by a loader's `GraphModel`."""

from collections.abc import Mapping, Sequence
from typing import Any

from porter.declare.probes import Tap
from porter.running.outputs import pick
from porter.support.arrays import Array


class GraphRunner:
    style = "graph"

    def __init__(self, model: Any) -> None:
        self.model = model
        self._operations = {operation.name: operation for operation in model.graph.get_operations()}
        self._variables = {variable.op.name: variable for variable in model.graph.get_collection("variables")}
        self._tapped: list[Any] = []

    def _tensor(self, tap: Tap) -> Any:
        if tap.output is not None:
            return pick(self.model.outputs, tap.output)
        collected = self.model.graph.get_collection(tap.at)
        operation = collected[0].op if collected else self._operations.get(tap.at)
        return None if operation is None else operation.inputs[0] if tap.before else operation.outputs[0]

    def tap(self, batch: Array, taps: Sequence[Tap]) -> dict[str, Array]:
        wanted = {tap.probe: tensor for tap in taps if (tensor := self._tensor(tap)) is not None}
        self._tapped = self._tapped or list(wanted.values())
        return dict(self.model.session.run(wanted, {self.model.input: batch}))

    def unexercised(self) -> list[str]:
        upstream, pending = set(), [tensor.op for tensor in self._tapped]
        while pending:
            operation = pending.pop()
            if operation.name not in upstream:
                upstream.add(operation.name)
                pending += [tensor.op for tensor in operation.inputs]
        return [name for name in self._variables if name not in upstream]

    def assign(self, weights: Mapping[str, Array]) -> None:
        setters = {name: self._variables[name.removesuffix(":0")].initializer for name in weights}
        self.model.session.run(list(setters.values()), {op.inputs[1]: weights[name] for name, op in setters.items()})

    def weights(self) -> dict[str, Array]:
        return dict(self.model.session.run(self._variables))
