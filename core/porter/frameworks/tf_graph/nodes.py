"""Read a GraphDef's nodes as data. Nothing here runs one."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from tensorflow.python.framework import op_def_registry

from porter.support.ordering import sources_first

#: A NodeDef protobuf message.
Node = Any
Nodes = Mapping[str, Node]

VARIABLES = ("Variable", "VariableV2", "VarHandleOp")
#: They read a tensor's shape or type, not its values.
NO_DATAFLOW = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")


class GraphError(Exception):
    """A problem with a graph, and what to do about it. The code that opened the file adds the file's name."""


def split(tensor: str) -> tuple[str, int]:
    """Split `name`, `name:1` or `^name` into the node's name and the output's index."""
    name, _, index = tensor.removeprefix("^").partition(":")
    return name, int(index or 0)


def node_of(tensor: str) -> str:
    return split(tensor)[0]


def full_name(tensor: str) -> str:
    return "{}:{}".format(*split(tensor))


def short_name(tensor: str) -> str:
    return tensor.removesuffix(":0")


def data_inputs(node: Node) -> list[str]:
    return [full_name(tensor) for tensor in node.input if not tensor.startswith("^")]


def definition(operation: str) -> Any:
    """Return an operation's OpDef, or None if TensorFlow has no such operation."""
    return op_def_registry.get(operation)


def attribute(node: Node, name: str) -> Any:
    """Return an attribute or its default, since files leave out those that have their default values."""
    if name in node.attr:
        return node.attr[name]
    return next(declared.default_value for declared in definition(node.op).attr if declared.name == name)


def output_groups(node: Node, signature: Any) -> Iterator[tuple[str, list[int]]]:
    """Yield each output argument's name, and the types of its tensors."""
    for argument in signature.output_arg:
        if argument.type_list_attr:
            yield argument.name, list(attribute(node, argument.type_list_attr).list.type)
            continue
        dtype = attribute(node, argument.type_attr).type if argument.type_attr else argument.type
        yield argument.name, [dtype] * (attribute(node, argument.number_attr).i if argument.number_attr else 1)


def output_types(node: Node) -> list[int]:
    """List the types of a node's outputs. The list is empty if TensorFlow does not know the operation."""
    signature = definition(node.op)
    return [dtype for _, types in output_groups(node, signature) for dtype in types] if signature else []


def upstream(nodes: Nodes, ends: Iterable[str], inputs: Callable[[Node], Iterable[str]] | None = None) -> list[str]:
    """List the nodes that `ends` depend on, each after its inputs except in a loop."""

    def before(name: str) -> Iterable[str]:
        return map(node_of, inputs(nodes[name]) if inputs else nodes[name].input)

    return sources_first(map(node_of, ends), before)


def consumers(nodes: Nodes) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {name: [] for name in nodes}
    for name, node in nodes.items():
        for source in dict.fromkeys(map(node_of, data_inputs(node))):
            found[source].append(name)
    return found


def downstream(nodes: Nodes, starts: Iterable[str]) -> set[str]:
    """Return the starts, and every node whose values depend on them."""
    readers = consumers(nodes)
    found = set(map(node_of, starts))
    pending = list(found)
    while pending:
        for name in readers[pending.pop()]:
            if name not in found and nodes[name].op not in NO_DATAFLOW:
                found.add(name)
                pending.append(name)
    return found


def origin(nodes: Nodes, tensor: str, through: Iterable[str] = ()) -> str:
    """Follow identities, and the operations in `through`, back to the tensor that this one is a copy of."""
    passed = {"Identity", "IdentityN", *through}
    for _ in nodes:  # a damaged graph may have a cycle
        name, index = split(tensor)
        if nodes[name].op not in passed:
            break
        tensor = nodes[name].input[index]
    return full_name(tensor)
