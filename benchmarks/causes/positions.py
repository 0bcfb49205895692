"""Model-written wrong ports of position encodings."""

import keras
import numpy as np
import torch
import transformers
from decoder import SIZES, Style, ported_decoder
from encoder import SelfAttention, encoder
from exam import chain, fault, pretrained_style, stirred
from torch import nn

from reported.kit import Pair, export, filled, keras_chain, linear_from, normal, tokens, with_weights_of

ROTARY_PLACES = ["rotary_emb", "layers.0.self_attn", "layers.0.self_attn.o_proj"]


@fault("positions", at=["blocks.0.attn", "blocks.0.attn.out"])
def rope_on_pairs(repaired):
    """transformers rotates the two halves of a head. The port rotates neighbouring pairs."""
    return ported_decoder(transformers.LlamaForCausalLM, Style(rotate_pairs=not repaired))


@fault("positions", at=ROTARY_PLACES)
def rope_scaling_dropped(repaired):
    """The source stretches its low frequencies as Llama 3.1 does. The port's config lost the scaling."""
    plain = {"rope_type": "default", "rope_theta": 500.0}
    bands = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
    scaled = {**plain, "rope_type": "llama3", "factor": 8.0, **bands}
    source = pretrained_style(transformers.LlamaModel, rope_parameters=scaled, **SIZES)
    target = pretrained_style(transformers.LlamaModel, "eager", rope_parameters=scaled if repaired else plain, **SIZES)
    return Pair(source, with_weights_of(source, target), tokens(2, 20))


@fault("positions", at=["rotary_emb", "layers.0.attention", "layers.0.attention.dense"])
def rope_on_whole_head(repaired):
    """This GPT-NeoX rotates a quarter of each head. The port rotates all of it."""

    def neox(share):
        rope = {"rope_type": "default", "rope_theta": 10_000.0, "partial_rotary_factor": share}
        sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 48, "num_hidden_layers": 3}
        return pretrained_style(transformers.GPTNeoXModel, rope_parameters=rope, **sizes)

    source = neox(0.25)
    return Pair(source, with_weights_of(source, neox(0.25 if repaired else 1.0)), tokens(2, 12))


class PositionedEmbeddings(nn.Module):
    def __init__(self, original, start):
        super().__init__()
        self.start = start
        self.words = nn.Embedding.from_pretrained(original.word_embeddings.weight.clone())
        self.places = nn.Embedding.from_pretrained(original.position_embeddings.weight.clone())
        self.segment = nn.Parameter(original.token_type_embeddings.weight[0].clone())
        self.norm = with_weights_of(original.LayerNorm, nn.LayerNorm(32, eps=original.LayerNorm.eps))

    def forward(self, input_ids, **unused):
        places = torch.arange(self.start, self.start + input_ids.shape[1])
        return self.norm(self.words(input_ids) + self.segment + self.places(places))


@fault("positions", at=["embeddings", "embeddings.places", "embeddings.norm"])
def position_table_offset(repaired):
    """RoBERTa's positions start at 2, after the padding index. The port's start at 0."""
    sizes = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 48, "num_hidden_layers": 2}
    source, target = (
        pretrained_style(transformers.RobertaModel, max_position_embeddings=20, **sizes) for _ in range(2)
    )
    with_weights_of(source, target).embeddings = PositionedEmbeddings(source.embeddings, 2 if repaired else 0)
    return Pair(source, target, tokens(2, 10, vocabulary=48) + 2)


def sinusoids(length, width, interleaved):
    angles = np.arange(length)[:, None] * 10_000.0 ** (-np.arange(0, width, 2) / width)
    waves = np.stack([np.sin(angles), np.cos(angles)], axis=2 if interleaved else 1)
    return waves.reshape(length, width).astype("float32")


class KerasSinusoids(keras.layers.Layer):
    def call(self, x):
        return x + sinusoids(*x.shape[1:], interleaved=False)


class Sinusoids(nn.Module):
    def __init__(self, interleaved):
        super().__init__()
        self.register_buffer("table", torch.tensor(sinusoids(32, 16, interleaved)), persistent=False)

    def forward(self, x):
        return x + self.table[: x.shape[1]]


@fault("positions", at=["positions", "hidden"])
def sinusoids_interleaved(repaired):
    """The Keras table holds all sines, then all cosines. The port's alternates them."""
    embed, hidden, head = keras.layers.Embedding(50, 16), keras.layers.Dense(20, "relu"), keras.layers.Dense(5)
    source = keras_chain((9,), embed, KerasSinusoids(), hidden, head, dtype="int64")
    embed.set_weights([normal(50, 16)])
    target = chain(
        embed=filled(nn.Embedding(50, 16), weight=embed.get_weights()[0]),
        positions=Sinusoids(interleaved=not repaired),
        hidden=linear_from(hidden),
        act=nn.ReLU(),
        head=linear_from(head),
    )
    return Pair(source, target, tokens(2, 9))


class RotaryAttention(SelfAttention):
    def __init__(self, base):
        super().__init__()
        angles = torch.arange(11)[:, None] * base ** (-torch.arange(0, 8, 2) / 8)
        self.register_buffer("cos", angles.cos().repeat(1, 2), persistent=False)
        self.register_buffer("sin", angles.sin().repeat(1, 2), persistent=False)

    def rotate(self, x):
        return x * self.cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * self.sin

    def heads(self, x):
        query, key, value = super().heads(x)
        return self.rotate(query), self.rotate(key), value


@fault("positions", at=[f"/first/attn/{node}" for node in ("Mul", "Mul_1", "Mul_2", "Mul_3", "Add", "Add_1", "MatMul")])
def onnx_default_rope_base(repaired):
    """The source's rotary base is 1,000,000. The file's tables were made with the default of 10,000."""
    source, inputs = stirred(encoder(attention=lambda: RotaryAttention(1e6))), normal(2, 11, 10)
    rewrite = with_weights_of(source, encoder(attention=lambda: RotaryAttention(1e6 if repaired else 1e4)))
    return Pair(source, export(rewrite, inputs), inputs)
