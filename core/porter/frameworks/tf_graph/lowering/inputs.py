"""Work out the shapes of a graph's inputs. A placeholder may declare none, and a cut never does."""

from collections.abc import Mapping, Sequence

import tensorflow as tf

from porter.frameworks.tf_graph.nodes import Node, Nodes, consumers, data_inputs, node_of, origin
from porter.frameworks.tf_graph.saved import SavedGraph
from porter.network.steps import Sizes
from porter.support.arrays import Array
from porter.support.errors import PorterError

_KEEP_SHAPE = (
    "Identity", "Cast", "Add", "AddV2", "Sub", "Mul", "RealDiv", "Maximum", "Minimum", "BiasAdd", "Relu", "Relu6",
    "Tanh", "Sigmoid", "FusedBatchNorm", "FusedBatchNormV3", "Pad", "MirrorPad", "ResizeBilinear", "MaxPool", "AvgPool",
    "Switch", "Merge",
)  # fmt: skip


def _stored(nodes: Nodes, tensor: str) -> Node:
    return nodes[node_of(origin(nodes, tensor, ["ReadVariableOp"]))]


def _stored_shape(node: Node) -> list[int]:
    if node.op == "Const":
        return [axis.size for axis in node.attr["value"].tensor.tensor_shape.dim]
    return [axis.size for axis in node.attr["shape"].shape.dim] if "shape" in node.attr else []


def _implied_shape(nodes: Nodes, name: str) -> tuple[Sizes, bool] | None:
    """Infer an input's shape from the first weights or reshape that read it. Also return whether it was a reshape."""
    readers, pending = consumers(nodes), [name]
    for current in pending:
        for node in (nodes[reader] for reader in readers[current]):
            if node.op in _KEEP_SHAPE and node.name not in pending:
                pending.append(node.name)
            if len(node.input) < 2 or node_of(data_inputs(node)[0]) != current:
                continue
            other = _stored(nodes, node.input[1])
            weight = _stored_shape(other)
            if node.op in ("Conv2D", "DepthwiseConv2dNative") and len(weight) == 4:
                is_first = "data_format" in node.attr and node.attr["data_format"].s == b"NCHW"
                return ((None, weight[2], None, None) if is_first else (None, None, None, weight[2])), False
            if node.op == "MatMul" and len(weight) == 2:
                return (None, weight[0]), False
            if node.op == "Reshape" and other.op == "Const":
                sizes = tf.make_ndarray(other.attr["value"].tensor).tolist()[1:]
                return (None, *(None if size < 0 else size for size in sizes)), True
    return None


def shapes(model: SavedGraph, example: Mapping[str, Array] | Sequence[Array] | None) -> list[tuple[Sizes, Sizes]]:
    """Return two shapes for each input: the one that the network accepts, and the one to feed it."""
    found = []
    for place, (name, tensor) in enumerate(model.ends.inputs.items()):
        declared = model.tensor(tensor).shape
        if isinstance(example, Mapping):
            given = example.get(name, example.get(tensor))
        else:
            given = example[place] if example and place < len(example) else None
        implied, is_reshaped = _implied_shape(model.nodes, node_of(tensor)) or (None, False)
        # Early versions of TensorFlow wrote an unknown shape as an empty one.
        if declared.rank:
            shape = tuple(declared.as_list())
            if implied and not is_reshaped and len(implied) == len(shape):
                shape = tuple(own or other for own, other in zip(shape, implied, strict=True))
            found.append((shape, shape))
        elif implied and not is_reshaped:
            found.append((implied, implied))
        elif given is not None:
            shape = (None, *given.shape[1:]) if given.ndim else ()
            found.append((shape, shape))
        elif implied:
            found.append(((None, None), implied))
        else:
            raise PorterError(f"{model.path} does not say what shape {name} has. Give a sample of it with --input.")
    return found
