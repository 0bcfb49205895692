"""Trace and tap an ONNX file."""

import copy
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from porter.declare.probes import Tap
from porter.frameworks.onnx import CONVENTIONS, decoding, expansion, external, layers
from porter.frameworks.onnx.session import RuntimeFailed, Session, numpy_dtype
from porter.running.exporting import PAST, PRESENT
from porter.running.operations import Made, Node, SinkMaker, of_graph
from porter.running.outputs import joined_samples
from porter.running.rounding import Expansion, Precision
from porter.running.runner import Runner, Weights
from porter.running.trace import Call, Trace
from porter.support.arrays import Array, Inputs, copied, listed
from porter.support.errors import PorterError, some

# They read a tensor's shape, not its values.
_NO_DATAFLOW = ("Shape", "Size")
# Their bodies may read tensors that are not among their inputs.
_WITH_BODIES = ("If", "Loop")
_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)


class OnnxRunner(Runner):
    conventions = CONVENTIONS
    # Its session always takes the outputs from a run without taps.
    taps_can_change_outputs = False

    def __init__(self, path: Path, *, input_last: bool = False) -> None:
        self._session = Session(path)
        self._input_last = input_last
        self._tapped: set[str] = set()
        self._is_stepping = False
        self._layers_by_session = weakref.WeakKeyDictionary[Session, list[layers.OnnxLayer]]()

    @property
    def session(self) -> Session:
        """The model that it runs now."""
        return self._session

    @property
    def _graph(self) -> onnx.GraphProto:
        return self._session.model.graph

    @contextmanager
    def _using(self, session: Session) -> Iterator[None]:
        before, self._session = self._session, session
        try:
            yield
        finally:
            self._session = before

    def widen_last_sigmoids(self) -> bool:
        """From now on, compute the sigmoids that give outputs in float64. Say whether there are any.

        The runtime's own is off by 1e-7 however small its result, and a detector's scores may all be that small.
        """
        floats = onnx.TensorProto.FLOAT
        last = {value.name for value in self._graph.output if value.type.tensor_type.elem_type == floats}
        nodes, count = [], len(self._graph.node)
        for node in reversed(self._graph.node):
            if node.output[0] in last and node.op_type in (*expansion.COPYING, "Concat"):
                last.update(node.input)
            if node.output[0] not in last or node.op_type != "Sigmoid":
                nodes.append(node)
                continue
            before, after = f"{node.output[0]} before its sigmoid", f"{node.output[0]} in float64"
            nodes += [
                onnx.helper.make_node("Cast", [after], node.output, to=floats),
                onnx.helper.make_node("Sigmoid", [before], [after], node.name),
                onnx.helper.make_node("Cast", node.input, [before], to=onnx.TensorProto.DOUBLE),
            ]
        if len(nodes) > count:
            model = copy.deepcopy(self._session.model)
            model.graph.ClearField("node")
            model.graph.node.extend(reversed(nodes))
            self._session = self._session.with_model(model)
        return len(nodes) > count

    def expansion(self, stated: Precision | None) -> Expansion | None:
        return expansion.of(
            self._session, self._using, lambda inputs: self._run(self._feed(inputs), self.places(), in_one_run=True)
        )

    def places(self) -> list[str]:
        return [name for node in self._graph.node for name in node.output if name]

    def input_shapes(self) -> list[tuple[int | None, ...]]:
        declared = (self._session.inputs[name] for name in self.input_names())
        return [tuple(size.dim_value or None for size in fed.shape.dim) for fed in declared]

    def declares(self, inputs: Inputs) -> bool:
        feed = self._feed(inputs)
        if self._session.fixed_batch() == 1:
            feed = {name: values[:1] if values.ndim else values for name, values in feed.items()}
        return self._session.declares(feed)

    def unexercised(self) -> list[str]:
        needed = set(self._tapped)
        for node in reversed(self._graph.node):
            if needed.intersection(node.output):
                needed.update(external.reads(node))
        floats = [name for name, tensor in self._session.initializers.items() if tensor.data_type in _FLOATS]
        return [name for name in floats if name not in needed]

    def weights(self) -> dict[str, Array]:
        return {name: copied(self._session.initializer(name)) for name in self._session.initializers}

    def input_names(self) -> dict[str, bool]:
        return {name: False for name in self._session.inputs if not name.startswith(PAST)}

    def folder(self) -> Path:
        return self._session.path.parent

    def has_cache(self) -> bool:
        return decoding.has_cache(self._session)

    @contextmanager
    def stepping(self) -> Iterator[None]:
        before, self._is_stepping = self._is_stepping, True
        try:
            yield
        finally:
            self._is_stepping = before

    def _feed(self, inputs: Inputs) -> dict[str, Array]:
        """A decoder's cache is left out, unless it was given."""
        declared, arrays = self._session.inputs, listed(inputs)
        if isinstance(inputs, Mapping) and (declared.keys() <= inputs.keys() or decoding.are_of_text(inputs, declared)):
            feed = {name: inputs[name] for name in declared if name in inputs}
        else:
            feed = dict(zip(declared, arrays, strict=False)) if len(arrays) <= len(declared) else {}
        complete = decoding.completed(self._session, feed)
        if len(complete) < len(declared):
            names = some(list(self.input_names()), 12)
            raise PorterError(f"{self._session.path} takes the inputs {names}. Give one array for each.")
        if self._input_last:
            complete = {name: np.moveaxis(values, 1, -1) for name, values in complete.items()}
        return {
            name: complete[name].astype(numpy_dtype(declared[name]), order="C")
            for name in declared
            if name in feed or not name.startswith(PAST)
        }

    def _outputs_for(self, feed: Mapping[str, Array]) -> list[str]:
        """A cache that was not given is no output."""
        is_given = len(feed) == len(self._session.inputs)
        return [name for name in self._session.outputs if is_given or not name.startswith(PRESENT)]

    def _run_whole(self, feed: dict[str, Array], names: Sequence[str], *, in_one_run: bool) -> dict[str, Any]:
        if self._is_stepping and self.has_cache() and len(feed) < len(self._session.inputs):
            return decoding.in_steps(self._session, feed, names)
        return self._session.run(decoding.completed(self._session, feed), names, in_one_run=in_one_run)

    def _run(self, feed: dict[str, Array], names: Sequence[str], *, in_one_run: bool = False) -> dict[str, Any]:
        """A model exported for one sample is given them one by one."""
        count = len(max(feed.values(), key=np.ndim)) if self._session.fixed_batch() == 1 else 1
        if count == 1:
            return self._run_whole(feed, names, in_one_run=in_one_run)
        parts = []
        for row in range(count):
            sample = {name: values[row : row + 1] for name, values in feed.items()}
            parts.append(self._run_whole(sample, names, in_one_run=in_one_run))
        return {
            name: joined_samples([part[name] for part in parts]) if np.ndim(first) else first
            for name, first in parts[0].items()
        }

    def tap(self, inputs: Inputs, taps: Sequence[Tap]) -> dict[str, Array]:
        """An output is taken by its name or, if the file has none of the names, by its place."""
        known, outputs = set(self.places()), self._session.outputs
        by_name = any(tap.at in outputs for tap in taps)
        names = {}
        for tap in taps:
            if tap.at in known:
                names[tap.probe] = tap.at
            elif not by_name and isinstance(tap.output, int) and tap.output < len(outputs):
                names[tap.probe] = outputs[tap.output]
        self._tapped.update(names.values())
        found = self._run(self._feed(inputs), list(names.values()))
        return {probe: copied(found[name]) for probe, name in names.items()}

    def _values(self, feed: dict[str, Array], *, inner: bool) -> dict[str, Array]:
        computed = self._run(feed, self._outputs_for(feed))
        # Some files break the specification in a way that only the runtime's optimiser mends, and taps turn that off.
        with suppress(RuntimeFailed):
            computed |= self._run(feed, [name for name in self.places() if name not in computed]) if inner else {}
        return {name: copied(value) for name, value in (feed | computed).items() if _holds_numbers(value)}

    @property
    def _layers(self) -> list[layers.OnnxLayer]:
        if self._session not in self._layers_by_session:
            self._layers_by_session[self._session] = layers.of_graph(self._graph, self._session.ranks())
        return self._layers_by_session[self._session]

    @contextmanager
    def amplified(self, names: Collection[str], gain: float) -> Iterator[None]:
        stored = {name for layer in self._layers for key, name in layer.initializers.items() if key in names}
        with self._using(self._session.with_initializers({name: self._session.weight(name) * gain for name in stored})):
            yield

    def _with_weights(self, weights: Weights) -> "OnnxRunner":
        stored = {key: name for layer in self._layers for key, name in layer.initializers.items()}
        other = copy.copy(self)
        other._session = self._session.with_initializers({stored.get(key, key): weights[key] for key in weights})
        return other

    def trace(self, inputs: Inputs, weights: Weights | None = None, *, inner: bool = True) -> Trace:
        if weights:
            return self._with_weights(weights).trace(inputs, inner=inner)
        feed = self._feed(inputs)
        values = self._values(feed, inner=inner)
        makers = {name: Call(name, "input", "input", CONVENTIONS, outputs=[values[name]]) for name in feed}
        calls = list(makers.values())
        for layer in self._layers if inner else ():
            first, last = layer.nodes[0], layer.nodes[-1]
            fed = [name for name in first.input if name in makers]
            depends_on_input = (fed and first.op_type not in _NO_DATAFLOW) or first.op_type in _WITH_BODIES
            if not depends_on_input or last.output[0] not in values:
                continue
            call = layer.call(self._session)
            call.parents = list(dict.fromkeys(makers[name] for name in fed))
            call.inputs = [values[name] for name in fed]
            call.outputs = [values[name] for name in last.output if name in values]
            makers.update({name: call for name in last.output if name in values})
            calls.append(call)
        for name in self._outputs_for(feed):
            if name in values:
                parents = [makers[name]] if name in makers else []
                calls.append(Call(name, "output", "output", CONVENTIONS, parents, [values[name]], [values[name]]))
        return Trace(calls, named=True)

    def watch_operations(self, inputs: Inputs, make_sink: SinkMaker[Made], *, fused: bool) -> Made:
        feed, recorder = self._feed(inputs), make_sink(np.asarray)
        values = self._values(feed, inner=True)
        for name, stored in self.weights().items():
            values[name] = stored
            if stored.size > 1 and stored.dtype.kind == "f":
                recorder.weight(stored, name)
        recorder.inputs({name: values[name] for name in feed if name in values})
        nodes = [
            Node(
                layers.name_of(node),
                node.op_type,
                list(external.reads(node)),
                node.output,
                layers.attributes(node),
                partial(self._compute, node),
            )
            for node in self._graph.node
            if node.op_type not in _NO_DATAFLOW
        ]
        return of_graph(recorder, nodes, values, {name: name for name in self._outputs_for(feed)})

    def _compute(self, node: onnx.NodeProto, arguments: Mapping[str, Any]) -> list[Array]:
        """Compute one node again. Its tensors are the arguments 0, 1 and so on."""
        changed, own = copy.deepcopy(node), layers.attributes(node)
        for name, value in arguments.items():
            if not name.isdigit() and value != own.get(name):
                kept = [attribute for attribute in changed.attribute if attribute.name != name]
                changed.ClearField("attribute")
                changed.attribute.extend([*kept, onnx.helper.make_attribute(name, value)])
        operands = {name: arguments[str(place)] for place, name in enumerate(external.reads(node))}
        return self._session.alone([changed], {name: values for name, values in operands.items() if values is not None})

    def rerun(self, call: Call, weights: Weights | None = None, **config: Any) -> list[Array]:
        layer: layers.OnnxLayer = call.handle
        return layer.rerun(self._session, call.inputs[0], {**call.weights, **(weights or {})}, config.get("epsilon"))


def _holds_numbers(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
