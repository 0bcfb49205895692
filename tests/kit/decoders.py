"""A small decoder, in the many forms in which people write it. benchmarks/depth.py uses it too."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional


@dataclass(frozen=True)
class Form:
    depth: int = 2
    width: int = 32
    head: int = 8
    shared_heads: int = 2
    hidden: int = 40
    vocabulary: int = 50
    base: float = 10000
    epsilon: float = 1e-6
    #: The projections in the order in which they run. The letters of one word share a matrix.
    attention: str = "q k v"
    mlp: str = "g u"
    #: Into how many runs the parts of the fused attention matrix are dealt.
    runs: int = 1
    pairs: bool = False
    #: How much of each head is turned, if not all.
    turned: int = 0
    head_norms: bool = False
    own_norm: bool = True
    bias: bool = False
    tied: bool = False


class RMSNorm(nn.Module):
    def __init__(self, width, epsilon):
        super().__init__()
        self.weight, self.epsilon = nn.Parameter(torch.ones(width)), epsilon

    def forward(self, x):
        return self.weight * x * (x.pow(2).mean(-1, keepdim=True) + self.epsilon).rsqrt()


def norm(form, width):
    return (RMSNorm if form.own_norm else nn.RMSNorm)(width, form.epsilon)


class Projections(nn.Module):
    def __init__(self, form, words, sizes, runs=1):
        super().__init__()
        self.words, self.sizes, self.runs = words.split(), sizes, runs
        self.layers = nn.ModuleList(nn.Linear(form.width, sum(map(sizes.get, word)), form.bias) for word in self.words)

    def forward(self, x):
        found = {}
        for word, layer in zip(self.words, self.layers, strict=True):
            sizes = [self.sizes[letter] // self.runs for letter in word]
            if self.runs == 1:
                parts = layer(x).split(sizes, -1)
            else:
                parts = [part.flatten(-2) for part in layer(x).unflatten(-1, (self.runs, -1)).split(sizes, -1)]
            found |= zip(word, parts, strict=True)
        return [found[letter] for letter in self.sizes]


class Block(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.form, shared = form, form.shared_heads * form.head
        self.first, self.second = norm(form, form.width), norm(form, form.width)
        self.attention = Projections(form, form.attention, {"q": form.width, "k": shared, "v": shared}, form.runs)
        self.q_norm, self.k_norm = (norm(form, form.head) if form.head_norms else nn.Identity() for _ in "qk")
        self.mlp = Projections(form, form.mlp, {"g": form.hidden, "u": form.hidden})
        self.out, self.down = (nn.Linear(size, form.width, form.bias) for size in (form.width, form.hidden))

    def rotated(self, x):
        turned = self.form.turned or self.form.head
        x, *rest = x.split([turned, self.form.head - turned], -1) if self.form.turned else [x]
        angles = torch.outer(torch.arange(x.shape[-2]), self.form.base ** -(torch.arange(0, turned, 2) / turned))
        a, b = (x[..., ::2], x[..., 1::2]) if self.form.pairs else x.chunk(2, -1)
        parts = [a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()]
        return torch.cat([torch.stack(parts, -1 if self.form.pairs else -2).flatten(-2), *rest], -1).to(x.dtype)

    def forward(self, x):
        q, k, v = (part.unflatten(-1, (-1, self.form.head)).transpose(1, 2) for part in self.attention(self.first(x)))
        q, k = self.rotated(self.q_norm(q)), self.rotated(self.k_norm(k))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        gate, up = self.mlp(self.second(x))
        return x + self.down(functional.silu(gate) * up)


def decoder(**settings):
    form = Form(**settings)
    model = nn.Sequential(
        nn.Embedding(form.vocabulary, form.width),
        *(Block(form) for _ in range(form.depth)),
        norm(form, form.width),
        nn.Linear(form.width, form.vocabulary, bias=False),
    )
    if form.tied:
        model[-1].weight = model[0].weight
    return model.eval()


def shaken(model, spread=0.1):
    """Untrained, but with no weight at its initial value."""
    for weight in model.parameters():
        weight.data += spread * torch.randn_like(weight)
    return model.eval()
