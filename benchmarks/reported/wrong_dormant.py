"""Wrong ports that agree with their source on the given input and differ on another that real use brings.

The cases are model-written.
"""

import copy
import math
from functools import partial

import keras
import numpy as np
import timm
import torch
import transformers
from timm.layers import resample_abs_pos_embed
from today_models import (
    ENCODER_SIZES,
    VOCABULARY,
    Attention,
    Decoder,
    MelPower,
    Rotary,
    SparseExperts,
    UNet,
    language_model,
    padded,
    prompt,
    randomised,
    text_encoder,
)
from torch import nn
from torch.nn import functional
from torchvision.ops import RoIAlign

from kit import (
    Pair,
    batch_norm_from,
    conv_from,
    export,
    keras_chain,
    linear_from,
    normal,
    tones,
    with_weights_of,
    wrong,
)


@wrong("mlc-ai/mlc-llm#3375")
def longrope_keeps_short_factors(repaired):
    """The target's `rotary` keeps LongRoPE's short factors when the prompt outgrows the original context."""
    short, long = [1.0, 1.05, 1.1, 1.2], [1.0, 1.8, 3.0, 4.0]
    rope = {"rope_type": "longrope", "rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 128}
    source = language_model("llama", rope_parameters=rope | {"short_factor": short, "long_factor": long})

    class LongRotary(Rotary):
        def frequencies_for(self, positions):
            factors = long if repaired and len(positions) > 128 else short
            return self.frequencies / torch.tensor(factors)

    target = Decoder(source)
    target.rotary = LongRotary()
    target.rotary.gain = math.sqrt(1 + math.log(4) / math.log(128))
    return Pair(source, target, prompt(2, 14), revealing_inputs=prompt(1, 150))


@wrong("huggingface/transformers#39408")
def sliding_window_one_token_too_wide(repaired):
    """Each `attention` of the target looks back a whole window and so sees one token more than the source."""
    source = language_model("mistral", sliding_window=64)
    target = Decoder(source, partial(Attention, window=64 if repaired else 65))
    return Pair(source, target, prompt(2, 20), revealing_inputs=prompt(1, 90))


@wrong("")
def last_token_pooling_assumes_right_padding(repaired):
    """The target's `pool` finds the last token by counting the mask, which fails when the padding is on the left."""

    class LastToken(nn.Module):
        def __init__(self, by_count):
            super().__init__()
            self.by_count = by_count

        def forward(self, hidden, mask):
            last = mask.sum(1) - 1 if self.by_count else (mask * torch.arange(mask.shape[1])).argmax(1)
            return hidden[torch.arange(len(hidden)), last]

    class Embedder(nn.Module):
        def __init__(self, backbone, pool):
            super().__init__()
            self.backbone, self.pool = backbone, pool

        def forward(self, input_ids, attention_mask):
            hidden = self.backbone(input_ids, attention_mask).last_hidden_state
            return functional.normalize(self.pool(hidden, attention_mask))

    backbone = language_model("qwen3").model
    source = Embedder(backbone, LastToken(by_count=False))
    target = Embedder(copy.deepcopy(backbone), LastToken(by_count=not repaired))
    return Pair(source, target, padded([12, 7, 9]), revealing_inputs=padded([12, 7, 9], "left"))


@wrong("huggingface/transformers#24650")
def clip_pools_at_the_highest_id(repaired):
    """The target's text model pools at the highest id, which is not the end token once an added token occurs."""
    start, end, added = 996, 997, 999

    def text_model(eos_token_id):
        # An end token of 2 is the legacy setting, under which transformers pools at the highest id.
        sizes = ENCODER_SIZES | {"vocab_size": 1000, "bos_token_id": start, "pad_token_id": end}
        return transformers.CLIPTextModel(transformers.CLIPTextConfig(**sizes, eos_token_id=eos_token_id))

    source = randomised(text_model(end))
    target = with_weights_of(source, text_model(end if repaired else 2))
    ids = torch.randint(3, start, (2, 12)).numpy()
    ids[:, 0], ids[0, -1], ids[1, 8:] = start, end, end
    with_concept = ids.copy()
    with_concept[:, 4] = added
    return Pair(source, target, ids, revealing_inputs=with_concept)


@wrong("huggingface/diffusers#13669")
def unet_truncates_fractional_timesteps(repaired):
    """The exported `time_proj` casts the timestep to an integer, which loses the fraction that samplers pass."""

    class CastTimestep(nn.Module):
        def forward(self, timestep):
            return timestep if repaired else timestep.long().float()

    source = randomised(UNet())
    port = copy.deepcopy(source)
    port.time_proj = nn.Sequential(CastTimestep(), port.time_proj)
    sample, timestep = normal(2, 4, 8, 8), np.float32([981, 501])
    target = export(port, sample, timestep, input_names=["sample", "timestep"])
    return Pair(source, target, (sample, timestep), revealing_inputs=(sample, np.float32([946.42, 52.58])))


@wrong("openai/whisper#2862")
def log_mel_floor_shared_across_the_batch(repaired):
    """The target's `compress` takes its 80 dB floor from the loudest clip of the batch rather than from each clip."""

    class Compress(nn.Module):
        def __init__(self, axes):
            super().__init__()
            self.axes = axes

        def forward(self, power):
            level = power.clamp(min=1e-10).log10()
            return (torch.maximum(level, level.amax(self.axes, keepdim=True) - 8) + 4) / 4

    class FrontEnd(nn.Module):
        def __init__(self, axes):
            super().__init__()
            self.mel, self.compress = MelPower(), Compress(axes)
            self.conv = nn.Conv1d(16, 12, 3, padding=1)

        def forward(self, audio):
            return functional.gelu(self.conv(self.compress(self.mel(audio))))

    source = randomised(FrontEnd((1, 2)))
    target = with_weights_of(source, FrontEnd((1, 2) if repaired else (0, 1, 2)))
    loud_and_faint = tones([0.9, 0.01])
    loud_and_faint[1, 1400:] = 0
    return Pair(source, target, tones([0.5, 0.3]), revealing_inputs=loud_and_faint)


@wrong("")
def experts_drop_tokens_over_capacity(repaired):
    """The target's `mlp` keeps the expert capacity from training and drops tokens when a prompt is repetitive."""

    class CappedExperts(SparseExperts):
        def capacity(self, token_count):
            fair_share = token_count * 2 / len(self.experts)
            return token_count if repaired else max(8, math.ceil(3 * fair_share))

    original = language_model("llama")
    source, target = Decoder(original), Decoder(original)
    for source_block, target_block in zip(source.blocks, target.blocks, strict=True):
        source_block.mlp = randomised(SparseExperts())
        target_block.mlp = with_weights_of(source_block.mlp, CappedExperts())
    ruled_line = prompt(1, 40)
    ruled_line[0, 4:38] = 17
    return Pair(source, target, prompt(2, 20), revealing_inputs=ruled_line)


@wrong("")
def traced_swin_block_never_shifts(repaired):
    """The exported `shifted` block was traced on an image of one window, so it skips its shift at every size."""

    class WindowBlock(nn.Module):
        def __init__(self, shift):
            super().__init__()
            self.shift, self.branch_free = shift, False
            self.norm, self.qkv, self.proj = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)

        def forward(self, grid):
            batch, height, width, channels = grid.shape
            if self.branch_free:
                shift = self.shift * (torch.minimum(height, width) > 4).long()
            else:
                shift = self.shift if min(height, width) > 4 else 0
            rows, columns = torch.arange(height), torch.arange(width)
            rolled = self.norm(grid)[:, (rows + shift) % height][:, :, (columns + shift) % width]
            windows = rolled.reshape(batch, height // 4, 4, width // 4, 4, channels).transpose(2, 3)
            query, key, value = self.qkv(windows.reshape(-1, 16, channels)).chunk(3, -1)
            mixed = self.proj((query @ key.transpose(1, 2) / 4).softmax(-1) @ value)
            mixed = mixed.reshape(batch, height // 4, width // 4, 4, 4, channels).transpose(2, 3).reshape(grid.shape)
            return grid + mixed[:, (rows + height - shift) % height][:, :, (columns + width - shift) % width]

    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.patches = nn.Conv2d(3, 16, 8, 8)
            self.plain, self.shifted = WindowBlock(0), WindowBlock(2)
            self.head = nn.Linear(16, 10)

        def forward(self, image):
            return self.head(self.shifted(self.plain(self.patches(image).permute(0, 2, 3, 1))).mean((1, 2)))

    source = randomised(Classifier())
    port = copy.deepcopy(source)
    port.shifted.branch_free = repaired
    image = normal(2, 3, 32, 32)
    target = export(port, image, input_names=["image"], dynamic_axes={"image": {0: "batch", 2: "height", 3: "width"}})
    return Pair(source, target, image, revealing_inputs=normal(1, 3, 64, 96))


@wrong("")
def same_padding_fixed_for_even_sizes(repaired):
    """The target's `pad` always adds the padding that Keras uses for even sizes, although odd sizes need more."""
    layers = keras.layers
    first, norm = layers.Conv2D(8, 3, 2, "same"), layers.BatchNormalization()
    second, dense = layers.Conv2D(12, 3, 2, "same"), layers.Dense(5)
    source = keras_chain(
        (None, None, 3), first, norm, layers.ReLU(), second, layers.ReLU(), layers.GlobalAveragePooling2D(), dense
    )

    class SamePad(nn.Module):
        def forward(self, features):
            top, left = (size % 2 if repaired else 0 for size in features.shape[2:])
            return functional.pad(features, (left, 1, top, 1))

    class Port(nn.Module):
        def __init__(self):
            super().__init__()
            self.pad = SamePad()
            self.first, self.norm = conv_from(first), batch_norm_from(norm)
            self.second, self.head = conv_from(second), linear_from(dense)

        def forward(self, image):
            features = self.norm(self.first(self.pad(image))).relu()
            return self.head(self.second(self.pad(features)).relu().mean((2, 3)))

    return Pair(source, Port(), normal(2, 32, 32, 3), revealing_inputs=normal(2, 30, 45, 3))


@wrong("")
def half_precision_sum_overflows_on_long_audio(repaired):
    """The target's `pool` sums in float16 before it divides, which overflows on several seconds of loud audio."""

    class TimeMean(nn.Module):
        def __init__(self, upcast):
            super().__init__()
            self.upcast = upcast

        def forward(self, frames):
            total = (frames.float() if self.upcast else frames).sum(-1)
            return (total / frames.shape[-1]).to(frames.dtype)

    class Tagger(nn.Module):
        def __init__(self, upcast):
            super().__init__()
            self.filters = nn.Conv1d(1, 8, 16, 4, padding=6)
            self.pool = TimeMean(upcast)
            self.head = nn.Linear(8, 6)

        def forward(self, audio):
            return self.head(self.pool(self.filters(audio[:, None]).abs()).log1p())

    source = randomised(Tagger(upcast=True))
    source.filters.weight *= 4
    target = with_weights_of(source, Tagger(upcast=repaired))
    brief, long_and_loud = tones([0.2, 0.1], 16384), tones([0.7, 0.7], 160000)
    return Pair(
        source.half(),
        target.half(),
        brief.astype(np.float16),
        revealing_inputs=long_and_loud.astype(np.float16),
        precision="float16",
    )


@wrong("")
def roi_align_samples_a_fixed_grid(repaired):
    """The target's `align` takes two samples a bin where the source adapts their number to the size of the box."""

    class BoxHead(nn.Module):
        def __init__(self, sampling_ratio):
            super().__init__()
            self.backbone = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 8, 3, 2, 1))
            self.align = RoIAlign(3, 0.25, sampling_ratio, aligned=True)
            self.classifier = nn.Linear(72, 5)

        def forward(self, image, boxes):
            return self.classifier(self.align(self.backbone(image), list(boxes)).flatten(1))

    source = randomised(BoxHead(sampling_ratio=0))
    target = with_weights_of(source, BoxHead(sampling_ratio=0 if repaired else 2))
    image = normal(1, 3, 64, 64)
    middling = np.float32([[[4, 6, 22, 26], [30, 10, 50, 27], [20, 38, 36, 59]]])
    large = np.float32([[[2, 3, 60, 58], [30, 10, 50, 27], [10, 20, 48, 62]]])
    return Pair(source, target, (image, middling), revealing_inputs=(image, large))


