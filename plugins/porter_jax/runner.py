"""Run a JAX model, and record its layers or its single operations from its jaxpr."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from porter.plugin import Call, ImmutableWeightsRunner, NotSupported, Operation, OperationSink, Recorder, Trace
from porter_jax import CONVENTIONS, layers, models
from porter_jax.interpreter import Interpreter, Stored
from porter_jax.layers import Array, Product
from porter_jax.models import Setup
from porter_jax.program import Part, Program, Traced, every_equation, inner_jaxpr

#: What JAX raises for code that needs the values of a tensor while it is traced.
_NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)
_PLAIN = (bool, int, float, str)


@dataclass(frozen=True)
class _Handle:
    """What it takes to run a layer again."""

    part: Part
    inputs: list[Any]
    #: The name of each input that is a weight.
    names: list[str | None]
    product: Product | None


def _holds_numbers(value: Any) -> bool:
    return hasattr(value, "dtype") and not jnp.issubdtype(value.dtype, jax.dtypes.extended)


def _numbers(values: list[Any]) -> list[Any]:
    return list(filter(_holds_numbers, values))


def _run(part: Part, inputs: list[Any]) -> list[Any]:
    """A result must be an object of its own, since the dataflow is followed by identity."""
    return [jnp.copy(x) if any(x is given for given in inputs) else x for x in part.run(inputs)]


class JaxRunner(ImmutableWeightsRunner):
    conventions = CONVENTIONS

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._model, self._is_for_inference = models.of(model), False
        if not self._model.is_pure:
            self.conventions = replace(CONVENTIONS, either_order=True)
        self._compiled: Callable[..., Any] | None = jax.jit(partial(self._model.call, around=None), static_argnums=2)
        self._traces: dict[object, Traced] = {}

    def tensors(self) -> dict[str, Any]:
        return self._model.tensors()

    def put(self, tensors: Mapping[str, Any]) -> None:
        self._model.put(tensors)

    def as_tensor(self, values: Array) -> Any:
        return jnp.asarray(values)

    def as_array(self, tensor: Any) -> Array:
        return np.asarray(tensor)

    def computes_in_16_bits(self) -> bool:
        return self._model.is_narrow()

    def filled_model(self) -> object:
        return self._model.model

    def entry_point(self) -> Callable[..., object]:
        function: Callable[..., object] = self._model.model.__call__ if self._model.is_pure else self._model.model
        return function

    def save(self, path: Path, note: str) -> None:
        path.write_bytes(self._model.serialized())

    @contextmanager
    def in_inference(self) -> Iterator[bool]:
        before, self._is_for_inference = self._is_for_inference, True
        try:
            yield self._model.is_training()
        finally:
            self._is_for_inference = before

    @property
    def _setup(self) -> Setup:
        return Setup(self.is_widened, self._is_for_inference)

    def _arguments(self, inputs: Any) -> Any:
        """Floats get the type of the weights, unless the model is a function. That gets numpy's arrays."""
        floats = (tensor.dtype for tensor in self.tensors().values() if tensor.ndim > 1)
        dtype = next(floats, np.float32)

        def converted(values: Array) -> Any:
            return (
                jnp.asarray(values, dtype if values.dtype.kind == "f" else None)
                if self._model.is_pure
                else values.copy()
            )

        if isinstance(inputs, Mapping):
            return {name: converted(values) for name, values in inputs.items()}
        return tuple(map(converted, inputs if isinstance(inputs, tuple) else [inputs]))

    def _outputs(self, inputs: Any) -> Any:
        arguments = self.tensors(), self._arguments(inputs), self._setup
        # A compiled function gets a dict in the order of its keys, and the model may take its values by position.
        if self._compiled and self._model.is_pure and not isinstance(inputs, Mapping):
            try:
                return self._compiled(*arguments)
            except (*_NEEDS_VALUES, TypeError):
                self._compiled = None
        return self._model.call(*arguments, None)

    def _traced(self, given: Any) -> Traced:
        flat, tensors = list(given.values() if isinstance(given, dict) else given), self.tensors()
        names, setup = list(tensors), self._setup

        def call(weights: list[Any], arrays: list[Any], around: models.Around) -> Any:
            inputs = dict(zip(given, arrays, strict=True)) if isinstance(given, dict) else tuple(arrays)
            return self._model.call(dict(zip(names, weights, strict=True)), inputs, setup, around)

        key = setup, isinstance(given, dict) and tuple(given), tuple((x.shape, x.dtype) for x in flat)
        if key not in self._traces or not self._model.is_pure:
            try:
                self._traces = {key: Traced(call, list(tensors.values()), flat)}
            except Exception as error:  # a function may do anything that only works on real arrays
                raise NotSupported("JAX cannot trace the model, so porter sees only its outputs") from error
        return self._traces[key]

    def _interpret(self, traced: Traced, program: Program, given: Any, interpreter: Interpreter) -> Any:
        tensors, named = self.tensors(), self._model.names_by_id() if not self._model.is_pure else {}
        for name, tensor in tensors.items():
            interpreter.add_weight(tensor, Stored(name, name))
        for tensor in (tensor for tensor in program.constants if id(tensor) in named):
            interpreter.add_weight(tensor, Stored(named[id(tensor)], named[id(tensor)]))
        results = interpreter.run(program, [*tensors.values(), *(given.values() if isinstance(given, dict) else given)])
        return jax.tree.unflatten(jax.tree.structure(traced.result), results)

    def _note_row(self, stored: Stored) -> None:
        if stored.position and self._model.is_pure:
            self.rows[stored.name] = stored.stack, stored.position

    def trace(self, inputs: Any, weights: Mapping[str, Array] | None = None, *, inner: bool = True) -> Trace:
        recorder = Recorder(self.conventions, layers.find_slot, self.view)
        with self.replaced(weights):
            given = self._arguments(inputs)
            try:
                traced = self._traced(given) if inner else None
            except NotSupported:
                traced = None
            if traced is None:
                return recorder.finish(self._outputs(inputs))
            untrained = self._model.untrained()

            def on_weight(tensor: Any, stored: Stored) -> None:
                self._note_row(stored)
                recorder.weight(tensor, stored.name, tensor)
                recorder.constants.update([stored.name] * (stored.stack in untrained))

            def on_part(part: Part, path: str, operands: list[Any]) -> list[Any]:
                return self._record(recorder, interpreter, part, path, operands)

            interpreter = Interpreter(on_weight, on_part)
            recorder.inputs(given if isinstance(inputs, Mapping | tuple) else given[0])
            result = self._interpret(traced, traced.by_layers, given, interpreter)
            return recorder.finish(result, list(self.variables()))

    def _record(
        self, recorder: Recorder, interpreter: Interpreter, part: Part, path: str, operands: list[Any]
    ) -> list[Any]:
        names = [stored and stored.name for stored in map(interpreter.weight_of, operands)]
        weights = {name: self.view(x) for name, x in zip(names, operands, strict=True) if name}
        equations = list(every_equation(part.equations))
        product = layers.product_in(equations, weights) if len(weights) < len(operands) else None
        # A bare product with a matrix is left to the general rules, which also find its bias.
        if part.layer is None and (product is None or len(product.shape) == 2):
            results = _run(part, operands)
            recorder.operation(path, part.label, _numbers(operands), _numbers(results))
            return results
        label, kind, config = part.layer.description if part.layer else ("einsum", "dense", {})
        kind, product = ("dense", product) if product and kind in ("other", "dense") else (kind, None)
        others = [x for name, x in zip(names, operands, strict=True) if not name and _holds_numbers(x)]
        live = [x for x in others if recorder.is_computed(x)]
        path = (part.layer and (path or label)) or next(iter(weights))
        call = recorder.begin(path, kind, label, live or others)
        call.weights, call.config = (
            weights | recorder.weights_behind(others),
            {**config, **layers.config_of(kind, equations)},
        )
        call.handle, results = _Handle(part, operands, names, product), _run(part, operands)
        recorder.end(
            call, sorted(_numbers(results), key=lambda x: -x.ndim) if "functions" in config else _numbers(results)
        )
        if product and call.inputs:
            call.inputs[0] = product.flat(call.inputs[0], product.summed)
            call.outputs[0] = product.flat(call.outputs[0], product.kept)
        return results

    def rerun(self, call: Call, weights: Mapping[str, Array] | None = None, **config: Any) -> list[Array]:
        handle: _Handle | None = call.handle
        if handle is None:
            return super().rerun(call, weights, **config)
        own = {**call.weights, **(weights or {})}
        before = call.config.get("epsilon")
        epsilon: Any = config.get("epsilon", before)
        if call.kind == "batch_norm":
            # Its equations may be those of training.
            roles = {"scale": 1.0, "bias": 0.0} | {name.rpartition(".")[2]: values for name, values in own.items()}
            if {"mean", "var"} <= set(roles):
                return [
                    (call.inputs[0] - roles["mean"]) / np.sqrt(roles["var"] + epsilon) * roles["scale"] + roles["bias"]
                ]

        def with_epsilon(value: Any) -> Any:
            is_epsilon = before is not None and np.ndim(value) == 0 and np.float32(value) == np.float32(before)
            return np.asarray(epsilon, np.asarray(value).dtype) if is_epsilon else value

        operands = [
            jnp.asarray(own[name], x.dtype) if name else x for name, x in zip(handle.names, handle.inputs, strict=True)
        ]
        results = list(map(self.view, _numbers(handle.part.run(operands, with_epsilon))))
        if handle.product:
            return [handle.product.flat(results[0], handle.product.kept)]
        return sorted(results, key=lambda values: -values.ndim) if "functions" in call.config else results

    def watch_operations(self, inputs: Any, make_sink: Callable[..., OperationSink[Any]], *, fused: bool) -> Any:
        given, sink = self._arguments(inputs), make_sink(self.view)
        traced = self._traced(given)

        def on_weight(tensor: Any, stored: Stored) -> None:
            self._note_row(stored)
            sink.weight(tensor, stored.name)

        def on_part(part: Part, path: str, operands: list[Any]) -> list[Any]:
            results, line = _run(part, operands), part.line if sink.needs_place(part.label) else ""
            atoms = part.equations[0].invars if len(part.equations) == 1 else part.inputs
            values = dict(zip(part.inputs, operands, strict=True))
            every = [np.asarray(x.val) if isinstance(x, core.Literal) else values[x] for x in atoms]
            arguments = {str(place): x for place, x in enumerate(every) if _holds_numbers(x)} | _settings(part)
            kernel = partial(self._compute, part, atoms, every)
            sink.record(Operation(path, part.label, line), arguments, _numbers(results), kernel=kernel)
            return results

        sink.inputs(given if isinstance(inputs, Mapping | tuple) else given[0])
        return sink.finish(self._interpret(traced, traced.by_operations, given, Interpreter(on_weight, on_part)))

    def _compute(self, part: Part, atoms: list[Any], before: list[Any], arguments: Mapping[str, Any]) -> list[Array]:
        """Compute one operation again. Its tensors are the arguments 0, 1 and so on."""
        every = [
            jnp.asarray(arguments[str(place)], atom.aval.dtype) if str(place) in arguments else x
            for place, (atom, x) in enumerate(zip(atoms, before, strict=True))
        ]
        both = list(zip(atoms, every, strict=True))
        literals = iter([x for atom, x in both if isinstance(atom, core.Literal)])
        values = {atom: x for atom, x in both if not isinstance(atom, core.Literal)}
        results = part.run([values[atom] for atom in part.inputs], lambda value: next(literals, value))
        return list(map(self.view, _numbers(results)))


def _settings(part: Part) -> dict[str, object]:
    """The parameters of a single primitive that are plain numbers, or tuples of them."""
    if len(part.equations) > 1 or inner_jaxpr(part.equations[0]) is not None:
        return {}
    options = part.equations[0].params.items()
    plain = {name: value for name, value in options if all(isinstance(x, _PLAIN) for x in jax.tree.leaves(value))}
    return {name: value for name, value in plain.items() if name not in ("name", "dimension_numbers")}
