"""This module holds numpy ports of the source models, each with switches that put a fault into it.

It also runs as a program: `numpy_runtimes.py SETTINGS WEIGHTS INPUT_FOLDER OUTPUT_FOLDER`.
"""

import json
import math
import sys
from pathlib import Path

import ml_dtypes
import numpy as np

STORAGE = {None: np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


class Trace:
    """A trace rounds each array to the runtime's precision and keeps it in the order of computation."""

    def __init__(self, precision):
        self.dtype = STORAGE[precision]
        self.arrays = {}

    def rounded(self, array):
        return array.astype(self.dtype).astype(np.float32)

    def __call__(self, name, array):
        self.arrays[name] = self.rounded(array)
        return self.arrays[name]


def execute(runtime, weights, inputs, precision=None, **switches):
    """Run one port and return every array that it computed."""
    keep = Trace(precision)
    runtime(keep, {name: keep.rounded(value) for name, value in weights.items()}, *inputs, **switches)
    return keep.arrays


def linear(x, weights, name):
    return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)


def layer_norm(x, weights, name, epsilon):
    normal = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)
    return normal * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def rms_norm(x, weights, name, epsilon):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * weights[f"{name}.weight"]


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def silu(x):
    return 0.5 * x * (1 + np.tanh(x / 2))


def gelu(x):
    return 0.5 * x * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))


def tanh_gelu(x):
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def split_heads(x, heads):
    return x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


def merge_heads(x):
    return x.swapaxes(1, 2).reshape(x.shape[0], x.shape[2], -1)


def rotate(x, base, interleaved):
    """Apply rotary positions to an array laid out as batch, tokens, heads and features."""
    half = x.shape[-1] // 2
    angles = np.arange(x.shape[1])[:, None, None] * base ** (-np.arange(half) / half)
    first, second = (slice(0, None, 2), slice(1, None, 2)) if interleaved else (slice(half), slice(half, None))
    result = np.empty_like(x)
    result[..., first] = x[..., first] * np.cos(angles) - x[..., second] * np.sin(angles)
    result[..., second] = x[..., second] * np.cos(angles) + x[..., first] * np.sin(angles)
    return result


def decoder(keep, weights, ids, *, interleaved=False, base=10000.0, tile_heads=False, epsilon=1e-5):
    """Run a Llama under the tensor names of llama.cpp."""
    batch, length = ids.shape
    mask = np.triu(np.full((length, length), -np.inf, np.float32), 1)
    key_head_of_query_head = [0, 1, 0, 1] if tile_heads else [0, 0, 1, 1]
    x = keep("inp_embd", weights["model.embed_tokens.weight"][ids])
    for index in range(3):
        layer = f"model.layers.{index}"
        normal = keep(f"attn_norm-{index}", rms_norm(x, weights, f"{layer}.input_layernorm", epsilon))
        query, key, value = (
            keep(f"{part.upper()}cur-{index}", linear(normal, weights, f"{layer}.self_attn.{part}_proj"))
            for part in "qkv"
        )
        query = keep(f"Qrope-{index}", rotate(query.reshape(batch, length, 4, -1), base, interleaved))
        key = keep(f"Krope-{index}", rotate(key.reshape(batch, length, 2, -1), base, interleaved))
        scores = query.swapaxes(1, 2) @ key.transpose(0, 2, 3, 1)[:, key_head_of_query_head]
        shares = keep(f"kq_soft_max-{index}", softmax(scores / math.sqrt(query.shape[-1]) + mask))
        mixed = keep(f"kqv_out-{index}", merge_heads(shares @ split_heads(value, 2)[:, key_head_of_query_head]))
        x = keep(f"ffn_inp-{index}", x + keep(f"attn_out-{index}", linear(mixed, weights, f"{layer}.self_attn.o_proj")))
        normal = keep(f"ffn_norm-{index}", rms_norm(x, weights, f"{layer}.post_attention_layernorm", epsilon))
        gate = keep(f"ffn_gate-{index}", linear(normal, weights, f"{layer}.mlp.gate_proj"))
        up = keep(f"ffn_up-{index}", linear(normal, weights, f"{layer}.mlp.up_proj"))
        gated = keep(f"ffn_swiglu-{index}", silu(gate) * up)
        x = keep(f"l_out-{index}", x + keep(f"ffn_out-{index}", linear(gated, weights, f"{layer}.mlp.down_proj")))
    keep("output", linear(keep("result_norm", rms_norm(x, weights, "model.norm", epsilon)), weights, "lm_head"))


