"""Run and trace a saved graph."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import tensorflow as tf

from porter.frameworks.tf_graph import CONVENTIONS
from porter.frameworks.tf_graph.nodes import downstream, node_of, origin
from porter.frameworks.tf_graph.operations import operations
from porter.frameworks.tf_graph.saved import SavedGraph
from porter.frameworks.tf_graph.steps import Grouping, NodeGroup, can_be_traced, is_number
from porter.running.calling import NotSupported, RunFailed
from porter.running.operations import Made, SinkMaker, of_graph
from porter.running.outputs import joined_samples
from porter.running.runner import Runner, Weights
from porter.running.trace import Call, Trace
from porter.support.arrays import Array, Inputs, copied, listed, sample_count
from porter.support.errors import PorterError, some, unknown


class SavedGraphRunner(Runner):
    def __init__(self, model: SavedGraph) -> None:
        self._model = model
        self._inputs = {name: model.tensor(tensor) for name, tensor in model.ends.inputs.items()}
        self.conventions = replace(CONVENTIONS, shows_layers=can_be_traced(model.nodes))
        self._steps: list[NodeGroup] = []
        if self.conventions.shows_layers:
            inputs, outputs = list(model.ends.inputs.values()), list(model.ends.outputs.values())
            self._steps = Grouping(model.nodes, inputs, outputs, model.weight_names).steps()

    def input_names(self) -> dict[str, bool]:
        return dict.fromkeys(self._inputs, False)

    def input_shapes(self) -> list[tuple[int | None, ...]]:
        return [tuple(tensor.shape) for tensor in self._inputs.values() if tensor.shape.rank is not None]

    def weights(self) -> dict[str, Array]:
        return self._model.read(self._model.weight_names)

    def assign(self, weights: Weights) -> None:
        self._model.write(self._known(weights))

    def _known(self, weights: Weights | None) -> Weights:
        if strays := sorted(set(weights or ()) - set(self._model.weight_names)):
            raise unknown(f"weight of {self._model.path}:", strays[0], self._model.weight_names)
        return weights or {}

    def _feed(self, inputs: Inputs) -> dict[str, Array]:
        arrays, names = listed(inputs), list(self._inputs)
        if isinstance(inputs, Mapping):
            given = {name.removesuffix(":0"): values for name, values in inputs.items()}
            if set(names) <= set(given):
                arrays = [given[name] for name in names]
            elif len(names) > 1 and set(names) & set(given):
                arrays = []  # by position, a misspelt name would feed the wrong input
        if len(arrays) != len(names):
            raise PorterError(
                f"{self._model.path} takes the inputs {some(names, 12)}. Give one array for each, under these names, "
                "or fix one at a number with --start NAME=VALUE."
            )
        feed = {}
        for (name, tensor), values in zip(self._inputs.items(), arrays, strict=True):
            feed[tensor.name] = values.astype(tensor.dtype.as_numpy_dtype)
            if (tensor.dtype.is_integer or tensor.dtype.is_bool) and not np.array_equal(feed[tensor.name], values):
                raise RunFailed(f"{self._model.path} takes {tensor.dtype.name} for {name}. Give values that fit.")
        return feed

    def _run(
        self, tensors: Iterable[str], feed: dict[str, Array], weights: Weights | None, lasting: bool = False
    ) -> dict[str, Array]:
        """`lasting` keeps what the graph writes to its variables."""
        wanted = {tensor: tensor for tensor in tensors}
        with nullcontext() if lasting else self._model.undisturbed(self._known(weights)):
            try:
                return {name: copied(values) for name, values in self._model.run(wanted, feed).items()}
            except tf.errors.OpError as error:
                # The rest of its message is the stack of the code that imported the node.
                lines = [line.strip() for line in error.message.splitlines() if line.strip()]
                reason = next((line for line in reversed(lines) if not line.startswith("[[")), "")
                shapes = ", ".join(str(values.shape) for values in feed.values())
                raise RunFailed(f"{self._model.path} failed on inputs of shape {shapes}: {reason[:400]}") from None

    def _run_batch(
        self, tensors: list[str], feed: dict[str, Array], weights: Weights | None, lasting: bool = False
    ) -> dict[str, Array]:
        """A graph that was saved for one sample is given them one by one."""
        count = sample_count(feed) or 1
        if not self._model.takes_one_sample or count == 1:
            return self._run(tensors, feed, weights, lasting)
        rows = [{name: values[row : row + 1] for name, values in feed.items()} for row in range(count)]
        parts = [self._run(tensors, row, weights, lasting) for row in rows]
        return {name: joined_samples([np.atleast_1d(part[name]) for part in parts]) for name in parts[0]}

    def trace(self, inputs: Inputs, weights: Weights | None = None, *, inner: bool = True) -> Trace:
        model, feed = self._model, self._feed(inputs)
        steps = self._steps if inner else []
        wanted = [*model.ends.outputs.values(), *(tensor for step in steps for tensor in step.outputs)]
        values = {name: copied(given) for name, given in feed.items()} | self._run_batch(wanted, feed, weights)
        stored = {**self.weights(), **(weights or {})} if steps else {}

        calls = []
        # The calls behind each node. A node that gives no numbers passes on those of its inputs.
        makers: dict[str, list[Call]] = {}
        for name, tensor in model.ends.inputs.items() if steps else ():
            calls.append(Call(name, "input", "input", self.conventions, outputs=[values[tensor]]))
            makers[node_of(tensor)] = calls[-1:]
        for step in steps:
            parents = list(dict.fromkeys(call for tensor in step.inputs for call in makers.get(node_of(tensor), ())))
            if not step.outputs:
                makers[step.name] = parents
                continue
            call = Call(step.name, step.kind, step.label, self.conventions, parents, handle=step)
            call.inputs = [values[tensor] for tensor in step.inputs if tensor in values]
            call.outputs = [values[tensor] for tensor in step.outputs]
            call.weights = {name: stored[name] for name in step.weights}
            call.slots, call.config = list(step.slots), dict(step.config)
            calls.append(call)
            makers[node_of(step.outputs[0])] = [call]
        for name, tensor in model.ends.outputs.items():
            parents = makers.get(node_of(origin(model.nodes, tensor)), [])
            calls.append(Call(name, "output", "output", self.conventions, parents, [values[tensor]], [values[tensor]]))
        used = dict.fromkeys(name for call in calls for name in call.weights)
        return Trace(calls, model.ends.named, list(used))

    def watch_operations(self, inputs: Inputs, make_sink: SinkMaker[Made], *, fused: bool) -> Made:
        model, feed = self._model, self._feed(inputs)
        if not self.conventions.shows_layers:
            return super().watch_operations(inputs, make_sink, fused=fused)
        nodes = list(operations(model.nodes))
        used = {tensor for node in nodes for tensor in node.inputs} | {*model.ends.outputs.values()}
        wanted = [tensor for tensor in used if is_number(model.tensor(tensor).dtype)]
        live = downstream(model.nodes, list(model.ends.inputs.values()))
        values = self._run([tensor for tensor in wanted if node_of(tensor) not in live], {}, None)
        values |= self._run_batch([tensor for tensor in wanted if node_of(tensor) in live], feed, None)
        recorder = make_sink(np.asarray)
        for name, stored in self.weights().items():
            recorder.weight(values.setdefault(f"{name}:0", stored), name, stored)
        recorder.inputs({name: values[tensor] for name, tensor in model.ends.inputs.items() if tensor in values})
        return of_graph(recorder, nodes, values, model.ends.outputs)

    def trace_second_call(self, first: Inputs, inputs: Inputs, *, inner: bool = True) -> Trace:
        with self._model.undisturbed({}):
            self._run_batch(list(self._model.ends.outputs.values()), self._feed(first), None, lasting=True)
            return self.trace(inputs, inner=inner)

    def rerun(self, call: Call, weights: Weights | None = None, **config: object) -> list[Array]:
        step: NodeGroup | None = call.handle
        if config or step is None or not call.is_layer or step.config.get("training"):
            raise NotSupported("a saved graph runs a layer only with the settings that it was saved with")
        if not self._model.tensor(step.inputs[0]).shape.is_compatible_with(call.inputs[0].shape):
            raise NotSupported("this graph was saved for one sample at a time")
        return list(self._run(step.outputs, {step.inputs[0]: call.inputs[0]}, weights).values())
