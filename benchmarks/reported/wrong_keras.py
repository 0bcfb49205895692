"""Wrong ports between Keras and torch."""

import keras
import tensorflow as tf
import torch
from keras import layers
from models import RecurrentTagger, Residual
from torch import nn

from kit import (
    Pair,
    batch_norm_from,
    conv_from,
    filled,
    gru_from,
    keras_chain,
    linear_from,
    normal,
    swap_first_gates,
    tokens,
    uniform,
    unsettle,
    wrong,
)


def copy_linear(linear, dense):
    dense.set_weights([linear.weight.numpy().T, linear.bias.numpy()])


@wrong("https://github.com/keras-team/keras/issues/15915")
def gru_gates_not_reordered(repaired):
    """Torch's GRU weights are only transposed for Keras, so the reset and update gates trade places."""
    gru, head = nn.GRU(6, 16, batch_first=True), nn.Linear(16, 4)
    target = keras_chain((10, 6), layers.GRU(16, return_sequences=True), layers.Dense(4))
    weights = [gru.weight_ih_l0.T, gru.weight_hh_l0.T, torch.stack([gru.bias_ih_l0, gru.bias_hh_l0])]
    weights = [weight.numpy() for weight in weights]
    target.layers[1].set_weights([swap_first_gates(weight) for weight in weights] if repaired else weights)
    copy_linear(head, target.layers[2])
    return Pair(RecurrentTagger(gru, head), target, normal(3, 10, 6))


@wrong("https://github.com/apple/coremltools/issues/1124")
def gru_biases_summed(repaired):
    """The two GRU biases are added into one, though the reset gate should scale part of the second."""
    recurrent, head = layers.GRU(12, return_sequences=True), layers.Dense(4)
    source = keras_chain((9, 5), recurrent, head)
    gru = gru_from(recurrent)
    if not repaired:
        gru.bias_ih_l0.add_(gru.bias_hh_l0)
        gru.bias_hh_l0.zero_()
    return Pair(source, RecurrentTagger(gru, linear_from(head)), normal(2, 9, 5))


@wrong("https://github.com/taehoonlee/tensornets/issues/25")
def strided_same_padding_made_symmetric(repaired):
    """Symmetric padding matches Keras's strided "same" on the odd size given, but not on an even size."""
    stem, head = layers.Conv2D(8, 3, strides=2, padding="same", activation="relu"), layers.Dense(5)
    source = keras_chain((None, None, 3), stem, layers.GlobalAveragePooling2D(), head)

    class SamePadding(nn.Module):
        def forward(self, images):
            return nn.functional.pad(images, (images.shape[3] % 2, 1, images.shape[2] % 2, 1))

    padded_stem = [SamePadding(), conv_from(stem)] if repaired else [conv_from(stem, padding=1)]
    target = nn.Sequential(*padded_stem, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), linear_from(head))
    return Pair(source, target, uniform(2, 17, 17, 3), revealing_inputs=uniform(2, 16, 16, 3))


@wrong("https://github.com/apache/tvm/issues/1144")
def average_pool_counts_padding(repaired):
    """The port's average pool counts the padding, which dims the border before global pooling dilutes it."""
    stem, head = layers.Conv2D(8, 3, activation="relu"), layers.Dense(5, activation="softmax")
    smoothing = layers.AveragePooling2D(3, strides=1, padding="same")
    source = keras_chain((64, 64, 3), stem, smoothing, layers.GlobalAveragePooling2D(), head)
    pool = nn.AvgPool2d(3, 1, 1, count_include_pad=not repaired)
    classifier = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), linear_from(head), nn.Softmax(-1)]
    return Pair(source, nn.Sequential(conv_from(stem), nn.ReLU(), pool, *classifier), uniform(2, 64, 64, 3))


@wrong("https://github.com/zylo117/Yet-Another-EfficientDet-Pytorch/pull/352")
def max_pool_padded_with_zeros(repaired):
    """Zeros pad the max pool, and win wherever a border window holds only negative values."""
    stem, norm, head = layers.Conv2D(6, 3), layers.BatchNormalization(), layers.Conv2D(4, 1)
    source = keras_chain((18, 18, 3), stem, norm, layers.MaxPooling2D(3, 2, padding="same"), head)
    padding = nn.ConstantPad2d((0, 1, 0, 1), -torch.inf if repaired else 0.0)
    target = nn.Sequential(conv_from(stem), batch_norm_from(norm), padding, nn.MaxPool2d(3, 2), conv_from(head))
    return Pair(source, target, normal(2, 18, 18, 3))


@wrong("https://github.com/microsoft/MMdnn/issues/72")
def relu6_loses_its_ceiling(repaired):
    """ReLU6 becomes ReLU, which no pixel in [0, 1] shows and pixels in [0, 255] do."""
    stem, norm, head = layers.Conv2D(8, 3), layers.BatchNormalization(), layers.Conv2D(4, 1)
    source = keras_chain((12, 12, 3), stem, norm, layers.ReLU(6.0), head)
    activation = nn.ReLU6() if repaired else nn.ReLU()
    target = nn.Sequential(conv_from(stem), batch_norm_from(norm), activation, conv_from(head))
    return Pair(source, target, uniform(2, 12, 12, 3), revealing_inputs=uniform(2, 12, 12, 3, high=255))