def encoder(keep, weights, ids, mask, *, ignore_mask=False, approximate_gelu=False):
    """Run a BERT with one fused projection for queries, keys and values."""
    x = weights["embeddings.word_embeddings.weight"][ids] + weights["embeddings.token_type_embeddings.weight"][0]
    x = keep("embed.sum", x + weights["embeddings.position_embeddings.weight"][: ids.shape[1]])
    x = keep("embed.norm", layer_norm(x, weights, "embeddings.LayerNorm", 1e-12))
    bias = 0 if ignore_mask else np.where(mask[:, None, None] == 0, np.finfo(np.float32).min, np.float32(0))
    for index in range(3):
        layer, name = f"encoder.layer.{index}", f"enc{index}"
        parts = [linear(x, weights, f"{layer}.attention.self.{part}") for part in ("query", "key", "value")]
        fused = keep(f"{name}.qkv", np.concatenate(parts, -1))
        query, key, value = (split_heads(part, 4) for part in np.split(fused, 3, -1))
        shares = keep(f"{name}.probs", softmax(query @ key.swapaxes(2, 3) / math.sqrt(query.shape[-1]) + bias))
        mixed = merge_heads(keep(f"{name}.context", shares @ value))
        x = x + keep(f"{name}.attn_dense", linear(mixed, weights, f"{layer}.attention.output.dense"))
        x = keep(f"{name}.attn_norm", layer_norm(x, weights, f"{layer}.attention.output.LayerNorm", 1e-12))
        wide = keep(f"{name}.fc1", linear(x, weights, f"{layer}.intermediate.dense"))
        wide = keep(f"{name}.act", tanh_gelu(wide) if approximate_gelu else gelu(wide))
        x = x + keep(f"{name}.fc2", linear(wide, weights, f"{layer}.output.dense"))
        x = keep("output" if index == 2 else f"{name}.out", layer_norm(x, weights, f"{layer}.output.LayerNorm", 1e-12))


