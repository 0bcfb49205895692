"""Recognise scaled dot-product attention: a softmax between two products."""

import numpy as np

from porter.network.finder.rewriter import Rewriter
from porter.network.operators.arithmetic import MatMul, Pointwise, Softmax
from porter.network.operators.arrangement import Reshape, Transpose
from porter.network.operators.layers import Attention
from porter.network.steps import Edge, Step, constant

# Any score vanishes beside a number of this size.
_HUGE = 1e30


def find(graph: Rewriter) -> None:
    for step in graph.steps(MatMul):
        _try_as_attention(graph, step)
    graph.refresh()


def _private_maker(graph: Rewriter, edge: Edge) -> Step | None:
    return graph.makers.get(edge) if graph.only_user(edge) else None


def _unscaled(graph: Rewriter, edge: Edge) -> tuple[Edge, float]:
    """Give a tensor as it was before it was multiplied or divided by numbers, and their product."""
    step = _private_maker(graph, edge)
    if not step or step.operator not in (Pointwise("multiply"), Pointwise("divide")):
        return edge, 1.0
    is_product = step.operator == Pointwise("multiply")
    x, number = step.inputs[::-1] if is_product and step.inputs[0].number is not None else step.inputs
    if not number.number or x.axes != edge.axes:
        return edge, 1.0
    x, scale = _unscaled(graph, x)
    return x, scale * float(number.number) ** (1 if is_product else -1)


def _product_behind(graph: Rewriter, scores: Edge) -> tuple[Step, float] | None:
    plain, scale = _unscaled(graph, scores)
    step = _private_maker(graph, plain)
    return (step, scale) if step and isinstance(step.operator, MatMul) else None


def _without_guard(graph: Rewriter, shares: Edge) -> Edge:
    """torch's exporter sets the shares of a fully masked query to 0, as torch's own function does."""
    test, zero, plain = graph.operands(shares, "where") or (shares, shares, shares)
    is_guard = zero.number == 0 and graph.operands(test, "isnan") == [plain] and len(graph.users[plain]) == 2
    return plain if is_guard else shares


def _keys(graph: Rewriter, step: Step, transposed: Edge) -> Edge:
    """torch's exporter merges the batch and the heads in order to transpose the keys."""
    split = graph.maker(transposed, Reshape)
    swap = graph.maker(split.inputs[0], Transpose) if split else None
    merge = graph.maker(swap.inputs[0], Reshape) if swap and swap.operator == Transpose((0, 2, 1)) else None
    swapped = (*range(transposed.rank - 2), transposed.rank - 1, transposed.rank - 2)
    if merge:
        keys, merged = merge.inputs[0], merge.outputs[0]
        if keys.axes == tuple(transposed.axes[axis] for axis in swapped) and merged.axes[1:] == keys.axes[-2:]:
            return keys
    return graph.insert(step, Transpose(swapped), transposed)


def _try_as_attention(graph: Rewriter, step: Step) -> None:
    shares, values = step.inputs
    softmax = graph.maker(_without_guard(graph, shares), Softmax) if graph.only_user(shares) else None
    if not softmax or softmax.operator != Softmax(shares.rank - 1) or not shares.rank == values.rank >= 3:
        return
    scores = softmax.inputs[0]
    masking = _private_maker(graph, scores)
    found, mask, choice = _product_behind(graph, scores), None, None
    if not found and masking and masking.operator == Pointwise("add"):
        place = 0 if _product_behind(graph, masking.inputs[0]) else 1
        found, mask = _product_behind(graph, masking.inputs[place]), masking.inputs[1 - place]
    elif not found and masking and masking.operator == Pointwise("where"):
        place = 1 if masking.inputs[1].number is None else 2
        filling = masking.inputs[3 - place].number
        if filling is not None and filling < -_HUGE:
            found, choice = _product_behind(graph, masking.inputs[place]), list(masking.inputs)
            choice[place] = constant(np.zeros((), scores.dtype))
    if not found or found[0].outputs[0].shape != scores.shape or (mask and mask.rank < 2):
        return
    (queries, of_queries), (keys, of_keys) = (_unscaled(graph, edge) for edge in found[0].inputs)
    if not queries.shape[:-2] == keys.shape[:-2] == values.shape[:-2]:
        return
    mask = graph.insert(step, Pointwise("where"), *choice) if choice else mask
    operator = Attention(found[1] * of_queries * of_keys)
    graph.become(step, operator, [queries, _keys(graph, step, keys), values], **({"mask": mask} if mask else {}))
