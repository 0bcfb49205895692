"""In these cases the target is a dump of the arrays that a numpy runtime computed."""

from pathlib import Path

import numpy as np
import numpy_runtimes as runtimes
import safetensors.numpy
import sources
from case import Case, check_right_port, relative_error


def save(arrays, path, precision):
    """Write a dump. Only safetensors files can hold bfloat16, so the others hold such values as float32."""
    dtype = runtimes.STORAGE[precision] if precision == "float16" or path.endswith(".safetensors") else np.float32
    arrays = {name: np.ascontiguousarray(a.astype(dtype) if a.dtype.kind == "f" else a) for name, a in arrays.items()}
    if path.endswith(".npz"):
        np.savez(path, **arrays)
    elif path.endswith(".safetensors"):
        safetensors.numpy.save_file(arrays, path)
    else:
        Path(path).mkdir()
        for name, array in arrays.items():
            np.save(Path(path, f"{name}.npy"), array)


def dump_case(
    model,
    runtime,
    inputs,
    path,
    *,
    layout=dict,
    precision=None,
    convert=dict,
    source=None,
    places=(),
    kinds=(),
    **switches,
):
    """Build a case, which is wrong if it has places. The first of the places must be the first wrong array.

    `convert` changes the weights, `switches` change the runtime, and `layout` changes how the arrays are written.
    """
    source = source or model
    weights, arrays_in = sources.weights_of(model), sources.as_tuple(inputs)
    computed = runtimes.execute(runtime, convert(dict(weights)), arrays_in, precision, **switches)
    save(layout(computed), path, precision)

    def check():
        expected = sources.run(source, inputs)
        exact = runtimes.execute(runtime, weights, arrays_in)
        check_right_port(exact["output"], expected, None)
        if not places:
            return f"output off by {check_right_port(computed['output'], expected, precision):.1e}"
        twin = runtimes.execute(runtime, weights, arrays_in, precision)
        check_right_port(twin["output"], expected, precision)
        wrong, twin, exact = layout(computed), layout(twin), layout(exact)
        first = next(name for name in wrong if not np.array_equal(wrong[name], twin[name]))
        error, rounding = relative_error(wrong[first], exact[first]), relative_error(twin[first], exact[first])
        assert first == places[0], f"The first wrong array is {first}."
        assert error > max(3 * rounding, 5e-5), f"The fault of {error:.1e} is too small."
        at_output = relative_error(computed["output"], expected)
        return f"{first} off by {error:.1e}, its twin by {rounding:.1e}, output by {at_output:.1e}"

    return Case(source, path, inputs, precision, not places, places, kinds, check)


def without_batch(arrays):
    return {name: array[0] for name, array in arrays.items()}


def channels_first(arrays):
    return {name: array.transpose(0, 3, 1, 2) if array.ndim == 4 else array for name, array in arrays.items()}


def only(*parts):
    """Return a layout that keeps the result and the arrays whose names contain one of the parts."""
    return lambda arrays: {name: a for name, a in arrays.items() if any(part in name for part in (*parts, "output"))}


def like_ggml(arrays):
    """Drop the batch, reverse the axes, and add the positions, the mask and a half-empty key cache."""
    length = arrays["output"].shape[1]
    cache = np.zeros((32, 32), np.float32)
    cache[:length] = arrays["Krope-0"].reshape(length, -1)
    mask = np.triu(np.full((length, 32), -np.inf, np.float32), 1)
    strays = {"inp_pos": np.arange(length, dtype=np.int32), "KQ_mask": mask, "cache_k_l0": cache}
    return {name: array.T for name, array in (without_batch(arrays) | strays).items()}


def right_dump_decoder_reversed_axes():
    return dump_case(sources.decoder(), runtimes.decoder, sources.tokens(), "dump", layout=like_ggml)


def right_dump_decoder_interleaved_rope():
    """The converter reorders the rows of the query and key weights to suit interleaved pairs, as GGUF does."""

    def interleave(weights):
        for name, weight in weights.items():
            if "q_proj" in name or "k_proj" in name:
                weights[name] = weight.reshape(-1, 2, 8, 64).swapaxes(1, 2).reshape(weight.shape)
        return weights

    return dump_case(
        sources.decoder(),
        runtimes.decoder,
        sources.tokens(),
        "dump.npz",
        layout=without_batch,
        convert=interleave,
        interleaved=True,
    )


def right_dump_decoder_bfloat16_outliers():
    return dump_case(
        sources.decoder_with_outliers(), runtimes.decoder, sources.tokens(2), "dump.safetensors", precision="bfloat16"
    )


def wrong_dump_decoder_rope_pairs():
    """The runtime rotates interleaved pairs, but the converter left the weights in the order for halves."""
    return dump_case(
        sources.decoder(),
        runtimes.decoder,
        sources.tokens(),
        "dump",
        layout=like_ggml,
        interleaved=True,
        places=("Qrope-0", "Krope-0"),
        kinds=("positions",),
    )


def wrong_dump_decoder_heads_tiled():
    """Key heads are tiled instead of repeated. The source's fused attention has no probabilities to compare."""
    return dump_case(
        sources.decoder(),
        runtimes.decoder,
        sources.tokens(),
        "dump.npz",
        layout=without_batch,
        tile_heads=True,
        places=("kq_soft_max-0", "kqv_out-0"),
        kinds=("attention",),
    )


def wrong_dump_decoder_rope_base_blocks_only():
    return dump_case(
        sources.decoder(),
        runtimes.decoder,
        sources.tokens(),
        "dump.safetensors",
        layout=only("inp_embd", "l_out"),
        base=500000.0,
        places=("l_out-0",),
        kinds=("positions",),
    )


