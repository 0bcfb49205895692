"""What Meta's Llama computes on whole sequences, under its names. Its own code needs fairscale. It gives logits."""

import math
from typing import Any

import torch
from torch import nn

from .meta_axes import split_axes
from .meta_params import hidden_width, params_for


def _frequencies(head_width: int, settings: Any) -> Any:
    frequencies = 1 / settings["rope_theta"] ** (torch.arange(0, head_width, 2).float() / head_width)
    if settings["rope_scaling"] == "none":
        return frequencies
    if settings["rope_scaling"] == "linear":
        return frequencies / settings["rope_factor"]
    if settings["rope_scaling"] != "llama3":
        raise ValueError(f"there is no {settings['rope_scaling']} scaling here")
    # Those that turn often within the old context stay, the slow ones are slowed further, and the rest blend.
    turns = settings["rope_context"] / (2 * math.pi / frequencies)
    kept = ((turns - settings["rope_low"]) / (settings["rope_high"] - settings["rope_low"])).clamp(0, 1)
    return (1 - kept) * frequencies / settings["rope_factor"] + kept * frequencies


class Attention(nn.Module):
    def __init__(self, params: Any) -> None:
        super().__init__()
        width = params["dim"]
        self.head_width = width // params["n_heads"]
        self.wq = nn.Linear(width, width, bias=False)
        self.wk = nn.Linear(width, params["n_kv_heads"] * self.head_width, bias=False)
        self.wv = nn.Linear(width, params["n_kv_heads"] * self.head_width, bias=False)
        self.wo = nn.Linear(width, width, bias=False)

    def forward(self, values: Any, angles: Any) -> Any:
        query, key, value = (
            layer(values).unflatten(-1, (-1, self.head_width)).transpose(1, 2) for layer in (self.wq, self.wk, self.wv)
        )
        attended = nn.functional.scaled_dot_product_attention(
            _turned(query, angles), _turned(key, angles), value, is_causal=True, enable_gqa=True
        )
        return self.wo(attended.transpose(1, 2).flatten(2))


def _turned(values: Any, angles: Any) -> Any:
    """Each pair of neighbours is a point in the plane."""
    even, odd, cos, sin = values[..., 0::2], values[..., 1::2], angles.cos(), angles.sin()
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)


class FeedForward(nn.Module):
    def __init__(self, params: Any) -> None:
        super().__init__()
        width = params["dim"]
        hidden = hidden_width(width, params["multiple_of"], params.get("ffn_dim_multiplier"))
        self.w1 = nn.Linear(width, hidden, bias=False)
        self.w2 = nn.Linear(hidden, width, bias=False)
        self.w3 = nn.Linear(width, hidden, bias=False)

    def forward(self, values: Any) -> Any:
        return self.w2(nn.functional.silu(self.w1(values)) * self.w3(values))


class Block(nn.Module):
    def __init__(self, params: Any) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(params["dim"], params["norm_eps"])
        self.attention = Attention(params)
        self.ffn_norm = nn.RMSNorm(params["dim"], params["norm_eps"])
        self.feed_forward = FeedForward(params)

    def forward(self, values: Any, angles: Any) -> Any:
        values = values + self.attention(self.attention_norm(values), angles)
        return values + self.feed_forward(self.ffn_norm(values))


class Transformer(nn.Module):
    def __init__(self, params: Any, frequencies: Any) -> None:
        super().__init__()
        self.tok_embeddings = nn.Embedding(params["vocab_size"], params["dim"])
        self.layers = nn.ModuleList(Block(params) for _ in range(params["n_layers"]))
        self.norm = nn.RMSNorm(params["dim"], params["norm_eps"])
        self.output = nn.Linear(params["dim"], params["vocab_size"], bias=False)
        self.register_buffer("frequencies", frequencies, persistent=False)

    def forward(self, tokens: Any) -> Any:
        angles = torch.arange(tokens.shape[1], device=tokens.device)[:, None] * self.frequencies
        values = self.tok_embeddings(tokens)
        for layer in self.layers:
            values = layer(values, angles)
        return self.output(self.norm(values))


def build(settings: Any) -> Any:
    return Transformer(params_for(settings), _frequencies(settings["width"] // settings["heads"], settings))


def from_folder(path: Any, settings: Any) -> Any:
    shards = [torch.load(file, weights_only=True, mmap=True) for file in sorted(path.glob("consolidated.*.pth"))]
    weights = dict(shards[0])
    for name, axis in split_axes({name: values.shape for name, values in weights.items()}).items():
        weights[name] = torch.cat([shard[name] for shard in shards], axis)
    model = build(settings)
    model.load_state_dict(weights)
    return model.eval()
