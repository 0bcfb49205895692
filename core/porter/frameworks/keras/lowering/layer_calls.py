"""Describe a call of a Keras layer as a step, with settings that mean the same in Keras 2 and 3."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from porter.frameworks.keras.layers import Layer, variables
from porter.frameworks.keras.lowering import recurrent, stock_layers
from porter.frameworks.keras.lowering.call_trace import MERGE_TIME, SPLIT_TIME, WatchedCall, is_stock, kind_of
from porter.frameworks.tf_graph.lowering.foreign import type_of
from porter.frameworks.tf_graph.lowering.reader import LayerCall
from porter.network.builder import Builder
from porter.network.reading import Needs
from porter.network.settings import Settings
from porter.network.steps import Edge, Foreign, Step, Untranslatable

READERS = stock_layers.READERS | recurrent.READERS
#: The settings that only training reads, or that the weights and the trace already show.
_WITHOUT_EFFECT = re.compile(
    r"name|dtype|trainable|autocast|dynamic|seed|rng_type|force_generator|\w*(izer|constraint)|activation|use_bias|"
    r"center|scale|depth_multiplier|bias_axes|shared_axes|value_dim|output_shape|input_length|mask_zero|return_state|"
    r"unit_forget_bias|unroll|use_cudnn|implementation|flash_attention|softmax_robust_masking|fused|synchronized|"
    r"renorm\w*|virtual_batch_size|noise_shape"
)
_PARTS = {
    "forward_layer": "forward", "backward_layer": "backward",
    "_query_dense": "query", "_key_dense": "key", "_value_dense": "value", "_output_dense": "output",
}  # fmt: skip
_FUNCTIONS = ("activation", "recurrent_activation")
_TRAINS_OTHERWISE = re.compile(r"BatchNormalization|\w*Dropout\w*|GaussianNoise|MultiHeadAttention")


def _function_name(function: object) -> str | None:
    """Return the name of a Keras or TensorFlow function, or None for one of the user's."""
    home, name = str(getattr(function, "__module__", "")).partition(".")[0], getattr(function, "__name__", None)
    if (home, name) == ("tf_keras", "hard_sigmoid"):
        return "keras_2_hard_sigmoid"
    return name if home in ("keras", "tf_keras", "tensorflow") else None


def _settings(layer: Layer) -> dict[str, Any]:
    if kind_of(layer) == "Bidirectional":
        kinds = {kind_of(layer.forward_layer), kind_of(layer.backward_layer)}
        own = {"kind": kinds.pop() if len(kinds) == 1 else "", "merge_mode": layer.merge_mode}
        return _settings(layer.forward_layer) | own | {"backward": _settings(layer.backward_layer)}
    cell: Layer = getattr(layer, "cell", layer)
    try:
        settings = dict(layer.get_config() if cell is layer else cell.get_config() | layer.get_config())
    except NotImplementedError:
        return {}
    if is_stock(type(cell)):
        settings |= {name: _function_name(getattr(cell, name)) for name in _FUNCTIONS if name in settings}
    if hasattr(layer, "zero_output_for_mask"):
        settings["zero_output_for_mask"] = layer.zero_output_for_mask
    return settings


def _defaults(kind: type) -> dict[str, object]:
    found: dict[str, object] = {}
    for base in reversed(kind.__mro__[:-1]):
        parameters = inspect.signature(vars(base).get("__init__", lambda: None)).parameters
        found |= {name: given.default for name, given in parameters.items() if given.default is not given.empty}
    return found


def _chosen(layer: Layer, settings: Mapping[str, Any]) -> list[str]:
    """List the optional arguments that the layer was given, with other values than their defaults."""
    if kind_of(layer) == "Bidirectional":
        backward = _chosen(layer.backward_layer, settings["backward"] | {"go_backwards": False})
        return _chosen(layer.forward_layer, settings) + backward
    if not is_stock(type(layer)):
        return []
    defaults = _defaults(type(getattr(layer, "cell", layer))) | _defaults(type(layer))
    chosen = [name for name, default in defaults.items() if settings.get(name) not in (None, default)]
    return [name for name in chosen if not _WITHOUT_EFFECT.fullmatch(name)]


