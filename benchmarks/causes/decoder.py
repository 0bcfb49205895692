"""A decoder in the style of a from-scratch port, with fused projections, and its loader from transformers."""

from dataclasses import dataclass

import torch
from exam import FirstOutput, pretrained_style
from torch import nn
from torch.nn import functional

from reported.kit import Pair, tokens

WIDTH, HEADS, KEY_HEADS, HEAD_WIDTH, HIDDEN, DEPTH = 32, 4, 2, 8, 48, 3
SIZES = {
    "hidden_size": WIDTH,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KEY_HEADS,
    "head_dim": HEAD_WIDTH,
    "intermediate_size": HIDDEN,
    "num_hidden_layers": DEPTH,
}


@dataclass
class Style:
    """The defaults give a Llama."""

    tile_key_heads: bool = False
    rotate_pairs: bool = False
    norm_offset: float = 0.0
    scale_embedding: bool = False
    gelu: bool = False


class Norm(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))
        self.offset = style.norm_offset

    def forward(self, x):
        weight = self.offset + self.weight if self.offset else self.weight
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * weight


class Attention(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.style = style
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KEY_HEADS) * HEAD_WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)

    def rotate(self, x):
        rates = 10_000.0 ** (-torch.arange(0, HEAD_WIDTH, 2) / HEAD_WIDTH)
        angles = torch.arange(x.shape[2])[:, None] * rates
        cos, sin = angles.cos(), angles.sin()
        if self.style.rotate_pairs:
            even, odd = x[..., 0::2], x[..., 1::2]
            return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)
        first, second = x.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    def share(self, x):
        if self.style.tile_key_heads:
            return x.repeat(1, HEADS // KEY_HEADS, 1, 1)
        return x.repeat_interleave(HEADS // KEY_HEADS, dim=1)

    def forward(self, x):
        batch, length, _ = x.shape
        heads = self.qkv(x).view(batch, length, -1, HEAD_WIDTH).transpose(1, 2)
        query, key, value = heads.split([HEADS, KEY_HEADS, KEY_HEADS], dim=1)
        scores = self.rotate(query) @ self.share(self.rotate(key)).transpose(2, 3) / HEAD_WIDTH**0.5
        future = torch.ones(length, length, dtype=torch.bool).triu(1)
        mixed = scores.masked_fill(future, -torch.inf).softmax(-1) @ self.share(value)
        return self.out(mixed.transpose(1, 2).reshape(batch, length, WIDTH))


class Block(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.style = style
        self.attn_norm, self.attn, self.mlp_norm = Norm(style), Attention(style), Norm(style)
        self.gate_up = nn.Linear(WIDTH, 2 * HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x):
        x = x + self.attn(self.attn_norm(x))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, -1)
        gate = functional.gelu(gate, approximate="tanh") if self.style.gelu else functional.silu(gate)
        return x + self.down(gate * up)


class Embedder(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.style = style
        self.table = nn.Embedding(50, WIDTH)

    def forward(self, ids):
        x = self.table(ids)
        return x * WIDTH**0.5 if self.style.scale_embedding else x


class Decoder(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.embed = Embedder(style)
        self.blocks = nn.ModuleList(Block(style) for _ in range(DEPTH))
        self.norm = Norm(style)
        self.head = nn.Linear(WIDTH, 50, bias=False)

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def load(target, *sources):
    target.weight.copy_(torch.cat([source.weight for source in sources]))


def ported_decoder(model_class, style, **settings):
    """A transformers model with SDPA, and its port to `Decoder`."""
    source = pretrained_style(model_class, **SIZES, **settings)
    target = Decoder(style)
    load(target.embed.table, source.model.embed_tokens)
    load(target.norm, source.model.norm)
    load(target.head, source.lm_head)
    for block, layer in zip(target.blocks, source.model.layers, strict=True):
        load(block.attn_norm, layer.input_layernorm)
        load(block.attn.qkv, layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj)
        load(block.attn.out, layer.self_attn.o_proj)
        load(block.mlp_norm, layer.post_attention_layernorm)
        load(block.gate_up, layer.mlp.gate_proj, layer.mlp.up_proj)
        load(block.down, layer.mlp.down_proj)
    return Pair(FirstOutput(source), target, tokens(2, 12))
