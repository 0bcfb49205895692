"""S3FD under DeepFaceLab's variable names. It takes pixels of 0..255 and subtracts their mean itself.

The outputs are cls1, reg1, ... cls6, reg6. DeepFaceLab applies a softmax to each cls; these are logits.
"""

from typing import Any

import tensorflow.compat.v1 as tf

from .structure import HEADS, NORMS, POOLED, TRUNK


def _variable(name: str, shape: tuple[int, ...]) -> Any:
    return tf.get_variable(name, shape, initializer=tf.zeros_initializer())


def network(images: Any, settings: Any) -> list[Any]:
    def conv(x: Any, name: str, size: int, fan_in: int, fan_out: int, stride: int = 1, padding: int = 1) -> Any:
        kernel = _variable(f"{name}/weight", (size, size, fan_in, fan_out))
        # Symmetric even at stride 2, unlike TensorFlow's SAME.
        padded = tf.pad(x, [[0, 0], [padding, padding], [padding, padding], [0, 0]])
        product = tf.nn.conv2d(padded, kernel, stride, "VALID")
        return tf.add(product, _variable(f"{name}/bias", (1, 1, 1, fan_out)), name=name)

    x, maps = images - tf.constant([104.0, 117.0, 123.0]), {}
    for layer in TRUNK:
        x = maps[layer[0]] = tf.nn.relu(conv(x, *layer))
        if layer[0] in POOLED:
            x = tf.nn.max_pool2d(x, 2, 2, "VALID")
    for name, channels in NORMS.items():
        x = maps[name.removesuffix("_norm")]
        length = tf.sqrt(tf.reduce_sum(tf.square(x), axis=-1, keepdims=True)) + 1e-10
        maps[name] = tf.multiply(x / length, _variable(f"{name}/weight", (1, 1, 1, channels)), name=name)
    outputs = []
    for feature, channels, classes in HEADS:
        outputs.append(conv(maps[feature], f"{feature}_mbox_conf", 3, channels, classes))
        outputs.append(conv(maps[feature], f"{feature}_mbox_loc", 3, channels, 4))
    background = tf.reduce_max(outputs[0][..., :3], axis=-1, keepdims=True)
    outputs[0] = tf.concat([background, outputs[0][..., 3:]], axis=-1)
    return outputs
