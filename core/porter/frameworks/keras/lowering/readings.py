"""Read a Keras model as a network: layers where there is a translator, and operations where there is none."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from porter.frameworks.keras import repairs, running, training_only
from porter.frameworks.keras.layers import Layer, class_names, walk
from porter.frameworks.keras.lowering import inputs, layer_calls, layer_names, strings
from porter.frameworks.keras.lowering.call_trace import UNSTATED, Watcher, is_stock
from porter.frameworks.tf_graph import inlining
from porter.frameworks.tf_graph.lowering import gradient_workaround
from porter.frameworks.tf_graph.lowering.reader import GraphSource, LayerCall, Reader
from porter.network.builder import Builder
from porter.network.reading import Needs, Reading
from porter.network.steps import Edge, Network, Sizes, constant, needed, weight
from porter.running.recorder import leaves
from porter.support.arrays import Array
from porter.support.errors import PorterError
from porter.support.modules import failure


@dataclass
class _Traced:
    watcher: Watcher
    result: Any
    arguments: Sequence[Any]


def readings(model: Layer, needs: Needs) -> Iterator[Reading]:
    if running.backend_of(model) != "tensorflow":
        raise PorterError(
            f"Keras runs on {running.backend_of(model)} here. To translate, set KERAS_BACKEND=tensorflow."
        )
    problem, has_read, whole = None, False, model
    model, vocabularies = strings.from_ids_on(whole)
    for edges, shapes, named in inputs.alternatives(model, needs.example):
        try:
            traced = _trace(model, edges, named, needs)
        except Exception as error:  # the model's own code may raise anything
            problem = error
            continue
        has_read = True
        reading = _reading(model, traced, edges, shapes, named, needs)
        past = repairs.history(whole)
        reading.rebuilt, reading.assumptions = past.rebuilt, past.assumptions
        reading.left_behind = past.left_behind | dict(reading.left_behind)
        reading.oracle, reading.vocabularies = model if vocabularies else None, vocabularies
        yield reading
    if problem and not has_read:
        raise PorterError(
            f"{model.name} cannot be traced: {failure(problem)}\nIts code must not branch on a tensor's values."
        )


def _trace(model: Layer, edges: Sequence[Edge], named: bool, needs: Needs, training: object = UNSTATED) -> _Traced:
    found = []

    def run(*tensors: Any) -> None:
        watcher = Watcher({*needs.kinds, *layer_calls.READERS})
        with ExitStack() as stack:
            watcher.watch(model, stack)
            result = running.call(model, inputs.structured(tensors, edges, named=named), training=training)
        found.append(_Traced(watcher, result, tensors))

    tf.function(run, autograph=False).get_concrete_function(*(tf.TensorSpec(edge.shape, edge.dtype) for edge in edges))
    return found[-1]


def _backend_variable(variable: Any) -> Any:
    return variable if isinstance(variable, tf.Variable) else variable.value


def _weights(model: Layer) -> dict[int, Edge]:
    """Return an edge for each weight, by the id of its variable."""
    trainable = {id(variable) for variable in model.trainable_weights}
    edges = {}
    # Inner layers come last, so a weight is named after the innermost layer that has it.
    for path, layer in [("", model), *walk(model)]:
        for variable in [
            *getattr(layer, "_trainable_variables", ()),
            *getattr(layer, "_non_trainable_variables", ()),
        ] or layer.weights:
            role = str(variable.name).rpartition("/")[2].removesuffix(":0")
            label = layer_names.weight_label(layer, variable, role)
            edges[id(variable)] = (variable, f"{path}/{role}".lstrip("/"), label)
    found: dict[int, Edge] = {}
    names: set[str] = set()
    for key, (variable, name, label) in edges.items():
        values = np.asarray(variable.numpy())
        name += f" {len(found)}" if name in names else ""
        names.add(name)
        found[key] = weight(values, name, label, trainable=key in trainable)
        found[key].layer = label
    return found


def _captured(model: Layer, graph: Any, weights: Mapping[int, Edge]) -> dict[str, Edge]:
    """Return the weights and constants that the graph captures, by the names of their placeholders."""
    by_handle = {id(_backend_variable(variable).handle): weights[id(variable)] for variable in model.weights}
    for variable in graph.variables:
        if id(variable.handle) not in by_handle:
            by_handle[id(variable.handle)] = weight(np.asarray(variable.numpy()), variable.name, trainable=False)
    known = {}
    for outside, placeholder in graph.captures:
        if id(outside) in by_handle:
            known[placeholder.name] = by_handle[id(outside)]
        elif outside.dtype != tf.resource:
            known[placeholder.name] = constant(outside.numpy())
    return known


def _reading(
    model: Layer, traced: _Traced, edges: list[Edge], shapes: list[Sizes], named: bool, needs: Needs
) -> Reading:
    watcher, names, weights = traced.watcher, layer_names.Naming(), _weights(model)
    calls: list[LayerCall] = []
    for call in watcher.calls:
        described = layer_calls.layer_call(call, weights, needs) if call.results else None
        if described:
            described.step.name, described.step.owners = names.of_step(call)
            for edge in described.step.outputs:
                edge.label = described.step.name
            calls.append(described)

    definition = watcher.graph.as_graph_def(add_shapes=True)
    functions = {function.signature.name: function for function in definition.library.function}
    known = _captured(model, watcher.graph, weights) | {
        tensor.name: edge for tensor, edge in zip(traced.arguments, edges, strict=True)
    }
    tensors = [tensor for tensor in tf.nest.flatten(traced.result) if tf.is_tensor(tensor)]
    while True:
        layers = {name: call for call in calls for name in call.outputs}
        source = GraphSource(
            inlining.expanded(definition.node, functions),
            functions,
            lambda node: names.of_operation(watcher.call_behind(node)),
            layers,
        )
        graph = Builder(needs)
        reader = Reader(source, graph, known)
        for edge in edges:
            graph.given(edge)
        outputs = [reader.edge(tensor.name) for tensor in tensors]
        network = Network(layer_names.class_name(model), edges, outputs, needed(graph.steps, outputs))
        if not (shared := _shared_weights(network)):
            break
        calls = [call for call in calls if not shared.intersection(call.step.weights.values())]

    # The runner lists a dict's outputs as the model made them, and Keras sorts them.
    flat = [
        np.array(place) if tf.is_tensor(item) else None for place, item in enumerate(tf.nest.flatten(traced.result))
    ]
    paths = {int(place): path for path, place in leaves(tf.nest.pack_sequence_as(traced.result, flat))}
    reading = Reading(
        network,
        shapes,
        places=[list(paths).index(place) for place in sorted(paths)],
        output_names=_output_names(model, traced.result, paths),
        named=named,
    )
    reading.gradients = partial(_gradients, model, edges, named, weights)
    translated = {call.step.key for call in calls}
    changing = _training_dependent(traced, translated, partial(_trace, model, edges, named, needs, True))
    reading.left_behind = training_only.of_layers(model, changing) | graph.left_behind
    reading.is_shapeless = inputs.is_shapeless(model)
    return reading


def _training_dependent(
    traced: _Traced, translated: Collection[object], in_training: Callable[[], _Traced]
) -> list[Layer]:
    """Find the layers that were read as plain operations and that run different operations in training."""
    suspects = {}
    for call in traced.watcher.calls:
        is_inside = any(id(outer.layer) in translated for outer in call.lineage())
        only_holds = is_stock(type(call.layer)) and "Model" in class_names(call.layer)
        if not is_inside and not only_holds and "training" in inspect.signature(type(call.layer).call).parameters:
            suspects[id(call.layer)] = call.layer
    if not suspects:
        return []
    try:
        before, after = traced.watcher.operations(), in_training().watcher.operations()
    except Exception:  # the model's own code may raise anything
        return list(suspects.values())
    return [layer for key, layer in suspects.items() if before[key] != after.get(key)]


def _output_names(model: Layer, result: object, paths: Mapping[int, str]) -> list[str]:
    own = list(getattr(model, "output_names", None) or ())
    if isinstance(result, Mapping) or len(own) != len(paths):
        return [paths[place] or "output" for place in sorted(paths)]
    return own


def _shared_weights(network: Network) -> set[Edge]:
    """Find the layer weights that are also used elsewhere, as when a head reuses an embedding's table."""

    keys: dict[Edge, set[object]] = {}
    owned: set[Edge] = set()
    for step in network.every_step():
        owned.update(original for edge in step.weights.values() for original in edge.originals())
        for edge in (*step.operands, *step.weights.values()):
            for original in edge.originals():
                keys.setdefault(original, set()).add(step.key)
    return {edge for edge in owned if len(keys[edge]) > 1}


