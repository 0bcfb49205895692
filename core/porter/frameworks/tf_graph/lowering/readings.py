"""The ways to read a saved graph: by the Keras config beside it, for any batch, and exactly as it is."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import tensorflow.compat.v1 as tf

from porter.frameworks.tf_graph.lowering import gradient_workaround, inputs, keras_config, names
from porter.frameworks.tf_graph.lowering.reader import GraphSource, Reader
from porter.frameworks.tf_graph.nodes import consumers
from porter.frameworks.tf_graph.saved import SavedGraph
from porter.network.builder import Builder
from porter.network.reading import Needs, Reading
from porter.network.sizes import Free, new_length
from porter.network.steps import Edge, Network, Sizes, needed, weight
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
        yield _reading(model, needs, [((None, *shape[1:]),) * 2 for shape, _ in shapes], new_length())
    yield _reading(model, needs, shapes, None)


def _was_variable(name: str, readers: Sequence[str]) -> bool:
    """Guess whether a constant is a frozen variable. Others are named `Const`, or after their operation."""
    is_argument = any(name.rpartition("/")[0] == reader for reader in readers)
    return any(map(_READ.search, readers)) or not (is_argument or _CONSTANT.search(name))


def _weights(model: SavedGraph) -> dict[str, Edge]:
    """Return the variables, and the constants that were variables until the graph was frozen."""
    readers = consumers(model.nodes)
    variables = set(model.variable_names)
    constants = [name for name in model.weight_names if name not in variables]
    stored = [*model.variable_names, *(name for name in constants if _was_variable(name, readers[name]))]
    frozen = {
        node.variable.name for node in model.objects.nodes if node.HasField("variable") and not node.variable.trainable
    }
    edges = {}
    for name, values in model.read(stored).items():
        label = "/".join(names.scopes(name))
        trainable = values.dtype.kind == "f" and name not in frozen and not _STATISTICS.search(label)
        edges[f"{name}:0"] = edge = weight(values, f"{name}:0", label, trainable=trainable)
        edge.layer = names.of_layer(name)
    return edges


def _reading(model: SavedGraph, needs: Needs, shapes: Sequence[tuple[Sizes, Sizes]], batch: Free | None) -> Reading:
    graph, given = Builder(needs, batch), {}
    for (name, tensor), (shape, _) in zip(model.ends.inputs.items(), shapes, strict=True):
        axes = (batch, *shape[1:]) if batch else shape
        given[tensor] = graph.given(Edge(axes, model.tensor(tensor).dtype.name, tensor, label=name))
    source = GraphSource(dict(model.nodes), model.functions, lambda node: (names.of_step(node), ()))
    reader = Reader(source, graph, _weights(model) | given)
    outputs = [reader.edge(tensor) for tensor in model.ends.outputs.values()]
    network = Network("", list(given.values()), outputs, needed(graph.steps, outputs))
    network.is_frozen, network.keeps_state = not model.variable_names, model.changes_itself
    reading = Reading(
        network,
        [shape for _, shape in shapes],
        places=range(len(outputs)),
        output_names=list(model.ends.outputs),
        named=True,
        frees_batch=bool(batch),
    )
    reading.left_behind = {"dropout and regularisers, which a graph for inference does not hold": []}
    # A loop that was read from a file has lost what TensorFlow needs to differentiate it.
    if not any(step.bodies for step in network.steps):
        reading.gradients = partial(_gradients, model, network)
    return reading


def _gradients(
    model: SavedGraph, network: Network, arrays: Sequence[Array], slopes: Sequence[Array]
) -> Mapping[str, Array] | None:
    stored = [edge for step in network.steps for edge in step.operands if edge.trainable]
    fed = [edge.name for edge in network.inputs]
    asked = [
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
            found = tf.gradients([tensor for tensor, _ in outputs], [model.tensor(name) for name in asked], seeds)
            wanted = {
                name: tf.convert_to_tensor(tensor)
                for name, tensor in zip(asked, found, strict=True)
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
