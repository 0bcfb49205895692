"""The operators of other domains: those that ONNX Runtime's optimizers write, and some of classical models."""

from functools import partial

import numpy as np

from porter.frameworks.onnx.lowering import arithmetic, layers
from porter.frameworks.onnx.lowering.nodes import OnnxNode, OnnxReaders
from porter.network import compositions
from porter.network.builder import Builder
from porter.network.operators.arrangement import Triangle
from porter.network.operators.layers import Attention, LayerNorm
from porter.network.steps import Edge, Untranslatable, constant


def _activated(node: OnnxNode, x: Edge) -> Edge:
    name = node.get("activation", "Identity")
    numbers = node.get("activation_params") or (node.get("activation_alpha"), node.get("activation_beta"))
    match name:
        case "Clip":
            return node.graph.clamp(x, *numbers)
        case "HardSigmoid":
            return arithmetic.hard_sigmoid(node, x, *numbers)
        case "LeakyRelu":
            return node.graph.apply("leaky_relu", x, numbers[0])
        case "Identity" | "Relu" | "Sigmoid" | "Tanh" | "Softplus" | "Softsign":
            return node.graph.apply(name.lower(), x)
    raise Untranslatable(f"its activation is {name}")


def _convolution(node: OnnxNode, x: Edge, kernel: Edge, bias: Edge | None = None, skip: Edge | None = None) -> Edge:
    return _activated(node, node.graph.apply("add", layers.convolution(node, x, kernel, bias), skip or 0))


def _gelu(function: str, node: OnnxNode, x: Edge, bias: Edge | None = None) -> Edge:
    return node.graph.apply(function, node.graph.apply("add", x, bias or 0))


def _quick_gelu(node: OnnxNode, x: Edge) -> Edge:
    graph = node.graph
    return graph.apply("multiply", x, graph.apply("sigmoid", graph.apply("multiply", x, node.get("alpha", 1.702))))


def _skip_norm(node: OnnxNode, x: Edge, skip: Edge, weight: Edge, *rest: Edge | None, is_centred: bool) -> list[Edge]:
    """Its fourth result is the sum. The two before it are only for training."""
    graph = node.graph
    offset, bias = [*[None] * (not is_centred), *rest, None, None][:2]
    total = graph.apply("add", graph.apply("add", x, bias or 0), skip)
    result = graph.add(
        LayerNorm((x.rank - 1,), node.get("epsilon", 1e-12), is_centred), total, weight=weight, bias=offset
    )
    return [result, *graph.refuse("onnx.SkipLayerNormalization", [x], 2, "its statistics are used"), total]


def _embeddings(
    node: OnnxNode, ids: Edge, segments: Edge | None, words: Edge, places: Edge, *rest: Edge | None
) -> list[Edge]:
    """Its second result counts the tokens of each sample that are not masked."""
    node.settings.ignore("mask_index_type")
    graph, (kinds, weight, bias, mask, positions) = node.graph, [*rest, None, None][:5]
    total = graph.apply("add", graph.gather(words, ids), graph.gather(places, positions or graph.count(ids.axes[1])))
    total = graph.apply("add", total, graph.gather(kinds, segments)) if kinds and segments else total
    result = graph.add(LayerNorm((2,), node.get("epsilon", 1e-12)), total, weight=weight, bias=bias)
    return [result, graph.reduce("sum", mask, [1]) if mask else graph.full(ids.axes[:1], 0, "int32"), total]


def _heads(graph: Builder, x: Edge, count: int) -> Edge:
    return x if x.rank == 4 else graph.transpose(graph.reshape(x, [*x.axes[:2], count, -1]), 0, 2, 1, 3)


