"""Recognise the layers in a graph: convolutions and matmuls with their biases, fused norms and embeddings."""

import numpy as np

from porter.frameworks.tf_graph.lowering.rewriter import Rewriter
from porter.network.steps import Edge, Step

_CONVOLUTIONS = {
    "tf.Conv2D": "Conv2D", "tf.Conv3D": "Conv3D", "tf.DepthwiseConv2dNative": "DepthwiseConv2D",
    "tf.Conv2DBackpropInput": "Conv2DTranspose", "tf.Conv3DBackpropInputV2": "Conv3DTranspose",
}  # fmt: skip
_PRODUCTS = ("tf.MatMul", "tf.BatchMatMul", "tf.BatchMatMulV2", "tf.BatchMatMulV3")
_FUSED_NORMS = ("tf.FusedBatchNorm", "tf.FusedBatchNormV2", "tf.FusedBatchNormV3")
_MOST_PARTS = 200
_NORM_ROLES = ("gamma", "beta", "moving_mean", "moving_variance")


def recover(graph: Rewriter) -> None:
    layers = [step for step in graph.steps(*_CONVOLUTIONS, *_PRODUCTS) if _as_layer(graph, step)]
    for step in layers:
        if step.kind == "Dense":
            _absorb_reshapes(graph, step)
        else:
            _absorb_1d_wrapping(graph, step)
            _absorb_dilation(graph, step)
        # A layer that is called several times may be given another bias each time.
        if len(graph.users.get(step.weights["kernel"], ())) <= 1:
            _absorb_bias(graph, step)
    for step in graph.steps(*_FUSED_NORMS):
        _fused_norm(graph, step)
    for step in graph.steps("tf.GatherV2", "tf.Gather"):
        _embedding(graph, step)
    graph.refresh()


def _as_layer(graph: Rewriter, step: Step) -> bool:
    settings = step.settings
    # Once one call of a shared layer is recovered, its kernel's users no longer look alike.
    kernel = step.inputs[1] if any(other.key is step.inputs[1] for other in graph.users[step.inputs[1]]) else None
    kernel = kernel or graph.weight(step.inputs[1], may_be_shared=True)
    if kernel is None or step.unreadable:
        return False
    if step.kind in _PRODUCTS:
        is_turned = any(settings.get(name) for name in ("transpose_a", "transpose_b", "adj_x", "adj_y"))
        if is_turned or len(kernel.shape) != 2:
            return False
        graph.as_layer(step, "Dense", step.inputs[0], {"kernel": kernel})
        return True
    x = step.inputs[2 if "Backprop" in step.kind else 0]
    channels = x.shape[1 if settings["data_format"] == "channels_first" else -1]
    if step.kind in ("tf.Conv2D", "tf.Conv3D") and channels:
        settings["groups"] = channels // (kernel.shape[-2] or 1)
    graph.as_layer(step, _CONVOLUTIONS[step.kind], x, {"kernel": kernel})
    return True


def _absorb_reshapes(graph: Rewriter, step: Step) -> None:
    """Absorb the reshapes around a matmul, which is how a graph applies a dense layer to a sequence."""
    before, after = graph.maker(step.inputs[0], "tf.Reshape"), graph.only_user(step.outputs[0], "tf.Reshape")
    if not before or not after or not graph.can_absorb(step, after):
        return
    x, result = before.inputs[0], after.outputs[0]
    if x.shape[:-1] == result.shape[:-1] and (x.shape[-1], result.shape[-1]) == step.weights["kernel"].shape:
        step.inputs = [x]
        graph.absorb(step, after)


