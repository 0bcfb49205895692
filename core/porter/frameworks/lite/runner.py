"""Trace a TensorFlow Lite model. Each operator is a layer, and has the name of its first output."""

import itertools
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from porter.declare.inputs.space import has_shape
from porter.formats import lite_files
from porter.formats.lite_files import numbers
from porter.frameworks.lite import CONVENTIONS, expansion
from porter.frameworks.lite.model import LiteModel
from porter.running.calling import RunFailed
from porter.running.operations import Made, Node, SinkMaker, of_graph
from porter.running.rounding import Expansion, Precision
from porter.running.runner import Runner, Weights
from porter.running.slots import Slot
from porter.running.trace import Call, Trace
from porter.support.arrays import Array, Inputs, listed

# operator: its kind, and the layout of its kernel
_LAYERS = {
    "CONV_2D": ("conv", "o i h w -> o h w i"),
    "DEPTHWISE_CONV_2D": ("conv", "o i h w -> i h w o"),
    "FULLY_CONNECTED": ("dense", ""),
}
_ROLES = ("weight", "bias")
# It reads a tensor's shape, not its values.
_NO_DATAFLOW = "SHAPE"


def _compute(model: LiteModel, operator: Any, arguments: Mapping[str, object]) -> list[Array]:
    """Run one operator by itself. Its tensors are the arguments 0, 1 and so on."""
    single = model.alone(operator)
    places = numbers(single.operators[0].inputs)
    given = {index: np.asarray(arguments[str(place)]) for place, index in enumerate(places) if index >= 0}
    changed = single.with_constants({index: values for index, values in given.items() if single.is_constant(index)})
    results = changed.run({index: given[index] for index in single.inputs.values()}, inner=True)
    return [results[index] for index in single.outputs.values()]


