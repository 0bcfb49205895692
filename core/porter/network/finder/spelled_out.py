"""Recognise the norms and activations that a graph writes as plain arithmetic.

Exporters order and group that arithmetic in many ways, so no pattern is matched. A group of steps is run on random
values, and is replaced if it computes what a known function does.
"""

import itertools
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from porter.network import evaluation, sizes
from porter.network.finder.rewriter import Rewriter
from porter.network.operators.arithmetic import Cast, Pointwise, Reduce, Softmax, function_of
from porter.network.operators.arrangement import Expand, Reshape
from porter.network.operators.layers import BatchNorm, GroupNorm, LayerNorm, ParametricRelu
from porter.network.steps import Edge, Operator, Step
from porter.support.arrays import Array

_ARITHMETIC = (Pointwise, Reduce, Reshape, Expand, Cast)
_MOST_STEPS, _MOST_VECTORS = 24, 4
_ACTIVATIONS = (
    "relu", "relu6", "gelu", "gelu_tanh", "silu", "mish", "hard_swish", "hard_sigmoid", "sigmoid", "softplus", "elu",
)  # fmt: skip
# The largest values show a clamp, which the function must then have too.
_PROBE = np.concatenate([np.linspace(-9, 9, 145), [-1e7, -1e4, -300, -30, 30, 300, 1e4, 1e7]])
_ROOTS = ("sqrt", "rsqrt", "power")
_MOST_VALUES = 1 << 14


@dataclass(frozen=True)
class _Formula:
    """Some steps that compute a result from x alone, and whose other values nothing else uses."""

    x: Edge
    steps: list[Step]
    #: The stored tensors with more than one value, and the stored weights.
    vectors: list[Edge]

    @property
    def result(self) -> Edge:
        return self.steps[-1].outputs[0]

    def uses(self, *functions: str) -> bool:
        return any(step.operator == Pointwise(function) for step in self.steps for function in functions)

    def reductions(self) -> list[Step]:
        return [step for step in self.steps if isinstance(step.operator, Reduce)]

    def small_numbers(self) -> set[float]:
        added = (edge.number for step in self.steps if step.operator == Pointwise("add") for edge in step.inputs)
        return {number for number in added if number is not None and 0 < number < 0.5}

    def run(self, given: dict[Edge, Array]) -> Array:
        return evaluation.evaluate(self.steps, given)[self.result]


def find(graph: Rewriter, *, keeps_norms: bool) -> None:
    taken: set[Step] = set()
    # A formula is found from its end, so the whole of it is tried before any part.
    for last in reversed(graph.network.steps):
        if last in taken or not isinstance(last.operator, Pointwise) or not last.outputs[0].is_float:
            continue
        recognised = _recognised(graph, last)
        formula, operator, vectors = next(recognised, (None, Operator(), {}))
        if formula is None:
            continue
        # A softmax is often spelled with the maximum subtracted first.
        if isinstance(operator, Softmax):
            formula = [formula, *(longer for longer, other, _ in recognised if other == operator)][-1]
        taken.update(formula.steps)
        if not (keeps_norms and isinstance(operator, LayerNorm | GroupNorm)):
            shaped = {role: _reshaped(graph, last, edge, operator, formula.x) for role, edge in vectors.items()}
            graph.become(last, operator, [formula.x], **shaped)
    graph.refresh()


def _recognised(graph: Rewriter, last: Step) -> Iterator[tuple[_Formula, Operator, dict[str, Edge]]]:
    for formula in _ending_in(graph, last):
        found = None
        with suppress(*evaluation.NOT_COMPUTED):
            found = _activation(formula) or _softmax(formula) or _parametric_relu(formula) or _norm(formula)
        if found:
            yield formula, *found


def _reshaped(graph: Rewriter, step: Step, vector: Edge, operator: Operator, x: Edge) -> Edge:
    lengths = (
        [x.axes[axis] for axis in operator.axes] if isinstance(operator, LayerNorm) else [sizes.product(vector.axes)]
    )
    return (
        vector if list(vector.axes) == lengths else graph.insert(step, Reshape(0, vector.rank, tuple(lengths)), vector)
    )


def _ending_in(graph: Rewriter, last: Step) -> Iterator[_Formula]:
    """Yield the formulas that end in this step, the shortest first."""
    steps: list[Step] = []
    vectors: list[Edge] = []
    pending = {last.outputs[0]}
    while len(steps) < _MOST_STEPS and pending and len(vectors) <= _MOST_VECTORS:
        made = [graph.makers[edge] for edge in pending if edge in graph.makers]
        step = max(made, key=graph.places.__getitem__, default=None)
        if step is None or not isinstance(step.operator, _ARITHMETIC):
            return
        edge = step.outputs[0]
        if step is not last and (edge in graph.network.outputs or any(user not in steps for user in graph.users[edge])):
            return
        steps.append(step)
        pending.remove(edge)
        for source in step.inputs:
            if not graph.stored_behind(source):
                pending.add(source)
            elif source.number is None and source not in vectors:
                vectors.append(source)
        if len(steps) > 1 and len(pending) == 1 and (x := next(iter(pending))).type == last.outputs[0].type:
            yield _Formula(x, steps[::-1], list(vectors))


def _is_close(actual: Array, expected: Array) -> bool:
    return actual.shape == expected.shape and bool(np.allclose(actual, expected, rtol=3e-6, atol=3e-6))


