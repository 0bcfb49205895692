"""Model-written wrong ports of attention."""

import keras
import tensorflow as tf
import timm
import torch
import transformers
from decoder import SIZES, Style, ported_decoder
from encoder import HEADS, WIDTH, SelfAttention, encoder
from exam import chain, fault, pretrained_style, replaced, saved_model, stirred, tf_dense, variables_of
from torch import nn
from torch.nn import functional

from reported.kit import Pair, export, filled, linear_from, normal, tokens, unsettle, with_weights_of


@fault("attention", at=["blocks.0.attn", "blocks.0.attn.out"])
def grouped_heads_tiled(repaired):
    """Llama repeats each key head in place (0, 0, 1, 1). The port tiles them (0, 1, 0, 1)."""
    return ported_decoder(transformers.LlamaForCausalLM, Style(tile_key_heads=not repaired))


@fault("attention", at=["layers.2.self_attn", "layers.2.self_attn.o_proj"])
def window_one_too_wide(repaired):
    """Only the last layer has a window, of 4 keys with the query's own. The port's window holds 5."""
    settings = {**SIZES, "use_sliding_window": True, "max_window_layers": 2}
    source = pretrained_style(transformers.Qwen2Model, sliding_window=4, **settings)
    target = pretrained_style(transformers.Qwen2Model, "eager", sliding_window=4 if repaired else 5, **settings)
    return Pair(source, with_weights_of(source, target), tokens(2, 12))


@fault("attention", at=["h.1.attn", "h.1.attn.c_proj"])
def layer_index_scale_ignored(repaired):
    """This GPT-2 also divides its scores by the layer's number. The port does not, which shows from the second."""

    def gpt2(attention, scaled):
        sizes = {"n_embd": 32, "n_head": 4, "n_layer": 4, "n_positions": 16, "bos_token_id": 1, "eos_token_id": 1}
        return pretrained_style(transformers.GPT2Model, attention, scale_attn_by_inverse_layer_idx=scaled, **sizes)

    source = gpt2("eager", True)
    return Pair(source, with_weights_of(source, gpt2("sdpa", repaired)), tokens(2, 12))


class MaskedAttention(SelfAttention):
    def __init__(self, mask_dtype):
        super().__init__()
        self.mask_dtype = mask_dtype

    def forward(self, x, mask):
        mask = mask[:, None, None, :].to(self.mask_dtype)
        return self.merge(functional.scaled_dot_product_attention(*self.heads(x), attn_mask=mask))


class StockAttention(nn.MultiheadAttention):
    def forward(self, x, mask):
        return super().forward(x, x, x, key_padding_mask=mask == 0, need_weights=False)[0]


class PaddedEncoder(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.embed = nn.Embedding(50, WIDTH)
        self.attns = nn.ModuleList(attention() for _ in range(2))
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))

    def forward(self, ids, mask):
        x = self.embed(ids)
        for attention, norm in zip(self.attns, self.norms, strict=True):
            x = norm(x + attention(x, mask))
        return x


@fault("attention", at=["attns.0", "attns.0.out"])
def padding_mask_as_floats(repaired):
    """The port hands SDPA its mask of ones and zeros as floats, which are added to the scores and hide nothing."""
    source = stirred(PaddedEncoder(lambda: StockAttention(WIDTH, HEADS, batch_first=True)))
    target = PaddedEncoder(lambda: MaskedAttention(torch.bool if repaired else torch.float32))
    target.embed.load_state_dict(source.embed.state_dict())
    target.norms.load_state_dict(source.norms.state_dict())
    for stock, port in zip(source.attns, target.attns, strict=True):
        thirds = zip(stock.in_proj_weight.chunk(3), stock.in_proj_bias.chunk(3), strict=True)
        for projection, (weight, bias) in zip((port.query, port.key, port.value), thirds, strict=True):
            projection.load_state_dict({"weight": weight, "bias": bias})
        port.out.load_state_dict(stock.out_proj.state_dict())
    mask = (torch.arange(9) < torch.tensor([[9], [6], [4]])).long().numpy()
    return Pair(source, target, (tokens(3, 9) * mask, mask))


class FusedAttention(nn.Module):
    def __init__(self, heads_outermost):
        super().__init__()
        self.heads_outermost = heads_outermost
        self.qkv, self.proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, **unused):
        if self.heads_outermost:
            query, key, value = self.qkv(x).unflatten(-1, (HEADS, 3, -1)).unbind(3)
        else:
            query, key, value = self.qkv(x).unflatten(-1, (3, HEADS, -1)).unbind(2)
        scores = torch.einsum("bqhd,bkhd->bhqk", query, key) * query.shape[-1] ** -0.5
        return self.proj(torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), value).flatten(2))


