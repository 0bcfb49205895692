"""Model-written wrong ports of normalisation."""

import keras
import torch
import transformers
from decoder import Style, ported_decoder
from encoder import encoder
from exam import chain, fault, stirred
from torch import nn

from reported.kit import Pair, conv_from, export, filled, keras_chain, normal, with_weights_of


@fault("norm-form", at=["blocks.0.attn_norm"])
def gemma_norm_without_one(repaired):
    """Gemma's norms multiply by `1 + weight`. The port's multiply by `weight`."""
    style = Style(norm_offset=1.0 if repaired else 0.0, scale_embedding=True, gelu=True)
    return ported_decoder(transformers.GemmaForCausalLM, style)


class SpelledLayerNorm(nn.Module):
    def __init__(self, width, unbiased):
        super().__init__()
        self.unbiased = unbiased
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(self, x):
        variance = x.var(-1, keepdim=True, unbiased=self.unbiased)
        return (x - x.mean(-1, keepdim=True)) / (variance + 1e-5).sqrt() * self.weight + self.bias


@fault("norm-form", at=["first.norm1"])
def unbiased_variance(repaired):
    """The port spells out layer norm with `Tensor.var`, whose default divides by n - 1."""
    source = stirred(encoder())
    target = encoder(norm=lambda width: SpelledLayerNorm(width, unbiased=not repaired))
    return Pair(source, with_weights_of(source, target), normal(2, 7, 10))


@fault("norm-form", at=["norm"])
def group_size_taken_for_count(repaired):
    """The source has 3 groups of 4 channels. The port has 4 groups of 3."""
    stem, norm, head = keras.layers.Conv2D(12, 3), keras.layers.GroupNormalization(3), keras.layers.Conv2D(2, 3)
    source = keras_chain((9, 10, 3), stem, norm, keras.layers.Activation("silu"), head)
    gamma, beta = norm.get_weights()
    port = filled(nn.GroupNorm(3 if repaired else 4, 12, eps=norm.epsilon), weight=gamma, bias=beta)
    target = chain(stem=conv_from(stem), norm=port, act=nn.SiLU(), head=conv_from(head))
    return Pair(source, target, normal(2, 9, 10, 3))


class RootMeanSquareNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return self.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)


@fault("norm-form", at=["/first/norm1/LayerNormalization"])
def onnx_rms_norm_centred(repaired):
    """The source's norms do not subtract the mean, as in T5. The file has LayerNormalization in their place."""
    source, inputs = stirred(encoder(norm=RootMeanSquareNorm)), normal(2, 7, 10)
    rewrite = encoder(norm=RootMeanSquareNorm if repaired else lambda width: nn.LayerNorm(width, bias=False))
    return Pair(source, export(with_weights_of(source, rewrite), inputs, opset_version=17), inputs)
