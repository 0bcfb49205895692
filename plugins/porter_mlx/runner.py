"""Run an MLX module, and record its layers or its single operations."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import mlx.core as mx
import numpy as np
from mlx import nn
from mlx.utils import tree_flatten, tree_map, tree_unflatten

from porter.plugin import (
    Call,
    ImmutableWeightsRunner,
    Operation,
    OperationSink,
    Recorder,
    Slot,
    Trace,
    call_model,
    call_with,
    gate_roles,
    leaves,
    source_line,
    usual_slot,
)
from porter_mlx import CONVENTIONS, quantized
from porter_mlx.watching import Step, unchanging, watching

Array = np.ndarray[Any, Any]
_KINDS = {
    "conv_transpose": (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    "conv": (nn.Conv1d, nn.Conv2d, nn.Conv3d),
    "dense": nn.Linear,
    "batch_norm": nn.BatchNorm,
    "layer_norm": (nn.LayerNorm, nn.RMSNorm),
    "group_norm": (nn.GroupNorm, nn.InstanceNorm),
    "prelu": nn.PReLU,
    "embedding": nn.Embedding,
    "lstm": nn.LSTM,
    "gru": nn.GRU,
    "rnn": nn.RNN,
}
_GATES = {"lstm": "ifgo", "gru": "rzn", "rnn": "h"}
_RECURRENT_PARTS = {
    "Wx": "weight_ih", "Wxh": "weight_ih", "Wh": "weight_hh", "Whh": "weight_hh", "bias": "bias_ih", "b": "bias_ih",
}  # fmt: skip
_LIBRARIES = (str(Path(nn.__file__).parents[1]), str(Path(__file__).parent))
# It is not wrapped, and so can be used while a run is watched.
_VIEW = mx.view


def _kind(module: Any, path: str) -> str | None:
    """None for a module that only holds others, and for a model of one module, which is all operations."""
    known = next((kind for kind, classes in _KINDS.items() if isinstance(module, classes)), None)
    return known or ("other" if path and len(module.modules()) == 1 else None)


def _config(module: Any, kind: str) -> dict[str, object]:
    config: dict[str, object] = {"training": module.training}
    if isinstance(getattr(module, "eps", None), float):
        config["epsilon"] = module.eps
    if kind.startswith("conv"):
        count = module.weight.ndim - 2
        config |= {
            name: tuple(np.broadcast_to(getattr(module, name), count).tolist()) for name in ("stride", "dilation")
        }
        config["groups"] = getattr(module, "groups", 1)
    return config | ({"functions": ("tanh", "sigmoid")} if kind in _GATES else {})


def _find_slot(call: Call, name: str) -> Slot | None:
    short, rank = name.rpartition(".")[2], call.weights[name].ndim
    if call.kind in _GATES:
        gates, rest = _GATES[call.kind], " i" * (rank > 1)
        if short == "bhn":
            return Slot(name, ("bias_hh_n",))
        layout = f"g o{rest} -> (g o){rest}" if len(gates) > 1 else ""
        return Slot(name, gate_roles((_RECURRENT_PARTS[short],), gates, backward=False), layout)
    if call.kind.startswith("conv") and short == "weight":
        window = " ".join(f"w{axis}" for axis in range(rank - 2))
        return Slot(name, ("weight",), f"{'o i' if call.kind == 'conv' else 'i o'} {window} -> o {window} i")
    return usual_slot(call, name)


def _floats(tree: Any) -> dict[str, Any]:
    return {name: tensor for name, tensor in tree_flatten(tree) if mx.issubdtype(tensor.dtype, mx.floating)}


class _Mirror:
    """Gives each of MLX's arrays a numpy array that stands for it, since numpy cannot read them all."""

    def __init__(self, runner: ImmutableWeightsRunner) -> None:
        self._runner = runner
        #: By where each tensor is stored: its bytes, which keep that place its own, and its values.
        self._known: dict[object, tuple[Array, Array]] = {}

    def of(self, tree: Any) -> Any:
        return tree_map(lambda value: self._values(value) if isinstance(value, mx.array) else value, tree)

    def _values(self, tensor: Any) -> Array:
        # An array's identity does not tell: `+=` keeps it for other values, and a compiled function loses it.
        stored = self._runner.as_array(tensor)
        place = stored.ctypes.data, stored.shape, stored.strides, stored.dtype
        if place not in self._known:
            self._known[place] = stored, self._runner.view(tensor)
        return self._known[place][1]


