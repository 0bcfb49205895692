"""Keras's recurrent layers as porter's steps."""

from collections.abc import Callable
from functools import partial
from typing import Any

from porter.frameworks.keras.lowering.stock_layers import ACTIVATIONS, add_layer, require
from porter.network.builder import Builder
from porter.network.finder.cells import in_torch_layout
from porter.network.operators.layers import Recurrence
from porter.network.steps import Edge, Step, derived
from porter.support.arrays import Array

_CELLS = {"LSTM": "LSTM", "GRU": "GRU", "SimpleRNN": "RNN"}
_DROPOUTS = {"dropout": "dropout on a recurrent layer's input", "recurrent_dropout": "recurrent dropout"}
_MERGES = {"sum": "add", "ave": "add", "mul": "multiply"}
_ALIKE = ("units", "activation", "recurrent_activation", "use_bias", "reset_after")


def _layer(graph: Builder, call: Step, kind: str) -> Recurrence:
    settings = call.settings
    functions = [settings["activation"], settings.get("recurrent_activation", "sigmoid")]
    require(kind in _CELLS and all(name in ACTIVATIONS for name in functions) and call.inputs[0].rank == 3)
    for name, words in _DROPOUTS.items():
        if settings.get(name):
            graph.left_behind.setdefault(words, []).append(call.name)
    return Recurrence(
        _CELLS[kind],
        activation=ACTIVATIONS[functions[0]],
        gate=ACTIVATIONS[functions[1]],
        resets_after=bool(settings.get("reset_after", True)),
        zeroes_masked=bool(settings.get("zero_output_for_mask")),
        is_stateful=bool(settings.get("stateful")),
    )


def _weights(call: Step, layer: Recurrence, prefix: str = "", ending: str = "") -> dict[str, Edge]:
    own = [
        call.weights[prefix + name] for name in ("kernel", "recurrent_kernel", "bias") if prefix + name in call.weights
    ]

    def one(place: int, row: int, values: Array) -> Array:
        return in_torch_layout(layer.cell, values[row] if place == 2 and values.ndim == 2 else values)

    # A GRU's bias may have a row for the input and one for the state.
    rows = [(place, row) for place, edge in enumerate(own) for row in range(edge.rank if place == 2 else 1)]
    both = zip(Recurrence.roles, rows, strict=False)
    return {role + ending: derived(partial(one, place, row), own[place]) for role, (place, row) in both}


def _recurrent(graph: Builder, call: Step, x: Edge, *others: Edge) -> list[Edge]:
    layer, extras = _layer(graph, call, call.kind), {"mask": call.extras["mask"]} if "mask" in call.extras else {}
    initial = [*others, *(edge for name, edge in call.extras.items() if name.startswith("initial_state"))]
    require(not (layer.is_stateful and initial))
    if call.settings.get("go_backwards"):
        x, extras = graph.flip(x, 1), {name: graph.flip(edge, 1) for name, edge in extras.items()}
    initial = [graph.unsqueeze(state, 0) for state in initial]
    outputs, *states = add_layer(graph, call, layer, x, *initial, weights=_weights(call, layer), **extras).outputs
    outputs = outputs if call.settings["return_sequences"] else graph.index(outputs, {1: -1})
    return [outputs, *(graph.squeeze(state, [0]) for state in states)][: len(call.outputs)]


def _bidirectional(graph: Builder, call: Step, *inputs: Edge) -> Edge:
    """If torch's `bidirectional=True` does not fit, the two directions are read as separate layers."""
    settings, layer = call.settings, _layer(graph, call, call.settings["kind"])
    require(layer.is_torch_cell and not layer.is_stateful and not call.extras and len(inputs) == len(call.outputs) == 1)
    require(all(settings.get(name) == settings["backward"].get(name) for name in _ALIKE))
    weights = _weights(call, layer, "forward/") | _weights(call, layer, "backward/", "_reverse")
    outputs, hidden, *_ = add_layer(graph, call, layer, *inputs, weights=weights).outputs
    mode, is_sequence = settings["merge_mode"], settings["return_sequences"]
    if is_sequence and mode == "concat":
        return outputs
    halves = graph.chunk(outputs, -1, 2) if is_sequence else [graph.index(hidden, {0: side}) for side in (0, 1)]
    if mode == "concat":
        return graph.concatenate(halves, -1)
    return graph.apply("divide", graph.apply(_MERGES[mode], *halves), 2 if mode == "ave" else 1)


READERS: dict[str, Callable[..., Any]] = {**dict.fromkeys(_CELLS, _recurrent), "Bidirectional": _bidirectional}