def _gradients(
    model: Layer,
    edges: Sequence[Edge],
    named: bool,
    weights: Mapping[int, Edge],
    arrays: Sequence[Array],
    slopes: Sequence[Array],
) -> Mapping[str, Array] | None:
    tensors = [tf.convert_to_tensor(values) for values in arrays]
    wanted = {edge.name: tensor for edge, tensor in zip(edges, tensors, strict=True) if tensor.dtype.is_floating}
    wanted |= {weights[id(variable)].name: _backend_variable(variable) for variable in model.trainable_weights}
    try:
        with running.undisturbed(model, "", None), gradient_workaround.safely():
            with tf.GradientTape() as tape:
                tape.watch(list(wanted.values()))
                result = running.call(model, inputs.structured(tensors, edges, named=named), training=False)
                outputs = zip(
                    [tensor for tensor in tf.nest.flatten(result) if tf.is_tensor(tensor)], slopes, strict=True
                )
                terms = [tf.reduce_sum(tensor * slope) for tensor, slope in outputs if tensor.dtype.is_floating]
            found = tape.gradient(terms, wanted) if terms else {}
    except gradient_workaround.NO_GRADIENT:
        return None
    return {
        name: np.asarray(tf.convert_to_tensor(gradient)) for name, gradient in found.items() if gradient is not None
    }
