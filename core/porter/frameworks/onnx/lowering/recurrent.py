"""LSTMs, GRUs and simple RNNs."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from porter.frameworks.onnx.lowering.nodes import OnnxNode, OnnxReaders
from porter.network.builder import Builder
from porter.network.operators.arrangement import Expand, Tile
from porter.network.operators.layers import Recurrence
from porter.network.steps import Edge, Untranslatable

#: For each of torch's gates, its place in ONNX's weights.
_GATES = {"LSTM": (0, 2, 3, 1), "GRU": (1, 0, 2), "RNN": (0,)}
_USUAL = {"LSTM": ("sigmoid", "tanh", "tanh"), "GRU": ("sigmoid", "tanh"), "RNN": ("tanh",)}
_FUNCTIONS = {
    "hardsigmoid": "steep_hard_sigmoid",
    **{name: name for name in ("sigmoid", "tanh", "relu", "softsign", "softplus", "elu")},
}


def _layer(node: OnnxNode, cell: str) -> Recurrence:
    node.settings.ignore("hidden_size")
    usual = _USUAL[cell]
    names = [name.lower() for name in node.get("activations") or usual]
    own, is_hard = names[: len(usual)], "hardsigmoid" in names
    if is_hard and set(node.get("activation_alpha", ())) <= {np.float32(0.2)}:
        is_hard = not set(node.get("activation_beta", ())) <= {0.5}
    if is_hard or names != own * (len(names) // len(own)) or len(set(own[1:])) > 1 or not set(own) <= set(_FUNCTIONS):
        raise Untranslatable(f"porter has no cell with the activations {', '.join(names)}")
    gate = "sigmoid" if cell == "RNN" else _FUNCTIONS[own[0]]
    return Recurrence(cell, _FUNCTIONS[own[-1]], gate, bool(node.get("linear_before_reset", 1)), zeroes_masked=True)


def _weights(graph: Builder, cell: str, stored: Sequence[Edge | None], direction: int) -> dict[str, Edge]:
    own = [graph.index(edge, {0: direction}) for edge in stored if edge]
    own[2:] = graph.chunk(own[2], 0, 2) if own[2:] else []
    order = _GATES[cell]
    gates = [graph.chunk(edge, 0, len(order)) for edge in own]
    reordered = [graph.concatenate([parts[place] for place in order], 0) for parts in gates]
    return dict(zip(Recurrence.roles, reordered, strict=False))


def _mask(graph: Builder, x: Edge, lengths: Edge | None) -> Edge | None:
    """Give None if every sequence has the whole length."""
    if lengths is None:
        return None
    maker = graph.maker(lengths)
    each = maker.inputs[0] if maker and isinstance(maker.operator, Expand | Tile) else lengths
    if (each.is_constant or each.items is not None) and set(graph.sizes(each)) == {x.axes[1]}:
        return None
    return graph.apply("less", graph.count(x.axes[1], lengths.dtype), graph.unsqueeze(lengths, 1))


def _recurrent(cell: str, node: OnnxNode, x: Edge, *given: Edge | None) -> list[Edge]:
    graph, layer, is_batch_first = node.graph, _layer(node, cell), node.get("layout")
    *stored, lengths, hidden, memory, peepholes = [*given, *[None] * 5][:7]
    if peepholes and not peepholes.is_zero:
        raise Untranslatable("torch's LSTM has no peepholes")
    x = x if is_batch_first else graph.transpose(x, 1, 0, 2)
    are_reversed = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[node["direction"]]
    weights = [_weights(graph, cell, stored, direction) for direction in range(len(are_reversed))]
    shape = [len(weights), x.axes[0], weights[0]["weight_hh"].axes[1]]
    initial = [state and graph.move_axis(state, int(bool(is_batch_first)), 0) for state in (hidden, memory)]
    states = []
    if not all(state is None or state.is_zero for state in initial):
        states = [graph.expand(state, shape) if state else graph.full(shape, 0, x.dtype) for state in initial]
    states, mask = states[: 1 + (cell == "LSTM")], _mask(graph, x, lengths)
    if len(weights) == 2 and layer.is_torch_cell and mask is None:
        both = weights[0] | {f"{role}_reverse": edge for role, edge in weights[1].items()}
        outputs, *finals = graph.add_many(layer, x, *states, **both)
    else:
        runs = []
        for direction, is_reversed in enumerate(are_reversed):
            turned = [1] * is_reversed
            own = [graph.chunk(state, 0, len(weights))[direction] for state in states]
            named = weights[direction] | ({"mask": graph.flip(mask, *turned)} if mask else {})
            outputs, *finals = graph.add_many(layer, graph.flip(x, *turned), *own, **named)
            runs.append([graph.flip(outputs, *turned), *finals])
        outputs, *finals = (
            graph.concatenate(parts, 0 if place else 2) for place, parts in enumerate(zip(*runs, strict=True))
        )
    outputs = graph.reshape(outputs, [*x.axes[:2], len(weights), -1])
    if is_batch_first:
        return [outputs, *(graph.transpose(state, 1, 0, 2) for state in finals)]
    return [graph.transpose(outputs, 1, 2, 0, 3), *finals]


READERS: OnnxReaders = {cell: partial(_recurrent, cell) for cell in _GATES}