def _absorb_1d_wrapping(graph: Rewriter, step: Step) -> None:
    before, after = graph.maker(step.inputs[0], "tf.ExpandDims"), graph.only_user(step.outputs[0], "tf.Squeeze")
    kernel, settings = step.weights["kernel"], step.settings
    if not before or not after or "2D" not in step.kind or kernel.shape[0] != 1 or kernel in graph.users:
        return
    height = 2 if settings["data_format"] == "channels_first" else 1
    axes = [
        int(axis) % 4
        for axis in [*np.ravel(graph.scratch.evaluate(before.inputs[1], {})), *after.settings["squeeze_dims"]]
    ]
    if axes != [height, height] or not isinstance(settings["padding"], str) or kernel.values is None:
        return
    for name in ("strides", "dilation_rate", "output_padding"):
        settings[name] = settings.get(name) and settings[name][1:]
    # The kernel keeps its axis of length 1, as does its gradient.
    settings["is_flat"] = True
    step.kind, step.inputs = step.kind.replace("2D", "1D"), [before.inputs[0]]
    graph.absorb(step, after)


def _absorb_dilation(graph: Rewriter, step: Step) -> None:
    """Absorb SpaceToBatchND and BatchToSpaceND, with which TensorFlow implements a dilated convolution."""
    before, after = (
        graph.maker(step.inputs[0], "tf.SpaceToBatchND"),
        graph.only_user(step.outputs[0], "tf.BatchToSpaceND"),
    )
    if not before or not after or step.settings["padding"] != "valid":
        return
    x, rates, amounts = before.inputs[0], before.inputs[1].values, [before.inputs[2], after.inputs[2]]
    if (
        rates is None
        or len(rates) != len(step.settings["strides"])
        or not graph.scratch.behind(amounts, [x], _MOST_PARTS)
    ):
        return
    # What is padded only to make the size divisible is cropped again, so any size gives the same difference.
    given = {x: np.broadcast_to(np.zeros((), x.dtype), [size or 2 * rates.max() for size in x.shape])}
    pads, crops = (graph.scratch.evaluate(edge, given) for edge in amounts)
    step.settings |= {"dilation_rate": rates.tolist(), "padding": [tuple(pair) for pair in (pads - crops).tolist()]}
    step.inputs = [x]
    graph.absorb(step, after)


def _absorb_bias(graph: Rewriter, step: Step) -> None:
    result = step.outputs[0]
    addition = graph.only_user(result, "tf.BiasAdd", "tf.Add", "tf.AddV2")
    others = [edge for edge in addition.inputs if edge is not result] if addition else []
    bias = graph.weight(others[0]) if others else None
    if not addition or bias is None or bias.values is None or len(bias.shape) > len(result.shape):
        return
    axis = 1 - len(result.shape) if step.settings.get("data_format") == "channels_first" else -1
    own_axis = 1 - len(result.shape) if addition.settings.get("data_format") == "NCHW" else None
    lies_right = (
        axis == (own_axis or -1)
        if addition.kind == "tf.BiasAdd"
        else bias.shape[axis:][:1] == (bias.values.size,) and len(bias.shape) >= -axis
    )
    if lies_right and bias.values.size == result.shape[axis]:
        graph.add_weights(step, {"bias": bias})
        graph.absorb(step, addition)


def _fused_norm(graph: Rewriter, step: Step) -> None:
    weights = {
        role: edge for role, given in zip(_NORM_ROLES, step.inputs[1:], strict=True) if (edge := graph.weight(given))
    }
    if step.settings["is_training"] or len(weights) < len(_NORM_ROLES):
        return
    # A norm with no scale or offset is given constants for them.
    for role, idle in (("gamma", 1), ("beta", 0)):
        if weights[role].is_constant and np.all(weights[role].values == idle):
            del weights[role]
    axis = 1 if step.settings["data_format"] == "channels_first" else -1
    graph.as_layer(step, "BatchNormalization", step.inputs[0], weights)
    step.settings, step.outputs = {"axis": axis, "epsilon": step.settings["epsilon"]}, step.outputs[:1]


def _embedding(graph: Rewriter, step: Step) -> None:
    table: Edge | None = graph.weight(step.inputs[0]) if len(step.inputs[0].shape) == 2 else None
    is_by_row = all(edge.values == 0 for edge in step.inputs[2:]) and not step.settings.get("batch_dims")
    if table and is_by_row:
        graph.as_layer(step, "Embedding", step.inputs[1], {"embeddings": table})
