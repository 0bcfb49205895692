"""The roles of a Keras layer's numbered variables, as far as its class, its config and their shapes show them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from porter.formats import dtypes
from porter.formats.checkpoint import Tensor

_WITH_KERNEL = re.compile(r"(depthwise_)?conv\dd(_transpose)?|(einsum_)?dense")
_SEPARABLE = re.compile(r"separable_conv\dd")
_ALONE = {"p_re_lu": "alpha", "embedding": "embeddings"}


def roles(kind: str, variables: Sequence[Tensor], config: Mapping[str, Any], *, by_keras_3: bool) -> list[str]:
    """Of the first variables, in order. An empty role is one that the file leaves open."""
    count, shapes = len(variables), [variable.shape for variable in variables]
    if _WITH_KERNEL.fullmatch(kind) and count <= 2 and len(shapes[0]) >= 2:
        kernel = "depthwise_kernel" if kind.startswith("depthwise") and not by_keras_3 else "kernel"
        # What follows a quantized kernel may be its scale.
        return [kernel, "bias"] if dtypes.is_float(variables[0].dtype) else [kernel]
    if _SEPARABLE.fullmatch(kind) and count in (2, 3) and len(shapes[0]) == len(shapes[1]) >= 3:
        return ["depthwise_kernel", "pointwise_kernel", "bias"]
    if kind == "batch_normalization" and 2 <= count <= 4 and len(set(shapes)) == 1:
        return [*_scale_and_shift(count - 2, config), "moving_mean", "moving_variance"]
    if kind in ("layer_normalization", "group_normalization") and count == 2 and len(set(shapes)) == 1:
        return ["gamma", "beta"]
    if kind == "cell" and count in (2, 3) and len(shapes[1]) >= 2 and shapes[0][-1:] == shapes[1][-1:]:
        return ["kernel", "recurrent_kernel", "bias"]
    return [_ALONE[kind]] if kind in _ALONE and count == 1 else []


def _scale_and_shift(count: int, config: Mapping[str, Any]) -> list[str]:
    if count != 1:
        return ["gamma", "beta"][:count]
    if config.get("center") is False:
        return ["gamma"]
    return ["beta" if config.get("scale") is False else ""]
