"""Wrong ports of today's architectures whose mistake shows on the given input.

The cases are model-written.
"""

import copy
import math

import keras
import numpy as np
import timm
import torch
import transformers
from today_models import (
    Attention,
    Decoder,
    MelPower,
    SparseExperts,
    TimestepEmbedding,
    UNet,
    language_model,
    mel_filters,
    padded,
    prompt,
    randomised,
    text_encoder,
)
from torch import nn
from torch.nn import functional

from kit import Pair, conv_from, export, filled, keras_chain, normal, tones, uniform, with_weights_of, wrong


@wrong("huggingface/transformers#29402")
def gemma_with_exact_gelu(repaired):
    """Each `mlp.act_fn` of the target is the exact GELU where the source uses the tanh approximation."""
    source = language_model("gemma", hidden_act="gelu_pytorch_tanh", tie_word_embeddings=False)
    source.model.embed_tokens.weight /= math.sqrt(32)
    target = copy.deepcopy(source)
    for layer in target.model.layers:
        layer.mlp.act_fn = nn.GELU("tanh" if repaired else "none")
    return Pair(source, target, prompt(2, 12))


@wrong("ml-explore/mlx#3071")
def alibi_slopes_for_six_heads(repaired):
    """The target's `build_alibi_tensor` uses one geometric series of slopes, which needs a power of two of heads."""
    config = transformers.BloomConfig(vocab_size=96, hidden_size=48, n_layer=2, n_head=6, use_cache=False)
    source = randomised(transformers.BloomModel(config))

    class Port(transformers.BloomModel):
        def build_alibi_tensor(self, attention_mask, num_heads, dtype):
            exponents = torch.tensor([2, 4, 6, 8, 1, 3]) if repaired else 8 * torch.arange(1, 7) / num_heads
            positions = (attention_mask.cumsum(-1) - 1) * attention_mask
            return (0.5 ** exponents[:, None] * positions[:, None]).flatten(0, 1)[:, None].to(dtype)

    return Pair(source, with_weights_of(source, Port(config)), padded([16, 11]))


@wrong("")
def decoding_positions_skip_one_after_prefill(repaired):
    """The target passes `rotary` the cache length including the new token, so each decoded token sits one too far."""

    class PrefillThenDecode(Decoder):
        def forward(self, input_ids):
            hidden, caches = self.embedding(input_ids), self.empty_caches()
            logits = [self.step(hidden[:, :8], 0, caches)]
            for index in range(8, hidden.shape[1]):
                logits.append(self.step(hidden[:, index : index + 1], index if repaired else index + 1, caches))
            return torch.cat(logits, 1)

    source = language_model("qwen2")
    return Pair(source, PrefillThenDecode(source), prompt(2, 12))


@wrong("")
def yarn_without_its_attention_factor(repaired):
    """The target's `rotary` takes YaRN's frequencies but leaves out the factor on its cosines and sines."""
    rope = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 2.0, "original_max_position_embeddings": 256}
    source = language_model("llama", rope_parameters=rope)
    target = Decoder(source)
    target.rotary.frequencies = source.model.rotary_emb.inv_freq.clone()
    target.rotary.gain = 1 + 0.1 * math.log(2) if repaired else 1.0
    return Pair(source, target, prompt(2, 12))


@wrong("")
def key_value_heads_tiled_not_interleaved(repaired):
    """Each `attention` of the target expands its key and value heads by tiling, so half the queries read another."""

    class ExpandedAttention(Attention):
        def attend(self, query, key, value):
            key, value = key[:, ::2], value[:, ::2]
            if repaired:
                key, value = key.repeat_interleave(2, 1), value.repeat_interleave(2, 1)
            else:
                key, value = key.repeat(1, 2, 1, 1), value.repeat(1, 2, 1, 1)
            return functional.scaled_dot_product_attention(query, key, value, is_causal=True)

    source = language_model("llama")
    ids = prompt(2, 10)
    return Pair(source, export(Decoder(source, ExpandedAttention), ids, input_names=["input_ids"]), ids)


