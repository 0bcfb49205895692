"""Torch models that several cases share. A port overrides the one step that it does differently."""

import torch
from torch import nn


class RecurrentTagger(nn.Module):
    def __init__(self, recurrent, head):
        super().__init__()
        self.recurrent, self.head = recurrent, head

    def forward(self, frames):
        return self.head(self.recurrent(frames)[0])


class Attention(nn.Module):
    """Causal self-attention with rotary positions and four query heads on two key heads."""

    head_size = 8

    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = nn.Linear(32, 32), nn.Linear(32, 16), nn.Linear(32, 16)
        self.output = nn.Linear(32, 32)
        # The default initialisation gives nearly uniform attention, unlike any trained model's.
        nn.init.normal_(self.query.weight, std=0.25)
        nn.init.normal_(self.key.weight, std=0.25)

    def split_heads(self, features):
        return features.unflatten(-1, (-1, self.head_size)).transpose(1, 2)

    def angles(self, positions):
        return positions[:, None].float() * 10000 ** (-torch.arange(0, self.head_size, 2) / self.head_size)

    def rotate(self, heads, cos, sin):
        first, second = heads.chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)

    def share(self, heads):
        return heads.repeat_interleave(2, dim=1)

    def scores(self, query, key):
        return query @ key.transpose(-1, -2) * self.head_size**-0.5

    def visible(self, distance):
        return distance >= 0

    def project(self, hidden, positions):
        angles = self.angles(positions)
        cos, sin = angles.cos().to(hidden.dtype), angles.sin().to(hidden.dtype)
        query, key, value = (self.split_heads(layer(hidden)) for layer in (self.query, self.key, self.value))
        return self.rotate(query, cos, sin), self.share(self.rotate(key, cos, sin)), self.share(value)

    def forward(self, hidden):
        positions = torch.arange(hidden.shape[1])
        query, key, value = self.project(hidden, positions)
        scores = self.scores(query, key).masked_fill(~self.visible(positions[:, None] - positions), -torch.inf)
        return self.output((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))


class DecoderBlock(nn.Module):
    def __init__(self, attention, gelu):
        super().__init__()
        self.attention_norm, self.attention = nn.LayerNorm(32), attention()
        self.mlp = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(gelu), nn.Linear(64, 32))

    def forward(self, hidden):
        hidden = hidden + self.attention(self.attention_norm(hidden))
        return hidden + self.mlp(hidden)


def language_model(attention=Attention, gelu="tanh", depth=2):
    blocks = [DecoderBlock(attention, gelu) for _ in range(depth)]
    return nn.Sequential(nn.Embedding(50, 32), *blocks, nn.LayerNorm(32), nn.Linear(32, 50))


class Experts(nn.Module):
    """Sends each token to two of six experts, weighted by a softmax over those two."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(16, 6)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(16, 24), nn.SiLU(), nn.Linear(24, 16)) for _ in range(6))

    def route(self, logits):
        best, chosen = logits.topk(2)
        return best.softmax(-1), chosen

    def forward(self, hidden):
        weights, chosen = self.route(self.router(hidden))
        answers = torch.stack([expert(hidden) for expert in self.experts], dim=-2)
        return hidden + (answers.take_along_dim(chosen[..., None], dim=-2) * weights[..., None]).sum(-2)


class PowerSpectrogram(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(128))

    def forward(self, audio):
        return torch.stft(audio, 128, 64, window=self.window, center=False, return_complex=True).abs() ** 2


class Residual(nn.Sequential):
    def forward(self, features):
        return features + super().forward(features)


class SuppressTokens(nn.Module):
    def __init__(self, suppressed):
        super().__init__()
        self.register_buffer("suppressed", torch.isin(torch.arange(50), torch.tensor(suppressed)))

    def forward(self, logits):
        return logits.masked_fill(self.suppressed, -torch.inf)