def _weights(layer: Layer, edges: Mapping[int, Edge]) -> dict[str, Edge]:
    found = {}
    owners = {f"{word}/": getattr(layer, name) for name, word in _PARTS.items() if hasattr(layer, name)}
    for prefix, owner in (owners or {"": layer}).items():
        for name, variable in variables(owner).items():
            found[prefix + name.rpartition("/")[2]] = edges[id(variable)]
    return found


def layer_call(call: WatchedCall, edges: Mapping[int, Edge], needs: Needs) -> LayerCall | None:
    """Describe the call as one step, or return None if it must be translated operation by operation.

    `edges` maps the id of each variable to its edge.
    """
    layer, (first, *others) = call.layer, call.arguments.items()
    inputs = [tensor for tensor in tf.nest.flatten(first[1]) if tf.is_tensor(tensor)]
    extras: dict[str, Any] = {}
    flags: dict[str, bool] = {}
    for name, value in others:
        tensors = [item for item in tf.nest.flatten(value) if tf.is_tensor(item)]
        extras |= {f"{name}_{place}" if place else name: tensor for place, tensor in enumerate(tensors)}
        flags |= {name: value} if isinstance(value, bool) else {}
    every = [*inputs, *extras.values(), *call.results]
    if (
        flags.get("training")
        or not inputs
        or any(tensor.shape.rank is None or not hasattr(tensor, "op") for tensor in every)
    ):
        return None

    def edge_for(tensor: Any) -> Edge:
        return Edge(*type_of(tensor))

    settings, weights = Settings({}), {}
    if call.function:
        settings = Settings({"activation": _function_name(call.function)})
    elif call.kind not in (MERGE_TIME, SPLIT_TIME):
        own, weights = _settings(layer), _weights(layer, edges)
        flags["is_masked"] = any(getattr(tensor, "_keras_mask", None) is not None for tensor in every)
        settings = Settings(own | flags, _chosen(layer, own))
    step = Step(Foreign(call.kind, settings), "", list(map(edge_for, inputs)), list(map(edge_for, call.results)))
    step.extras = {name: edge_for(tensor) for name, tensor in extras.items()}
    step.weights, step.key = weights, id(layer)
    learning = {edge.trainable for role, edge in step.weights.items() if not role.startswith(("moving_", "renorm_"))}
    if len(learning) > 1 and is_stock(layer):
        return None
    step.is_frozen = learning == {False}
    is_held = flags.get("training") is False or (call.kind == "BatchNormalization" and not layer.trainable)
    step.never_trains = is_held and bool(_TRAINS_OTHERWISE.fullmatch(call.kind))
    is_plugins = needs.accepts(step)
    if not is_plugins and not _is_readable(step, settings):
        return None
    names = {name: tensor.name for name, tensor in extras.items()}
    results = [tensor.name for tensor in call.results]
    return LayerCall(step, [tensor.name for tensor in inputs], names, results, _keep if is_plugins else _read)


def _keep(graph: Builder, step: Step) -> list[Edge]:
    graph.keep(step)
    return step.outputs


def _read(graph: Builder, step: Step) -> list[Edge]:
    found = READERS[step.kind](graph, step, *step.inputs)
    return found.outputs if isinstance(found, Step) else [found] if isinstance(found, Edge) else list(found)


def _is_readable(step: Step, settings: Settings) -> bool:
    if step.kind not in READERS:
        return False
    trial = Builder(Needs())
    for edge in step.operands:
        trial.given(edge)
    try:
        _read(trial, step)
        settings.require_all_read()
    except Untranslatable:
        return False
    return True
