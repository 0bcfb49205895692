"""Convert an operation's attributes to plain values. Convolutions and pools also get Keras's settings."""

from typing import Any

import numpy as np
import tensorflow as tf

from porter.frameworks.tf_graph.lowering.scratch import Operation
from porter.network.steps import Edge


def _plain(value: object) -> object:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, float):
        return np.float32(value)
    if isinstance(value, list):
        return tuple(map(_plain, value))
    return value.name if isinstance(value, tf.DType) else value


def settings_of(operation: Operation, inputs: list[Edge], outputs: list[Edge]) -> dict[str, Any]:
    settings: dict[str, Any] = {
        attribute.name: _plain(operation.get_attr(attribute.name)) for attribute in operation.op_def.attr
    }
    if "data_format" not in settings or operation.type == "BiasAdd":
        return settings
    is_first = settings["data_format"].startswith("NC")
    settings["data_format"] = "channels_first" if is_first else "channels_last"
    if "strides" not in settings:
        return settings
    spatial = slice(2, None) if is_first else slice(1, -1)
    if "ksize" in settings and np.prod(settings["ksize"]) == np.prod(settings["ksize"][spatial]):
        settings["pool_size"] = settings["ksize"][spatial]
    settings["dilation_rate"] = settings.get("dilations", (1,) * len(settings["strides"]))[spatial]
    settings["strides"], settings["padding"] = settings["strides"][spatial], settings["padding"].lower()
    if settings["padding"] == "explicit":
        flat = settings["explicit_paddings"]
        settings["padding"] = list(zip(flat[::2], flat[1::2], strict=True))[spatial]
    if "Backprop" in operation.type:
        settings["output_padding"] = _output_padding(
            settings, inputs[2].shape[spatial], outputs[0].shape[spatial], inputs[1]
        )
    return settings


def _output_padding(settings: dict[str, Any], before: Any, after: Any, kernel: Edge) -> list[int] | None:
    """Return a transposed convolution's `output_padding` as Keras defines it, or None if a size is not fixed."""
    if None in (*before, *after):
        return None
    extra = []
    for old, new, stride, dilation, size in zip(
        before, after, settings["strides"], settings["dilation_rate"], kernel.shape, strict=False
    ):
        reach = ((size or 0) - 1) * dilation + 1
        extra.append(new - (old - 1) * stride - reach + (reach // 2 * 2 if settings["padding"] == "same" else 0))
    return extra


def chosen_in(operation: Operation) -> list[str]:
    """List the optional attributes that are not at their defaults. The types of its tensors do not count."""
    given = operation.node_def.attr
    optional = [item for item in operation.op_def.attr if item.HasField("default_value") and "type" not in item.type]
    return [item.name for item in optional if given[item.name] != item.default_value]