@fault("attention", "weights-permuted", at=["blocks.0.attn", "blocks.0.attn.proj"])
def fused_projection_split_by_head(repaired):
    """timm's fused projection is laid out as (3, heads, width). The port reads it as (heads, 3, width)."""
    sizes = {"img_size": 16, "patch_size": 4, "embed_dim": WIDTH, "num_heads": HEADS, "depth": 3, "num_classes": 5}
    target = source = stirred(timm.models.VisionTransformer(**sizes))
    for index in range(3):
        target = replaced(target, f"blocks.{index}.attn", FusedAttention(heads_outermost=not repaired))
    return Pair(source, target, normal(2, 3, 16, 16))


class CausalBlock(nn.Module):
    def __init__(self, causal):
        super().__init__()
        self.causal = causal
        self.attn, self.norm = SelfAttention(), nn.LayerNorm(WIDTH, eps=1e-3)

    def forward(self, x):
        mixed = functional.scaled_dot_product_attention(*self.attn.heads(x), is_causal=self.causal)
        return self.norm(x + self.attn.merge(mixed))


@fault("attention", at=["block", "block.attn", "block.attn.out"])
def keras_causal_flag_lost(repaired):
    """Keras takes `use_causal_mask` in the call, so the layer's config does not show it. The port has no mask."""
    stem, head = keras.layers.Dense(WIDTH), keras.layers.Dense(5)
    attention, norm = keras.layers.MultiHeadAttention(HEADS, WIDTH // HEADS), keras.layers.LayerNormalization()
    inputs = keras.Input((7, 10))
    x = stem(inputs)
    source = unsettle(keras.Model(inputs, head(norm(x + attention(x, x, use_causal_mask=True)))))
    block, weights = CausalBlock(causal=repaired), attention.get_weights()
    for projection, kernel, bias in zip(block.attn.children(), weights[0::2], weights[1::2], strict=True):
        filled(projection, weight=kernel.reshape(WIDTH, WIDTH).T, bias=bias.ravel())
    filled(block.norm, weight=norm.gamma.numpy(), bias=norm.beta.numpy())
    return Pair(source, chain(stem=linear_from(stem), block=block, head=linear_from(head)), normal(2, 7, 10))


@fault("attention", at=["/first/attn/Div", "/first/attn/Softmax"])
def onnx_scaled_by_model_width(repaired):
    """The exported rewrite divides the scores by the root of the model's width, and the source by a head's."""

    class Fused(SelfAttention):
        def forward(self, x):
            return self.merge(functional.scaled_dot_product_attention(*self.heads(x)))

    source, inputs = stirred(encoder(attention=Fused)), normal(2, 7, 10)
    divisor = (WIDTH // HEADS if repaired else WIDTH) ** 0.5
    rewrite = with_weights_of(source, encoder(attention=lambda: SelfAttention(divisor)))
    return Pair(source, export(rewrite, inputs), inputs)


@fault("attention", at=["merge_heads", "out/MatMul", "out/BiasAdd"])
def saved_model_heads_merged_untransposed(repaired):
    """The TensorFlow port reshapes (batch, heads, time, width) to (batch, time, all) without moving the heads back."""
    source = stirred(chain(stem=nn.Linear(10, WIDTH), attn=SelfAttention(), act=nn.Tanh(), head=nn.Linear(WIDTH, 5)))
    variables = {name.removeprefix("attn."): variable for name, variable in variables_of(source).items()}

    def forward(features):
        x = tf_dense(features, variables, "stem")
        query, key, value = (
            tf.transpose(tf.reshape(tf_dense(x, variables, name), (-1, 7, HEADS, WIDTH // HEADS)), (0, 2, 1, 3))
            for name in ("query", "key", "value")
        )
        mixed = tf.nn.softmax(tf.matmul(query, key, transpose_b=True) * (WIDTH // HEADS) ** -0.5) @ value
        if repaired:
            mixed = tf.transpose(mixed, (0, 2, 1, 3))
        mixed = tf.reshape(mixed, (-1, 7, WIDTH), name="merge_heads")
        return tf_dense(tf.tanh(tf_dense(mixed, variables, "out")), variables, "head")

    return Pair(source, saved_model(forward, variables, (7, 10)), normal(2, 7, 10))
