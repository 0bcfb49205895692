"""List a graph's nodes as single operations, for an operation-level trace."""

from collections.abc import Iterator

from porter.frameworks.tf_graph.nodes import NO_DATAFLOW, Nodes, data_inputs, output_types
from porter.running.operations import Node

_NO_MEANING = ("data_format", "use_cudnn_on_gpu", "dtype", "batch_dims", "validate_indices")


def is_setting(name: str, value: object) -> bool:
    """Whether an attribute is worth reporting. Those in capitals are types and counts, which the inputs imply."""
    return name[0].islower() and name not in _NO_MEANING and value not in (None, False, [], ())


def operations(nodes: Nodes) -> Iterator[Node]:
    for name, node in nodes.items():
        if node.op in NO_DATAFLOW:
            continue
        attributes = {}
        for key, stored in node.attr.items():
            field = stored.WhichOneof("value")
            value = getattr(stored, field) if field in ("s", "i", "f", "b") else list(stored.list.i)
            if is_setting(key, value):
                attributes[key] = value
        outputs = [f"{name}:{place}" for place in range(len(output_types(node)))]
        yield Node(name, node.op, data_inputs(node), outputs, attributes)
