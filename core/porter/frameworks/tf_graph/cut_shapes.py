"""What a graph knew of a tensor's shape before it was cut there."""

from contextlib import suppress

import tensorflow.compat.v1 as tf

from porter.frameworks.tf_graph import guard
from porter.frameworks.tf_graph.nodes import Nodes, node_of, split, upstream


def restore(nodes: Nodes, uncut: Nodes, tensor: str) -> None:
    """Give the placeholder that stands for `tensor` its shape. Nothing is run, and nothing unvetted is imported."""
    name = node_of(tensor)
    former, _, output = name.partition("/output_")
    original, index = split(f"{former}:{output}") if name not in uncut else (name, 0)
    if "shape" in nodes[name].attr or nodes[name] is uncut.get(original):
        return
    stated = [
        uncut[original].attr[key].list.shape
        for key in ("_output_shapes", "output_shapes")
        if key in uncut[original].attr
    ]
    shape = tf.TensorShape(stated[0][index] if stated and stated[0] else None)
    before = [uncut[other] for other in upstream(uncut, [original])]
    if shape.rank is None and not any(map(guard.objection, before)):
        with suppress(ValueError, tf.errors.OpError), tf.Graph().as_default():
            (found,) = tf.import_graph_def(tf.GraphDef(node=before), return_elements=[f"{original}:{index}"])
            shape = found.shape
    nodes[name].attr["shape"].shape.CopyFrom(shape.as_proto())
