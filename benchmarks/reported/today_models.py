"""Tiny models and helpers that the cases on today's architectures share.

The models are model-written and untrained.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import transformers
from torch import nn
from torch.nn import functional

from kit import Pair

VOCABULARY = 96
DECODER_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "use_cache": False,
}
ENCODER_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "use_cache": False,
}


@dataclass
class LoosePair(Pair):
    """A right port that the truth check cannot compare entry for entry in its own precision."""

    # Takes a model's outputs and the inputs, and removes what the function leaves unspecified.
    specified: Callable | None = None
    # Set where the model magnifies rounding, so that only the run in float64 can prove the port.
    ill_conditioned: bool = False


def unpadded_positions(outputs, inputs):
    return [output[inputs["attention_mask"] == 1] for output in outputs]


def randomised(model):
    """Draw weights that keep activations near unit size, and move norms and biases off their initial values."""
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 and name.endswith("bias"):
            parameter.normal_(0, 0.2)
        elif parameter.ndim == 1:
            parameter.uniform_(0.6, 1.5)
        elif ("embed" in name or "token" in name) and parameter.ndim < 4:
            parameter.normal_(0, 0.7)
        else:
            fan_in = parameter.shape[-1] if "experts" in name else parameter[0].numel()
            parameter.normal_(0, fan_in**-0.5)
    return model.eval()


def language_model(family, attention="eager", **settings):
    """A tiny causal language model of one of the families in transformers."""
    config = transformers.AutoConfig.for_model(family, **DECODER_SIZES | settings)
    return randomised(transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention))


def text_encoder(family, **settings):
    config = transformers.AutoConfig.for_model(family, **ENCODER_SIZES | settings)
    return randomised(transformers.AutoModel.from_config(config, add_pooling_layer=False, attn_implementation="eager"))


def prompt(*shape):
    """Token ids without the three special tokens."""
    return torch.randint(3, VOCABULARY, shape).numpy()


def padded(lengths, side="right"):
    """A batch of prompts with its attention mask, padded as a tokenizer would."""
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    if side == "left":
        mask = mask[:, ::-1].copy()
    return {"input_ids": prompt(*mask.shape) * mask, "attention_mask": mask}


def split_heads(features, head_size=8):
    batch, length, _ = features.shape
    return features.reshape(batch, length, -1, head_size).transpose(1, 2)


def merge_heads(features):
    return features.transpose(1, 2).flatten(2)


class Rotary(nn.Module):
    """The cosines and sines of rotary position embeddings, computed in `precision`."""

    def __init__(self, head_size=8, base=10000.0):
        super().__init__()
        self.frequencies = 1 / base ** (torch.arange(0, head_size, 2) / head_size)
        self.gain = 1.0
        self.precision = torch.float32

    def frequencies_for(self, positions):
        return self.frequencies

    def forward(self, positions):
        angles = positions.to(self.precision).float()[:, None] * self.frequencies_for(positions)
        return angles.cos() * self.gain, angles.sin() * self.gain


def rotate_halves(features, cos, sin):
    first, second = features.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(features.dtype)


class Attention(nn.Module):
    """Causal grouped-query attention, with the projections of a transformers layer."""

    def __init__(self, original, window=None):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = copy.deepcopy(
            (original.q_proj, original.k_proj, original.v_proj, original.o_proj)
        )
        self.window = window

    def rotate(self, features, rotation):
        return rotate_halves(features, *rotation)

    def remember(self, key, value, cache):
        if cache:
            key, value = torch.cat([cache["key"], key], 2), torch.cat([cache["value"], value], 2)
        cache.update(key=key, value=value)
        return key, value

    def visible(self, queries, keys):
        distance = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
        return distance >= 0 if self.window is None else (distance >= 0) & (distance < self.window)

    def attend(self, query, key, value):
        scores = query @ key.transpose(2, 3) * 8**-0.5
        return scores.masked_fill(~self.visible(query.shape[2], key.shape[2]), -math.inf).softmax(-1) @ value

    def forward(self, hidden, rotation, cache):
        query = self.rotate(split_heads(self.q_proj(hidden)), rotation)
        key = self.rotate(split_heads(self.k_proj(hidden)), rotation)
        key, value = self.remember(key, split_heads(self.v_proj(hidden)), cache)
        return self.o_proj(merge_heads(self.attend(query, key[:, [0, 0, 1, 1]], value[:, [0, 0, 1, 1]])))


class Block(nn.Module):
    def __init__(self, original, attention):
        super().__init__()
        self.attention_norm = copy.deepcopy(original.input_layernorm)
        self.attention = attention
        self.mlp_norm = copy.deepcopy(original.post_attention_layernorm)
        self.mlp = copy.deepcopy(original.mlp)

    def forward(self, hidden, rotation, cache):
        hidden = hidden + self.attention(self.attention_norm(hidden), rotation, cache)
        return hidden + self.mlp(self.mlp_norm(hidden))


class Decoder(nn.Module):
    """A port of a Llama-like model from transformers. `attention` builds each attention layer from the original."""

    def __init__(self, original, attention=Attention):
        super().__init__()
        self.embedding = copy.deepcopy(original.model.embed_tokens)
        self.rotary = Rotary()
        self.blocks = nn.ModuleList(Block(layer, attention(layer.self_attn)) for layer in original.model.layers)
        self.norm = copy.deepcopy(original.model.norm)
        self.head = copy.deepcopy(original.lm_head)

    def empty_caches(self):
        return [{} for _ in self.blocks]

    def step(self, hidden, start, caches):
        rotation = self.rotary(start + torch.arange(hidden.shape[1]))
        for block, cache in zip(self.blocks, caches, strict=True):
            hidden = block(hidden, rotation, cache)
        return self.head(self.norm(hidden))

    def forward(self, input_ids):
        return self.step(self.embedding(input_ids), 0, self.empty_caches())


class TimestepEmbedding(nn.Module):
    def __init__(self, frequency_shift=0):
        super().__init__()
        self.register_buffer(
            "frequencies", torch.exp(-math.log(10000) * torch.arange(8) / (8 - frequency_shift)), False
        )

    def forward(self, timestep):
        angles = timestep[:, None] * self.frequencies
        return torch.cat([angles.cos(), angles.sin()], 1)


class TimedBlock(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.first = nn.Sequential(nn.GroupNorm(2, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1))
        self.time = nn.Linear(16, outputs)
        self.second = nn.Sequential(nn.GroupNorm(2, outputs), nn.SiLU(), nn.Conv2d(outputs, outputs, 3, padding=1))
        self.skip = nn.Conv2d(inputs, outputs, 1)

    def forward(self, features, time):
        return self.skip(features) + self.second(self.first(features) + self.time(time)[:, :, None, None])


class UNet(nn.Module):
    """A diffusion denoiser with one level."""

    def __init__(self):
        super().__init__()
        self.time_proj = TimestepEmbedding()
        self.time_mlp = nn.Sequential(nn.Linear(16, 16), nn.SiLU())
        self.stem = nn.Conv2d(4, 8, 3, padding=1)
        self.down = TimedBlock(8, 8)
        self.middle = TimedBlock(8, 8)
        self.up = TimedBlock(16, 8)
        self.head = nn.Conv2d(8, 4, 3, padding=1)

    def forward(self, sample, timestep):
        time = self.time_mlp(self.time_proj(timestep))
        skip = self.down(self.stem(sample), time)
        middle = functional.interpolate(self.middle(functional.avg_pool2d(skip, 2), time), skip.shape[2:])
        return self.head(self.up(torch.cat([middle, skip], 1), time))


def mel_filters(bands=16, bins=65):
    """Triangular filters, spaced evenly on the mel scale up to 8 kHz."""
    edges = 700 * np.expm1(np.linspace(0, np.log1p(8000 / 700), bands + 2))
    hertz = np.linspace(0, 8000, bins)
    return np.stack([np.interp(hertz, edges[band : band + 3], [0, 1, 0]) for band in range(bands)]).astype(np.float32)


class MelPower(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(128))
        self.register_buffer("filters", torch.tensor(mel_filters()))

    def forward(self, audio):
        return self.filters @ torch.stft(audio, 128, 64, window=self.window, return_complex=True).abs().square()


class SparseExperts(nn.Module):
    """A layer that sends each token to two of its eight experts."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(32, 8, bias=False)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(32, 24), nn.SiLU(), nn.Linear(24, 32)) for _ in range(8))

    def route(self, hidden):
        logits, chosen = self.router(hidden).topk(2)
        return logits.softmax(-1), chosen

    def capacity(self, token_count):
        return token_count

    def forward(self, hidden):
        flat = hidden.flatten(0, 1)
        weights, chosen = self.route(flat)
        mixed, capacity = torch.zeros_like(flat), self.capacity(len(flat))
        for index, expert in enumerate(self.experts):
            rows, slots = (found[:capacity] for found in torch.where(chosen == index))
            mixed[rows] += weights[rows, slots, None] * expert(flat[rows])
        return mixed.view_as(hidden)
