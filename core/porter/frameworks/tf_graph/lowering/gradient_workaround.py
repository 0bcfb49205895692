"""Work around a crash in TensorFlow's CPU kernels for gradients."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import gen_nn_ops

#: The errors that TensorFlow raises when an operation has no gradient.
NO_GRADIENT = (LookupError, NotImplementedError, tf.errors.OpError)


def _kernel_sizes(sizes: Any) -> list[int | None]:
    if tf.is_symbolic_tensor(sizes) and sizes.op.type in ("Shape", "ShapeN"):
        return list(sizes.op.inputs[sizes.value_index].shape)
    return list(tf.get_static_value(sizes))


def _unstrided(original: Callable[..., Any], x: Any, sizes: Any, slopes: Any, *positional: Any, **named: Any) -> Any:
    named |= dict(zip(("strides", "padding"), positional, strict=False))
    strides = named["strides"]
    if max(strides) > 1 and set(_kernel_sizes(sizes)[:-2]) == {1} and not named.get("explicit_paddings"):
        x, named["strides"] = x[tuple(slice(None, None, stride) for stride in strides)], [1] * len(strides)
    return original(x, sizes, slopes, **named)


@contextmanager
def safely() -> Iterator[None]:
    """Avoid oneDNN's crash on the gradient of a strided 1x1 convolution, by subsampling the input instead."""
    with ExitStack() as undo:
        for name in ("conv2d_backprop_filter", "conv3d_backprop_filter_v2"):
            original = getattr(gen_nn_ops, name)
            undo.callback(setattr, gen_nn_ops, name, original)
            setattr(gen_nn_ops, name, partial(_unstrided, original))
        yield