def _activation(formula: _Formula) -> tuple[Operator, dict[str, Edge]] | None:
    if formula.vectors or not all(isinstance(step.operator, Pointwise) for step in formula.steps):
        return None
    actual = formula.run({formula.x: _PROBE}).reshape(-1)
    # Where the spelled-out form overflows, its author cannot have meant that.
    counts = np.isfinite(actual) | (np.abs(_PROBE) < 100)
    fitting = (name for name in _ACTIVATIONS if _is_close(actual[counts], function_of(name)(_PROBE)[counts]))
    name = next(fitting, None)
    return (Pointwise(name), {}) if name else None


def _trial(formula: _Formula) -> tuple[dict[Edge, Array], Array]:
    """Draw x and the vectors, and give them with the formula's result. The samples differ much in size."""
    generator = np.random.default_rng(0)
    shape = [size or 2 for size in formula.x.shape]
    if math.prod(shape) > _MOST_VALUES and all(isinstance(step.operator, Pointwise | Reduce) for step in formula.steps):
        is_summed = any(getattr(step.operator, "function", "") == "sum" for step in formula.reductions())
        sized = {size for edge in formula.vectors for size in edge.shape} | {shape[-1]}
        shape = [size if is_summed or size in sized else min(size, 3) for size in shape]
    given = {edge: generator.uniform(0.5, 2, edge.shape) for edge in formula.vectors}  # type: ignore[arg-type]
    given[formula.x] = generator.standard_normal(shape) + 0.5
    return given, formula.run(given)


def _softmax(formula: _Formula) -> tuple[Operator, dict[str, Edge]] | None:
    if formula.vectors or not formula.uses("exp") or not formula.reductions():
        return None
    given, actual = _trial(formula)
    guesses = (Softmax(axis, is_log) for axis in range(formula.x.rank) for is_log in (False, True))
    fitting = (guess for guess in guesses if _is_close(actual, guess.compute(given[formula.x])))
    return next(((guess, {}) for guess in fitting), None)


def _axes_of(vector: Edge, rank: int) -> tuple[int, ...]:
    """List the axes of x along which a vector varies."""
    return tuple(axis for axis, size in enumerate(vector.axes, rank - vector.rank) if size != 1)


def _parametric_relu(formula: _Formula) -> tuple[Operator, dict[str, Edge]] | None:
    if len(formula.vectors) != 1 or formula.reductions() or not formula.uses("relu", "maximum", "where"):
        return None
    (slopes,), (given, actual) = formula.vectors, _trial(formula)
    axes, x = _axes_of(slopes, formula.x.rank), given[formula.x]
    if len(axes) > 1 or not _is_close(actual, np.where(x > 0, x, given[slopes] * x)):
        return None
    return ParametricRelu(axes[0] if axes else None), {"weight": slopes}


def _norms(formula: _Formula, epsilon: float) -> Iterator[tuple[Operator, tuple[int, ...]]]:
    """Yield the norms that the formula may be, each with the axes that it takes its statistics over."""
    x, reductions = formula.x, formula.reductions()
    varying = {_axes_of(edge, x.rank) for edge in formula.vectors}
    if len(varying) > 1:
        return
    own = varying.pop() if varying else None
    if not reductions:
        if own and len(own) == 1 and own[0] and x.rank <= 5:
            yield BatchNorm(own[0], epsilon), ()
        return
    first = reductions[0]
    stated = first.operator.axes if first.inputs[0].rank == x.rank else own or (x.rank - 1,)  # type: ignore[attr-defined]
    if None not in [x.shape[axis] for axis in stated] and own in (
        None,
        tuple(axis for axis in stated if x.axes[axis] != 1),
    ):
        yield from ((LayerNorm(stated, epsilon, is_centred), stated) for is_centred in (True, False))
    rest = [axis for axis in range(1, x.rank) if axis not in stated]
    if len(rest) == 1 and 0 not in stated and own in (None, tuple(rest)) and (count := x.shape[rest[0]]):
        yield GroupNorm(rest[0], count, epsilon), stated


def _norm(formula: _Formula) -> tuple[Operator, dict[str, Edge]] | None:
    if not formula.uses(*_ROOTS) or not (epsilons := formula.small_numbers()):
        return None
    guesses = [guess for epsilon in epsilons for guess in _norms(formula, epsilon)]
    if not guesses:
        return None
    given, actual = _trial(formula)
    # On small values, the epsilon decides.
    faint = given | {formula.x: given[formula.x] * math.sqrt(min(epsilons))}
    for operator, axes in guesses:
        statistics = ("running_mean", "running_var") if isinstance(operator, BatchNorm) else ()
        affine = (
            [("weight", "bias"), ("weight",), ("bias",), ()]
            if getattr(operator, "is_centred", True)
            else [("weight",), ()]
        )
        for roles in ((*optional, *statistics) for optional in affine):
            for order in itertools.permutations(formula.vectors) if len(roles) == len(formula.vectors) else ():
                named = dict(zip(roles, order, strict=True))
                weights = {role: given[edge] for role, edge in named.items()}
                if _is_close(actual, _normed(given[formula.x], operator, axes, weights)) and _is_close(
                    formula.run(faint), _normed(faint[formula.x], operator, axes, weights)
                ):
                    return operator, named
    return None


def _normed(x: Array, norm: Any, axes: tuple[int, ...], weights: dict[str, Array]) -> Array:
    centred = x - weights.get("running_mean", x.mean(axes, keepdims=True) * getattr(norm, "is_centred", True))
    variance = weights.get("running_var", np.square(centred).mean(axes, keepdims=True))
    return np.asarray(centred / np.sqrt(variance + norm.epsilon) * weights.get("weight", 1) + weights.get("bias", 0))
