"""Recognise the recurrent layers among a graph's loops, by comparing one step with each known cell."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from porter.network import evaluation
from porter.network.finder.rewriter import Rewriter
from porter.network.operators.arithmetic import function_of
from porter.network.operators.arrangement import Reshape, Transpose
from porter.network.operators.control import Scan
from porter.network.operators.layers import GATES, Recurrence
from porter.network.steps import Edge, Network, Step, weight
from porter.support.arrays import Array

_GATE_FUNCTIONS = ("sigmoid", "steep_hard_sigmoid", "hard_sigmoid")
_SWAP = Transpose((1, 0, 2))
_MOST_WEIGHTS = 4


@dataclass(frozen=True)
class _Cell:
    """A recurrent cell in numpy. Its weights are (features, gates), with the gates in Keras's order."""

    layer: Recurrence
    weights: Sequence[Array]

    def step(self, x: Array, states: Sequence[Array]) -> list[Array]:
        kernel, recurrent, *rest = self.weights
        own_bias, other_bias = rest[0] if rest and rest[0].ndim == 2 else (sum(rest), 0)
        activation, gate, hidden = function_of(self.layer.activation), function_of(self.layer.gate), states[0]
        given, recalled = x @ kernel + own_bias, hidden @ recurrent + other_bias
        if self.layer.cell == "RNN":
            return [activation(given + recalled)]
        if self.layer.cell == "LSTM":
            admit, keep, candidate, emit = np.split(given + recalled, 4, 1)
            memory = gate(keep) * states[1] + gate(admit) * activation(candidate)
            return [gate(emit) * activation(memory), memory]
        keep, reset, _ = np.split(gate(given + recalled), 3, 1)
        last = slice(-hidden.shape[1], None)
        remembered = reset * recalled[:, last] if self.layer.resets_after else (reset * hidden) @ recurrent[:, last]
        return [keep * hidden + (1 - keep) * activation(given[:, last] + remembered)]

    def torch_weights(self) -> dict[str, Array]:
        kernel, recurrent, *rest = self.weights
        biases = list(np.atleast_2d(rest[0])) if rest else []
        both = zip(Recurrence.roles, [kernel, recurrent, *biases], strict=False)
        return {role: in_torch_layout(self.layer.cell, values) for role, values in both}


def in_torch_layout(cell: str, values: Array) -> Array:
    """Rearrange a kernel or a bias of one of Keras's cells."""
    return _reordered(values, (1, 0, 2) if cell == "GRU" else (0,)).T


def _reordered(values: Array, order: Sequence[int]) -> Array:
    parts = np.split(values, len(order), -1)
    return np.concatenate([parts[place] for place in order], -1)


def _layouts(kind: str, arrays: Sequence[Array], features: int, units: int) -> Iterator[Sequence[Array]]:
    """Yield each way to read the arrays as Keras's weights. TensorFlow 1 has one kernel for input and state."""
    shapes, width = [values.shape for values in arrays], GATES[kind] * units
    if shapes[:2] == [(features, width), (units, width)] and shapes[2:] in ([], [(width,)], [(2, width)]):
        yield arrays
    if kind == "GRU" and shapes == [(features, width), (units, width), (width,), (width,)]:
        yield *arrays[:2], np.stack(arrays[2:])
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
    # TensorFlow Lite stores each matrix transposed.
    orders = [order for each in (arrays, [values.T for values in arrays]) for order in itertools.permutations(each)]
    for kind, order in itertools.product(["LSTM"] if states == 2 else ["GRU", "RNN"], orders):
        gates, resets = _GATE_FUNCTIONS[: 1 if kind == "RNN" else None], (True, False)[: 1 + (kind == "GRU")]
        options = itertools.product(_layouts(kind, order, features, units), ("tanh", "relu"), gates, resets)
        for weights, activation, gate, resets_after in options:
            yield _Cell(Recurrence(kind, activation, gate, resets_after), weights)


def find(graph: Rewriter) -> None:
    for loop in graph.steps(Scan):
        _try_as_cell(graph, loop)
    graph.refresh()


def _stored_in(body: Network) -> list[Edge]:
    taken = dict.fromkeys(edge for step in body.steps for edge in step.operands)
    return [edge for edge in taken if edge.values is not None and edge.number is None and edge.is_float]


def _try_as_cell(graph: Rewriter, loop: Step) -> None:
    scan, (body,) = loop.operator, loop.bodies
    assert isinstance(scan, Scan)
    count, stored = scan.states, _stored_in(body)
    is_usual = scan.sequences == 1 and count in (1, 2) and len(body.outputs) <= len(body.inputs) == count + 1
    if scan.may_end_early or not is_usual or not 0 < len(stored) <= _MOST_WEIGHTS:
        return
    # A layer would have copies of the weights, and untie them from their other uses.
    if any(edge.is_weight and not set(graph.users[edge]) <= set(body.steps) for edge in stored):
        return
    if any(edge.rank != 2 or not edge.shape[1] or edge.dtype != "float32" for edge in body.inputs):
        return
    generator, (x, *states) = np.random.default_rng(0), body.inputs
    given = {edge: generator.standard_normal((x.shape[0] or 3, edge.shape[1] or 0), np.float32) for edge in body.inputs}
    try:
        computed = evaluation.evaluate(body.steps, given)
        expected = [computed[edge] for edge in body.outputs]
    except evaluation.NOT_COMPUTED:
        return
    for cell in _cells([edge.stored() for edge in stored], x.shape[1] or 0, states[0].shape[1] or 0, count):
        for order in itertools.permutations(range(count)):
            results = cell.step(given[x], [given[states[place]] for place in order])
            theirs = [*(expected[place] for place in order), *expected[count:]]
            both = zip([*results, results[0]], theirs, strict=False)
            if all(ours.shape == values.shape and np.allclose(ours, values, 1e-4, 1e-4) for ours, values in both):
                _replace(graph, loop, cell, order, stored[0])
                return


def _replace(graph: Rewriter, loop: Step, cell: _Cell, order: Sequence[int], named: Edge) -> None:
    """Replace the loop, which is time-major, with a batch-major recurrent layer between transposes."""
    initial, finals = [loop.inputs[1 + place] for place in order], [loop.outputs[place] for place in order]
    x, layer = graph.insert(loop, _SWAP, loop.inputs[0]), cell.layer
    if graph.network.keeps_state and x.shape[0] and all(edge.is_weight and not edge.stored().any() for edge in initial):
        layer, initial = replace(layer, is_stateful=True), []
    if all(edge.is_zero for edge in initial):
        initial = []
    weights = {}
    for role, values in cell.torch_weights().items():
        weights[role] = weight(values, named.name, named.label, trainable=named.trainable or graph.network.is_frozen)
        weights[role].layer, weights[role].has_gradient = named.layer, False
    outputs = [Edge(*result) for result in layer.types(x, **weights)]
    states = [graph.insert(loop, Reshape(0, 0, (1,)), edge) for edge in initial]
    graph.before(loop, Step(layer, loop.name, [x, *states], outputs, weights, owners=loop.owners))
    for state, final in zip(outputs[1:], finals, strict=True):
        graph.before(loop, Step(Reshape(0, 1, ()), loop.name, [state], [final], owners=loop.owners))
    graph.become(loop, _SWAP, outputs[:1])
    loop.outputs, loop.bodies = loop.outputs[len(order) :], ()