@wrong("")
def balancing_bias_leaks_into_expert_weights(repaired):
    """The target's `mlp` weighs its experts by scores that include the bias meant only for choosing them."""

    class BalancedExperts(SparseExperts):
        def __init__(self, leak):
            super().__init__()
            self.leak = leak
            self.register_buffer("balance", 0.03 * torch.randn(8))

        def route(self, hidden):
            scores = self.router(hidden).sigmoid()
            biased, chosen = (scores + self.balance).topk(2)
            weights = biased if self.leak else scores.gather(1, chosen)
            return weights / weights.sum(1, keepdim=True), chosen

    original = language_model("llama")
    source, target = Decoder(original), Decoder(original)
    source.blocks[1].mlp = randomised(BalancedExperts(leak=False))
    target.blocks[1].mlp = with_weights_of(source.blocks[1].mlp, BalancedExperts(leak=not repaired))
    return Pair(source, target, prompt(2, 12))


@wrong("")
def detector_anchors_at_cell_corners(repaired):
    """The exported `decode` measures its boxes from the corner of each cell instead of its centre."""

    class Decode(nn.Module):
        def __init__(self, offset):
            super().__init__()
            self.offset = offset

        def forward(self, logits):
            batch, _, height, width = logits.shape
            distances = (logits.reshape(batch, 4, 8, -1).softmax(2) * torch.arange(8.0)[:, None]).sum(2)
            rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
            anchors = torch.stack([columns, rows]).flatten(1) + self.offset
            return 8 * torch.cat([anchors - distances[:, :2], anchors + distances[:, 2:]], 1)

    class Detector(nn.Module):
        def __init__(self, offset):
            super().__init__()
            self.backbone = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.SiLU(), nn.Conv2d(8, 16, 3, 2, 1), nn.SiLU())
            self.boxes, self.classes = nn.Conv2d(16, 32, 1), nn.Conv2d(16, 3, 1)
            self.decode = Decode(offset)

        def forward(self, image):
            features = self.backbone(image)
            return torch.cat([self.decode(self.boxes(features)), self.classes(features).flatten(2).sigmoid()], 1)

    source, image = randomised(Detector(0.5)), uniform(1, 3, 96, 128)
    return Pair(source, export(with_weights_of(source, Detector(0.5 if repaired else 0.0)), image), image)


