"""Branches and loops. An attribute that holds a graph is a function of a `Builder` and the graph's inputs."""

from typing import Any

from porter.frameworks.onnx.lowering.nodes import OnnxNode, OnnxReaders
from porter.network import control_flow
from porter.network.builder import VAGUE, Builder
from porter.network.steps import Edge, Untranslatable, constant

_MOST_ROUNDS_WRITTEN_OUT = 256


def _branch(node: OnnxNode, condition: Edge) -> list[Edge]:
    first, second = node["then_branch"], node["else_branch"]
    return control_flow.branch(node.graph, condition, lambda graph: first(graph, []), lambda graph: second(graph, []))


def _written_out(node: OnnxNode, most: Edge | None, states: list[Any]) -> list[Any]:
    """A loop that builds a sequence of tensors is read once for each round."""
    count, rows = most.stored().item() if most else None, []
    if count is None or count > _MOST_ROUNDS_WRITTEN_OUT:
        raise Untranslatable("it builds a sequence of tensors, whose length is not fixed")
    for number in range(count):
        goes_on, *results = node["body"](node.graph, [constant(number), constant(True), *states])
        states, row = results[: len(states)], results[len(states) :]
        rows.append(row)
        if not goes_on.stored():
            break
    return [*states, *(node.graph.stack(column, 0) for column in zip(*rows, strict=True))]


def _loop(node: OnnxNode, most: Edge | None, condition: Edge | None, *initial: Any) -> list[Any]:
    graph, body = node.graph, node["body"]
    if any(isinstance(state, tuple) for state in initial):
        return _written_out(node, most, list(initial))
    most = most and graph.reshape(most, [])

    def goes_on(inner: Builder, counter: Edge, wanted: Edge | None) -> Edge:
        is_wanted = inner.reshape(wanted, []) if wanted else constant(True)
        return inner.apply("bitwise_and", inner.apply("less", counter, most), is_wanted) if most else is_wanted

    def one_round(inner: Builder, states: list[Edge]) -> list[Edge]:
        _, counter, *carried = states
        wanted, *results = body(inner, [counter, constant(True), *carried])
        following = inner.apply("add", counter, 1)
        return [goes_on(inner, following, wanted), following, *results]

    return control_flow.loop(graph, [goes_on(graph, constant(0), condition), constant(0), *initial], one_round)[2:]


def _scan(node: OnnxNode, *inputs: Edge) -> list[Edge]:
    if node.version < 9:
        raise Untranslatable("it has the batch axis of opset 8")
    graph, body, count = node.graph, node["body"], node["num_scan_inputs"]
    initial, sequences = inputs[:-count], []

    def option(name: str, place: int) -> int:
        return int(node[name][place]) if node.get(name) else 0

    for place, x in enumerate(inputs[-count:]):
        x = graph.move_axis(x, option("scan_input_axes", place), 0)
        sequences.append(graph.flip(x, *[0] * option("scan_input_directions", place)))
    results = control_flow.scan(graph, sequences, initial, lambda inner, own: body(inner, [*own[count:], *own[:count]]))
    if any(edge.dtype == VAGUE for edge in results):
        node.settings.ignore(*node.settings)
        return results
    for place, x in enumerate(results[len(initial) :]):
        x = graph.flip(x, *[0] * option("scan_output_directions", place))
        results[len(initial) + place] = graph.move_axis(x, 0, option("scan_output_axes", place))
    return results


READERS: OnnxReaders = {"If": _branch, "Loop": _loop, "Scan": _scan}
