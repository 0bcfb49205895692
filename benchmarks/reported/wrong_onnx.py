"""Wrong ports to and from ONNX. Where the exporter has since been fixed, the case replays its old output."""

import copy

import numpy as np
import torch
from models import Attention, SuppressTokens, language_model
from torch import nn

from kit import Pair, drop_attribute, export, normal, tokens, unsettle, with_weights_of, wrong


class Subsampler(nn.Module):
    def __init__(self, rounding):
        super().__init__()
        self.rounding = rounding
        self.conv = nn.Conv1d(5, 8, 3, stride=3, padding=1)

    def forward(self, frames, lengths):
        return self.conv(frames).relu(), -torch.div(-lengths, 3, rounding_mode=self.rounding)


@wrong("https://github.com/onnx/tensorflow-onnx/issues/2174")
def ceiling_division_truncates(repaired):
    """Integer division truncates in the export, so one length in the second output is a frame short."""
    source = Subsampler("floor")
    inputs = (normal(3, 5, 300), np.array([300, 271, 198]))
    converted = with_weights_of(source, Subsampler("floor" if repaired else "trunc"))
    return Pair(source, export(converted, *inputs), inputs)


class MessagePassing(nn.Module):
    def __init__(self):
        super().__init__()
        self.message, self.update = nn.Linear(6, 8), nn.Linear(8, 4)

    def forward(self, nodes, receivers):
        messages = self.message(nodes).tanh()
        return self.update(torch.zeros_like(messages).scatter_add(0, receivers[:, None].expand(-1, 8), messages))


@wrong("https://github.com/pytorch/pytorch/issues/32960")
def scatter_overwrites_duplicates(repaired):
    """The exported scatter overwrites instead of adding, which shows once two messages share a receiver."""
    source, nodes = MessagePassing(), normal(7, 6)
    ring, hub = np.roll(np.arange(7), 1), np.array([1, 0, 0, 0, 2, 2, 5])
    target = export(source, nodes, ring, edit=None if repaired else drop_attribute("ScatterElements", "reduction"))
    return Pair(source, target, (nodes, ring), revealing_inputs=(nodes, hub))


@wrong("https://github.com/ccdv-ai/convert_checkpoint_to_lsg/issues/15")
def length_branch_frozen_by_tracing(repaired):
    """Tracing a short text keeps only the full-attention branch, though the file accepts any length."""

    class LocalWhenLong(Attention):
        def visible(self, distance):
            if distance.shape[0] <= 16:
                return distance >= 0
            return (distance >= 0) & (distance < 16)

    source = unsettle(language_model(LocalWhenLong, depth=1))
    short, long = tokens(2, 12), tokens(2, 40)
    axes = {"input_names": ["ids"], "dynamic_axes": {"ids": {0: "batch", 1: "length"}}}
    return Pair(source, export(source, long if repaired else short, **axes), short, revealing_inputs=long)


class SqueezeExcite(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3)
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 4, 1), nn.ReLU(), nn.Conv2d(4, 8, 1), nn.Hardsigmoid()
        )

    def forward(self, images):
        features = self.stem(images)
        return features * self.gate(features)


@wrong("https://github.com/llvm/torch-mlir/pull/2682")
def hard_sigmoid_slope_assumed(repaired):
    """The ONNX source's HardSigmoid has slope 0.2, and torch's stand-in has 1/6."""
    target, images = SqueezeExcite(), normal(2, 3, 10, 10)
    source = export(target, images, edit=None if repaired else drop_attribute("HardSigmoid", "alpha"))
    return Pair(source, target, images)


@wrong("https://github.com/tensorflow/tensorflow/issues/60892")
def softplus_spelled_out_overflows(repaired):
    """Softplus becomes log(1 + exp(x)), which is infinite on features that were not standardised."""

    class SpelledOutSoftplus(nn.Module):
        def forward(self, values):
            return torch.log(1 + torch.exp(values))

    source, features = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 4), nn.Softplus()), normal(8, 6)
    converted = copy.deepcopy(source)
    if not repaired:
        converted[3] = SpelledOutSoftplus()
    return Pair(source, export(converted, features), features, revealing_inputs=normal(8, 6, scale=1000))


@wrong("https://github.com/microsoft/onnxruntime-genai/issues/2201")
def suppressed_tokens_left_in(repaired):
    """Two logits that the source sets to -inf stay finite in the export, and all the others agree."""
    model, ids = unsettle(language_model(depth=1)), tokens(2, 8)
    source = nn.Sequential(model, SuppressTokens([3, 41]))
    return Pair(source, export(source if repaired else model, ids), ids)