@wrong("https://github.com/keras-team/keras-hub/issues/642")
def inner_layer_norm_keeps_default_epsilon(repaired):
    """The first norm gets BERT's epsilon of 1e-12, but the one inside the encoder stays at 1e-5."""
    mlp = Residual(nn.Linear(24, 48), nn.GELU(), nn.Linear(48, 24))
    source = unsettle(nn.Sequential(nn.Embedding(50, 24), nn.LayerNorm(24, 1e-12), mlp, nn.LayerNorm(24, 1e-12)))
    source[1].weight.mul_(0.2)
    embedding, widen, narrow = layers.Embedding(50, 24), layers.Dense(48, activation="gelu"), layers.Dense(24)
    first_norm = layers.LayerNormalization(epsilon=1e-12)
    inner_norm = layers.LayerNormalization(epsilon=1e-12 if repaired else 1e-5)
    ids = keras.Input((10,), dtype="int64")
    hidden = first_norm(embedding(ids))
    target = keras.Model(ids, inner_norm(layers.Add()([hidden, narrow(widen(hidden))])))
    for torch_layer, keras_layer in ((source[0], embedding), (source[1], first_norm), (source[3], inner_norm)):
        keras_layer.set_weights([weight.numpy() for weight in torch_layer.parameters()])
    copy_linear(mlp[0], widen)
    copy_linear(mlp[2], narrow)
    return Pair(source, target, tokens(3, 10))


@wrong("https://github.com/tensorflow/tensorflow/issues/53291")
def space_to_depth_as_pixel_unshuffle(repaired):
    """PixelUnshuffle orders channels differently from space_to_depth, and the next kernel is not permuted."""
    head = layers.Conv2D(5, 3)
    source = keras_chain((12, 12, 3), layers.Lambda(lambda images: tf.nn.space_to_depth(images, 2)), head)
    conv = conv_from(head)
    if repaired:
        conv.weight.copy_(conv.weight.unflatten(1, (4, 3)).transpose(1, 2).flatten(1, 2))
    return Pair(source, nn.Sequential(nn.PixelUnshuffle(2), conv), uniform(2, 12, 12, 3))


@wrong("https://github.com/greentfrapp/lucent/pull/51")
def response_norm_alpha_copied(repaired):
    """TensorFlow's alpha is copied as it is, though torch divides alpha by the window's size."""
    stem, head = layers.Conv2D(16, 3, activation="relu"), layers.Conv2D(4, 1)
    norm = layers.Lambda(lambda features: tf.nn.local_response_normalization(features, 5, 2.0, 1e-4, 0.5))
    source = keras_chain((10, 10, 3), stem, norm, head)
    ported_norm = nn.LocalResponseNorm(11, alpha=11e-4 if repaired else 1e-4, beta=0.5, k=2.0)
    return Pair(source, nn.Sequential(conv_from(stem), nn.ReLU(), ported_norm, conv_from(head)), normal(2, 10, 10, 3))


class TwoWayEncoder(nn.Module):
    def __init__(self, embedding, forward_gru, backward_gru, skips_padding):
        super().__init__()
        self.embedding, self.forward_gru, self.backward_gru = embedding, forward_gru, backward_gru
        self.skips_padding = skips_padding

    def forward(self, ids):
        if self.skips_padding:
            return torch.cat([self.encode(row[row != 0][None]) for row in ids])
        return self.encode(ids)

    def encode(self, ids):
        embedded = self.embedding(ids)
        return torch.cat([self.forward_gru(embedded)[1][0], self.backward_gru(embedded.flip(1))[1][0]], dim=-1)


@wrong("https://github.com/pytorch/pytorch/issues/517")
def recurrent_port_reads_padding(repaired):
    """Keras skips token 0 and the port does not, which only a padded batch shows."""
    embedding, both_ways = layers.Embedding(50, 6, mask_zero=True), layers.Bidirectional(layers.GRU(7))
    source = keras_chain((9,), embedding, both_ways, dtype="int64")
    embedding.set_weights([normal(50, 6)])
    table = filled(nn.Embedding(50, 6), weight=embedding.get_weights()[0])
    target = TwoWayEncoder(table, gru_from(both_ways.forward_layer), gru_from(both_ways.backward_layer), repaired)
    padded = tokens(3, 9)
    padded[1, 5:] = 0
    return Pair(source, target, tokens(3, 9), revealing_inputs=padded)


@wrong("https://github.com/onnx/onnx/pull/2057")
def bicubic_kernels_differ(repaired):
    """TensorFlow's bicubic kernel uses -0.5 and torch's default uses -0.75."""
    refine = layers.Conv2D(4, 3)
    source = keras_chain((8, 8, 3), layers.Resizing(16, 16, interpolation="bicubic"), refine)

    class Enlarge(nn.Module):
        def forward(self, images):
            return nn.functional.interpolate(images, (16, 16), mode="bicubic", antialias=repaired)

    return Pair(source, nn.Sequential(Enlarge(), conv_from(refine)), uniform(2, 8, 8, 3))
