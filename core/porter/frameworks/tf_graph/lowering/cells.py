"""Recognise the recurrent layers among a graph's loops, by comparing one step with each known cell."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from porter.frameworks.tf_graph.lowering import scratch
from porter.frameworks.tf_graph.lowering.rewriter import Rewriter
from porter.network.steps import LOOP, Edge, Step
from porter.support.arrays import Array

_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: 0.5 + 0.5 * np.tanh(x / 2),
    "keras_2_hard_sigmoid": lambda x: np.clip(0.2 * x + 0.5, 0, 1),
    "hard_sigmoid": lambda x: np.clip(x / 6 + 0.5, 0, 1),
}
_GATES = {"LSTM": 4, "GRU": 3, "SimpleRNN": 1}
_ROLES = ("kernel", "recurrent_kernel", "bias")
_MOST_WEIGHTS, _MOST_PARTS = 4, 400


@dataclass(frozen=True)
class _Cell:
    """A recurrent cell in numpy, with its weights in Keras's layout."""

    kind: str
    weights: Sequence[Array]
    settings: dict[str, Any]

    def step(self, x: Array, states: Sequence[Array]) -> list[Array]:
        kernel, recurrent, *rest = self.weights
        own_bias, other_bias = rest[0] if rest and rest[0].ndim == 2 else (sum(rest), 0)
        activation, hidden = _FUNCTIONS[self.settings["activation"]], states[0]
        given, recalled = x @ kernel + own_bias, hidden @ recurrent + other_bias
        if self.kind == "SimpleRNN":
            return [activation(given + recalled)]
        gate = _FUNCTIONS[self.settings["recurrent_activation"]]
        if self.kind == "LSTM":
            admit, keep, candidate, emit = np.split(given + recalled, 4, 1)
            memory = gate(keep) * states[1] + gate(admit) * activation(candidate)
            return [gate(emit) * activation(memory), memory]
        keep, reset, _ = np.split(gate(given + recalled), 3, 1)
        last = slice(-hidden.shape[1], None)
        remembered = (
            reset * recalled[:, last] if self.settings["reset_after"] else (reset * hidden) @ recurrent[:, last]
        )
        return [keep * hidden + (1 - keep) * activation(given[:, last] + remembered)]


def _reordered(values: Array, order: Sequence[int]) -> Array:
    parts = np.split(values, len(order), -1)
    return np.concatenate([parts[place] for place in order], -1)


def _layouts(kind: str, arrays: Sequence[Array], features: int, units: int) -> Iterator[Sequence[Array]]:
    """Yield each way to read the arrays as Keras's weights. TensorFlow 1 has one kernel for input and state."""
    shapes, width = [values.shape for values in arrays], _GATES[kind] * units
    if shapes[:2] == [(features, width), (units, width)] and shapes[2:] in ([], [(width,)], [(2, width)]):
        yield arrays
    both = features + units
    if kind == "GRU" and shapes == [(both, 2 * units), (2 * units,), (both, units), (units,)]:
        kernel, bias = (np.concatenate([_reordered(arrays[place], (1, 0)), arrays[place + 2]], -1) for place in (0, 1))
        yield kernel[:features], kernel[features:], bias
    if kind != "GRU" and shapes == [(both, width), (width,)]:
        kernel, bias = (_reordered(values, (0, 2, 1, 3) if kind == "LSTM" else (0,)) for values in arrays)
        yield kernel[:features], kernel[features:], bias
        if kind == "LSTM":
            # TensorFlow 1 adds 1 to the forget gate at each step.
            yield kernel[:features], kernel[features:], bias + np.repeat(np.array([0, 1, 0, 0], bias.dtype), units)


