"""The ways to read a saved graph: by the Keras config beside it, for any batch, and exactly as it is."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import tensorflow.compat.v1 as tf

from porter.frameworks.tf_graph.lowering import (
    arithmetic_patterns,
    cells,
    gradient_workaround,
    inputs,
    keras_config,
    layer_patterns,
)
from porter.frameworks.tf_graph.lowering.reader import GraphSource, Reader
from porter.frameworks.tf_graph.lowering.rewriter import Rewriter, scopes
from porter.frameworks.tf_graph.nodes import consumers
from porter.frameworks.tf_graph.saved import SavedGraph
from porter.network.steps import LOOP, Edge, Needs, Network, Owner, Reading, Sizes
from porter.support.arrays import Array

_STATISTICS = re.compile(
    r"moving|running|pop_|(^|[/_])(mean|var|variance|std|count)(_\d+)?$|ExponentialMoving", re.IGNORECASE
)
_CONSTANT = re.compile(r"Const|__cf__|(^|/)(zeros|ones)(_\d+)?$")
_READ = re.compile(r"/(read|ReadVariableOp(_\d+)?)$")


def readings(model: SavedGraph, needs: Needs) -> Iterator[Reading]:
    for reading in _each_way(model, needs):
        reading.assumptions = [*reading.assumptions, *model.ends.choices]
        yield reading


def _each_way(model: SavedGraph, needs: Needs) -> Iterator[Reading]:
    yield from keras_config.readings(model, needs)
    shapes = inputs.shapes(model, needs.example)
    if all(shape[:1] == (1,) for shape, _ in shapes) and not model.changes_itself:
        yield _reading(model, [((None, *shape[1:]),) * 2 for shape, _ in shapes], frees_batch=True)
    yield _reading(model, shapes, frees_batch=False)


def _was_variable(name: str, readers: Sequence[str]) -> bool:
    """Guess whether a constant is a frozen variable. Others are named `Const`, or after their operation."""
    is_argument = any(name.rpartition("/")[0] == reader for reader in readers)
    return any(map(_READ.search, readers)) or not (is_argument or _CONSTANT.search(name))


def _weights(model: SavedGraph) -> dict[str, Edge]:
    """Return the variables, and the constants that were variables until the graph was frozen."""
    readers = consumers(model.nodes)
    variables = set(model.variable_names)
    constants = [name for name in model.weight_names if name not in variables]
    names = [*model.variable_names, *(name for name in constants if _was_variable(name, readers[name]))]
    frozen = {
        node.variable.name for node in model.objects.nodes if node.HasField("variable") and not node.variable.trainable
    }
    edges = {}
    for name, values in model.read(names).items():
        label = "/".join(scopes(name))
        trainable = values.dtype.kind == "f" and name not in frozen and not _STATISTICS.search(label)
        dtype = model.tensor(f"{name}:0").dtype.base_dtype.name.replace("resource", values.dtype.name)
        edges[f"{name}:0"] = Edge(
            values.shape, dtype, f"{name}:0", values, is_weight=True, trainable=trainable, label=label
        )
    return edges


def _place(name: str) -> tuple[str, tuple[Owner, ...]]:
    *scope, last = scopes(name)
    return "/".join([*scope[-1:], re.sub(r"(?<=[a-z])(?=[A-Z])", "_", last).lower()]), ()


def _reading(model: SavedGraph, shapes: Sequence[tuple[Sizes, Sizes]], *, frees_batch: bool) -> Reading:
    given = {
        tensor: Edge(shape, model.tensor(tensor).dtype.name, tensor, label=name)
        for (name, tensor), (shape, _) in zip(model.ends.inputs.items(), shapes, strict=True)
    }
    source = GraphSource(dict(model.nodes), model.functions, _place, frees_batch=frees_batch)
    reader = Reader(source, _weights(model) | given)
    outputs = [reader.edge(tensor) for tensor in model.ends.outputs.values()]
    network = Network("", list(given.values()), outputs, reader.steps)
    has_loops = any(step.kind == LOOP for step in reader.steps)
    if not any(step.unreadable for step in network.every_step()):
        rewriter = Rewriter(
            network, source.scratch, is_frozen=not model.variable_names, keeps_state=model.changes_itself
        )
        for recover in (cells.recover, arithmetic_patterns.recover, layer_patterns.recover):
            recover(rewriter)
    _shorten_names(network)
    reading = Reading(
        network,
        [shape for _, shape in shapes],
        places=range(len(outputs)),
        output_names=list(model.ends.outputs),
        named=True,
    )
    reading.left_behind = {"dropout and regularisers, which a graph for inference does not hold": []}
    # A loop that was read from a file has lost what TensorFlow needs to differentiate it.
    if not has_loops:
        reading.gradients = partial(_gradients, model, network)
    return reading


def _shorten_names(network: Network) -> None:
    """Remove the scopes that all layers share from their names."""
    layers = [step for step in network.steps if step.weights]
    levels = zip(*(step.name.split("/")[:-1] for step in layers), strict=False)
    shared = [names[0] for names in itertools.takewhile(lambda names: len(set(names)) == 1, levels)]
    for step in layers:
        step.name = "/".join(step.name.split("/")[len(shared) :])
    network.name = shared[0] if shared else ""


def _gradients(
    model: SavedGraph, network: Network, arrays: Sequence[Array], slopes: Sequence[Array]
) -> Mapping[str, Array] | None:
    stored = [edge for step in network.steps for edge in (*step.inputs, *step.weights.values()) if edge.trainable]
    fed = [edge.name for edge in network.inputs]
    names = [
        *(edge.name for edge in network.inputs if "float" in edge.dtype),
        *dict.fromkeys(edge.name for edge in stored),
    ]
    outputs = [(model.tensor(name), slope) for name, slope in zip(model.ends.outputs.values(), slopes, strict=True)]
    outputs = [(tensor, slope) for tensor, slope in outputs if tensor.dtype.is_floating]
    # A graph that was saved for one sample is given them one by one.
    one_by_one = model.takes_one_sample
    parts = []
    try:
        with model.graph.as_default(), gradient_workaround.safely():
            seeds = [tf.placeholder(tensor.dtype) for tensor, _ in outputs]
            found = tf.gradients([tensor for tensor, _ in outputs], [model.tensor(name) for name in names], seeds)
            wanted = {
                name: tf.convert_to_tensor(tensor)
                for name, tensor in zip(names, found, strict=True)
                if tensor is not None
            }
        for rows in [slice(row, row + 1) for row in range(len(arrays[0]))] if one_by_one else [...]:
            feed = {name: values[rows] for name, values in zip(fed, arrays, strict=True)}
            feed |= {seed.name: slope[rows] for seed, (_, slope) in zip(seeds, outputs, strict=True)}
            with model.undisturbed({}):
                parts.append(model.run(wanted, feed))
    except (*gradient_workaround.NO_GRADIENT, ValueError, TypeError):
        return None
    return {
        name: np.concatenate([part[name] for part in parts])
        if name in fed
        else np.sum([part[name] for part in parts], 0)
        for name in wanted
    }