def wrong_dump_decoder_float16_gate_and_up_swapped():
    def swap(weights):
        gate, up = (f"model.layers.1.mlp.{part}_proj.weight" for part in ("gate", "up"))
        return weights | {gate: weights[up], up: weights[gate]}

    # The two swapped arrays each match an array of the source, so their product is also an acceptable place.
    return dump_case(
        sources.decoder(),
        runtimes.decoder,
        sources.tokens(),
        "dump",
        layout=without_batch,
        precision="float16",
        convert=swap,
        places=("ffn_gate-1", "ffn_up-1", "ffn_swiglu-1"),
        kinds=("weights-swapped",),
    )


def wrong_dump_decoder_norm_epsilon():
    """The runtime keeps its default epsilon, which shows because the embeddings are as small as trained ones."""
    model = sources.decoder()
    model.model.embed_tokens.weight.data *= 0.04
    return dump_case(
        model,
        runtimes.decoder,
        sources.tokens(),
        "dump.npz",
        epsilon=1e-6,
        places=("attn_norm-0",),
        kinds=("norm-epsilon",),
    )


def right_dump_encoder_fused_projections():
    """Beside the fused projections, the dump holds two scratch buffers that look like hidden states."""

    def with_scratch(arrays):
        hidden = arrays["enc1.out"]
        unscaled = (hidden - hidden.mean(-1, keepdims=True)) / hidden.std(-1, keepdims=True)
        return arrays | {"scratch0": unscaled, "scratch1": hidden * inputs["attention_mask"][..., None]}

    inputs = sources.padded_sentences()
    return dump_case(sources.encoder(), runtimes.encoder, inputs, "dump.safetensors", layout=with_scratch)


def wrong_dump_encoder_mask_ignored():
    return dump_case(
        sources.encoder(),
        runtimes.encoder,
        sources.padded_sentences(),
        "dump.safetensors",
        ignore_mask=True,
        places=("enc0.probs",),
        kinds=("attention",),
    )


def wrong_dump_encoder_tanh_gelu():
    return dump_case(
        sources.encoder(),
        runtimes.encoder,
        sources.padded_sentences(),
        "dump.npz",
        approximate_gelu=True,
        places=("enc0.act",),
        kinds=("activation",),
    )


def wrong_dump_encoder_bfloat16_square_weight_transposed():
    name = "encoder.layer.2.attention.output.dense.weight"
    return dump_case(
        sources.encoder(),
        runtimes.encoder,
        sources.padded_sentences(),
        "dump",
        precision="bfloat16",
        convert=lambda weights: weights | {name: weights[name].T},
        places=("enc2.attn_dense",),
        kinds=("weights-permuted",),
    )


def right_dump_vit_float16_meaningless_names():
    def numbered(arrays):
        numbers = np.random.default_rng(3).permutation(len(arrays))
        pairs = zip(numbers, without_batch(arrays).items(), strict=True)
        return {name if name == "output" else f"buffer_{number}": array for number, (name, array) in pairs}

    return dump_case(sources.vit(), runtimes.vit, sources.images(size=32), "dump", layout=numbered, precision="float16")


def wrong_dump_vit_patches_by_column():
    """The patches are flattened column by column, so each meets the position embedding of another."""
    return dump_case(
        sources.vit(),
        runtimes.vit,
        sources.images(size=32),
        "dump.npz",
        layout=without_batch,
        columns_first=True,
        places=("tokens",),
        kinds=("positions", "weights-permuted", "operation"),
    )


def wrong_dump_vit_attention_scale_blocks_only():
    return dump_case(
        sources.vit(),
        runtimes.vit,
        sources.images(2, 32),
        "dump.safetensors",
        layout=only("tokens", "_out"),
        scale_by_width_in=1,
        places=("blk1_out",),
        kinds=("attention",),
    )


def right_dump_mobilenet_folded_channels_last():
    return dump_case(sources.mobilenet(), runtimes.mobilenet, 2 * sources.images(), "dump", layout=without_batch)


def wrong_dump_mobilenet_same_padding():
    return dump_case(
        sources.mobilenet(),
        runtimes.mobilenet,
        sources.images(2),
        "dump.npz",
        same_padding=True,
        places=("block1_depthwise",),
        kinds=("padding",),
    )


def wrong_dump_mobilenet_float16_bgr():
    return dump_case(
        sources.mobilenet(),
        runtimes.mobilenet,
        sources.images(),
        "dump.safetensors",
        precision="float16",
        bgr=True,
        places=("stem",),
        kinds=("input-convention", "weights-permuted"),
    )


def right_dump_keras_channels_first():
    return dump_case(
        sources.keras_cnn(), runtimes.keras_cnn, sources.pixels(2), "dump.safetensors", layout=channels_first
    )


def wrong_dump_keras_pool_counts_padding():
    return dump_case(
        sources.keras_cnn(),
        runtimes.keras_cnn,
        sources.pixels(),
        "dump",
        layout=channels_first,
        count_padding=True,
        places=("avgpool",),
        kinds=("pool-padding",),
    )


def right_dump_onnx_unet_float16():
    model, image = sources.unet(), sources.images(size=16)
    source = sources.export_onnx(model, image, "source.onnx")
    return dump_case(model, runtimes.unet, image, "dump.npz", source=source, layout=without_batch, precision="float16")


def wrong_dump_onnx_unet_aligned_corners():
    model, image = sources.unet(), sources.images(size=16)
    source = sources.export_onnx(model, image, "source.onnx")
    return dump_case(
        model, runtimes.unet, image, "dump", source=source, align_corners=True, places=("enlarged",), kinds=("resize",)
    )
