"""A Keras model to PyTorch with tf2onnx and onnx2torch, checked on one batch: MODEL OUT.pt"""

import sys

import keras
import numpy as np
import onnx2torch
import tensorflow as tf
import tf2onnx
import torch

model = keras.models.load_model(sys.argv[1], compile=False)
signature = [tf.TensorSpec(model.input_shape, tf.float32)]
function = tf.function(lambda images: model(images, training=False), input_signature=signature)
graph, _ = tf2onnx.convert.from_function(function, signature, opset=13)
converted = onnx2torch.convert(graph).eval()
images = np.random.default_rng(0).uniform(0, 255, (2, *model.input_shape[1:])).astype(np.float32)
with torch.no_grad():
    np.testing.assert_allclose(converted(torch.from_numpy(images)), model(images), atol=1e-4)
torch.save(converted, sys.argv[2])
