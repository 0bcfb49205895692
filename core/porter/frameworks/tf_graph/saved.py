"""A saved graph in a session, with its weights."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tensorflow.compat.v1 as tf

from porter.frameworks.tf_graph.ends import Ends
from porter.frameworks.tf_graph.nodes import VARIABLES, Nodes
from porter.running.calling import into_model
from porter.support.arrays import Array, copied

_WRITING = (
    "Assign",
    "Scatter",
    "ResourceScatter",
    "ResourceStridedSlice",
    "Rng",
    "StatefulUniform",
    "StatefulStandard",
)


class SavedGraph:
    """`graph` has been vetted. `nodes` are those of it that the outputs need, in order."""

    def __init__(self, path: Path, graph: Any, nodes: Nodes, ends: Ends, objects: Any) -> None:
        self.path, self.nodes, self.ends = path, nodes, ends
        #: What a SavedModel of TensorFlow 2 says of the objects that it was made from.
        self.objects = objects
        self.functions = {function.signature.name: function for function in graph.library.function}
        self.graph = tf.Graph()
        self._readers: dict[str, Any] = {}
        self._writers: dict[str, Any] = {}
        with self.graph.as_default():
            tf.import_graph_def(graph, name="")
            for name, node in nodes.items():
                if node.op in VARIABLES:
                    self._add_variable(name, node)
        # On the CPU, where float32 is float32.
        self.session = tf.Session(graph=self.graph, config=tf.ConfigProto(device_count={"GPU": 0}))
        inner = [node for function in graph.library.function for node in function.node_def]
        self.changes_itself = any(node.op.startswith(_WRITING) for node in [*nodes.values(), *inner])
        #: The values that are fed in place of constants.
        self._assigned: dict[str, Array] = {}
        floats = [name for name, reader in self._readers.items() if reader.dtype.is_floating]
        #: Its variables or, if it is frozen, the constants that they became.
        self.weight_names = floats or [name for name, node in nodes.items() if _was_variable(node)]

    def _add_variable(self, name: str, node: Any) -> None:
        handle, dtype = self.tensor(f"{name}:0"), tf.as_dtype(node.attr["dtype"].type)
        value = tf.placeholder(dtype, tf.TensorShape(node.attr["shape"].shape))
        if node.op == "VarHandleOp":
            self._readers[name] = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
            self._writers[name] = tf.raw_ops.AssignVariableOp(resource=handle, value=value)
        else:
            self._readers[name] = handle
            self._writers[name] = tf.raw_ops.Assign(ref=handle, value=value).op

    @property
    def variable_names(self) -> list[str]:
        return list(self._readers)

    @property
    def takes_one_sample(self) -> bool:
        shapes = [self.tensor(name).shape for name in self.ends.inputs.values()]
        return all(shape.rank and shape[0] == 1 for shape in shapes)

    def tensor(self, name: str) -> Any:
        return self.graph.get_tensor_by_name(name)

    def read(self, names: Sequence[str]) -> dict[str, Array]:
        wanted = {name: self._readers.get(name, f"{name}:0") for name in names}
        return {name: copied(values) for name, values in self.run(wanted, {}).items()}

    def write(self, weights: Mapping[str, Array]) -> None:
        writers = {name: self._writers[name] for name in weights if name in self._writers}
        if writers:
            feed = {writer.inputs[1]: copied(weights[name]) for name, writer in writers.items()}
            self.session.run(list(writers.values()), feed)
        self._assigned |= {f"{name}:0": copied(values) for name, values in weights.items() if name not in writers}

    def run(self, wanted: Mapping[str, Any], feed: Mapping[str, Array]) -> dict[str, Any]:
        return dict(into_model(self.session.run, dict(wanted), {**self._assigned, **feed})) if wanted else {}

    @contextmanager
    def undisturbed(self, weights: Mapping[str, Array]) -> Iterator[None]:
        """With some weights replaced. Afterwards they are put back, and so is whatever the graph itself changed."""
        assigned = dict(self._assigned)
        before = self.read([name for name in self._readers if self.changes_itself or name in weights])
        try:
            self.write(weights)
            yield
        finally:
            self.write(before)
            self._assigned = assigned


def _was_variable(node: Any) -> bool:
    # A constant that waits for another node is inside a loop or a branch, where nothing can be fed.
    if node.op != "Const" or node.input:
        return False
    value = node.attr["value"].tensor
    return bool(tf.as_dtype(value.dtype).is_floating and value.tensor_shape.dim)
