"""Operations on images that are not part of a layer."""

from collections.abc import Callable

from porter.jobs.translate.code import Code
from porter.jobs.translate.identifiers import Expression, call, unless
from porter.jobs.translate.layers import convolutions, pooling
from porter.jobs.translate.layers.windows import Window, channel_axis
from porter.jobs.translate.values import Untranslatable, Value
from porter.network.steps import Step
from porter.network.translator import Translator

_SMOOTHED = {"triangle": "bilinear", "keyscubic": "bicubic"}


def _pool(code: Code, step: Step, x: Value) -> Value:
    if "pool_size" not in step.settings:
        raise Untranslatable("it pools over samples or channels")
    return pooling.pooled(code, step.settings, x, is_max="Max" in step.kind)


def _convolution(code: Code, step: Step, *inputs: Value) -> Value:
    """Translate a convolution whose kernel is computed, or is shared with other operations."""
    is_transposed = "Backprop" in step.kind
    x, kernel = (inputs[2], inputs[1]) if is_transposed else inputs
    x, rank = code.channels_first(x, channel_axis(step.settings)), kernel.rank
    window = Window.of(step.settings, [size or 0 for size in kernel.shape[:-2]])
    if step.kind == "tf.DepthwiseConv2dNative":
        weight, groups = Expression(f"{code.arranged(kernel, (2, 3, 0, 1))}.flatten(0, 1)[:, None]"), kernel.shape[2]
    else:
        weight = Expression(code.arranged(kernel, (rank - 1, rank - 2, *range(rank - 2))))
        groups = (x.shape[x.order[1]] or 0) // (kernel.shape[-2] or 1) or 1
    if is_transposed and step.settings["output_padding"] is None and isinstance(window.padding, str):
        # With free sizes, only the requested size tells an odd result from an even one.
        sizes = code.integers(inputs[0])
        full = call(f"F.conv_transpose{rank - 2}d", Expression(x), weight, **convolutions.options(window, None))
        wanted = [sizes[axis] for axis in x.order[2:]]
        return code.like(x, call("fit_transposed", full, wanted, same=window.padding == "same" or None))
    if is_transposed:
        paddings, extensions, cut = convolutions.crops(window, step.settings)
        options = convolutions.options(window, paddings)
        text = call(f"F.conv_transpose{rank - 2}d", Expression(x), weight, **options, output_padding=extensions)
        return code.like(x, text + cut)
    source = Expression(x if window.even_pads else window.padded(x))
    options = convolutions.options(window, window.even_pads)
    return code.like(x, call(f"F.conv{rank - 2}d", source, weight, **options, groups=unless(groups, 1)))


def _batch_norm(code: Code, step: Step, x: Value, *others: Value) -> list[Value]:
    """Translate a fused batch norm, which Keras 2 also uses for layer norm, and some graphs for instance norm."""
    x = code.channels_first(x, channel_axis(step.settings))
    scale, offset, mean, variance = (Expression(code.arranged(value)) for value in others)
    statistics = (None, None) if step.settings["is_training"] else (mean, variance)
    text = call(
        "F.batch_norm",
        Expression(x),
        *statistics,
        scale,
        offset,
        training=step.settings["is_training"],
        eps=step.settings["epsilon"],
    )
    return [code.like(x, text)]


def _response_norm(code: Code, step: Step, x: Value) -> Value:
    x, settings = code.channels_first(x, -1), step.settings
    size = 2 * settings["depth_radius"] + 1
    alpha = float(str(settings["alpha"])) * size
    return code.like(
        x, call("F.local_response_norm", Expression(x), size, alpha=alpha, beta=settings["beta"], k=settings["bias"])
    )


def _resize(code: Code, step: Step, x: Value, size: Value, *_: Value) -> Value:
    x, settings = code.channels_first(x, -1), step.settings
    arguments = (Expression(x if x.is_float or "Nearest" in step.kind else f"{x}.float()"), code.integers(size))
    is_centred, is_aligned = settings.get("half_pixel_centers"), settings.get("align_corners")
    if step.kind == "tf.ResizeNearestNeighbor":
        mode = "nearest-exact" if is_centred else "nearest"
        text = (
            call("resize_nearest_aligned", *arguments) if is_aligned else call("F.interpolate", *arguments, mode=mode)
        )
    elif step.kind == "tf.ResizeBilinear" and not (is_centred or is_aligned):
        text = call("resize_bilinear", *arguments)
    elif step.kind == "tf.ResizeBilinear":
        text = call("F.interpolate", *arguments, mode="bilinear", align_corners=is_aligned or None)
    elif settings.get("antialias") and settings["kernel_type"] in _SMOOTHED:
        text = call("F.interpolate", *arguments, mode=_SMOOTHED[settings["kernel_type"]], antialias=True)
    elif step.kind == "tf.ResizeBicubic":
        text = call("resize_bicubic", *arguments, centred=is_centred or None, aligned=is_aligned or None)
    else:
        raise Untranslatable("torch has no such resizing")
    return code.like(x, text)


def _blocks(code: Code, step: Step, x: Value) -> Value:
    x, block = code.channels_first(x, channel_axis(step.settings)), step.settings["block_size"]
    is_up = step.kind == "tf.DepthToSpace"
    # With one channel, it makes no difference how the channels are grouped.
    if (step.outputs[0].shape if is_up else x.shape)[x.order[1]] == 1:
        return code.like(x, call("F.pixel_shuffle" if is_up else "F.pixel_unshuffle", Expression(x), block))
    return code.like(x, call("depth_to_space" if is_up else "space_to_depth", Expression(x), block))


_WRITERS: dict[Callable[..., object], tuple[str, ...]] = {
    _pool: ("MaxPool", "AvgPool", "MaxPool3D", "AvgPool3D"),
    _convolution: ("Conv2D", "Conv3D", "DepthwiseConv2dNative", "Conv2DBackpropInput", "Conv3DBackpropInputV2"),
    _batch_norm: ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"),
    _response_norm: ("LRN",),
    _resize: ("ResizeBilinear", "ResizeNearestNeighbor", "ResizeBicubic", "ScaleAndTranslate"),
    _blocks: ("DepthToSpace", "SpaceToDepth"),
}
TRANSLATORS = [Translator(f"tf.{name}", write, any_layout=True) for write, names in _WRITERS.items() for name in names]