def convolve(x, kernel, stride=1, padding=(0, 0), dilation=1, depthwise=False):
    """Convolve a channels-last image with a kernel in torch's layout, padding before and after both axes."""
    span = dilation * (kernel.shape[-1] - 1) + 1
    padded = np.pad(x, ((0, 0), padding, padding, (0, 0)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (span, span), (1, 2))
    windows = windows[:, ::stride, ::stride, :, ::dilation, ::dilation]
    if depthwise:
        return np.einsum("nhwcij,cij->nhwc", windows, kernel[:, 0])
    return np.tensordot(windows, kernel, ((3, 4, 5), (1, 2, 3)))


def vit(keep, weights, image, *, scale_by_width_in=None, columns_first=False):
    """Run a vision transformer."""
    grid = convolve(image.transpose(0, 2, 3, 1), weights["patch_embed.proj.weight"], 8)
    grid = keep("patch_grid", grid + weights["patch_embed.proj.bias"])
    patches = (grid.swapaxes(1, 2) if columns_first else grid).reshape(len(image), 16, -1)
    x = keep("tokens", np.concatenate([weights["cls_token"].repeat(len(image), 0), patches], 1) + weights["pos_embed"])
    for index in range(3):
        layer, name = f"blocks.{index}", f"blk{index}"
        normal = keep(f"{name}_ln1", layer_norm(x, weights, f"{layer}.norm1", 1e-6))
        parts = np.split(linear(normal, weights, f"{layer}.attn.qkv"), 3, -1)
        query, key, value = (keep(f"{name}_{n}", split_heads(part, 4)) for n, part in zip("qkv", parts, strict=True))
        width = x.shape[-1] if index == scale_by_width_in else query.shape[-1]
        mixed = keep(f"{name}_mixed", merge_heads(softmax(query @ key.swapaxes(2, 3) / math.sqrt(width)) @ value))
        x = keep(f"{name}_mid", x + linear(mixed, weights, f"{layer}.attn.proj"))
        normal = keep(f"{name}_ln2", layer_norm(x, weights, f"{layer}.norm2", 1e-6))
        wide = keep(f"{name}_gelu", gelu(linear(normal, weights, f"{layer}.mlp.fc1")))
        x = keep(f"{name}_out", x + linear(wide, weights, f"{layer}.mlp.fc2"))
    keep("output", linear(keep("class_token", layer_norm(x[:, 0], weights, "norm", 1e-6)), weights, "head"))


def mobilenet(keep, weights, image, *, same_padding=False, ceiling=6.0, bgr=False):
    """Run the MobileNet channels last, with norms folded into the convolutions and activations fused."""

    def unit(x, name, stride=1):
        scale = weights[f"{name}.norm.weight"] / np.sqrt(weights[f"{name}.norm.running_var"] + 1e-5)
        kernel = weights[f"{name}.conv.weight"] * scale[:, None, None, None]
        padding = (0, 1) if same_padding and stride == 2 else (kernel.shape[-1] // 2,) * 2
        x = convolve(x, kernel, stride, padding, depthwise=name.endswith("depthwise"))
        x = x + weights[f"{name}.norm.bias"] - weights[f"{name}.norm.running_mean"] * scale
        return keep(name.replace(".", "_"), x if name.endswith("project") else np.clip(x, 0, ceiling))

    x = unit((image[:, ::-1] if bgr else image).transpose(0, 2, 3, 1), "stem")
    for index, stride in enumerate((1, 2, 1)):
        block = f"block{index}"
        branch = unit(unit(unit(x, f"{block}.expand"), f"{block}.depthwise", stride), f"{block}.project")
        x = keep(f"{block}_add", x + branch) if stride == 1 else branch
    keep("output", linear(keep("pooled", unit(x, "last").mean((1, 2))), weights, "classifier"))


def keras_cnn(keep, weights, pixels, *, count_padding=False):
    """Run the Keras classifier."""

    def conv(x, name, depthwise=False, **geometry):
        kernel = weights[f"{name}.kernel"].transpose((2, 3, 0, 1) if depthwise else (3, 2, 0, 1))
        return convolve(x, kernel, depthwise=depthwise, **geometry) + weights[f"{name}.bias"]

    def norm(x, name):
        normal = (x - weights[f"{name}.moving_mean"]) / np.sqrt(weights[f"{name}.moving_variance"] + 1e-3)
        return normal * weights[f"{name}.gamma"] + weights[f"{name}.beta"]

    def window_sum(x):
        return convolve(x, np.ones((x.shape[-1], 1, 3, 3), np.float32), padding=(1, 1), depthwise=True)

    x = keep("conv1", conv(keep("scaled", pixels / 127.5 - 1), "stem_conv", padding=(1, 1)))
    x = keep("relu1", np.maximum(keep("bn1", norm(x, "stem_norm")), 0))
    shortcut = keep("relu2", np.maximum(conv(x, "down_conv", stride=2, padding=(0, 1)), 0))
    x = keep("bn3", norm(conv(shortcut, "mix_conv", depthwise=True, padding=(1, 1)), "mix_norm"))
    x = keep("residual", keep("swish3", silu(x)) + shortcut)
    x = keep("avgpool", window_sum(x) / (9 if count_padding else window_sum(np.ones_like(x))))
    x = keep("features", keep("relu4", np.maximum(conv(x, "top_conv"), 0)).mean((1, 2)))
    keep("output", x @ weights["logits.kernel"] + weights["logits.bias"])


def double_size(x, align_corners):
    for axis in (1, 2):
        size = x.shape[axis]
        places = np.linspace(0, size - 1, 2 * size) if align_corners else np.arange(2 * size) / 2 - 0.25
        blend = np.stack([np.interp(places, np.arange(size), row) for row in np.eye(size)])
        x = np.moveaxis(np.tensordot(x, blend, (axis, 0)), -1, axis)
    return x


def unet(keep, weights, image, *, align_corners=False):
    """Run the U-Net channels last, and return its result channels first."""

    def conv(x, name, **geometry):
        return convolve(x, weights[f"{name}.weight"], **geometry) + weights[f"{name}.bias"]

    skip = keep("enc1", np.maximum(conv(image.transpose(0, 2, 3, 1), "enter", padding=(1, 1)), 0))
    x = keep("enc2", np.maximum(conv(skip, "down", stride=2, padding=(1, 1)), 0))
    x = keep("bottleneck", np.maximum(conv(x, "middle", padding=(2, 2), dilation=2), 0))
    x = keep("joined", np.concatenate([keep("enlarged", double_size(x, align_corners)), skip], -1))
    x = keep("dec1", np.maximum(conv(x, "merge", padding=(1, 1)), 0))
    keep("output", conv(x, "mask").transpose(0, 3, 1, 2))


def main(settings_path, weights_path, input_folder, output_folder):
    settings = json.loads(Path(settings_path).read_text())
    runtime = {"decoder": decoder, "encoder": encoder, "mobilenet": mobilenet}[settings.pop("runtime")]
    inputs = [np.load(path) for path in sorted(Path(input_folder).glob("input*.npy"))]
    Path(output_folder).mkdir(exist_ok=True)
    for name, array in execute(runtime, np.load(weights_path), inputs, **settings).items():
        np.save(Path(output_folder, f"{name}.npy"), array.astype(np.float16) if settings["precision"] else array)


if __name__ == "__main__":
    main(*sys.argv[1:])
