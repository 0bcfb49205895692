"""Recognise the norms and PReLUs that a graph writes as plain arithmetic. Each guess is checked numerically."""

import itertools
from collections.abc import Iterator

import numpy as np

from porter.frameworks.tf_graph.lowering.rewriter import Rewriter
from porter.network.steps import Edge, Step
from porter.support.arrays import Array

_SUMS = ("tf.Add", "tf.AddV2")
# A norm is made of at most this many tensors.
_MOST_PARTS, _DEEPEST = 40, 3


def recover(graph: Rewriter) -> None:
    for step in graph.steps(*_SUMS):
        for term in step.inputs:
            edge = term
            # x is the first operand, of the first operand, and so on.
            for _ in range(_DEEPEST):
                first = graph.maker(edge, "tf.Mul", "tf.Sub", "tf.Relu")
                if first is None or step.kind not in _SUMS or (edge := first.inputs[0]).values is not None:
                    break
                (_try_prelu if first.kind == "tf.Relu" else _try_norm)(graph, step, edge)
    graph.refresh()


def _parts(graph: Rewriter, result: Edge, x: Edge) -> tuple[list[Edge], list[Step]] | None:
    """Return the stored vectors and the steps between x and the result, if nothing else uses them."""
    edges = graph.scratch.behind([result], [x], _MOST_PARTS)
    if edges is None or len(x.shape) < 2 or x.shape != result.shape:
        return None
    steps = [step for edge in edges if edge is not x and (step := graph.scratch.maker(edge))]
    inner = [
        edge
        for edge in edges
        if edge not in (x, result) and not (edge.is_constant and len(edge.shape) < 2 and "int" in edge.dtype)
    ]
    vectors = [edge for edge in inner if edge.values is not None and edge.shape and "float" in edge.dtype]
    private = [edge for edge in inner if edge.values is None or edge in vectors]
    if any(user not in steps for edge in private for user in graph.users.get(edge, ())):
        return None
    return (
        (vectors, steps)
        if all(edge.shape[-1] == x.shape[-1] and set(edge.shape[:-1]) <= {1} for edge in vectors)
        else None
    )


def _trial(graph: Rewriter, result: Edge, x: Edge, vectors: list[Edge]) -> tuple[dict[Edge, Array], Array]:
    """Draw random values for x and the weights, and return them with the graph's result."""
    generator = np.random.default_rng(0)
    given = {edge: generator.uniform(0.5, 2, np.array(edge.shape)).astype(edge.dtype) for edge in vectors}
    given[x] = generator.standard_normal([size or 2 for size in x.shape]).astype(x.dtype)
    return given, graph.scratch.evaluate(result, dict(given))


def _try_prelu(graph: Rewriter, step: Step, x: Edge) -> None:
    vectors, _ = _parts(graph, step.outputs[0], x) or ([], [])
    if len(vectors) == 1:
        given, expected = _trial(graph, step.outputs[0], x, vectors)
        if np.allclose(np.where(given[x] > 0, given[x], given[vectors[0]] * given[x]), expected, atol=1e-5):
            graph.as_layer(step, "PReLU", x, {"alpha": vectors[0]})


def _guesses(vectors: list[Edge], *, has_statistics: bool) -> Iterator[dict[str, Edge]]:
    always = ("moving_mean", "moving_variance") if has_statistics else ()
    for optional in (("gamma", "beta"), ("beta",), ("gamma",), ()):
        roles = (*optional, *always)
        if roles and len(roles) == len(vectors):
            yield from (dict(zip(roles, order, strict=True)) for order in itertools.permutations(vectors))


def _try_norm(graph: Rewriter, step: Step, x: Edge) -> None:
    found = _parts(graph, step.outputs[0], x)
    if not found:
        return
    vectors, steps = found
    root = next((other for other in steps if other.kind == "tf.Rsqrt"), None)
    padded = graph.maker(root.inputs[0], *_SUMS) if root else None
    epsilon = padded.inputs[1].values if padded else None
    if epsilon is None or epsilon.ndim:
        return
    given, expected = _trial(graph, step.outputs[0], x, vectors)
    has_statistics = not any(other.kind == "tf.Mean" for other in steps)
    for guess in _guesses(vectors, has_statistics=has_statistics):
        values = {role: given[edge].reshape(-1) for role, edge in guess.items()}
        if np.allclose(_normed(given[x], values, float(epsilon)), expected, atol=1e-4):
            graph.as_layer(step, "BatchNormalization" if has_statistics else "LayerNormalization", x, guess)
            step.settings = {"axis": -1, "epsilon": epsilon[()]}
            return


def _normed(x: Array, weights: dict[str, Array], epsilon: float) -> Array:
    mean = weights.get("moving_mean", x.mean(-1, keepdims=True))
    variance = weights.get("moving_variance", x.var(-1, keepdims=True))
    return np.asarray((x - mean) / np.sqrt(variance + epsilon) * weights.get("gamma", 1) + weights.get("beta", 0))
