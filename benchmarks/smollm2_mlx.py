"""SmolLM2-135M as an MLX class."""

import mlx.core as mx
from mlx import nn

WIDTH, HEAD = 576, 64


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2, self.rope = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH), nn.RoPE(HEAD, base=100000)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, heads * HEAD, bias=False) for heads in (9, 3, 3, 9))
        self.gate, self.up = (nn.Linear(WIDTH, 1536, bias=False) for _ in range(2))
        self.down = nn.Linear(1536, WIDTH, bias=False)

    def __call__(self, x: mx.array) -> mx.array:
        normed = self.norm1(x)
        q, k, v = (mx.unflatten(layer(normed), -1, (-1, HEAD)).swapaxes(1, 2) for layer in (self.q, self.k, self.v))
        mixed = mx.fast.scaled_dot_product_attention(self.rope(q), self.rope(k), v, scale=HEAD**-0.5, mask="causal")
        x = x + self.out(mixed.swapaxes(1, 2).flatten(2))
        normed = self.norm2(x)
        return x + self.down(nn.silu(self.gate(normed)) * self.up(normed))


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.norm = nn.Embedding(49152, WIDTH), nn.RMSNorm(WIDTH)
        self.layers = [Layer() for _ in range(30)]

    def __call__(self, ids: mx.array) -> mx.array:
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x)
        return self.embed.as_linear(self.norm(x))