class LiteRunner(Runner):
    conventions = CONVENTIONS
    taps_can_change_outputs = False

    def __init__(self, model: LiteModel) -> None:
        self._whole = model

    @property
    def model(self) -> LiteModel:
        """The model that it runs now."""
        return self._whole

    @property
    def _model(self) -> LiteModel:
        """The outputs come from the model as it is, and all else from this one."""
        return self._whole.unfused

    @contextmanager
    def _running(self, model: LiteModel) -> Iterator[None]:
        before, self._whole = self._whole, model
        try:
            yield
        finally:
            self._whole = before

    def expansion(self, stated: Precision | None) -> Expansion | None:
        return expansion.of(self._whole, self._running, lambda inputs: self._whole.run(self._feed(inputs), inner=True))

    def input_names(self) -> dict[str, bool]:
        return dict.fromkeys(self._whole.inputs, False)

    def input_shapes(self) -> list[tuple[int | None, ...]]:
        model = self._whole
        shapes = [lite_files.declared_shape(model.tensors[index]) for index in model.inputs.values()]
        return [(None, *shape[1:]) for shape in shapes] if model.takes_one_sample() else shapes

    def _feed(self, inputs: Inputs) -> dict[int, Array]:
        """The converter does not keep the order of the inputs, so their shapes decide where they can."""
        declared, arrays, shapes = self._whole.inputs, listed(inputs), self.input_shapes()
        if isinstance(inputs, Mapping) and set(declared) <= set(inputs):
            arrays = [inputs[name] for name in declared]
        for order in itertools.islice(itertools.permutations(arrays), 1000):
            if len(order) == len(shapes) and all(map(has_shape, order, shapes)):
                return dict(zip(declared.values(), order, strict=True))
        wanted = ", ".join(f"{name} {shape}" for name, shape in zip(declared, shapes, strict=True))
        given = ", ".join(str(values.shape) for values in arrays)
        raise RunFailed(f"{self._whole.label} takes {wanted}, and not {given}.")

    def _values(self, feed: dict[int, Array], *, inner: bool) -> dict[int, Array]:
        return (self._model.run(feed, inner=True) if inner else {}) | feed | self._whole.run(feed, inner=False)

    def _weights_of(self, operator: Any) -> dict[str, int]:
        model, inputs = self._model, numbers(operator.inputs)
        if model.label_of(operator) not in _LAYERS or not model.is_constant(inputs[1]):
            return {}
        name = model.names[operator.outputs[0]]
        named = zip(_ROLES, inputs[1:], strict=False)
        return {f"{name}.{role}": index for role, index in named if model.is_constant(index)}

    def _with_weights(self, weights: Weights) -> LiteModel:
        places = {
            name: index for operator in self._model.operators for name, index in self._weights_of(operator).items()
        }
        return self._model.with_constants({places[name]: values for name, values in weights.items()})

    def _call(self, operator: Any) -> Call:
        model, label = self._model, self._model.label_of(operator)
        call = Call(model.names[operator.outputs[0]], "other", label, CONVENTIONS, handle=operator)
        found = {name: model.constant(index) for name, index in self._weights_of(operator).items()}
        call.weights = {name: values for name, values in found.items() if values is not None}
        if call.weights and len(call.weights) == len(found):
            call.kind, layout = _LAYERS[label]
            named = zip(call.weights, _ROLES, (layout, ""), strict=False)
            call.slots = [Slot(name, (role,), stored) for name, role, stored in named]
        if call.kind == "conv":
            options = operator.builtinOptions
            call.config["stride"] = (options.strideH, options.strideW)
            call.config["dilation"] = (options.dilationHFactor, options.dilationWFactor)
        return call

    def trace(self, inputs: Inputs, weights: Weights | None = None, *, inner: bool = True) -> Trace:
        if weights:
            return LiteRunner(self._with_weights(weights)).trace(inputs, inner=inner)
        model = self._model if inner else self._whole
        values = self._values(self._feed(inputs), inner=inner)
        makers = {
            index: Call(name, "input", "input", CONVENTIONS, outputs=[values[index]])
            for name, index in model.inputs.items()
        }
        calls = list(makers.values())
        for operator in model.operators if inner else ():
            fed = [index for index in numbers(operator.inputs) if index in makers]
            made = [index for index in numbers(operator.outputs) if index in values]
            if not fed or not made or model.label_of(operator) == _NO_DATAFLOW:
                continue
            call = self._call(operator)
            call.parents = list(dict.fromkeys(makers[index] for index in fed))
            call.inputs, call.outputs = [values[index] for index in fed], [values[index] for index in made]
            makers |= dict.fromkeys(made, call)
            calls.append(call)
        for name, index in model.outputs.items():
            if index in values:
                parents = [makers[index]] if index in makers else []
                calls.append(Call(name, "output", "output", CONVENTIONS, parents, [values[index]], [values[index]]))
        return Trace(calls, named=True)

    def watch_operations(self, inputs: Inputs, make_sink: SinkMaker[Made], *, fused: bool) -> Made:
        model, sink = self._model, make_sink(np.asarray)
        computed = self._values(self._feed(inputs), inner=True)
        values = {model.names[index]: found for index, found in computed.items() if index >= 0}
        for name, stored in self.weights().items():
            values[name] = stored
            if stored.size > 1 and stored.dtype.kind == "f":
                sink.weight(stored, name)
        sink.inputs({name: values[model.names[index]] for name, index in model.inputs.items()})
        nodes = [
            self._node(operator)
            for operator in model.operators
            if model.label_of(operator) != _NO_DATAFLOW and operator.outputs[0] not in model.unpacking
        ]
        return of_graph(sink, nodes, values, {name: model.names[index] for name, index in model.outputs.items()})

    def _node(self, operator: Any) -> Node:
        model = self._model
        inputs, outputs = (
            [model.names[index] if index >= 0 else "" for index in numbers(side)]
            for side in (operator.inputs, operator.outputs)
        )
        options = vars(operator.builtinOptions) if operator.builtinOptions else {}
        settings: dict[str, object] = {name: value for name, value in options.items() if isinstance(value, int | float)}
        settings["fusedActivationFunction"] = lite_files.activation_of(operator)
        return Node(outputs[0], model.label_of(operator), inputs, outputs, settings, partial(_compute, model, operator))

    def rerun(self, call: Call, weights: Weights | None = None, **config: object) -> list[Array]:
        if not call.weights:
            return super().rerun(call, weights, **config)
        operands = [call.inputs[0], *{**call.weights, **(weights or {})}.values()]
        return _compute(self._model, call.handle, {str(place): values for place, values in enumerate(operands)})

    def weights(self) -> dict[str, Array]:
        model = self._model
        read = {index for operator in model.operators for index in numbers(operator.inputs)}
        packed = {int(operator.inputs[0]) for operator in model.unpacking.values()}
        found = {model.names[index]: model.constant(index) for index in sorted(read - packed) if index >= 0}
        return {name: values for name, values in found.items() if values is not None}

    @contextmanager
    def amplified(self, names: Collection[str], gain: float) -> Iterator[None]:
        calls = map(self._call, self._model.operators)
        louder = {name: values * gain for call in calls for name, values in call.weights.items() if name in names}
        with self._running(self._with_weights(louder)):
            yield