class MlxRunner(ImmutableWeightsRunner):
    conventions = CONVENTIONS

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._model = model

    def tensors(self) -> dict[str, Any]:
        """The scales of a quantized layer are no weights, but part of how one is stored."""
        packed = {f"{path}.{part}" for path in quantized.layers_of(self._model) for part in ("scales", "biases")}
        return {name: tensor for name, tensor in _floats(self._model.parameters()).items() if name not in packed}

    def put(self, tensors: Mapping[str, Any]) -> None:
        if tensors:
            self._model.update(tree_unflatten(list(tensors.items())))

    def as_tensor(self, values: Array) -> Any:
        is_bfloat16 = values.dtype == ml_dtypes.bfloat16
        return _VIEW(mx.array(values.view(np.uint16)), mx.bfloat16) if is_bfloat16 else mx.array(values)

    def as_array(self, tensor: Any) -> Array:
        if tensor.dtype == mx.bfloat16:
            values: Array = np.asarray(_VIEW(tensor, mx.uint16)).view(ml_dtypes.bfloat16)
            return values
        return np.asarray(unchanging(tensor))

    def quantized_weights(self) -> Iterator[tuple[str, Array, Array]]:
        for path, layer in quantized.layers_of(self._model).items():
            yield f"{path}.weight", self.view(quantized.weight_of(layer)), self.view(quantized.steps_of(layer))

    @contextmanager
    def dequantized(self) -> Iterator[None]:
        layers = quantized.layers_of(self._model)
        try:
            for path, layer in layers.items():
                self._model.update_modules(tree_unflatten([(path, quantized.as_float(layer))]))
            yield
        finally:
            for path, layer in layers.items():
                self._model.update_modules(tree_unflatten([(path, layer)]))

    def entry_point(self) -> Callable[..., object]:
        function: Callable[..., object] = self._model.__call__
        return function

    @contextmanager
    def in_inference(self) -> Iterator[bool]:
        training = [module for module in self._model.modules() if module.training]
        self._model.eval()
        try:
            yield bool(training)
        finally:
            for module in training:
                module._training = True

    @contextmanager
    def seeded(self) -> Iterator[None]:
        state: Any = mx.random.state
        before = state[0]
        mx.random.seed(0)
        try:
            with super().seeded():
                yield
        finally:
            high, low = before.tolist()
            mx.random.seed(high << 32 | low)

    def _arguments(self, inputs: Any) -> Any:
        dtype = next((tensor.dtype for tensor in self.tensors().values() if tensor.ndim > 1), mx.float32)

        def converted(values: Array) -> Any:
            return mx.array(values, dtype) if values.dtype.kind == "f" else mx.array(values)

        if isinstance(inputs, Mapping):
            return {name: converted(values) for name, values in inputs.items()}
        return tuple(map(converted, inputs if isinstance(inputs, tuple) else [inputs]))

    def _call(self, given: Any) -> Any:
        return call_model(lambda: call_with(self._model, self._model.__call__, given))

    def trace(self, inputs: Any, weights: Mapping[str, Array] | None = None, *, inner: bool = True) -> Trace:
        recorder, mirror, scopes = Recorder(CONVENTIONS, _find_slot, np.asarray), _Mirror(self), [""]

        def around(module: Any, path: str, method: Callable[..., Any], positional: Any, named: Any) -> Any:
            kind = None if recorder.depth else _kind(module, path)
            if kind:
                label = type(module).__name__
                call = recorder.begin(path or label, kind, label, mirror.of((positional, named)))
                own = _floats(module.parameters())
                call.weights = {f"{path}.{name}".lstrip("."): mirror.of(tensor) for name, tensor in own.items()}
                call.config, call.handle = _config(module, kind), (module, path, positional, named)
            scopes.append(path)
            recorder.depth += bool(kind)
            result = method(*positional, **named)
            recorder.depth -= bool(kind)
            scopes.pop()
            if kind:
                recorder.end(call, mirror.of(result))
            return result

        def report(step: Step) -> None:
            if not recorder.depth:
                arguments = mirror.of((step.positional, step.named))
                recorder.operation(scopes[-1], step.label, arguments, mirror.of(step.result))

        with self.replaced(weights):
            given = self._arguments(inputs)
            if not inner:
                return recorder.finish(mirror.of(self._call(given)))
            tensors = self.tensors()
            for name, values in mirror.of(tensors).items():
                recorder.weight(values, name, values)
            recorder.constants.update(tensors.keys() - _floats(self._model.trainable_parameters()).keys())
            recorder.inputs(mirror.of(given if isinstance(inputs, Mapping | tuple) else given[0]))
            with watching(self._model, around, report):
                result = self._call(given)
            return recorder.finish(mirror.of(result), list(tensors))

    def rerun(self, call: Call, weights: Mapping[str, Array] | None = None, **config: Any) -> list[Array]:
        if call.handle is None:
            return super().rerun(call, weights, **config)
        module, path, positional, named = call.handle
        own = {**call.weights, **(weights or {})}
        twin = copy.copy(module)
        twin.update(
            tree_unflatten([(name.removeprefix(f"{path}."), mx.array(own[name])) for name in own]) if own else {}
        )
        if "epsilon" in config:
            twin.eps = config["epsilon"]
        return [self.view(tensor) for _, tensor in leaves(twin.eval()(*positional, **named))]

    def watch_operations(self, inputs: Any, make_sink: Callable[..., OperationSink[Any]], *, fused: bool) -> Any:
        sink, mirror, scopes = make_sink(np.asarray), _Mirror(self), [""]

        def around(_: Any, path: str, method: Callable[..., Any], positional: Any, named: Any) -> Any:
            scopes.append(path)
            result = method(*positional, **named)
            scopes.pop()
            return result

        def report(step: Step) -> None:
            arguments = mirror.of({**{str(place): x for place, x in enumerate(step.positional)}, **step.named})
            line = source_line(_LIBRARIES) if sink.needs_place(step.label) else ""
            kernel = None if step.label == "setitem" else partial(self._compute, step.function)
            sink.record(Operation(scopes[-1], step.label, line), arguments, mirror.of(step.result), kernel=kernel)

        with self.replaced():
            given = self._arguments(inputs)
            for name, values in mirror.of(self.tensors()).items():
                sink.weight(values, name)
            sink.inputs(mirror.of(given if isinstance(inputs, Mapping | tuple) else given[0]))
            with watching(self._model, around, report, fused=fused):
                result = self._call(given)
            return sink.finish(mirror.of(result))

    def _compute(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> list[Array]:
        """Compute one operation again. Its positional arguments are called 0, 1 and so on."""
        given = tree_map(lambda x: mx.array(x) if isinstance(x, np.ndarray) else x, dict(arguments))
        positional = [given.pop(name) for name in list(given) if name.isdigit()]
        if function.__name__ == "__getitem__" and isinstance(positional[1], list):
            positional[1] = tuple(positional[1])
        return [self.view(tensor) for _, tensor in leaves(function(*positional, **given))]
