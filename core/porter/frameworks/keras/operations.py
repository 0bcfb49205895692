"""Record the single TensorFlow operations of a Keras model, inside its layers too."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import op_callbacks

from porter.frameworks.keras import running
from porter.frameworks.keras.layers import Layer, intercepted, library_of, variables, walk
from porter.frameworks.tf_graph.nodes import NO_DATAFLOW
from porter.frameworks.tf_graph.operations import is_setting
from porter.running.calling import into_model
from porter.running.operations import Made, OperationSink, SinkMaker, call_model, source_line
from porter.running.survey import Operation
from porter.support.arrays import Array, Inputs, copied

_NOT_NUMBERS = ("resource", "variant", "string")


def _holds_numbers(tensor: Any) -> bool:
    return hasattr(tensor, "numpy") and tensor.dtype.name not in _NOT_NUMBERS


def _view(tensor: Any) -> Array | None:
    if isinstance(tensor, np.ndarray):
        return tensor
    return None if tf.is_tensor(tensor) and not _holds_numbers(tensor) else copied(tensor)


def _compute(
    label: str, attributes: Mapping[str, object], operands: int, results: int, arguments: Mapping[str, object]
) -> list[Array]:
    """Compute one operation again. The first `operands` arguments are its tensors."""
    tensors = [tf.convert_to_tensor(arguments[str(place)]) for place in range(operands)]
    flat = tuple(part for name, value in attributes.items() for part in (name, arguments.get(name, value)))
    outputs = into_model(execute.quick_execute, label.encode(), results, tensors, flat, context.context())
    return [copied(tensor) for tensor in outputs if _holds_numbers(tensor)]


class _OperationCallback:
    def __init__(self, model: Layer, recorder: OperationSink[Any]) -> None:
        self._recorder = recorder
        self._libraries = tuple(f"{Path(str(module.__file__)).parent}{os.sep}" for module in (tf, library_of(model)))
        self._scopes = [""]
        self._is_recording = False

    def inside(self, name: str, run: Callable[..., object], /, *positional: object, **named: object) -> object:
        self._scopes.append(name)
        try:
            return into_model(run, *positional, **named)
        finally:
            self._scopes.pop()

    def operation(
        self, label: str, inputs: Sequence[Any], flat: Sequence[Any], outputs: Sequence[Any], *_: object, **__: object
    ) -> None:
        label = tf.compat.as_str(label)
        if self._is_recording or label in NO_DATAFLOW:
            return
        attributes = dict(zip(map(tf.compat.as_str, flat[::2]), flat[1::2], strict=True)) if flat else {}
        arguments = {str(place): tensor for place, tensor in enumerate(inputs)}
        arguments |= {name: value for name, value in attributes.items() if is_setting(name, value)}
        self._is_recording = True  # reading a variable is an operation too
        try:
            line = source_line(self._libraries) if self._recorder.needs_place(label) else ""
            operation = Operation(self._scopes[-1], label, line)
            kernel = partial(_compute, label, attributes, len(inputs), len(outputs))
            self._recorder.record(operation, arguments, list(filter(_holds_numbers, outputs)), kernel=kernel)
        finally:
            self._is_recording = False


def watch(model: Layer, inputs: Inputs, make_sink: SinkMaker[Made]) -> Made:
    recorder = make_sink(_view)
    for name, variable in variables(model).items():
        values = copied(variable)
        for tensor in (variable, getattr(variable, "_value", variable)):
            recorder.weight(tensor, name, values)
            recorder.weight(getattr(tensor, "handle", tensor), name, values)
    tensors = running.as_tensors(model, inputs)
    recorder.inputs(tensors)
    watcher = _OperationCallback(model, recorder)
    with running.undisturbed(model, "", None), ExitStack() as stack:
        first_names = {id(layer): (name, layer) for name, layer in reversed(list(walk(model)))}
        for name, layer in first_names.values():
            stack.enter_context(intercepted(layer, partial(watcher.inside, name)))
        op_callbacks.add_op_callback(watcher.operation)
        stack.callback(op_callbacks.remove_op_callback, watcher.operation)
        result = call_model(lambda: running.call(model, tensors))
    return recorder.finish(result)