def _attended(node: OnnxNode, parts: list[Edge], mask: Edge | None, bias: Edge | None, *cache: Edge | None) -> Edge:
    """A mask of one axis gives the length of each sequence."""
    if any(cache) or (mask and mask.rank == 1 and mask.shape[0] and mask.shape[0] != parts[0].shape[0]):
        raise Untranslatable("it has a cache, or a mask with starts")
    graph, filling = node.graph, node.get("mask_filter_value", -10000.0)
    query, key, value = (_heads(graph, x, node["num_heads"]) for x in parts)
    if mask:
        keeps = graph.apply("not_equal", mask, 0)
        if mask.rank == 1:
            keeps = graph.apply("less", graph.count(key.axes[2], mask.dtype), graph.unsqueeze(mask, 1))
        keeps = graph.unsqueeze(keeps, *range(1, 5 - keeps.rank))
        masked = graph.apply("where", keeps, constant(np.zeros((), query.dtype)), filling)
        bias = graph.apply("add", masked, bias or 0)
    if node.get("unidirectional"):
        future = graph.full([query.axes[2], key.axes[2]], np.finfo(np.float32).min, query.dtype)
        bias = graph.apply("add", graph.add(Triangle(is_upper=True, diagonal=1), future), bias or 0)
    scale = node.get("scale") or compositions.fixed(query.axes[3:], "width")[0] ** -0.5
    mixed = graph.transpose(graph.add(Attention(float(scale)), query, key, value, mask=bias), 0, 2, 1, 3)
    return graph.reshape(mixed, [*mixed.axes[:2], -1])


def _attention(node: OnnxNode, x: Edge, matrix: Edge, *rest: Edge | None) -> Edge:
    graph, (bias, mask, past, added) = node.graph, [*rest, *[None] * 4][:4]
    projected = compositions.linear(graph, x, matrix, bias)
    widths = node.get("qkv_hidden_sizes") or [projected.axes[2] // 3] * 3
    return _attended(node, graph.split(projected, 2, widths), mask, added, past)


def _multihead_attention(node: OnnxNode, query: Edge, *rest: Edge | None) -> Edge:
    graph, cache = node.graph, rest[5:]
    key, value, bias, mask, added = [*rest, *[None] * 5][:5]
    if not key or not value or (bias and key.rank != 3):
        raise Untranslatable("its queries, keys and values are packed")
    parts = [query, key, value]
    if bias:
        offsets = graph.split(bias, 0, [part.axes[2] for part in parts])
        parts = [graph.apply("add", *pair) for pair in zip(parts, offsets, strict=True)]
    return _attended(node, parts, mask, added, *cache)


def _scaled(node: OnnxNode, x: Edge) -> Edge:
    graph, (offset, scale) = node.graph, (constant(np.array(node[name], np.float32)) for name in ("offset", "scale"))
    return graph.apply("multiply", graph.apply("subtract", graph.cast(x, "float32"), offset), scale)


def _columns(node: OnnxNode, x: Edge, places: Edge) -> Edge:
    graph = node.graph
    return graph.gather(x if x.rank > 1 else graph.unsqueeze(x, 0), graph.reshape(places, [-1]), -1)


def _image_scaled(node: OnnxNode, x: Edge) -> Edge:
    graph, bias = node.graph, constant(np.array(node["bias"], np.float32))
    return graph.apply("add", graph.apply("multiply", x, node.get("scale", 1)), graph.along(bias, 1, x.rank))


READERS: OnnxReaders = {
    "FusedConv": _convolution,
    "FusedGemm": lambda node, *inputs: _activated(node, arithmetic.gemm(node, *inputs)),
    "FusedMatMul": arithmetic.gemm,
    "Gelu": partial(_gelu, "gelu"),
    "BiasGelu": partial(_gelu, "gelu"),
    "FastGelu": partial(_gelu, "gelu_tanh"),
    "QuickGelu": _quick_gelu,
    "SkipLayerNormalization": partial(_skip_norm, is_centred=True),
    "SkipSimplifiedLayerNormalization": partial(_skip_norm, is_centred=False),
    "EmbedLayerNormalization": _embeddings,
    "Attention": _attention,
    "MultiHeadAttention": _multihead_attention,
    "Scaler": _scaled,
    "ArrayFeatureExtractor": _columns,
}
#: It was dropped from the standard, and old image models still start with it.
WITHDRAWN: OnnxReaders = {"ImageScaler": _image_scaled}
