"""Wrong rewrites of torch models."""

import copy

import numpy as np
import torch
from models import Attention, Experts, PowerSpectrogram, Residual, language_model
from torch import nn

from kit import Pair, normal, scale_and_shift, tokens, tones, uniform, unsettle, with_weights_of, wrong


def language_models(source_attention, target_attention):
    source = unsettle(language_model(source_attention))
    return source, with_weights_of(source, language_model(target_attention))


@wrong("https://github.com/vllm-project/vllm/issues/3411")
def exact_gelu_for_tanh_gelu(repaired):
    """The port uses the exact GELU where the source uses the tanh form."""
    source = unsettle(language_model())
    return Pair(source, with_weights_of(source, language_model(gelu="tanh" if repaired else "none")), tokens(2, 12))


@wrong("https://github.com/huggingface/candle/pull/3520")
def rotary_angles_in_bfloat16(repaired):
    """Both sides are bfloat16, but the port also holds positions in it, so those past 256 collide."""

    class CoarseAngles(Attention):
        def angles(self, positions):
            return positions[:, None].bfloat16() * super().angles(torch.ones(1)).bfloat16()

    source, target = language_models(Attention, Attention if repaired else CoarseAngles)
    return Pair(source.bfloat16(), target.bfloat16(), tokens(1, 640), precision="bfloat16")


@wrong("https://github.com/vllm-project/vllm-metal/issues/665")
def attention_soft_cap_dropped(repaired):
    """The tanh cap of 50 on attention scores is left out, which barely moves scores of ordinary size."""

    class CappedAttention(Attention):
        def scores(self, query, key):
            return 50 * torch.tanh(super().scores(query, key) / 50)

    return Pair(*language_models(CappedAttention, CappedAttention if repaired else Attention), tokens(2, 12))


@wrong("https://github.com/huggingface/transformers/issues/39408")
def sliding_window_one_too_wide(repaired):
    """The port's window holds 17 tokens instead of 16, which a prompt of 12 does not reach."""

    class Window(Attention):
        def visible(self, distance):
            return (distance >= 0) & (distance < 16)

    class InclusiveWindow(Attention):
        def visible(self, distance):
            return (distance >= 0) & (distance <= 16)

    source, target = language_models(Window, Window if repaired else InclusiveWindow)
    return Pair(source, target, tokens(2, 12), revealing_inputs=tokens(2, 40))


@wrong("https://github.com/onnx/onnx/pull/7274")
def key_heads_tiled(repaired):
    """Shared key heads are tiled instead of interleaved, so half the queries meet the wrong keys."""

    class TiledHeads(Attention):
        def share(self, heads):
            return heads.repeat(1, 2, 1, 1)

    return Pair(*language_models(Attention, Attention if repaired else TiledHeads), tokens(2, 12))


@wrong("https://github.com/LBANN/lbann/pull/2024")
def layer_norm_with_unbiased_variance(repaired):
    """The rewritten norm divides by n - 1, a change of a thousandth at width 512."""

    class RewrittenNorm(nn.LayerNorm):
        def forward(self, hidden):
            variance, mean = torch.var_mean(hidden, -1, correction=0 if repaired else 1, keepdim=True)
            return (hidden - mean) * torch.rsqrt(variance + self.eps) * self.weight + self.bias

    def model(norm):
        return nn.Sequential(nn.Linear(12, 512), Residual(norm(512), nn.Linear(512, 512)), nn.Linear(512, 6))

    source = unsettle(model(nn.LayerNorm))
    return Pair(source, with_weights_of(source, model(RewrittenNorm)), normal(4, 12))


@wrong("https://github.com/lablup/mlxcel/pull/391")
def router_weights_renormalised(repaired):
    """The source keeps the chosen experts' shares of the full softmax; the port makes them sum to one."""

    class FullSoftmaxExperts(Experts):
        def route(self, logits):
            return logits.softmax(-1).topk(2)

    source = FullSoftmaxExperts()
    return Pair(source, with_weights_of(source, FullSoftmaxExperts() if repaired else Experts()), normal(2, 7, 16))


@wrong("https://github.com/ultralytics/yolov3/issues/807")
def folded_bias_not_scaled(repaired):
    """Folding the batch norm scales the kernel but not the convolution's own bias."""
    source = unsettle(nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.LeakyReLU(0.1), nn.Conv2d(8, 4, 1)))
    target = copy.deepcopy(source)
    scale, shift = scale_and_shift(target.pop(1))
    target[0].weight.mul_(scale[:, None, None, None])
    target[0].bias.mul_(scale if repaired else 1).add_(shift)
    return Pair(source, target, uniform(2, 3, 12, 12, high=255))


