"""Turn products, lookups and other steps into layers where their weights are stored."""

import copy
from dataclasses import replace

import numpy as np

from porter.network.finder.rewriter import Rewriter
from porter.network.operators.arithmetic import MatMul, Pointwise
from porter.network.operators.arrangement import Gather, Pad, Reshape
from porter.network.operators.layers import (
    BatchNorm,
    Convolution,
    Embedding,
    GroupNorm,
    LayerNorm,
    Linear,
    Recurrence,
    TransposedConvolution,
    spatial_axes,
)
from porter.network.steps import Edge, Step, derived

_CONVOLUTIONS = (Convolution, TransposedConvolution)
#: What a norm without a weight or a bias is given in their place.
_IDLE = {"weight": 1, "bias": 0}


def find(graph: Rewriter) -> None:
    # Which weights a step may own is settled before any step changes.
    owning = [step for step in graph.network.steps if not step.weights and _may_own(graph, step)]
    calls = {step: len(graph.readers_of(next(iter(_candidates(step).values())))) for step in owning}
    for step in owning:
        _make_layer(graph, step)
    for step in owning:
        if isinstance(step.operator, Linear):
            _absorb_reshapes(graph, step)
        if isinstance(step.operator, (Linear, *_CONVOLUTIONS)) and "bias" not in step.weights:
            _absorb_bias(graph, step, calls[step])
    graph.refresh()
    for step in graph.steps(Convolution):
        _absorb_padding(graph, step)
    graph.refresh()


def _candidates(step: Step) -> dict[str, Edge]:
    """Give the operands that would be the step's weights, by role."""
    if isinstance(step.operator, MatMul):
        return {"weight": step.inputs[1]} if step.inputs[1].rank == 2 else {}
    if step.operator == Gather(0):
        return {"weight": step.inputs[0]} if step.inputs[0].rank == 2 else {}
    return {role: step.extras[role] for role in step.operator.roles if role in step.extras}


def _may_own(graph: Rewriter, step: Step) -> bool:
    """A weight that other steps use stays a parameter, unless those are further calls of the same layer."""
    candidates = _candidates(step)
    weights = [graph.as_weight(edge, trains=not role.startswith("running")) for role, edge in candidates.items()]
    if not candidates or None in weights:
        return False
    if isinstance(step.operator, Recurrence):
        return True
    if len({edge.trainable for role, edge in zip(candidates, weights, strict=True) if edge and role in _IDLE}) > 1:
        return False

    def is_same_layer(other: Step) -> bool:
        theirs = _candidates(other)
        if other not in graph.places or other.operator != step.operator or theirs.keys() != candidates.keys():
            return False
        both = zip((graph.as_weight(edge) for edge in theirs.values()), weights, strict=True)
        return all(first and second and np.array_equal(first.stored(), second.stored()) for first, second in both)

    # An exporter may store equal constants once, although they have nothing to do with each other.
    shared = [edge for edge in candidates.values() if any(one.is_weight for one in graph.stored_behind(edge) or ())]
    return all(other is step or is_same_layer(other) for edge in shared for other in graph.readers_of(edge))


def _make_layer(graph: Rewriter, step: Step) -> None:
    candidates = _candidates(step)
    stored = [graph.stored_behind(edge) or [] for edge in candidates.values()]
    weights = {
        role: weight
        for role, edge in candidates.items()
        if (weight := graph.as_weight(edge, trains=not role.startswith("running")))
    }
    if isinstance(step.operator, BatchNorm | LayerNorm | GroupNorm) and not graph.network.has_paths:
        for role, idle in _IDLE.items():
            if role in weights and candidates[role].is_constant and (weights[role].stored() == idle).all():
                del weights[role]
    if isinstance(step.operator, MatMul):
        step.operator, step.inputs, weights = (
            Linear(),
            step.inputs[:1],
            {"weight": derived(np.transpose, weights["weight"])},
        )
    elif isinstance(step.operator, Gather):
        step.operator, step.inputs = Embedding(), step.inputs[1:]
    step.extras = {name: edge for name, edge in step.extras.items() if name not in candidates}
    step.key = tuple(edge for edges in stored for edge in edges)
    if isinstance(step.operator, Recurrence):
        # Its two directions may be parts of the same stored tensors.
        step.key = (step.key, weights["weight_hh"].stored().tobytes())
    _give(step, weights)


