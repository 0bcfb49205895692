"""Read a while loop, of TensorFlow 1 or 2, as a step that runs a body along some sequences."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import tensorflow.compat.v1 as tf

from porter.frameworks.tf_graph.lowering.lists import Listed
from porter.frameworks.tf_graph.nodes import Node, Nodes, consumers, data_inputs, node_of, origin
from porter.network import control_flow
from porter.network.steps import Edge, Network, free_edges, needed

if TYPE_CHECKING:
    from porter.frameworks.tf_graph.lowering.reader import Item, Reader

ENDS = ("Exit", "RefExit", "While", "StatelessWhile")


@dataclass(frozen=True, eq=False)
class _Variable:
    """A loop variable's tensors: before the loop, in the body, for the next step, and after the loop."""

    initial: str
    inside: Sequence[str]
    following: str
    results: Sequence[str]


def _tf1_loop(nodes: Nodes, end: Node) -> tuple[list[_Variable], str]:
    """Return the variables and the condition of a TensorFlow 1 loop."""
    readers = consumers(nodes)
    condition = node_of(nodes[node_of(end.input[0])].input[1])
    variables = []
    for switch in (nodes[name] for name in readers[condition]):
        merge = nodes[node_of(switch.input[0])]
        enter, following = sorted(
            (nodes[node_of(name)] for name in data_inputs(merge)), key=lambda node: "Enter" not in node.op
        )
        exits = [f"{name}:0" for name in readers[switch.name] if nodes[name].op in ENDS]
        variables.append(_Variable(enter.input[0], [f"{merge.name}:0", f"{switch.name}:1"], following.input[0], exits))
    return variables, nodes[condition].input[0]


def _tf2_loop(reader: "Reader", loop: Node) -> tuple[list[_Variable], str]:
    nodes, given = reader.source.nodes, data_inputs(loop)
    arguments = [f"{loop.name}/argument_{place}" for place in range(len(given))]
    for name, tensor in zip(arguments, given, strict=True):
        nodes[name] = tf.NodeDef(name=name, op="Enter", input=[tensor])
    body, condition = (
        reader.inline(f"{loop.name}/{part}", loop.attr[part].func.name, arguments) for part in ("body", "cond")
    )
    variables = [
        _Variable(tensor, [f"{name}:0"], f"{body}:{place}", [f"{loop.name}:{place}"])
        for place, (name, tensor) in enumerate(zip(arguments, given, strict=True))
    ]
    return variables, condition


def _counts_steps(outer: "Reader", variable: _Variable) -> bool:
    nodes, first = outer.source.nodes, outer.read(variable.initial)
    step = nodes[node_of(origin(nodes, variable.following))]
    if (
        not isinstance(first, Edge)
        or first.values is None
        or first.shape
        or first.values != 0
        or step.op not in ("Add", "AddV2")
    ):
        return False
    amount = nodes[node_of(origin(nodes, step.input[1]))]
    is_one = amount.op == "Const" and tf.make_ndarray(amount.attr["value"].tensor).tolist() == 1
    return is_one and origin(nodes, step.input[0]) in variable.inside


def _limits(inner: "Reader", condition: str) -> list[Edge | None]:
    """Return the upper bounds that the condition puts on the counter, with None for any other test."""
    nodes = inner.source.nodes
    test = nodes[node_of(origin(nodes, condition))]
    if test.op == "LogicalAnd":
        return [*_limits(inner, test.input[0]), *_limits(inner, test.input[1])]
    if test.op != "Less" or inner.read(test.input[0]) is not inner.counter:
        return [None]
    limit = inner.edge(test.input[1])
    return [None if inner.graph.maker(limit) and limit.items is None else limit]


def read(outer: "Reader", node: Node) -> dict[str, "Item"]:
    """Add a loop step and return its results. It is assumed to run once per element, which the proof checks."""
    nodes = outer.source.nodes
    variables, condition = _tf1_loop(nodes, node) if "Exit" in node.op else _tf2_loop(outer, node)
    graph = outer.graph
    inner = type(outer)(outer.source, graph.inner(), {}, outer)
    counter = inner.counter = Edge((), "int32", label="step")
    results: dict[str, Item] = {}
    counters, lists = [], []
    states: dict[_Variable, Edge] = {}
    for variable in variables:
        first = outer.read(variable.initial)
        if origin(nodes, variable.following) in variable.inside:
            results |= dict.fromkeys(variable.results, first)
        elif _counts_steps(outer, variable):
            first = counter
            counters.append(variable)
        elif isinstance(first, Edge):
            is_for_one = first.rank > 1 and first.shape[0] == 1
            axes = (graph.batch, *first.axes[1:]) if graph.batch and is_for_one else first.axes
            first = states[variable] = inner.graph.given(Edge(axes, first.dtype, label="state"))
        else:
            lists.append(variable)
        inner.known.update(dict.fromkeys(variable.inside, first))

    written = {
        variable: item.written
        for variable in lists
        if isinstance(item := inner.read(variable.following), Listed) and item.written
    }
    outputs = [*(inner.edge(variable.following) for variable in states), *written.values()]
    steps, sequences = needed(inner.graph.steps, outputs), dict(inner.elements)
    tests = _limits(inner, condition)
    limits = [edge for edge in tests if edge]
    ends = [name for variable in variables for name in variable.results]
    if len(limits) < len(tests):
        return dict.fromkeys(ends, outer.unreadable(node, [], "how often it runs depends on what it computes")[0])
    outer.move_to(node)
    may_end_early = bool(sequences) and any(edge.values is None and edge.items is None for edge in limits)
    length = next(iter(sequences)).axes[0] if sequences else graph.sizes(limits[-1])[0]
    taken = free_edges(steps, outputs)
    if counter in taken or not sequences:
        sequences[graph.count(length, "int32")] = counter
    own = [*sequences.values(), *states.values()]
    body = Network("cell", [*own, *(edge for edge in taken if edge not in own)], outputs, steps)
    firsts = [control_flow.fitted(graph, outer.edge(variable.initial), state) for variable, state in states.items()]
    found = control_flow.add_scan(graph, list(sequences), firsts, body, may_end_early=may_end_early)

    ending: dict[_Variable, Item] = {**dict.fromkeys(lists, Listed())}
    ending |= dict.fromkeys(counters, graph.length(length, "int32"))
    ending |= zip([*states, *written], [*found[: len(states)], *map(Listed, found[len(states) :])], strict=True)
    return results | {name: item for variable, item in ending.items() for name in variable.results}