@wrong("https://github.com/ultralytics/ultralytics/pull/25364")
def transposed_conv_folded_on_wrong_axis(repaired):
    """The norm's scale goes on the first axis of a transposed kernel, which holds the input channels."""
    source = unsettle(nn.Sequential(nn.ConvTranspose2d(6, 6, 2, 2), nn.BatchNorm2d(6), nn.SiLU()))
    target = copy.deepcopy(source)
    scale, shift = scale_and_shift(target.pop(1))
    target[0].weight.mul_(scale[None, :, None, None] if repaired else scale[:, None, None, None])
    target[0].bias.mul_(scale).add_(shift)
    return Pair(source, target, normal(2, 6, 5, 5))


class LogSpectrogram(PowerSpectrogram):
    def __init__(self, peak_axes):
        super().__init__()
        self.peak_axes = peak_axes

    def forward(self, audio):
        level = super().forward(audio).clamp(min=1e-10).log10()
        return (torch.maximum(level, level.amax(self.peak_axes, keepdim=True) - 8) + 4) / 4


@wrong("https://github.com/openai/whisper/pull/2862")
def spectrogram_floor_shared_by_batch(repaired):
    """The floor follows the loudest clip of the batch, which one clip cannot show and a quiet second one does."""
    target = LogSpectrogram((1, 2) if repaired else (0, 1, 2))
    return Pair(LogSpectrogram((1, 2)), target, tones([0.5]), revealing_inputs=tones([0.8, 0.002]))


class OneClassDetector(nn.Module):
    """Gives a box in pixels and a confidence for each cell of a 20 by 20 grid."""

    def __init__(self, squashes_class_score):
        super().__init__()
        self.squashes_class_score = squashes_class_score
        self.head = nn.Conv2d(8, 5, 1)
        self.head.bias.data[4] = -4.5
        rows, columns = torch.meshgrid(torch.arange(20.0), torch.arange(20.0), indexing="ij")
        self.register_buffer("cells", torch.stack([columns, rows], dim=-1).flatten(0, 1))

    def forward(self, features):
        centre, size, objectness = self.head(features).flatten(2).transpose(1, 2).split([2, 2, 1], dim=-1)
        class_score = torch.ones_like(objectness)
        if self.squashes_class_score:
            class_score = class_score.sigmoid()
        boxes = [(centre.sigmoid() + self.cells) * 32, size.exp() * 90]
        return torch.cat([*boxes, objectness.sigmoid() * class_score], dim=-1)


@wrong("https://github.com/ultralytics/yolov3/issues/235")
def class_score_squashed_again(repaired):
    """A class score of 1 passes through a sigmoid, lowering small confidences that sit beside pixel coordinates."""
    source = OneClassDetector(False)
    return Pair(source, with_weights_of(source, OneClassDetector(not repaired)), normal(1, 8, 20, 20))


class RootMeanSquareNorm(nn.Module):
    def __init__(self, statistics_dtype):
        super().__init__()
        self.statistics_dtype = statistics_dtype
        self.weight = nn.Parameter(torch.empty(32).uniform_(0.6, 1.5))

    def forward(self, hidden):
        values = hidden.to(self.statistics_dtype)
        return self.weight * (values * torch.rsqrt(values.square().mean(-1, keepdim=True) + 1e-6)).to(hidden.dtype)


@wrong("https://github.com/xlite-dev/LeetCUDA/pull/335")
def half_precision_norm_overflows(repaired):
    """The port squares in float16, so a token with an outlier feature above 256 is normalised to zeros."""
    source = nn.Sequential(RootMeanSquareNorm(torch.float32), nn.Linear(32, 16)).half()
    target = copy.deepcopy(source)
    target[0].statistics_dtype = torch.float32 if repaired else torch.float16
    hidden = normal(2, 6, 32, scale=3).astype(np.float16)
    with_outlier = hidden.copy()
    with_outlier[:, 0, 7] = 900
    return Pair(source, target, hidden, revealing_inputs=with_outlier, precision="float16")


class SentenceEncoder(nn.Module):
    def __init__(self, pools_padding):
        super().__init__()
        self.pools_padding = pools_padding
        self.encoder = nn.Sequential(nn.Embedding(50, 16), nn.LayerNorm(16), nn.Linear(16, 16), nn.Tanh())

    def forward(self, input_ids, attention_mask):
        hidden = self.encoder(input_ids)
        weights = (torch.ones_like(attention_mask) if self.pools_padding else attention_mask)[..., None]
        return nn.functional.normalize((hidden * weights).sum(1) / weights.sum(1), dim=-1)


@wrong("https://github.com/huggingface/sentence-transformers/issues/2569")
def mean_pooling_ignores_mask(repaired):
    """The port averages over padding too, which a mask of all ones hides."""
    source = unsettle(SentenceEncoder(False))
    full = {"input_ids": tokens(3, 10), "attention_mask": np.ones((3, 10), np.int64)}
    mask = (np.arange(10) < np.array([[10], [6], [3]])).astype(np.int64)
    padded = {"input_ids": tokens(3, 10) * mask, "attention_mask": mask}
    return Pair(source, with_weights_of(source, SentenceEncoder(not repaired)), full, revealing_inputs=padded)
