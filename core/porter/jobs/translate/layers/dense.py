"""Dense layers, embeddings and attention."""

import math
import re
from dataclasses import replace

import numpy as np

from porter.jobs.translate.code import Code
from porter.jobs.translate.identifiers import call, literal, unless
from porter.jobs.translate.values import Value, completed
from porter.network.steps import Step
from porter.network.translator import Translator
from porter.support.arrays import Array

_PARTS = ("query", "key", "value")


def _linear(code: Code, kernel: Array, bias: Array | None) -> str:
    tensors = {"weight": kernel.T} | ({} if bias is None else {"bias": bias.reshape(-1)})
    return code.module(call("nn.Linear", *kernel.shape, bias=unless(bias is not None, True)), tensors)


def _dense(code: Code, _: Step, x: Value) -> Value:
    weights, last = code.weights(), x.rank - 1
    kernel = weights["kernel"][x.shuffle.places] if x.shuffle else weights["kernel"]
    others = tuple(axis for axis in completed(x.order, {0}) if axis != last)
    x = code.arranged(replace(x, shuffle=None), (*others, last))
    return code.like(x, f"{_linear(code, kernel, weights.get('bias'))}({x})", leads=True)


def _summed_axes(step: Step) -> int:
    """Count the input's last axes that an EinsumDense sums over. Return 0 if it is not a plain matrix product."""
    found = re.fullmatch(r"([\w.]+),(\w+)->([\w.]+)", step.settings["equation"])
    if not found:
        return 0
    given, kernel, result = found.groups()
    count = sum(letter in given for letter in kernel)
    if not count or given[-count:] != kernel[:count] or result != given[:-count] + kernel[count:]:
        return 0
    bias = step.weights.get("bias")
    return count if kernel[count:] and (bias is None or bias.shape == step.weights["kernel"].shape[count:]) else 0


def _einsum_dense(code: Code, step: Step, x: Value) -> Value:
    weights, count = code.weights(), _summed_axes(step)
    kernel = weights["kernel"]
    layer = _linear(code, kernel.reshape(math.prod(kernel.shape[:count]), -1), weights.get("bias"))
    text = f"{layer}({x}.flatten({-count}))" if count > 1 else f"{layer}({x})"
    if kernel.ndim - count > 1:
        text += f".unflatten(-1, {literal(kernel.shape[count:])})"
    return code.result(text, leads=True)


def _embedding(code: Code, _: Step, ids: Value) -> Value:
    table = code.weights()["embeddings"]
    layer = code.module(call("nn.Embedding", *table.shape), {"weight": table})
    return code.result(f"{layer}({ids}{'' if ids.dtype in ('int32', 'int64') else '.long()'})", leads=True)


def _is_torch_attention(step: Step) -> bool:
    """Whether nn.MultiheadAttention fits. It gives NaN for a fully masked query, and needs equal widths."""
    settings, query = step.settings, step.inputs[0]
    has_masks = settings.get("is_masked") or settings.get("use_causal_mask") or set(step.extras) - {"key", "value"}
    if has_masks or len(step.weights) not in (4, 8) or settings.get("sliding_window"):
        return False
    widths = {query.shape[-1], step.outputs[0].shape[-1]}
    widths |= {math.prod(size or 0 for size in step.weights[f"{part}/kernel"].shape[1:]) for part in _PARTS}
    over_time = tuple(np.ravel(settings.get("attention_axes") or 1)) in ((1,), (-2,))
    return len(query.shape) == len(step.outputs[0].shape) == 3 and over_time and len(widths) == 1


def _attention(code: Code, step: Step, query: Value) -> list[Value]:
    weights, width = code.weights(), query.shape[-1] or 0
    value = code.extras["value"]
    key = code.extras.get("key", value)
    kernels = [weights[f"{part}/kernel"].reshape(-1, width).T for part in _PARTS]
    tensors = {"out_proj.weight": weights["output/kernel"].reshape(-1, width).T}
    if all(kernel.shape == (width, width) for kernel in kernels):
        tensors["in_proj_weight"] = np.concatenate(kernels)
    else:
        tensors |= {f"{part[0]}_proj_weight": kernel for part, kernel in zip(_PARTS, kernels, strict=True)}
    if has_bias := "output/bias" in weights:
        tensors["in_proj_bias"] = np.concatenate([weights[f"{part}/bias"].reshape(-1) for part in _PARTS])
        tensors["out_proj.bias"] = weights["output/bias"]
    constructor = call(
        "nn.MultiheadAttention",
        width,
        step.settings["num_heads"],
        dropout=unless(step.settings["dropout"], 0),
        bias=unless(has_bias, True),
        kdim=unless(kernels[1].shape[1], width),
        vdim=unless(kernels[2].shape[1], width),
        batch_first=True,
    )
    option = "average_attn_weights=False" if len(step.outputs) > 1 else "need_weights=False"
    text = f"{code.module(constructor, tensors)}({query}, {key}, {value}, {option})"
    output, scores = code.unpack("{}, {}", text, leads=True)
    results = [code.result(output)]
    if len(step.outputs) > 1:
        results.append(replace(code.result(scores, place=1), channels=1))
    return results


TRANSLATORS = [
    Translator("Dense", _dense, lambda step: set(step.weights) <= {"kernel", "bias"}, any_layout=True),
    Translator("EinsumDense", _einsum_dense, lambda step: bool(_summed_axes(step))),
    Translator("Embedding", _embedding, lambda step: set(step.weights) == {"embeddings"}),
    Translator("MultiHeadAttention", _attention, _is_torch_attention),
]
