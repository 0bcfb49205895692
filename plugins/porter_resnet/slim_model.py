"""tf_slim's ResNet v1. Without the top, it gives the pooled features."""

import os
import sys
from typing import Any
from unittest import mock

from .structure import BLOCKS, strides

# tf_slim needs Keras 2, so import this module before TensorFlow. The variable is put back afterwards.
_with_keras_2 = mock.patch.dict(os.environ, TF_USE_LEGACY_KERAS="1")

with _with_keras_2:
    import tensorflow.compat.v1 as tf
    import tf_slim as slim
    from tf_keras.src.legacy_tf_layers import normalization
    from tf_slim.nets import resnet_utils, resnet_v1

# TensorFlow 2.22 looks for slim's batch norm at a path that tf-keras lacks.
sys.modules.setdefault("tf_keras.legacy_tf_layers.normalization", normalization)


def _unit(x: Any, first_stride: int, **options: Any) -> Any:
    """slim's bottleneck has no stride on its first 1×1. Subsampling its input is the same."""
    return resnet_v1.bottleneck(resnet_utils.subsample(x, first_stride), **options)


def _patched(images: Any, classes: int | None, name: str, settings: Any) -> Any:
    stages = []
    for stage, count in enumerate(BLOCKS[settings["depth"]], 1):
        widths = {"depth": 128 << stage, "depth_bottleneck": 32 << stage}
        steps = [strides(settings, stage, position) for position in range(count)]
        units = [{**widths, "first_stride": first, "stride": second} for first, second in steps]
        stages.append(resnet_utils.Block(f"block{stage}", _unit, units))
    with tf.variable_scope(name) as scope, slim.arg_scope([slim.batch_norm], is_training=False):
        x = resnet_utils.conv2d_same(images, 64, 7, stride=2, scope="conv1")
        if settings["pool"] == "symmetric":
            x = tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]])
        x = slim.max_pool2d(x, 3, 2, padding="SAME" if settings["pool"] == "same" else "VALID", scope="pool1")
    return resnet_v1.resnet_v1(x, stages, classes, is_training=False, include_root_block=False, scope=scope)


@_with_keras_2
def network(images: Any, settings: Any) -> Any:
    name, classes = f"resnet_v1_{settings['depth']}", settings["classes"] if settings["top"] else None
    with (
        slim.arg_scope(resnet_v1.resnet_arg_scope(batch_norm_epsilon=settings["epsilon"])),
        slim.arg_scope([slim.conv2d, slim.max_pool2d], outputs_collections="layers"),
    ):
        if (settings["stride"], settings["pool"]) == ("last", "same"):
            output, end_points = getattr(resnet_v1, name)(images, classes, is_training=False)
        else:
            output, end_points = _patched(images, classes, name, settings)
    for key, tensor in {**slim.utils.convert_collection_to_dict("layers"), **end_points}.items():
        tf.add_to_collection(key, tensor)
    pooled = next(op for op in images.graph.get_operations() if op.name.endswith("/pool5"))
    tf.add_to_collection(f"{name}/pool5", pooled.outputs[0])
    return tf.squeeze(output, [1, 2])
