"""Code for linear layers, embeddings, attention, PReLU and dropout."""

import math
from dataclasses import replace

from porter.jobs.translate.code import Code, Writers
from porter.jobs.translate.identifiers import Expression, call, unless
from porter.jobs.translate.values import Value, completed, second
from porter.network.operators.layers import Attention, Embedding, Linear, MultiheadAttention, Noise, ParametricRelu


def _linear(code: Code, _: Linear, x: Value) -> Value:
    weights, last = code.weights(), x.rank - 1
    if x.shuffle:
        weights["weight"] = weights["weight"][:, x.shuffle.places]
    others = tuple(axis for axis in completed(x.order, {0}) if axis != last)
    x = code.arranged(replace(x, shuffle=None), (*others, last))
    constructor = call("nn.Linear", *weights["weight"].shape[::-1], bias=unless("bias" in weights, True))
    return code.like(x, f"{code.module(constructor, weights)}({x})", leads=True)


def _embedding(code: Code, _: Embedding, ids: Value) -> Value:
    weights, ids = code.weights(), code.arranged(ids)
    layer = code.module(call("nn.Embedding", *weights["weight"].shape), weights)
    return code.result(f"{layer}({ids}{'' if ids.dtype in ('int32', 'int64') else '.long()'})", leads=True)


def _attention(code: Code, attention: Attention, *inputs: Value) -> Value:
    width, mask = inputs[0].shape[-1], code.extras.get("mask")
    is_usual = width and math.isclose(attention.scale, width**-0.5, rel_tol=3e-7)
    text = call(
        "F.scaled_dot_product_attention",
        *(Expression(code.arranged(x)) for x in inputs),
        attn_mask=mask and Expression(code.arranged(mask)),
        scale=None if is_usual else float(f"{attention.scale:.8g}"),
    )
    # Its axes are no image's, so they stay where they are.
    return replace(code.result(text, leads=True), channels=1 if inputs[0].rank > 3 else None)


def _multihead_attention(code: Code, attention: MultiheadAttention, *inputs: Value) -> list[Value]:
    query, key, value = map(code.arranged, inputs)
    weights, width = code.weights(), query.shape[-1]
    constructor = call(
        "nn.MultiheadAttention",
        width,
        attention.heads,
        dropout=unless(attention.dropout, 0),
        bias=unless("in_proj_bias" in weights, True),
        kdim=unless(key.shape[-1], width),
        vdim=unless(value.shape[-1], width),
        batch_first=True,
    )
    option = "average_attn_weights=False" if len(code.step.outputs) > 1 else "need_weights=False"
    output, scores = code.unpack(
        "{}, {}", f"{code.module(constructor, weights)}({query}, {key}, {value}, {option})", leads=True
    )
    results = [code.result(output)]
    if len(code.step.outputs) > 1:
        results.append(replace(code.result(scores, place=1), channels=1))
    return results


def _parametric_relu(code: Code, prelu: ParametricRelu, x: Value) -> Value:
    x = code.unshuffled(x) if prelu.axis is None else code.arranged(x, second(x.rank, prelu.axis))
    if code.extras:
        return code.like(x, f"F.prelu({x}, {code.arranged(code.extras['weight'])})")
    weights = code.weights()
    return code.like(x, f"{code.module(call('nn.PReLU', len(weights['weight'])), weights)}({x})")


def _noise(code: Code, noise: Noise, x: Value) -> Value:
    constructor = {
        "dropout": call("nn.Dropout", noise.amount),
        "alpha_dropout": call("nn.AlphaDropout", noise.amount),
        "added": call("GaussianNoise", noise.amount),
        "multiplied": call("GaussianNoise", noise.amount, relative=True),
    }[noise.manner]
    if noise.shared:
        x = code.whole(x)
        shared = sorted(map(x.dim, noise.shared))
        is_by_channel = shared == list(range(2, x.rank)) and x.rank <= 5 and x.order[0] == 0
        constructor = (
            call(f"nn.Dropout{x.rank - 2}d", noise.amount)
            if is_by_channel
            else call("SharedDropout", noise.amount, shared=shared)
        )
    return code.like(x, f"{code.module(constructor)}({code.tensor(x)})")


WRITERS: Writers = {
    Linear: _linear,
    Embedding: _embedding,
    Attention: _attention,
    MultiheadAttention: _multihead_attention,
    ParametricRelu: _parametric_relu,
    Noise: _noise,
}
