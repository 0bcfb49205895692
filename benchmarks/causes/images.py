"""Model-written wrong ports of resizing and dilation."""

import keras
import tensorflow as tf
import timm
from exam import chain, fault, replaced, saved_model, stirred, tf_conv, variables_of
from torch import nn
from torch.nn import functional

from reported.kit import Pair, conv_from, drop_attribute, export, filled, keras_chain, normal


class Resample(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.options = options
        self.conv = nn.Conv2d(6, 6, 3, padding=1)

    def forward(self, x):
        return self.conv(functional.interpolate(x, **self.options))


def resampler(**options):
    stem, head = nn.Conv2d(3, 6, 3, padding=1), nn.Conv2d(6, 2, 1)
    return stirred(chain(stem=stem, act=nn.ReLU(), resample=Resample(**options), squash=nn.Tanh(), head=head))


@fault("resize", at=["up"])
def corners_aligned(repaired):
    """Keras upsamples with half-pixel centres. The port has `align_corners=True`."""
    down, head = keras.layers.Conv2D(6, 3, activation="relu"), keras.layers.Conv2D(2, 3, padding="same")
    source = keras_chain((9, 11, 3), down, keras.layers.UpSampling2D(interpolation="bilinear"), head)
    up = nn.Upsample(scale_factor=2, mode="bilinear", align_corners=not repaired)
    return Pair(source, chain(down=conv_from(down), act=nn.ReLU(), up=up, head=conv_from(head, 1)), normal(2, 9, 11, 3))


@fault("resize", at=["resample", "resample.conv"])
def antialiasing_left_out(repaired):
    """The source shrinks its features with an antialiased bicubic filter. The port does not antialias."""
    options = {"size": (7, 6), "mode": "bicubic"}
    source = resampler(antialias=True, **options)
    return Pair(source, replaced(source, "resample", Resample(antialias=repaired, **options)), normal(2, 3, 16, 18))


@fault("resize", at=["/resample/Resize"])
def onnx_nearest_rounds(repaired):
    """torch's nearest neighbour takes the floor. The file lost `nearest_mode`, and so rounds."""
    source, inputs = resampler(size=(13, 17), mode="nearest"), normal(2, 3, 5, 7)
    edit = None if repaired else drop_attribute("Resize", "nearest_mode")
    return Pair(source, export(source, inputs, edit=edit), inputs)


@fault("resize", at=["upsample"])
def saved_model_legacy_bilinear(repaired):
    """torch uses half-pixel centres. The port calls TensorFlow 1's bilinear resize, which does not."""
    source = resampler(scale_factor=2, mode="bilinear")
    variables = variables_of(source)

    def forward(features):
        x = tf.nn.relu(tf_conv(features, variables, "stem"))
        x = tf.compat.v1.image.resize_bilinear(x, (12, 16), half_pixel_centers=repaired, name="upsample")
        return tf_conv(tf.tanh(tf_conv(x, variables, "resample.conv")), variables, "head")

    return Pair(source, saved_model(forward, variables, (6, 8, 3)), normal(2, 3, 6, 8))


class CausalStack(nn.Module):
    def __init__(self, keras_convs, rates):
        super().__init__()
        self.convs = nn.ModuleList()
        for keras_conv, rate in zip(keras_convs, rates, strict=True):
            kernel, bias = keras_conv.get_weights()
            self.convs.append(filled(nn.Conv1d(kernel.shape[1], 6, 3, dilation=rate), weight=kernel.T, bias=bias))

    def forward(self, x):
        x = x.transpose(1, 2)
        for conv in self.convs:
            x = conv(functional.pad(x, (2 * conv.dilation[0], 0))).tanh()
        return x.transpose(1, 2)


@fault("dilation", at=["convs.2"])
def dilation_grows_linearly(repaired):
    """The source's causal convolutions have the rates 1, 2 and 4. The port's have 1, 2 and 3."""
    convs = [keras.layers.Conv1D(6, 3, padding="causal", dilation_rate=rate, activation="tanh") for rate in (1, 2, 4)]
    source = keras_chain((20, 4), *convs)
    return Pair(source, CausalStack(convs, (1, 2, 4 if repaired else 3)), normal(2, 20, 4))


@fault("dilation", at=["layer4.0.conv1"])
def stage_dilated_one_layer_early(repaired):
    """In a dilated ResNet a stage's first convolution keeps the last stage's rate, 2. The port gives it the new 4."""
    sizes = {"layers": (1, 1, 1, 2), "channels": (8, 8, 12, 16), "num_classes": 5, "output_stride": 8}
    source = stirred(timm.models.ResNet(timm.models.resnet.BasicBlock, **sizes))
    rate = 2 if repaired else 4
    conv = nn.Conv2d(12, 16, 3, padding=rate, dilation=rate, bias=False)
    return Pair(source, replaced(source, "layer4.0.conv1", conv), normal(2, 3, 56, 56))
