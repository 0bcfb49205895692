"""Trace a model into a graph, and note which nodes each call of a layer made.

Keras itself thus says how layers connect, where masks go, and what each version makes of a setting.
"""

import collections
import inspect
import re
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import tensorflow as tf

from porter.frameworks.keras.layers import Layer, children, intercepted, replaced, walk

#: The value of `training` in the trace. It is false, but can be told from a False that the author wrote.
UNSTATED = 0
#: The kinds of call that make one batch of all frames, and part them again.
MERGE_TIME, SPLIT_TIME = "merge time", "split time"
_SCOPE = re.compile(r"porter_call_(\d+)")
_NODE_NAME = re.compile(r"[A-Za-z0-9][\w./-]*", re.ASCII)
_FUSES_ACTIVATION = re.compile(r"(Einsum)?Dense|\w*Conv\dD(Transpose)?")
_CELLS = ("LSTMCell", "GRUCell", "SimpleRNNCell")
_FOR_ANY_RANK = ("Dense", "Activation")


@dataclass(eq=False)
class WatchedCall:
    layer: Layer
    parent: "WatchedCall | None"
    #: The kind of step that the call becomes, if a translator accepts it.
    kind: str
    #: The call's arguments by name, with the inputs first.
    arguments: dict[str, Any] = field(default_factory=dict)
    #: The output tensors. Empty if no translator handles this kind.
    results: list[Any] = field(default_factory=list)
    #: The function, if this call is the activation that was split off a layer.
    function: Callable[..., Any] | None = None

    def lineage(self) -> list["WatchedCall"]:
        return [self, *(self.parent.lineage() if self.parent else ())]


def is_stock(value: object) -> bool:
    return str(getattr(value, "__module__", "")).partition(".")[0] in ("keras", "tf_keras")


def kind_of(layer: Layer) -> str:
    """Return the layer's kind of step. A user's subclass with the name of a Keras class gets a kind of its own."""
    name, cell = type(layer).__name__, type(getattr(layer, "cell", None))
    if name == "RNN" and is_stock(cell) and cell.__name__ in _CELLS:
        return cell.__name__.removesuffix("Cell")
    has_namesake = any(base.__name__ == name and is_stock(base) for base in type(layer).__mro__[1:])
    return f"{name} (not Keras's)" if has_namesake and not is_stock(type(layer)) else name


class Watcher:
    def __init__(self, kinds: Collection[str]) -> None:
        self._kinds = kinds
        self.graph = tf.compat.v1.get_default_graph()
        self._open: WatchedCall | None = None
        self.calls: list[WatchedCall] = []

    def watch(self, model: Layer, stack: ExitStack) -> None:
        for layer in {id(layer): layer for _, layer in [("", model), *walk(model)]}.values():
            stack.enter_context(intercepted(layer, partial(self._intercept, layer)))
            # TensorFlow allows fewer characters in a name than Keras does.
            if not _NODE_NAME.fullmatch(layer.name):
                stack.enter_context(replaced(layer, "name" if "name" in vars(layer) else "_name", "layer"))

    def call_behind(self, node: str) -> WatchedCall:
        """Return the innermost call that made a node."""
        return self.calls[int(["0", *_SCOPE.findall(node)][-1])]

    def operations(self) -> dict[int, collections.Counter[str]]:
        """Count the operations that each layer ran directly, by the layer's id and the operation's type."""
        found = {id(call.layer): collections.Counter[str]() for call in self.calls}
        for operation in self.graph.get_operations():
            if _SCOPE.search(operation.name) and operation.type not in ("Identity", "Const"):
                found[id(self.call_behind(operation.name).layer)][operation.type] += 1
        return found

    def _intercept(self, layer: Layer, run: Callable[..., Any], /, *positional: Any, **named: Any) -> Any:
        # Keras builds layers, and runs a loop's body, in other graphs.
        if tf.compat.v1.get_default_graph() is not self.graph:
            return run(*positional, **named)
        call = WatchedCall(layer, self._open, kind_of(layer))
        if call.kind == "TimeDistributed" and is_stock(layer):
            return self._recorded(call, partial(self._run_time_distributed, call, *positional, **named))
        stated = dict(named)
        if named.get("training") is UNSTATED and is_stock(type(layer)) and not children(layer):
            named["training"] = False
        if call.kind not in self._kinds:
            return self._recorded(call, partial(run, *positional, **named))
        call.arguments = dict(inspect.signature(run).bind(*positional, **stated).arguments)
        call.arguments |= call.arguments.pop("kwargs", {})
        activation = layer.activation if is_stock(layer) and _FUSES_ACTIVATION.fullmatch(call.kind) else None
        with ExitStack() as stack:
            if activation:
                stack.enter_context(replaced(layer, "activation", lambda values: values))
            result = self._recorded(call, partial(run, *positional, **named))
        if activation is None or getattr(activation, "__name__", "") == "linear":
            return result
        second = WatchedCall(layer, self._open, "Activation", {"inputs": result}, function=activation)
        return self._recorded(second, partial(activation, result))

    def _recorded(self, call: WatchedCall, run: Callable[[], Any]) -> Any:
        self.calls.append(call)
        self._open = call
        try:
            with tf.name_scope(f"porter_call_{len(self.calls) - 1}"):
                result = run()
                if call.arguments:
                    result = tf.nest.map_structure(_copy, result)
                    call.results = [tensor for tensor in tf.nest.flatten(result) if tf.is_tensor(tensor)]
                return result
        finally:
            self._open = call.parent

    def _run_time_distributed(self, call: WatchedCall, inputs: Any, training: object = None, mask: Any = None) -> Any:
        """Run a TimeDistributed layer on all frames as one batch, whatever this version of Keras would do."""
        inner, first = call.layer.layer, tf.nest.flatten(inputs)[0]
        if kind_of(inner) in _FOR_ANY_RANK and is_stock(inner):
            return inner(inputs)

        def merged(x: Any) -> Any:
            def run() -> Any:
                return tf.ensure_shape(tf.reshape(x, tf.concat([[-1], tf.shape(x)[2:]], 0)), [None, *x.shape[2:]])

            return self._recorded(WatchedCall(call.layer, call, MERGE_TIME, {"inputs": x}), run)

        def parted(x: Any) -> Any:
            def run() -> Any:
                shape = tf.concat([tf.shape(first)[:2], tf.shape(x)[1:]], 0)
                return tf.ensure_shape(tf.reshape(x, shape), [*first.shape[:2], *x.shape[1:]])

            return self._recorded(WatchedCall(call.layer, call, SPLIT_TIME, {"inputs": [x, first]}), run)

        takes = inspect.signature(type(inner).call).parameters
        options = {"training": training} if "training" in takes else {}
        if "mask" in takes and tf.is_tensor(mask) and mask.shape.rank > 2:
            options["mask"] = merged(mask)
        return tf.nest.map_structure(parted, inner(tf.nest.map_structure(merged, inputs), **options))


def _copy(tensor: Any) -> Any:
    """Copy a call's output, so that it is a distinct tensor even if the layer returned its input."""
    if not tf.is_tensor(tensor):
        return tensor
    copy = tf.identity(tensor)
    if (mask := getattr(tensor, "_keras_mask", None)) is not None:
        copy._keras_mask = mask
    return copy
