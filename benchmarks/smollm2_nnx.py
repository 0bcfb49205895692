"""SmolLM2-135M as an NNX class whose layers are scanned, with an axis for heads in its kernels."""

import jax
import jax.numpy as jnp
from flax import nnx

WIDTH, HEAD = 576, 64


def rope(x: jax.Array) -> jax.Array:
    angles = jnp.arange(x.shape[1])[:, None, None] * 100000.0 ** -(jnp.arange(0, HEAD, 2) / HEAD)
    (first, second), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


class Layer(nnx.Module):
    def __init__(self, key: jax.Array) -> None:
        options = {"use_bias": False, "rngs": nnx.Rngs(key)}
        self.norm1, self.norm2 = (nnx.RMSNorm(WIDTH, epsilon=1e-5, rngs=options["rngs"]) for _ in range(2))
        self.q, self.k, self.v = (nnx.LinearGeneral(WIDTH, (heads, HEAD), **options) for heads in (9, 3, 3))
        self.out = nnx.LinearGeneral((9, HEAD), WIDTH, axis=(-2, -1), **options)
        self.gate, self.up = (nnx.Linear(WIDTH, 1536, **options) for _ in range(2))
        self.down = nnx.Linear(1536, WIDTH, **options)

    def __call__(self, x: jax.Array) -> jax.Array:
        normed = self.norm1(x)
        q, k, v = rope(self.q(normed)), rope(self.k(normed)), self.v(normed)
        x = x + self.out(jax.nn.dot_product_attention(q, k, v, is_causal=True))
        normed = self.norm2(x)
        return x + self.down(nnx.silu(self.gate(normed)) * self.up(normed))


class Decoder(nnx.Module):
    def __init__(self) -> None:
        rngs = nnx.Rngs(0)
        self.embed, self.norm = nnx.Embed(49152, WIDTH, rngs=rngs), nnx.RMSNorm(WIDTH, epsilon=1e-5, rngs=rngs)
        self.layers = nnx.vmap(Layer)(jax.random.split(jax.random.key(0), 30))

    def __call__(self, ids: jax.Array) -> jax.Array:
        steps = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return self.embed.attend(self.norm(steps(self.embed(ids), self.layers)))
