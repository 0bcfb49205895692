"""Put the bodies of called functions into the graph, where their tensors can be named, cut and fetched."""

from collections.abc import Mapping, Sequence
from typing import Any

from tensorflow.core.framework.node_def_pb2 import NodeDef

from porter.frameworks.tf_graph.nodes import GraphError, Node, definition, node_of, output_groups

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_ONLY_READ = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape")
_MOST_NODES, _DEEPEST = 1_000_000, 100


def inlined(graph: Any) -> dict[str, Node]:
    """Return the nodes by name, with calls inlined. The bodies of loops and branches stay in the library."""
    return expanded(graph.node, {function.signature.name: function for function in graph.library.function})


def expanded(given: Sequence[Node], functions: Mapping[str, Any]) -> dict[str, Node]:
    nodes: dict[str, Node] = {}
    pending = [(node, 0) for node in reversed(given)]
    while pending:
        node, depth = pending.pop()
        if depth > _DEEPEST or len(nodes) + len(pending) > _MOST_NODES:
            raise GraphError("its functions call one another without end. Export the model again.")
        if function := _called_function(node, functions):
            pending += [(inner, depth + 1) for inner in reversed(_body(node, function, functions))]
        elif nodes.setdefault(node.name, node) is not node:
            raise GraphError(f"it has two nodes named {node.name}. Export the model again.")
    return nodes


def _called_function(node: Node, functions: Mapping[str, Any]) -> Any:
    if node.op in _CALLS:
        function = functions.get(node.attr["f"].func.name)
    else:
        function = None if definition(node.op) else functions.get(node.op)
    is_template = function is not None and function.signature.attr
    return None if is_template else function


def _has_effects(function: Any, functions: Mapping[str, Any]) -> bool:
    pending, seen = [function], {function.signature.name}
    while pending:
        for node in pending.pop().node_def:
            known = definition(node.op)
            if inner := _called_function(node, functions):
                if inner.signature.name not in seen:
                    seen.add(inner.signature.name)
                    pending.append(inner)
            elif known is None or (known.is_stateful and node.op not in _ONLY_READ):
                return True
    return False


def _body(call: Node, function: Any, functions: Mapping[str, Any]) -> list[Node]:
    """Copy the function's nodes under the call's name, and add a last node that stands for the call's results."""
    scope, signature = f"{call.name}/", function.signature
    given = [tensor for tensor in call.input if not tensor.startswith("^")]
    waits_for = [tensor for tensor in call.input if tensor.startswith("^")]
    arguments: dict[str, str] = dict(zip((argument.name for argument in signature.input_arg), given, strict=True))
    members = {node.name: node for node in function.node_def}
    # Without side effects, control edges are not needed, and would get in the way of a cut.
    ordered = _has_effects(function, functions)

    def outside(tensor: str) -> str:
        if tensor.startswith("^"):
            name = tensor[1:]
            return f"^{node_of(arguments[name])}" if name in arguments else f"^{scope}{name}"
        if tensor in arguments:
            return arguments[tensor]
        name, group, index = tensor.split(":")
        return f"{scope}{name}:{_first_output_index(members[name], group, functions) + int(index)}"

    body = []
    for member in function.node_def:
        node = NodeDef()
        node.CopyFrom(member)
        node.name = scope + member.name
        node.input[:] = [outside(tensor) for tensor in member.input if ordered or not tensor.startswith("^")]
        node.input.extend(waits_for)
        body.append(node)

    result = NodeDef(name=call.name, op="IdentityN" if signature.output_arg else "NoOp")
    if signature.output_arg:
        result.attr["T"].list.type.extend(argument.type for argument in signature.output_arg)
    result.input.extend(outside(function.ret[argument.name]) for argument in signature.output_arg)
    if ordered:
        result.input.extend(f"^{scope}{name}" for name in sorted(function.control_ret.values()))
    result.input.extend(waits_for)
    return [*body, result]


def _first_output_index(node: Node, group: str, functions: Mapping[str, Any]) -> int:
    """Return the index of an output argument's first tensor. Functions count within arguments, graphs across them."""
    signature = definition(node.op) or (functions[node.op].signature if node.op in functions else None)
    if signature is None:
        return 0  # it is refused if it is needed
    position = 0
    for name, types in output_groups(node, signature):
        if name == group:
            return position
        position += len(types)
    raise ValueError(f"{node.name} has no output {group}")
