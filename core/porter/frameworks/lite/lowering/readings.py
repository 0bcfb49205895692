"""Read the subgraphs of a TensorFlow Lite model: for any batch, and exactly as they are."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from porter.formats import lite_files
from porter.formats.lite_files import numbers
from porter.frameworks.lite.lowering import operators
from porter.frameworks.lite.model import LiteModel
from porter.frameworks.lite.runner import LiteRunner
from porter.frameworks.quantized_ranges import clamped
from porter.frameworks.tf_graph.lowering import names
from porter.network import control_flow
from porter.network.builder import Builder
from porter.network.reading import Needs, Reading, for_any_batch_first
from porter.network.settings import Settings
from porter.network.sizes import Free
from porter.network.steps import Edge, Foreign, Network, Sizes, TensorType, constant, pruned
from porter.running.rounding import Expansion
from porter.support.errors import PorterError

#: The options that hold a code, with its enumeration.
_CODES = {"padding": "Padding", "fused_activation_function": "ActivationFunctionType", "mode": "MirrorPadMode"}
#: They only say how integers are computed, or repeat what the tensors show.
_WITHOUT_EFFECT = (
    "asymmetric_quantize_inputs", "pot_scale_int16", "quantized_bias_type", "values_count", "num", "num_splits",
    "in_data_type", "out_data_type", "out_type", "output_type", "index_type",
)  # fmt: skip


def _options(operator: Any, result: Any) -> Settings:
    stored = operator.builtinOptions
    given, usual = (vars(stored), vars(type(stored)())) if stored else ({}, {})
    values: dict[str, Any] = {"result_type": lite_files.type_of(result)}
    chosen = []
    for field, value in given.items():
        name = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", field).lower()
        chosen += [name] * (not np.array_equal(value, usual[field]))
        if name in _CODES:
            value = lite_files.code_names(_CODES[name])[value]
        elif value is None or isinstance(value, np.ndarray | list):
            value = numbers(value)
        values[name] = np.float32(value) if isinstance(value, float) else value
    options = Settings(operators.with_tensorflows_names(values), chosen)
    options.ignore(*_WITHOUT_EFFECT, "radius")
    return options


@dataclass(frozen=True)
class _Subgraphs:
    whole: LiteModel
    expansion: Expansion | None

    def read(self, number: int, graph: Builder, inputs: Sequence[Edge]) -> list[Edge]:
        model = self.whole.subgraph(number)
        known = dict(zip(numbers(model.graph.inputs), inputs, strict=True))

        def edge(index: int) -> Edge:
            if index not in known:
                known[index] = _stored(model, index, graph)
            return known[index]

        for operator in model.operators:
            results = numbers(operator.outputs)
            if results and results[0] not in model.unpacking:
                given = [edge(index) if index >= 0 else None for index in numbers(operator.inputs)]
                known.update(zip(results, self._read(model, operator, graph, given), strict=False))
                if not number:
                    known[results[0]] = clamped(graph, known[results[0]], self.expansion, model.names[results[0]])
        return [edge(index) for index in numbers(model.graph.outputs)]

    def _read(self, model: LiteModel, operator: Any, graph: Builder, inputs: list[Edge | None]) -> list[Edge]:
        label, results = model.label_of(operator), [model.tensors[index] for index in operator.outputs]
        options, edges = _options(operator, results[0]), [edge for edge in inputs if edge]
        # The converter joins the names of the operations that it fused.
        scopes = names.scopes(model.names[operator.outputs[0]].partition(";")[0])
        graph.name = "/".join(scopes[:-1] or scopes)
        control: dict[str, Callable[..., Any]] = {"WHILE": self._loop, "IF": self._branch}
        read = control.get(label) or operators.reader_for(label)

        def activated() -> Any:
            assert read
            found = read(graph, options, *inputs)
            is_fused = label not in operators.RECURRENT and "fused_activation_function" in options
            return graph.apply(operators.activation(options), found) if is_fused else found

        def types() -> list[TensorType]:
            return [TensorType(_shape(tensor, graph.batch), lite_files.type_of(tensor)) for tensor in results]

        return graph.read(Foreign(f"tflite.{label}", options), edges, len(results), read and activated, types)

    def _loop(self, graph: Builder, options: Settings, *initial: Edge) -> list[Edge]:
        def goes_on(inner: Builder, states: Sequence[Edge]) -> Edge:
            return inner.reshape(self.read(options["cond_subgraph_index"], inner, states)[0], [])

        def one_round(inner: Builder, states: list[Edge]) -> list[Edge]:
            following = self.read(options["body_subgraph_index"], inner, states[1:])
            return [goes_on(inner, following), *following]

        name, first = graph.name, goes_on(graph, initial)
        graph.name = "loop" if name.isdigit() or name == "value" else name
        return control_flow.loop(graph, [first, *initial], one_round)[1:]

    def _branch(self, graph: Builder, options: Settings, condition: Edge, *inputs: Edge) -> list[Edge]:
        first, second = (
            partial(self.read, options[f"{side}_subgraph_index"], inputs=inputs) for side in ("then", "else")
        )
        return control_flow.branch(graph, condition, first, second)


def _stored(model: LiteModel, index: int, graph: Builder) -> Edge:
    """A tensor that has no data is a layer's state, which starts at zero, or is empty."""
    tensor, values = model.tensors[index], model.constant(index)
    if values is None and (tensor.isVariable or 0 in numbers(tensor.shape)):
        values = np.zeros(numbers(tensor.shape), lite_files.type_of(tensor))
    if values is None:
        return graph.refuse("tflite.tensor", [], 1, f"{model.names[index]} holds no numbers that porter can read")[0]
    return constant(values, model.names[index])