@wrong("")
def numpy_mel_with_a_symmetric_window(repaired):
    """The target function frames the audio with numpy's symmetric Hann window where torch's is periodic."""
    window, filters = np.hanning(129)[:-1] if repaired else np.hanning(128), mel_filters()

    def mel_power(audio):
        centred = np.pad(audio, ((0, 0), (64, 64)), "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(centred, 128, 1)[:, ::64]
        power = np.abs(np.fft.rfft(frames * window)) ** 2
        return (filters @ power.transpose(0, 2, 1)).astype(np.float32)

    return Pair(MelPower(), mel_power, tones([0.5, 0.3]))


@wrong("")
def timestep_frequencies_shifted_by_one(repaired):
    """The target's `time_proj` spaces its frequencies over one step fewer than the source's."""
    source = randomised(UNet())
    target = copy.deepcopy(source)
    target.time_proj = TimestepEmbedding(frequency_shift=0 if repaired else 1)
    return Pair(source, target, {"sample": normal(2, 4, 8, 8), "timestep": np.float32([1, 21])})


@wrong("")
def depth_multiplier_kernels_out_of_order(repaired):
    """The target's depthwise convolution `2` orders its kernels by multiplier first, where Keras goes by channel."""
    stem = keras.layers.Conv2D(4, 3, padding="same", activation="relu")
    depthwise = keras.layers.DepthwiseConv2D(3, padding="same", depth_multiplier=2, activation="relu")
    head = keras.layers.Conv2D(5, 1)
    source = keras_chain((16, 20, 3), stem, depthwise, head)
    kernel, bias = depthwise.get_weights()
    weight = kernel.transpose((2, 3, 0, 1) if repaired else (3, 2, 0, 1)).reshape(8, 1, 3, 3)
    grouped = filled(nn.Conv2d(4, 8, 3, padding=1, groups=4), weight=weight, bias=bias)
    target = nn.Sequential(conv_from(stem, padding=1), nn.ReLU(), grouped, nn.ReLU(), conv_from(head))
    return Pair(source, target, normal(2, 16, 20, 3))


@wrong("")
def vit_averages_its_register_tokens(repaired):
    """The target's pooling before `fc_norm` skips only the class token and averages the registers with the patches."""
    sizes = {"img_size": 48, "patch_size": 4, "embed_dim": 32, "depth": 2, "num_heads": 4, "num_classes": 10}
    source = randomised(timm.models.VisionTransformer(**sizes, reg_tokens=2, global_pool="avg"))

    class Port(timm.models.VisionTransformer):
        def pool(self, hidden, pool_type=None):
            return hidden[:, 3 if repaired else 1 :].mean(1)

    return Pair(source, with_weights_of(source, Port(**sizes, reg_tokens=2, global_pool="avg")), normal(2, 3, 48, 48))


@wrong("")
def roberta_loaded_as_bert_without_the_offset(repaired):
    """The target's `position_embeddings` starts at row 0 of RoBERTa's table, whose first position is row 2."""
    source = text_encoder("roberta", max_position_embeddings=66)
    weights = source.state_dict()
    table = weights["embeddings.position_embeddings.weight"]
    weights["embeddings.position_embeddings.weight"] = table[2:] if repaired else table[:-2]
    target = text_encoder("bert", layer_norm_eps=source.config.layer_norm_eps)
    target.load_state_dict(weights)
    return Pair(source, target, padded([12, 12]))


@wrong("huggingface/transformers#29402")
def rotary_positions_rounded_to_bfloat16(repaired):
    """The target's `rotary` holds its positions in bfloat16, which cannot tell neighbours apart beyond 256."""
    source = Decoder(language_model("llama")).bfloat16()
    target = copy.deepcopy(source)
    target.rotary.precision = torch.float32 if repaired else torch.bfloat16
    return Pair(source, target, prompt(1, 320), precision="bfloat16")


@wrong("")
def segmenter_upsamples_from_the_wrong_neighbour(repaired):
    """The exported `upsample` rounds source coordinates down where the source picks the nearest pixel centre."""

    class Segmenter(nn.Module):
        def __init__(self, mode):
            super().__init__()
            self.detail = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU())
            self.context = nn.Sequential(nn.Conv2d(8, 8, 3, 3, 1), nn.ReLU())
            self.upsample = nn.Upsample((16, 24), mode=mode)
            self.classifier = nn.Conv2d(8, 4, 1)

        def forward(self, image):
            detail = self.detail(image)
            return self.classifier(detail + self.upsample(self.context(detail)))

    def use_pixel_centres(node):
        settings = {"coordinate_transformation_mode": b"half_pixel", "nearest_mode": b"round_prefer_ceil"}
        for attribute in node.attribute:
            if attribute.name in settings:
                attribute.s = settings[attribute.name]

    source, image = randomised(Segmenter("nearest-exact")), normal(1, 3, 32, 48)
    port = with_weights_of(source, Segmenter("nearest"))
    return Pair(source, export(port, image, edit=use_pixel_centres if repaired else None), image)


@wrong("")
def wav2vec_weight_norm_folded_on_the_wrong_axis(repaired):
    """The target's `pos_conv_embed.conv` was folded with one norm for each output channel instead of each tap."""
    config = transformers.Wav2Vec2Config(
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=4,
        conv_dim=(16, 16),
        conv_kernel=(10, 8),
        conv_stride=(8, 8),
        num_conv_pos_embeddings=16,
        num_conv_pos_embedding_groups=2,
    )
    source = randomised(transformers.Wav2Vec2Model(config))
    conv = source.encoder.pos_conv_embed.conv
    gain, direction = conv.parametrizations.weight.original0, conv.parametrizations.weight.original1
    gain.uniform_(0.6, 1.5)
    weight = gain * direction / direction.square().sum((0, 1) if repaired else (1, 2), keepdim=True).sqrt()
    target = with_weights_of(source, transformers.Wav2Vec2Model(config))
    folded = nn.Conv1d(32, 32, 16, padding=8, groups=2)
    target.encoder.pos_conv_embed.conv = filled(folded, weight=weight.numpy(), bias=conv.bias.detach().numpy())
    return Pair(source, target, tones([0.5, 0.3]))
