"""Record every layer of a Keras model, and on TensorFlow every operation between them."""

import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from porter.frameworks.keras.layers import children, class_names, intercepted, replaced, variables, walk
from porter.running.arrays import copied
from porter.running.protocol import Call, Inputs, Trace
from porter.running.recorder import Recorder, leaves
from porter.support.arrays import Array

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


def _library(layer: Any) -> Any:
    """keras or tf_keras, whichever the layer is from."""
    return sys.modules[
        next(kind for kind in type(layer).__mro__ if kind.__name__ == "Layer").__module__.partition(".")[0]
    ]


def _kind(layer: Any) -> str | None:
    """None for a layer that only holds others."""
    names = class_names(layer)
    if "Bidirectional" in names:
        return _kind(layer.forward_layer)
    return next((_KINDS[name] for name in names if name in _KINDS), None if children(layer) else "other")


def _cells(layer: Any) -> list[Any]:
    return [one for _, one in walk(layer) if type(one).__name__.endswith("Cell")]


def _config(layer: Any, name: str, training: Any) -> dict[str, Any]:
    names = {
        "strides": "stride",
        "dilation_rate": "dilation",
        "groups": "groups",
        "epsilon": "epsilon",
        "_num_heads": "heads",
    }
    config = {ours: getattr(layer, theirs) for theirs, ours in names.items() if hasattr(layer, theirs)}
    config |= {"training": training is True, "depthwise": type(layer).__name__.startswith("Depthwise")}
    if hasattr(layer, "data_format"):
        config["channels_last"] = layer.data_format == "channels_last"
    if hasattr(layer, "backward_layer"):
        config["backward"] = list(variables(layer.backward_layer, f"{name}/{layer.backward_layer.name}"))
    for cell in _cells(layer)[:1]:
        config["functions"] = tuple(getattr(getattr(cell, key, None), "__name__", "sigmoid") for key in _FUNCTIONS)
    return config


def _fused_activation(layer: Any) -> Any:
    activation = vars(layer).get("activation") if layer.weights and not children(layer) else None
    return activation if callable(activation) and getattr(activation, "__name__", "") != "linear" else None


def _compiled(config: Any, run: Any, *args: Any, **kwargs: Any) -> Any:
    """On the CPU, TensorFlow has some grouped convolutions only as compiled functions."""
    config.run_functions_eagerly(False)
    try:
        return run(*args, **kwargs)
    finally:
        config.run_functions_eagerly(True)


@contextmanager
def undisturbed(model: Any, name: str, weights: Mapping[str, Array] | None) -> Iterator[None]:
    """Run eagerly and without TF32, then put back the weights and the norms' statistics."""
    known = variables(model, name)
    changing = [*(known[key] for key in weights or ()), *model.non_trainable_weights]
    kept = [(variable, variable.numpy().copy()) for variable in changing]
    with ExitStack() as stack:
        if tf := sys.modules.get("tensorflow"):
            stack.callback(tf.config.run_functions_eagerly, tf.config.functions_run_eagerly())
            experimental = tf.config.experimental
            stack.callback(
                experimental.enable_tensor_float_32_execution, experimental.tensor_float_32_execution_enabled()
            )
            tf.config.run_functions_eagerly(True)
            experimental.enable_tensor_float_32_execution(False)
            for _, layer in walk(model):
                if _kind(layer) == "conv" and getattr(layer, "groups", 1) > 1:
                    stack.enter_context(intercepted(layer, partial(_compiled, tf.config)))
        try:
            for key, values in (weights or {}).items():
                known[key].assign(values)
            yield
        finally:
            for variable, values in kept:
                variable.assign(values)


def _run(model: Any, tensors: Any) -> Any:
    parameters = inspect.signature(type(model).call).parameters.values()
    required = [one.name for one in parameters if one.default is one.empty and one.kind is one.POSITIONAL_OR_KEYWORD][
        1:
    ]
    if len(required) > 1 and isinstance(tensors, dict | list):
        return model(*([tensors[name] for name in required] if isinstance(tensors, dict) else tensors))
    return model(tensors)


def _to_tensor(model: Any, values: Array) -> Any:
    library = _library(model)
    return (library.ops if hasattr(library, "ops") else sys.modules["tensorflow"]).convert_to_tensor(values)


