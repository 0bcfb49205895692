"""The layers that `mlx.nn.quantize` makes, as the float32 layers that they stand for."""

from typing import Any

import mlx.core as mx
from mlx import nn

from porter.plugin import NotSupported

KINDS = (nn.QuantizedLinear, nn.QuantizedEmbedding)


def layers_of(model: Any) -> dict[str, Any]:
    return {path: module for path, module in model.named_modules() if path and isinstance(module, KINDS)}


def weight_of(layer: Any) -> Any:
    if layer.mode != "affine":
        raise NotSupported(f"porter cannot expand weights of the mode {layer.mode}")
    scales, biases = layer.scales.astype(mx.float32), layer.biases.astype(mx.float32)
    return mx.dequantize(layer.weight, scales, biases, layer.group_size, layer.bits)


def steps_of(layer: Any) -> Any:
    """How far apart the values lie that each weight could have held."""
    scales, biases = (mx.repeat(part.astype(mx.float32), layer.group_size, -1) for part in (layer.scales, layer.biases))
    levels = mx.round((weight_of(layer) - biases) / scales)
    # MLX shrinks a grid to put zero on it, so the last level takes values from a whole step away.
    widths = mx.where(levels == 2**layer.bits - 1, 2, 1)
    # A scale in 16 bits is itself rounded, which moves the whole grid.
    return mx.abs(scales) * (widths + 2**layer.bits * mx.finfo(layer.scales.dtype).eps)


def as_float(layer: Any) -> Any:
    weight = weight_of(layer)
    plain = nn.Embedding(1, 1) if isinstance(layer, nn.QuantizedEmbedding) else nn.Linear(1, 1, "bias" in layer)
    return plain.update({"weight": weight, **({"bias": layer.bias} if "bias" in layer else {})})
