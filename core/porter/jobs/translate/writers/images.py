"""Code for operators that resize, crop and sample images."""

from porter.jobs.translate.code import Code, Writers
from porter.jobs.translate.identifiers import Expression, call, same_on_each_axis, unless
from porter.jobs.translate.values import Length, Value
from porter.network.operators.arrangement import PixelShuffle
from porter.network.operators.layers import CenterCrop, GridSample, RegionPool, Resize

_LINEAR = {1: "linear", 2: "bilinear", 3: "trilinear"}
#: With a whole factor, these anchors and roundings only repeat each pixel.
_REPEATING = {("origin", "floor"), ("edges", "half_up"), ("edges", "half_down")}


def _torch_options(resize: Resize, *, is_whole: bool, ends_in_one: bool) -> dict[str, object] | None:
    """Give the options with which `F.interpolate` computes it, if there are any."""
    anchor = "edges" if resize.anchor == "edges_or_origin" and not ends_in_one else resize.anchor
    if resize.mode == "nearest":
        if (anchor, resize.rounding) == ("origin", "floor") or (is_whole and (anchor, resize.rounding) in _REPEATING):
            return {"mode": "nearest"}
        return {"mode": "nearest-exact"} if (anchor, resize.rounding) == ("edges", "half_up") else None
    is_cubic, is_flat = resize.mode == "cubic", len(resize.axes) == 2
    mode = "bicubic" if is_cubic else _LINEAR[len(resize.axes)]
    if resize.is_smoothed:
        fits = is_flat and anchor == "edges" and resize.drops_outside and (not is_cubic or resize.sharpness == -0.5)
        return {"mode": mode, "antialias": True} if fits else None
    if is_cubic and (not is_flat or resize.drops_outside or resize.sharpness != -0.75):
        return None
    if anchor == "edges" or anchor == "corners":
        return {"mode": mode, "align_corners": anchor == "corners" or None}
    return None


def _resize(code: Code, resize: Resize, x: Value) -> Value:
    others = [axis for axis in range(x.rank) if axis not in resize.axes]
    is_image = len(others) == 2 and others[0] == 0 and len(resize.axes) in _LINEAR
    x = code.channels_first(x, others[1]) if is_image else code.whole(x)
    text = Expression(x)
    is_whole = bool(resize.factors) and all(factor == int(factor) for factor in resize.factors)
    factors = [int(factor) for factor in resize.factors] if is_whole else list(resize.factors)
    lengths: list[Length] = code.sizes(resize.lengths)
    if is_whole:
        lengths = [
            Expression(f"{factor} * {x}.shape[{x.dim(axis)}]")
            for axis, factor in zip(resize.axes, factors, strict=True)
        ]
    if resize.rounds_as_tensorflow:
        placing = {"centred": resize.anchor == "edges" or None, "aligned": resize.anchor == "corners" or None}
        return code.like(
            x, call("resize_bicubic" if resize.mode == "cubic" else "resize_bilinear", text, lengths, **placing)
        )
    ends_in_one = any(code.step.outputs[0].shape[axis] == 1 for axis in resize.axes)
    if is_image and (options := _torch_options(resize, is_whole=is_whole, ends_in_one=ends_in_one)):
        extent = {"scale_factor": same_on_each_axis(factors)} if factors else {"size": lengths}
        return code.like(x, call("F.interpolate", text, **extent, **options))
    options = {
        "rounding": resize.rounding if resize.mode == "nearest" else None,
        "sharpness": resize.sharpness if resize.mode == "cubic" else None,
        "drops_outside": unless(resize.drops_outside, False),
        "smoothed": unless(resize.is_smoothed, False),
    }
    for place, axis in enumerate(resize.axes):
        along = {"factor": factors[place]} if factors else {"size": lengths[place]}
        text = call("resample", text, x.dim(axis), resize.mode, resize.anchor, **along, **options)
    return code.like(x, text)


def _pixel_shuffle(code: Code, shuffle: PixelShuffle, x: Value) -> Value:
    x = code.channels_first(x, shuffle.channels)
    # With one channel, it makes no difference how the channels are grouped.
    has_one = (x.shape if shuffle.is_reversed else code.step.outputs[0].shape)[shuffle.channels] == 1
    names = (
        ("depth_to_space", "space_to_depth")
        if shuffle.is_by_pixel and not has_one
        else ("F.pixel_shuffle", "F.pixel_unshuffle")
    )
    return code.like(x, call(names[shuffle.is_reversed], Expression(x), shuffle.block))


def _center_crop(code: Code, crop: CenterCrop, x: Value) -> Value:
    x = code.channels_first(x, crop.channels)
    return code.like(x, call("center_crop", Expression(x), crop.height, crop.width))


def _grid_sample(code: Code, sample: GridSample, x: Value, grid: Value) -> Value:
    x, options = (
        code.channels_first(x, 1),
        {"mode": unless(sample.mode, "bilinear"), "padding_mode": unless(sample.padding, "zeros")},
    )
    return code.like(
        x,
        call(
            "F.grid_sample",
            Expression(x),
            Expression(code.arranged(grid)),
            **options,
            align_corners=sample.aligns_corners,
        ),
    )


def _region_pool(code: Code, pool: RegionPool, *inputs: Value) -> str:
    tensors = (Expression(code.arranged(x)) for x in inputs)
    return call("roi_align", *tensors, pool.size, pool.scale, pool.samples, centred=pool.is_centred)


WRITERS: Writers = {
    Resize: _resize,
    PixelShuffle: _pixel_shuffle,
    CenterCrop: _center_crop,
    GridSample: _grid_sample,
    RegionPool: _region_pool,
}
