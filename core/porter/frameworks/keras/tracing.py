"""Record every layer of a Keras model, and on TensorFlow every operation between them."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from porter.frameworks import gpus
from porter.frameworks.keras import CONVENTIONS, running
from porter.frameworks.keras.layers import (
    Layer,
    children,
    class_names,
    intercepted,
    library_of,
    replaced,
    variables,
    walk,
)
from porter.frameworks.keras.running import undisturbed
from porter.frameworks.keras.slots import find_slot
from porter.running.calling import into_model
from porter.running.recorder import Recorder, leaves
from porter.running.runner import Weights
from porter.running.trace import Call, Trace
from porter.support.arrays import Array, Inputs, copied

_KINDS = {
    **{f"Conv{rank}DTranspose": "conv_transpose" for rank in (1, 2, 3)},
    **{f"{kind}Conv{rank}D": "conv" for kind in ("", "Depthwise") for rank in (1, 2, 3)},
    **{f"SeparableConv{rank}D": "other" for rank in (1, 2)},
    "Dense": "dense", "BatchNormalization": "batch_norm", "LayerNormalization": "layer_norm",
    "RMSNormalization": "layer_norm", "GroupNormalization": "group_norm", "PReLU": "prelu", "Embedding": "embedding",
    "LSTM": "lstm", "GRU": "gru", "SimpleRNN": "rnn", "RNN": "other", "MultiHeadAttention": "attention",
    "TimeDistributed": "other",
}  # fmt: skip
_FUNCTIONS = ("activation", "recurrent_activation")
_CONFIG_NAMES = {
    "strides": "stride", "dilation_rate": "dilation", "groups": "groups", "epsilon": "epsilon", "_num_heads": "heads",
}  # fmt: skip
# They read a tensor's shape or type, not its values.
_NO_DATAFLOW = ("Shape", "Size", "Rank", "ZerosLike", "OnesLike")
_NOT_NUMBERS = ("resource", "variant", "string")


@dataclass(frozen=True)
class _Handle:
    """What it takes to run a layer again."""

    layer: Layer
    name: str
    run: Callable[..., object]
    positional: tuple[object, ...]
    named: dict[str, object]


def _kind(layer: Layer) -> str | None:
    """None for a layer that only holds others."""
    names = class_names(layer)
    if "Bidirectional" in names:
        return _kind(layer.forward_layer)
    for name in names:
        if name in _KINDS:
            return _KINDS[name]
    return None if children(layer) else "other"


def _label(layer: Layer) -> str:
    name = type(layer).__name__
    return getattr(vars(layer).get("activation"), "__name__", name) if name == "Activation" else name


def _cells(layer: Layer) -> list[Layer]:
    return [child for _, child in walk(layer) if type(child).__name__.endswith("Cell")]


def _config(layer: Layer, name: str, training: object) -> dict[str, object]:
    config = {ours: getattr(layer, theirs) for theirs, ours in _CONFIG_NAMES.items() if hasattr(layer, theirs)}
    config["training"] = training is True
    config["depthwise"] = type(layer).__name__.startswith("Depthwise")
    if hasattr(layer, "data_format"):
        config["channels_last"] = layer.data_format == "channels_last"
    if hasattr(layer, "backward_layer"):
        config["backward"] = list(variables(layer.backward_layer, f"{name}/{layer.backward_layer.name}"))
    if cells := _cells(layer):
        config["functions"] = tuple(getattr(getattr(cells[0], key, None), "__name__", "sigmoid") for key in _FUNCTIONS)
        config["chooses_functions"] = True
    return config


def _fused_activation(layer: Layer) -> Callable[[object], object] | None:
    if not layer.weights or children(layer):
        return None
    activation = vars(layer).get("activation")
    return activation if callable(activation) and getattr(activation, "__name__", "") != "linear" else None


class _KerasTracer:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._scopes = [""]

    def watch(self, model: Layer, stack: ExitStack) -> None:
        seen: set[int] = set()
        for name, layer in [("", model), *walk(model)]:
            if id(layer) not in seen:
                seen.add(id(layer))
                stack.enter_context(intercepted(layer, partial(self._around, name, layer)))
        # TensorFlow can report each operation that it runs. On other backends, only layers are seen.
        if "tensorflow" in sys.modules:
            from tensorflow.python.framework import op_callbacks

            op_callbacks.add_op_callback(self._operation)
            stack.callback(op_callbacks.remove_op_callback, self._operation)

    def _operation(
        self, kind: str | bytes, inputs: object, _: object, outputs: Sequence[Any], *__: object, **___: object
    ) -> None:
        # TensorFlow's slow path names its operations in bytes.
        kind = kind.decode() if isinstance(kind, bytes) else kind
        if self._recorder.depth or kind in _NO_DATAFLOW:
            return
        readable = [tensor for tensor in outputs if hasattr(tensor, "numpy") and tensor.dtype.name not in _NOT_NUMBERS]
        self._recorder.operation(self._scopes[-1], kind, inputs, readable)

    def _around(
        self, name: str, layer: Layer, run: Callable[..., object], /, *positional: object, **named: object
    ) -> object:
        recorder, kind = self._recorder, _kind(layer)
        self._scopes.append(name)
        try:
            # A model of one layer is all operations.
            if recorder.depth or kind is None or (kind == "other" and not name):
                return into_model(run, *positional, **named)
            recorder.depth += 1
            try:
                return self._record(kind, _Handle(layer, name, run, positional, named))
            finally:
                recorder.depth -= 1
        finally:
            self._scopes.pop()

    def _record(self, kind: str, handle: _Handle) -> object:
        recorder, layer = self._recorder, handle.layer
        call = recorder.begin(handle.name or layer.name, kind, _label(layer), (handle.positional, handle.named))
        if not call.parents and "tensorflow" not in sys.modules:
            call.parents = recorder.calls[-1:]
        own = variables(layer, handle.name)
        call.weights = {name: copied(variable) for name, variable in own.items() if "float" in str(variable.dtype)}
        call.config = _config(layer, handle.name, handle.named.get("training"))
        call.handle = handle
        steps = [call]
        with ExitStack() as stack:
            if activation := _fused_activation(layer):
                stack.enter_context(replaced(layer, "activation", partial(self._activate, activation, steps)))
            result = into_model(handle.run, *handle.positional, **handle.named)
        recorder.end(steps[-1], result)
        return result

    def _activate(self, activation: Callable[[object], object], steps: list[Call], values: object) -> object:
        """A fused activation is a step of its own, as it is in torch."""
        self._recorder.end(steps[0], values)
        label = getattr(activation, "__name__", "activation")
        steps.append(self._recorder.begin(steps[0].name, "other", label, values))
        return into_model(activation, values)


def _constants(model: Layer, known: Mapping[str, Any]) -> list[str]:
    """A frozen layer's weights were learned, though they are not trainable now."""
    frozen = {
        name for name, layer in [("", model), *walk(model)] if not layer.trainable and not hasattr(layer, "adapt")
    }
    return [
        name for name, variable in known.items() if not variable.trainable and name.rpartition("/")[0] not in frozen
    ]


