"""tf_slim's InceptionV3, for images of 299 to 314 pixels a side. Without the top, it gives the pooled features."""

import os
import sys
from typing import Any
from unittest import mock

# tf_slim needs Keras 2, so import this module before TensorFlow. The variable is put back afterwards.
_with_keras_2 = mock.patch.dict(os.environ, TF_USE_LEGACY_KERAS="1")

with _with_keras_2:
    import tensorflow.compat.v1 as tf
    import tf_slim as slim
    from tf_keras.src.legacy_tf_layers import normalization
    from tf_slim.nets import inception_v3

# TensorFlow 2.22 looks for slim's batch norm at a path that tf-keras lacks.
sys.modules.setdefault("tf_keras.legacy_tf_layers.normalization", normalization)
_stock_pool = slim.avg_pool2d


def _counting_padding(x: Any, size: Any, padding: str = "VALID", **options: Any) -> Any:
    padded = tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]]) if padding == "SAME" else x
    return _stock_pool(padded, size, padding="VALID", **options)


def _with_own_heads(images: Any, settings: Any) -> tuple[Any, dict[str, Any]]:
    """slim builds both classifiers with one class count, and never the auxiliary one alone."""
    with tf.variable_scope("InceptionV3") as scope, slim.arg_scope([slim.batch_norm], is_training=False):
        x, points = inception_v3.inception_v3_base(images, scope=scope)
        linear = {"activation_fn": None, "normalizer_fn": None}
        if settings["aux"]:
            aux = slim.conv2d(slim.avg_pool2d(points["Mixed_6e"], 5, stride=3), 128, 1, scope="AuxLogits/Conv2d_1b_1x1")
            aux = slim.conv2d(aux, 768, 5, padding="VALID", scope="AuxLogits/Conv2d_2a_5x5")
            points["AuxLogits"] = slim.conv2d(
                aux, settings["aux_classes"], 1, scope="AuxLogits/Conv2d_2b_1x1", **linear
            )
        x = points["PreLogits"] = tf.reduce_mean(x, [1, 2], keepdims=True)
        if settings["top"]:
            x = slim.conv2d(x, settings["classes"], 1, scope="Logits/Conv2d_1c_1x1", **linear)
    return tf.squeeze(x, [1, 2]), points


@_with_keras_2
def network(images: Any, settings: Any) -> Any:
    pool = slim.add_arg_scope(_counting_padding) if settings["pool_padding"] == "counted" else _stock_pool
    with (
        mock.patch.object(inception_v3.layers_lib, "avg_pool2d", pool),
        slim.arg_scope(inception_v3.inception_v3_arg_scope()),
        slim.arg_scope([slim.conv2d], outputs_collections="layers"),
    ):
        if settings["top"] and (not settings["aux"] or settings["aux_classes"] == settings["classes"]):
            output, points = inception_v3.inception_v3(
                images, settings["classes"], is_training=False, create_aux_logits=settings["aux"]
            )
        else:
            output, points = _with_own_heads(images, settings)
    for key, tensor in {**slim.utils.convert_collection_to_dict("layers"), **points}.items():
        tf.add_to_collection(key, tensor)
    return output