@wrong("")
def second_segment_embedded_as_the_first(repaired):
    """The target's `token_type_embeddings` repeats the first segment's row, so a second sentence is not marked."""
    source = text_encoder("bert")
    target = copy.deepcopy(source)
    if not repaired:
        table = target.embeddings.token_type_embeddings.weight
        table[1] = table[0]
    single = padded([14, 10])
    single["token_type_ids"] = np.zeros((2, 14), np.int64)
    sentence_pairs = single | {"token_type_ids": (np.arange(14) >= 6) * single["attention_mask"]}
    return Pair(source, target, single, revealing_inputs=sentence_pairs)


@wrong("")
def traced_cache_step_loses_its_causal_mask(repaired):
    """The exported `attention` was traced on one new token, so several new tokens see each other's future."""

    class ShortcutAttention(Attention):
        def attend(self, query, key, value):
            if query.shape[2] == 1:
                return (query @ key.transpose(2, 3) * 8**-0.5).softmax(-1) @ value
            return super().attend(query, key, value)

    class CachedStep(Decoder):
        def forward(self, input_ids, past_keys, past_values):
            caches = [{"key": past_keys[:, layer], "value": past_values[:, layer]} for layer in range(2)]
            logits = self.step(self.embedding(input_ids), past_keys.shape[3], caches)
            keys, values = (torch.stack([cache[kind] for cache in caches], 1) for kind in ("key", "value"))
            return logits, keys, values

    original = language_model("llama")
    source = CachedStep(original, ShortcutAttention)
    past = normal(1, 2, 2, 9, 8), normal(1, 2, 2, 9, 8)
    one_token, draft = (prompt(1, 1), *past), (prompt(1, 4), *past)
    axes = {"input_ids": {1: "new"}, "past_keys": {3: "past"}, "past_values": {3: "past"}}
    target = export(source, *(draft if repaired else one_token), input_names=list(axes), dynamic_axes=axes)
    return Pair(source, target, one_token, revealing_inputs=draft)