def _shape(tensor: Any, batch: Free | None) -> list[int | Free | None]:
    shape = lite_files.declared_shape(tensor)
    return [batch, *shape[1:]] if batch and shape[:1] == (1,) else list(shape)


def readings(model: LiteModel, needs: Needs) -> Iterator[Reading]:
    runner = LiteRunner(model)
    expansion = runner.expansion(None)
    with expansion.applied() if expansion else nullcontext():
        subgraphs = _Subgraphs(runner.model, expansion)
    if texts := [name for name, index in model.inputs.items() if lite_files.why_unreadable(model.tensors[index])]:
        raise PorterError(f"the input {texts[0]} of {model.label} is no tensor of numbers. Convert the part after it.")
    shapes: list[Sizes] = [lite_files.declared_shape(model.tensors[index]) for index in model.inputs.values()]
    for reading in for_any_batch_first(shapes, partial(_reading, subgraphs, needs)):
        reading.oracle, reading.expansion = runner, expansion
        yield reading


def _reading(subgraphs: _Subgraphs, needs: Needs, batch: Free | None) -> Reading:
    model, graph, inputs = subgraphs.whole, Builder(needs, batch), []
    for name, index in model.inputs.items():
        tensor, label = model.tensors[index], re.sub(r"^serving_default_|:0$", "", name)
        inputs.append(graph.given(Edge(_shape(tensor, batch), lite_files.type_of(tensor), name, label)))
    outputs = subgraphs.read(0, graph, inputs)
    network = Network("", inputs, outputs, pruned(graph.steps, outputs), is_frozen=True)
    stored = subgraphs.expansion.ranges if subgraphs.expansion else {}
    reading = Reading(network, [edge.shape for edge in inputs], range(len(outputs)), list(model.outputs))
    ranges = {place: stored[name] for place, name in enumerate(model.inputs) if name in stored}
    reading.ranges = {place: (low, high) for place, (low, high, step) in ranges.items() if step}
    if any(tensor.isVariable for tensor in model.tensors):
        reading.assumptions = ["each call starts from a zero state, whereas LiteRT keeps the state until it is reset"]
    return reading
