"""Right ports that differ from their sources in structure or in rounding."""

import copy

import numpy as np
import torch
from keras import layers, ops
from models import Attention, Experts, PowerSpectrogram, RecurrentTagger, Residual, SuppressTokens, language_model
from torch import nn

from kit import (
    Pair,
    batch_norm_from,
    conv_from,
    export,
    filled,
    gru_from,
    keras_chain,
    linear_from,
    normal,
    right,
    scale_and_shift,
    tokens,
    tones,
    uniform,
    unsettle,
    with_weights_of,
)


@right("https://github.com/huggingface/transformers/issues/25199")
def rotary_layout_with_permuted_weights():
    """Queries and keys differ inside, because the port rotates other pairs, but permuted weights make up for it."""

    class InterleavedRotary(Attention):
        def rotate(self, heads, cos, sin):
            even, odd = heads[..., 0::2], heads[..., 1::2]
            return torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1).flatten(-2)

    source = unsettle(language_model(InterleavedRotary))
    target = with_weights_of(source, language_model())
    for name, weight in target.named_parameters():
        if ".query." in name or ".key." in name:
            weight.copy_(weight.unflatten(0, (-1, 4, 2)).transpose(1, 2).flatten(0, 2))
    return Pair(source, target, tokens(2, 20))