@wrong("")
def vit_resamples_positions_with_sides_swapped(repaired):
    """The target's `positions` resamples its table to width by height, which only a square image forgives."""
    sizes = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 4, "num_classes": 10}
    source = randomised(timm.models.VisionTransformer(**sizes, dynamic_img_size=True))

    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = copy.deepcopy(source.pos_embed)

        def forward(self, height, width):
            return resample_abs_pos_embed(self.table, (height, width) if repaired else (width, height), (4, 4))

    class Port(nn.Module):
        def __init__(self):
            super().__init__()
            self.patches, self.cls_token = copy.deepcopy((source.patch_embed.proj, source.cls_token))
            self.positions = Positions()
            self.blocks, self.norm, self.head = copy.deepcopy((source.blocks, source.norm, source.head))

        def forward(self, image):
            grid = self.patches(image)
            hidden = torch.cat([self.cls_token.expand(len(grid), -1, -1), grid.flatten(2).transpose(1, 2)], 1)
            return self.head(self.norm(self.blocks(hidden + self.positions(*grid.shape[2:])))[:, 0])

    return Pair(source, Port(), normal(2, 3, 32, 32), revealing_inputs=normal(2, 3, 32, 48))


@wrong("")
def image_features_always_follow_the_start_token(repaired):
    """The target's `merge` writes the image just after the start token, wherever the prompt has its placeholders."""
    placeholder = VOCABULARY - 1

    class Merge(nn.Module):
        def __init__(self, fixed_slot):
            super().__init__()
            self.fixed_slot = fixed_slot

        def forward(self, text, image, input_ids):
            if self.fixed_slot:
                return torch.cat([text[:, :1], image, text[:, 1 + image.shape[1] :]], 1)
            return text.masked_scatter((input_ids == placeholder)[..., None], image)

    class Captioner(nn.Module):
        def __init__(self, decoder, fixed_slot):
            super().__init__()
            self.vision = nn.Conv2d(3, 32, 8, 8)
            self.merge, self.decoder = Merge(fixed_slot), decoder

        def forward(self, input_ids, pixel_values):
            image = self.vision(pixel_values).flatten(2).transpose(1, 2)
            hidden = self.merge(self.decoder.embedding(input_ids), image, input_ids)
            return self.decoder.step(hidden, 0, self.decoder.empty_caches())

    def request(image_at):
        ids = prompt(2, 14).clip(max=placeholder - 1)
        ids[:, 0], ids[:, image_at : image_at + 4] = 1, placeholder
        return {"input_ids": ids, "pixel_values": normal(2, 3, 16, 16)}

    original = language_model("llama")
    source = Captioner(Decoder(original), fixed_slot=False)
    target = with_weights_of(source, Captioner(Decoder(original), fixed_slot=not repaired))
    return Pair(source, target, request(image_at=1), revealing_inputs=request(image_at=6))