@contextmanager
def _operations(recorder: Recorder, scopes: list[str]) -> Iterator[None]:
    """TensorFlow can report each operation that it runs. On other backends, only layers are seen."""
    if "tensorflow" not in sys.modules:
        yield
        return
    from tensorflow.python.framework import op_callbacks

    def seen(kind: str, inputs: Any, _: Any, outputs: Any, *__: Any, **___: Any) -> None:
        if recorder.depth:
            return
        readable = [
            one for one in outputs if hasattr(one, "numpy") and one.dtype.name not in ("resource", "variant", "string")
        ]
        if kind not in ("Shape", "Size", "Rank", "ZerosLike", "OnesLike"):
            recorder.operation(scopes[-1], kind, inputs, readable)

    op_callbacks.add_op_callback(seen)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(seen)


def trace(model: Any, inputs: Inputs, weights: Mapping[str, Array] | None, inner: bool) -> Trace:
    recorder, scopes, convert = Recorder("keras", copied), [""], partial(_to_tensor, model)
    if isinstance(inputs, Mapping):
        tensors: Any = {key: convert(values) for key, values in inputs.items()}
    else:
        tensors = list(map(convert, inputs)) if isinstance(inputs, tuple) else convert(inputs)
    if not model.built:
        _run(model, tensors)

    def around(name: str, layer: Any, run: Any, *args: Any, **kwargs: Any) -> Any:
        kind = None if recorder.depth or (not name and _kind(layer) == "other") else _kind(layer)
        scopes.append(name)
        recorder.depth += bool(kind)
        try:
            return _layer(recorder, name, kind, layer, run, args, kwargs) if kind else run(*args, **kwargs)
        finally:
            recorder.depth -= bool(kind)
            scopes.pop()

    known = variables(model)
    with undisturbed(model, "", weights), ExitStack() as stack:
        if inner:
            for name, variable in known.items():
                for tensor in (variable, getattr(variable, "_value", variable)):
                    recorder.weight(tensor, name, variable)
                    recorder.weight(getattr(tensor, "handle", tensor), name, variable)
            recorder.inputs(tensors)
            for name, layer in {id(one[1]): one for one in [*reversed([*walk(model)]), ("", model)]}.values():
                stack.enter_context(intercepted(layer, partial(around, name, layer)))
            stack.enter_context(_operations(recorder, scopes))
        result = _run(model, tensors)
    return recorder.finish(result, list(known) if inner else ())


def _layer(recorder: Recorder, name: str, kind: str, layer: Any, run: Any, args: Any, kwargs: Any) -> Any:
    label = getattr(vars(layer).get("activation"), "__name__", "") if type(layer).__name__ == "Activation" else ""
    call = recorder.begin(name or layer.name, kind, label or type(layer).__name__, (args, kwargs))
    if not call.parents and "tensorflow" not in sys.modules:
        call.parents = recorder.calls[-1:]
    call.weights = {key: copied(one) for key, one in variables(layer, name).items() if "float" in str(one.dtype)}
    call.config, call.handle = _config(layer, name, kwargs.get("training")), (layer, name, run, args, kwargs)
    if (activation := _fused_activation(layer)) is None:
        recorder.end(call, result := run(*args, **kwargs))
        return result
    # A fused activation is a step of its own, as it is in torch.
    applied: list[Call] = []

    def split(values: Any) -> Any:
        recorder.end(call, values)
        applied.append(recorder.begin(call.name, "other", getattr(activation, "__name__", "activation"), values))
        return activation(values)

    with replaced(layer, "activation", split):
        result = run(*args, **kwargs)
    recorder.end(applied[-1] if applied else call, result)
    return result


def rerun(call: Call, weights: Mapping[str, Array] | None, config: Mapping[str, Any]) -> list[Array]:
    layer, name, run, args, kwargs = call.handle
    with undisturbed(layer, name, weights), ExitStack() as stack:
        if _fused_activation(layer):
            stack.enter_context(replaced(layer, "activation", lambda values: values))
        if "epsilon" in config:
            stack.enter_context(replaced(layer, "epsilon", config["epsilon"]))
        for cell in _cells(layer) if "functions" in config else ():
            for key, function in zip(_FUNCTIONS, config["functions"], strict=True):
                stack.enter_context(replaced(cell, key, _library(layer).activations.get(function)))
        result = run(*args, **(kwargs | {"training": False} if "training" in kwargs else kwargs))
    return [copied(one) for _, one in leaves(result)]
