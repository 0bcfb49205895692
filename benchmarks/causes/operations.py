"""Model-written wrong ports with a step that is missing, extra or has other arguments, and three of older kinds."""

import keras
import tensorflow as tf
import torch
import transformers
from decoder import SIZES, Style, ported_decoder
from encoder import WIDTH, Block, encoder
from exam import FirstOutput, chain, fault, pretrained_style, replaced, saved_model, stirred, tf_dense, variables_of
from torch import nn

from reported.kit import Pair, conv_from, export, keras_chain, normal, tokens, unsettle, with_weights_of


@fault("operation", at=["embed", "blocks.0", "blocks.0.attn_norm"])
def embedding_scale_missing(repaired):
    """Gemma multiplies its embeddings by the root of their width. The port does not."""
    return ported_decoder(transformers.GemmaForCausalLM, Style(norm_offset=1.0, scale_embedding=repaired, gelu=True))


@fault("operation", at=["model", "output"])
def logits_not_capped(repaired):
    """Gemma 2 ends with `cap * tanh(logits / cap)`. The port returns the logits as they are."""

    def gemma(cap):
        return FirstOutput(
            pretrained_style(transformers.Gemma2ForCausalLM, "eager", final_logit_softcapping=cap, **SIZES)
        )

    source = gemma(30.0)
    return Pair(source, with_weights_of(source, gemma(30.0 if repaired else None)), tokens(2, 12))


class NormedResidualBlock(Block):
    def forward(self, x):
        x = x + self.attn(self.norm1(x))
        x = self.norm2(x)
        return x + self.mlp(x)


@fault("operation", at=["first", "second", "second.norm1"])
def residual_taken_after_norm(repaired):
    """The port overwrites `x` with its norm, so the shortcut around the MLP carries the normalised value."""
    source = stirred(encoder())
    return Pair(source, with_weights_of(source, encoder(Block if repaired else NormedResidualBlock)), normal(2, 7, 10))


class SkipLevel(nn.Module):
    def __init__(self, skip_first):
        super().__init__()
        self.skip_first = skip_first
        self.down, self.up = nn.Conv2d(6, 8, 3, 2, 1), nn.ConvTranspose2d(8, 4, 2, 2)
        self.fuse = nn.Conv2d(10, 6, 3, padding=1)

    def forward(self, skip):
        x = self.up(self.down(skip).relu())
        return self.fuse(torch.cat([skip, x] if self.skip_first else [x, skip], 1))


@fault("operation", "weights-permuted", at=["level", "level.fuse"])
def skip_concatenated_last(repaired):
    """The U-Net puts the skip connection's channels first. The port puts them last."""
    stem, head = nn.Conv2d(3, 6, 3, padding=1), nn.Conv2d(6, 2, 1)
    source = stirred(chain(stem=stem, act=nn.ReLU(), level=SkipLevel(True), squash=nn.Tanh(), head=head))
    return Pair(source, replaced(source, "level", SkipLevel(repaired)), normal(2, 3, 8, 12))


class ScaledResidual(nn.Module):
    def __init__(self, keras_conv, scale):
        super().__init__()
        self.conv, self.scale, self.act = conv_from(keras_conv, 1), scale, nn.ReLU()

    def forward(self, x):
        return self.act(x + self.scale * self.conv(x))


@fault("operation", at=["second", "second.act"])
def residual_scale_of_another_block(repaired):
    """As in Inception-ResNet, the branches are scaled by 0.17 and then 0.1. The port uses 0.17 for both."""
    stem, first, second, head = (keras.layers.Conv2D(6, 3, padding="same") for _ in range(4))
    inputs = keras.Input((8, 9, 3))
    x = stem(inputs)
    for conv, scale in ((first, 0.17), (second, 0.1)):
        x = keras.layers.ReLU()(keras.layers.Add()([x, keras.layers.Rescaling(scale)(conv(x))]))
    source = unsettle(keras.Model(inputs, head(x)))
    target = chain(
        stem=conv_from(stem, 1),
        first=ScaledResidual(first, 0.17),
        second=ScaledResidual(second, 0.1 if repaired else 0.17),
        head=conv_from(head, 1),
    )
    return Pair(source, target, normal(2, 8, 9, 3))