def _cells(arrays: Sequence[Array], features: int, units: int, states: int) -> Iterator[_Cell]:
    for kind, order in itertools.product(
        ["LSTM"] if states == 2 else ["GRU", "SimpleRNN"], itertools.permutations(arrays)
    ):
        gates = (
            [{}]
            if kind == "SimpleRNN"
            else [{"recurrent_activation": name} for name in _FUNCTIONS if "sigmoid" in name]
        )
        resets = [{"reset_after": True}, {"reset_after": False}] if kind == "GRU" else [{}]
        options = itertools.product(_layouts(kind, order, features, units), ("tanh", "relu"), gates, resets)
        for weights, activation, gate, reset in options:
            yield _Cell(kind, weights, {"activation": activation, "return_sequences": True, **gate, **reset})


def recover(graph: Rewriter) -> None:
    for loop in graph.steps(LOOP):
        _try_as_cell(graph, loop)
    graph.refresh()


def _try_as_cell(graph: Rewriter, loop: Step) -> None:
    assert loop.body
    count, outputs = loop.settings["states"], loop.body.outputs
    x, *states = own = loop.body.inputs[: count + 1]
    is_usual = loop.settings["sequences"] == 1 and count in (1, 2) and len(outputs) <= count + 1
    if (
        loop.settings["may_end_early"]
        or not is_usual
        or any(len(edge.shape) != 2 or not edge.shape[1] or edge.dtype != "float32" for edge in own)
    ):
        return
    parts = graph.scratch.behind(outputs, own, _MOST_PARTS) or []
    stored = [edge for edge in parts if edge.values is not None and edge.shape and "float" in edge.dtype]
    if not 0 < len(stored) <= _MOST_WEIGHTS:
        return
    generator = np.random.default_rng(0)
    given = {edge: generator.standard_normal((3, edge.shape[1] or 0), np.float32) for edge in own}
    expected = [graph.scratch.evaluate(edge, given) for edge in outputs]
    arrays = [edge.values for edge in stored if edge.values is not None]
    for cell in _cells(arrays, x.shape[1] or 0, states[0].shape[1] or 0, count):
        for order in itertools.permutations(range(count)):
            results = cell.step(given[x], [given[states[place]] for place in order])
            theirs = [*(expected[place] for place in order), *expected[count:]]
            if all(
                np.allclose(ours, values, rtol=1e-4, atol=1e-4)
                for ours, values in zip([*results, results[0]], theirs, strict=False)
            ):
                _replace(graph, loop, cell, order, stored[0])
                return


def _is_zero(graph: Rewriter, edge: Edge) -> bool:
    if step := graph.maker(edge, "tf.Fill", "tf.BroadcastTo"):
        return _is_zero(graph, step.inputs[1 if step.kind == "tf.Fill" else 0])
    return edge.values is not None and edge.is_constant and not edge.values.any()


def _swap_batch_and_time(name: str, edge: Edge, result: Edge) -> Step:
    return Step("tf.Transpose", name, [edge, scratch.constant([1, 0, 2])], [result])


def _replace(graph: Rewriter, loop: Step, cell: _Cell, order: Sequence[int], named: Edge) -> None:
    """Replace the loop, which is time-major, with a batch-major recurrent layer between transposes."""
    sequence, count = loop.inputs[0], len(order)
    initial, finals = [loop.inputs[1 + place] for place in order], [loop.outputs[place] for place in order]
    x = Edge((sequence.shape[1], sequence.shape[0], sequence.shape[2]), sequence.dtype)
    outputs = Edge((*x.shape[:2], finals[0].shape[1]), sequence.dtype)
    graph.network.steps += [
        _swap_batch_and_time(loop.name, sequence, x),
        *(_swap_batch_and_time(loop.name, outputs, edge) for edge in loop.outputs[count:]),
    ]
    weights = {
        role: Edge(
            values.shape, "float32", named.name, values, is_weight=True, trainable=named.trainable, label=named.label
        )
        for role, values in zip(_ROLES, cell.weights, strict=False)
    }
    graph.as_layer(loop, cell.kind, x, weights)
    loop.settings, loop.outputs, loop.body = cell.settings, [outputs, *finals], None
    if graph.keeps_state and x.shape[0] and all(edge.is_weight and not np.any(edge.values) for edge in initial):
        loop.settings["stateful"] = True
    elif not all(_is_zero(graph, edge) for edge in initial):
        loop.inputs += initial