class ThreeBranches(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8))
        self.narrow = nn.Sequential(nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8))
        self.skip = nn.BatchNorm2d(8)

    def forward(self, features):
        return (self.wide(features) + self.narrow(features) + self.skip(features)).relu()

    def merged(self):
        conv = nn.Conv2d(8, 8, 3, padding=1)
        conv.weight.zero_()
        conv.bias.zero_()
        kernels = (self.wide[0].weight, self.narrow[0].weight, torch.eye(8)[:, :, None, None])
        for kernel, norm in zip(kernels, (self.wide[1], self.narrow[1], self.skip), strict=True):
            scale, shift = scale_and_shift(norm)
            conv.weight.add_(nn.functional.pad(kernel, [(3 - kernel.shape[-1]) // 2] * 4) * scale[:, None, None, None])
            conv.bias.add_(shift)
        return nn.Sequential(conv, nn.ReLU())


@right("https://github.com/DingXiaoH/RepVGG/issues/19")
def branches_merged_into_one_kernel():
    """Each of twelve three-branch blocks becomes one convolution, so no weight has a counterpart."""
    source = unsettle(nn.Sequential(*(ThreeBranches() for _ in range(12))))
    return Pair(source, nn.Sequential(*(block.merged() for block in source)), normal(2, 8, 10, 10))


@right("https://github.com/open-mmlab/mmcv/issues/747")
def batch_norm_folded_on_raw_pixels():
    """The norm removes a large mean from raw pixels, so folding it changes where the cancellation rounds."""
    source = unsettle(nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 3)))
    overcast_sky = uniform(2, 3, 16, 16, low=175, high=235)
    variance, mean = torch.var_mean(source[0](torch.tensor(overcast_sky)), (0, 2, 3))
    source[1].running_mean.copy_(mean)
    source[1].running_var.copy_(variance)
    folded = nn.utils.fuse_conv_bn_eval(source[0], source[1])
    return Pair(source, nn.Sequential(folded, *copy.deepcopy(source[2:])), overcast_sky)


@right("https://github.com/huggingface/transformers/issues/25420")
def cached_decoding_in_bfloat16():
    """Fused attention over a growing cache rounds differently in bfloat16 from one masked pass."""

    class CachedAttention(Attention):
        def forward(self, hidden):
            keys, values, answers = [], [], []
            for position in range(hidden.shape[1]):
                query, key, value = self.project(hidden[:, position : position + 1], torch.tensor([position]))
                keys.append(key)
                values.append(value)
                answers.append(
                    nn.functional.scaled_dot_product_attention(query, torch.cat(keys, 2), torch.cat(values, 2))
                )
            return self.output(torch.cat(answers, 2).transpose(1, 2).flatten(2))

    source = unsettle(language_model(depth=3))
    target = with_weights_of(source, language_model(CachedAttention, depth=3))
    return Pair(source.bfloat16(), target.bfloat16(), tokens(2, 14), precision="bfloat16")


@right("https://github.com/neuroneural/brainchop-cli/pull/56")
def float16_copy_with_float32_norms():
    """A float16 copy has activations in the hundreds, but takes its norms in float32 and so only rounds."""

    class MixedPrecision(nn.Sequential):
        def forward(self, features):
            for layer in self:
                features = layer(features.to(layer.weight.dtype) if hasattr(layer, "weight") else features)
            return features

    source = nn.Sequential()
    for channels in (1, 8, 8):
        source.extend([nn.Conv2d(channels, 8, 3, padding=1), nn.GroupNorm(4, 8), nn.GELU()])
    unsettle(source.append(nn.Conv2d(8, 3, 1)))
    target = MixedPrecision(
        *(layer.half() if isinstance(layer, nn.Conv2d) else layer for layer in copy.deepcopy(source))
    )
    return Pair(source, target, uniform(2, 1, 12, 12, high=900), precision="float16")


@right("https://github.com/huggingface/peft/issues/1904")
def low_rank_adapters_merged():
    """Every adapter is merged into its base weight, so the weights differ and the function does not."""

    class Adapted(nn.Module):
        def __init__(self, base):
            super().__init__()
            self.base = base
            self.down, self.up = nn.Linear(base.in_features, 4, bias=False), nn.Linear(4, base.out_features, bias=False)

        def forward(self, hidden):
            return self.base(hidden) + 0.5 * self.up(self.down(hidden))

    source = unsettle(language_model(depth=4))
    target = copy.deepcopy(source)
    for name, merged in target.named_modules():
        if name.endswith((".query", ".value")):
            adapted = Adapted(source.get_submodule(name))
            source.set_submodule(name, adapted)
            merged.weight.add_(0.5 * adapted.up.weight @ adapted.down.weight)
    return Pair(source, target, tokens(2, 12))


@right("https://github.com/pytorch/pytorch/issues/31317")
def fourier_transform_exported_as_convolution():
    """The export convolves with a Fourier basis, and the logarithm magnifies rounding in the quiet bins."""

    class LogPower(PowerSpectrogram):
        def forward(self, audio):
            return torch.log(super().forward(audio) + 1e-4)

    class ConvolvedLogPower(nn.Module):
        def __init__(self):
            super().__init__()
            basis = torch.fft.rfft(torch.diag(torch.hann_window(128).double())).T
            self.register_buffer("basis", torch.cat([basis.real, basis.imag])[:, None].float())

        def forward(self, audio):
            real, imaginary = nn.functional.conv1d(audio[:, None], self.basis, stride=64).chunk(2, dim=1)
            return torch.log(real**2 + imaginary**2 + 1e-4)

    audio = tones([0.7, 0.2])
    return Pair(LogPower(), export(ConvolvedLogPower(), audio), audio)


@right("https://github.com/huggingface/optimum/issues/1383")
def sampling_encoder_exported():
    """Both sides draw from the same Gaussian, each with its own generator, so no two runs are equal."""

    class SamplingEncoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.moments = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.SiLU(), nn.Conv2d(8, 4, 3))

        def forward(self, images):
            mean, log_variance = self.moments(images).chunk(2, dim=1)
            return mean + torch.exp(0.5 * log_variance - 2) * torch.randn_like(mean)

    source, images = SamplingEncoder(), normal(2, 3, 11, 11)
    return Pair(source, export(source, images), images, sampled=True)


@right("https://github.com/pytorch/pytorch/issues/66528")
def deep_residual_network_exported():
    """Rounding builds up over 49 convolutions whose norms the exporter folds away."""

    def unit():
        return nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)

    blocks = [Residual(*unit(), nn.ReLU(), *unit()) for _ in range(24)]
    source, images = unsettle(nn.Sequential(nn.Conv2d(3, 8, 3), *blocks)), uniform(1, 3, 14, 14, high=255)
    return Pair(source, export(source, images), images)