class PooledHead(nn.Module):
    def __init__(self, skip_class_token):
        super().__init__()
        self.skip_class_token = skip_class_token
        self.classify = nn.Linear(WIDTH, 5)

    def forward(self, x):
        return self.classify((x[:, 1:] if self.skip_class_token else x).mean(1))


@fault("operation", at=["/head/ReduceMean", "/head/classify/Gemm"])
def onnx_class_token_pooled(repaired):
    """The source averages all tokens but the first. The file averages them all."""
    source = stirred(chain(stem=nn.Linear(10, WIDTH), first=Block(), second=Block(), head=PooledHead(True)))
    inputs = normal(2, 7, 10)
    return Pair(source, export(replaced(source, "head", PooledHead(repaired)), inputs), inputs)


class LogPower(nn.Module):
    def __init__(self, logarithm):
        super().__init__()
        self.logarithm = logarithm

    def forward(self, x):
        return self.logarithm(x.square() + 0.01)


@fault("operation", at=["compress", "hidden"])
def saved_model_logarithm_in_base_ten(repaired):
    """The TensorFlow front end takes the natural logarithm of its band powers. The port takes log10."""
    compress = LogPower(torch.log if repaired else torch.log10)
    layers = {"bands": nn.Linear(20, 12), "compress": compress, "hidden": nn.Linear(12, 8)}
    target = stirred(chain(**layers, act=nn.ReLU(), head=nn.Linear(8, 4)))
    variables = variables_of(target)

    def forward(features):
        x = tf.math.log(tf.square(tf_dense(features, variables, "bands")) + 0.01)
        return tf_dense(tf.nn.relu(tf_dense(x, variables, "hidden")), variables, "head")

    return Pair(saved_model(forward, variables, (20,)), target, normal(4, 20))


@fault("activation", at=["act"])
def leaky_slope_default(repaired):
    """Keras's LeakyReLU has a slope of 0.3 by default, and torch's of 0.01."""
    stem, head = keras.layers.Conv2D(6, 3), keras.layers.Conv2D(2, 3)
    source = keras_chain((9, 10, 3), stem, keras.layers.LeakyReLU(), head)
    target = chain(stem=conv_from(stem), act=nn.LeakyReLU(0.3 if repaired else 0.01), head=conv_from(head))
    return Pair(source, target, normal(2, 9, 10, 3))


@fault("padding", at=["down"])
def keras_same_at_stride_two(repaired):
    """torch pads one pixel on each side. The Keras port's SAME at stride 2 pads only at the end."""
    source = stirred(
        chain(stem=nn.Conv2d(3, 6, 1), act=nn.ReLU(), down=nn.Conv2d(6, 8, 3, 2, 1), head=nn.Conv2d(8, 2, 1))
    )
    padding = [keras.layers.ZeroPadding2D(1)] if repaired else []
    down = keras.layers.Conv2D(8, 3, 2, "valid" if repaired else "same", name="down")
    stem, head = keras.layers.Conv2D(6, 1, activation="relu", name="stem"), keras.layers.Conv2D(2, 1, name="head")
    target = keras_chain((10, 12, 3), stem, *padding, down, head)
    for layer in (stem, down, head):
        conv = source.get_submodule(layer.name)
        layer.set_weights([conv.weight.permute(2, 3, 1, 0).numpy(), conv.bias.numpy()])
    return Pair(source, target, normal(2, 3, 10, 12))


@fault("weights-swapped", at=["layers.0.mlp.gate_proj", "layers.0.mlp.up_proj"])
def gate_and_up_exchanged(repaired):
    """The converter takes Meta's w1 for the up projection and w3 for the gate, the wrong way round."""
    source = pretrained_style(transformers.MistralModel, **SIZES)
    target = with_weights_of(source, pretrained_style(transformers.MistralModel, "eager", **SIZES))
    if not repaired:
        for layer in target.layers:
            gate, up = layer.mlp.gate_proj, layer.mlp.up_proj
            gate.weight, up.weight = up.weight, gate.weight
    return Pair(source, target, tokens(2, 12))