def trace(model: Layer, inputs: Inputs, weights: Weights | None, inner: bool, first: Inputs | None = None) -> Trace:
    """`first` is for a call before the one that is recorded."""
    recorder = Recorder(CONVENTIONS, find_slot)
    tensors = running.as_tensors(model, inputs)
    if not model.built:
        running.call(model, tensors)
    if running.backend_of(model) == "torch":
        with undisturbed(model, "", weights):
            gpus.rehearse(lambda: running.call(model, running.as_tensors(model, inputs)))
    known = variables(model) if inner else {}
    with undisturbed(model, "", weights), ExitStack() as stack:
        if first is not None:
            running.call(model, running.as_tensors(model, first))
        for name, variable in known.items():
            for tensor in (variable, getattr(variable, "_value", variable)):
                recorder.weight(tensor, name, variable)
                recorder.weight(getattr(tensor, "handle", tensor), name, variable)
        if inner:
            recorder.constants.update(_constants(model, known))
            recorder.inputs(tensors)
            _KerasTracer(recorder).watch(model, stack)
        result = running.call(model, tensors)
    return recorder.finish(result, list(known))


def rerun(call: Call, weights: Weights | None, config: Mapping[str, Any]) -> list[Array]:
    handle: _Handle = call.handle
    layer, named = handle.layer, dict(handle.named)
    if "training" in named:
        named["training"] = False
    with undisturbed(layer, handle.name, weights), ExitStack() as stack:
        if _fused_activation(layer):
            stack.enter_context(replaced(layer, "activation", lambda values: values))
        if "epsilon" in config:
            stack.enter_context(replaced(layer, "epsilon", config["epsilon"]))
        if "functions" in config:
            for cell in _cells(layer):
                for key, function in zip(_FUNCTIONS, config["functions"], strict=True):
                    stack.enter_context(replaced(cell, key, library_of(layer).activations.get(function)))
        result = into_model(handle.run, *handle.positional, **named)
    return [copied(tensor) for _, tensor in leaves(result)]