@right("https://github.com/alxndrTL/mamba.py/issues/26")
def recurrence_as_parallel_scan():
    """A scan that doubles its reach adds the same 256 terms as the loop, in another order."""

    class Recurrence(nn.Module):
        def __init__(self):
            super().__init__()
            self.decay, self.drive, self.head = nn.Linear(6, 12), nn.Linear(6, 12), nn.Linear(12, 4)

        def scan(self, decay, drive):
            states = [drive[:, 0]]
            for step in range(1, drive.shape[1]):
                states.append(decay[:, step] * states[-1] + drive[:, step])
            return torch.stack(states, dim=1)

        def forward(self, frames):
            return self.head(self.scan(torch.sigmoid(self.decay(frames) + 5), self.drive(frames)))

    class ParallelRecurrence(Recurrence):
        def scan(self, decay, drive):
            reach = 1
            while reach < drive.shape[1]:
                drive = drive + decay * nn.functional.pad(drive[:, :-reach], (0, 0, reach, 0))
                decay = decay * nn.functional.pad(decay[:, :-reach], (0, 0, reach, 0), value=1.0)
                reach *= 2
            return drive

    source = Recurrence()
    return Pair(source, with_weights_of(source, ParallelRecurrence()), normal(2, 256, 6))


@right("https://github.com/NVIDIA/Megatron-LM/issues/1593")
def router_normalised_after_choosing():
    """Renormalising the two best probabilities equals a softmax over the two best logits."""

    class RenormalisedExperts(Experts):
        def route(self, logits):
            best, chosen = logits.softmax(-1).topk(2)
            return best / best.sum(-1, keepdim=True), chosen

    source = RenormalisedExperts()
    return Pair(source, with_weights_of(source, Experts()), normal(2, 9, 16))


@right("https://github.com/huggingface/transformers/pull/19378")
def suppressed_tokens_on_both_sides():
    """Both sides give -inf for the same tokens, where a plain subtraction gives NaN."""
    hidden, head = layers.Dense(24, activation="gelu"), layers.Dense(50)
    suppressed = np.isin(np.arange(50), [0, 7, 49])
    suppress = layers.Lambda(lambda logits: ops.where(suppressed, -np.inf, logits), output_shape=(50,))
    source = keras_chain((16,), hidden, head, suppress, layers.Activation("log_softmax"))
    ported = [linear_from(hidden), nn.GELU(), linear_from(head), SuppressTokens([0, 7, 49]), nn.LogSoftmax(-1)]
    return Pair(source, nn.Sequential(*ported), normal(4, 16))


@right("https://github.com/keras-team/keras/issues/8720")
def gru_gates_reordered():
    """The gates are stored in another order, and a square input does not tell time from features."""
    recurrent, head = layers.GRU(24, return_sequences=True), layers.Dense(24)
    source = keras_chain((24, 24), recurrent, head)
    return Pair(source, RecurrentTagger(gru_from(recurrent), linear_from(head)), normal(2, 24, 24))


@right("https://github.com/gzuidhof/nn-transfer/issues/17")
def flatten_order_absorbed_by_dense_layer():
    """The flattened features come in different orders, and the dense kernel is permuted to match."""
    stem, norm, head = layers.Conv2D(6, 3, strides=2, padding="same"), layers.BatchNormalization(), layers.Dense(5)
    source = keras_chain((12, 12, 3), stem, norm, layers.ReLU(), layers.Flatten(), head)
    kernel, bias = head.get_weights()
    channels_first = kernel.reshape(6, 6, 6, 5).transpose(3, 2, 0, 1).reshape(5, -1)
    features = [nn.ZeroPad2d((0, 1, 0, 1)), conv_from(stem), batch_norm_from(norm), nn.ReLU(), nn.Flatten()]
    target = nn.Sequential(*features, filled(nn.Linear(216, 5), weight=channels_first, bias=bias))
    return Pair(source, target, uniform(2, 12, 12, 3))


@right("https://github.com/Tencent/ncnn/issues/1651")
def relu6_from_two_relus():
    """6 - relu(6 - relu(x)) is ReLU6, but rounds small activations to the spacing of floats near 6."""

    class TwoRelus(nn.Module):
        def forward(self, features):
            return 6 - torch.relu(6 - torch.relu(features))

    def model(activation):
        depthwise = nn.Conv2d(8, 8, 3, groups=8)
        return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), activation(), depthwise, activation())

    source, images = unsettle(model(nn.ReLU6)), uniform(2, 3, 12, 12)
    return Pair(source, export(with_weights_of(source, model(TwoRelus)), images), images)