def _give(step: Step, weights: dict[str, Edge]) -> None:
    step.weights |= weights
    step.is_frozen = not any(edge.trainable for edge in step.weights.values())
    step.name = next((edge.layer for edge in step.weights.values() if edge.layer), step.name)
    named = (edge.path[:-1] for role, edge in step.weights.items() if edge.path[:-1] and edge.path[-1].startswith(role))
    step.path = next(named, step.path)
    step.name = step.path[-1] if step.path and not step.path[-1].isdigit() else step.name
    step.outputs[0].label = step.name


def _absorb_reshapes(graph: Rewriter, step: Step) -> None:
    """Absorb the reshapes around a product, which is how a graph applies a linear layer to a sequence."""
    before, after = graph.maker(step.inputs[0], Reshape), graph.only_user(step.outputs[0])
    added = None
    if (
        after
        and after.operator == Pointwise("add")
        and any(edge.values is not None and edge.rank == 1 for edge in after.inputs)
    ):
        added, after = after, graph.only_user(after.outputs[0])
    if not before or not after or not isinstance(after.operator, Reshape):
        return
    x, result = before.inputs[0], after.outputs[0]
    widths = step.weights["weight"].stored().shape
    if result.shape[-1:] != widths[:1] or result.shape.count(None) > 1 + (x.shape[:-1] == result.shape[:-1]) * x.rank:
        return
    if added:
        _absorb_bias(graph, step, 1)
    if graph.only_user(step.outputs[0]) is after:
        if x.shape != (*result.shape[:-1], widths[1]):
            kept = int(x.axes[:1] == result.axes[:1])
            lengths = [size or -1 for size in result.shape[kept:-1]]
            x = graph.insert(step, Reshape(kept, x.rank, (*lengths, widths[1])), x)
        step.inputs = [x]
        graph.absorb(step, after)


def _absorb_bias(graph: Rewriter, step: Step, calls: int) -> None:
    result = step.outputs[0]
    addition = graph.only_user(result)
    if not addition or addition.operator != Pointwise("add") or addition.outputs[0].axes != result.axes:
        return
    other = addition.inputs[addition.inputs[0] is result]
    bias, axis = graph.as_weight(other), getattr(step.operator, "channels", result.rank - 1)
    if bias is None or bias.trainable == step.is_frozen or not bias.rank:
        return
    # A layer that is called several times may be given another bias each time.
    if calls > 1 or (other.is_weight and len(graph.readers_of(other)) > 1):
        return
    if (
        bias.stored().size == result.shape[axis]
        and bias.shape[axis - result.rank :][:1] == (bias.stored().size,)
        and bias.rank >= result.rank - axis
    ):
        _give(step, {"bias": derived(np.ravel, bias) if bias.rank > 1 else copy.copy(bias)})
        step.key = (step.key, other)
        graph.absorb(step, addition)


def _absorb_padding(graph: Rewriter, step: Step) -> None:
    """torch's convolutions take the padding as an argument, if it is the same on both sides."""
    before, layer = graph.maker(step.inputs[0], Pad), step.operator
    assert isinstance(layer, Convolution)
    if not before or layer.window.pads is None or before.owners != step.owners:
        return
    padding, axes = before.operator, spatial_axes(step.inputs[0].rank, layer.channels)
    assert isinstance(padding, Pad)
    others = [pair for axis, pair in enumerate(padding.amounts) if axis not in axes]
    if (padding.mode, padding.filling) != ("constant", 0) or set(others) != {(0, 0)}:
        return
    pads = []
    for axis, (own_before, own_after) in zip(axes, layer.window.pads, strict=True):
        amount, other = padding.amounts[axis]
        if not isinstance(amount, int) or amount != other or amount < 0 or own_before != own_after:
            return
        pads.append((amount + own_before, amount + own_after))
    step.operator, step.inputs = replace(layer, window=layer.window.padded(pads)), before.inputs[:1]
