"""Each operation's translator against TensorFlow, on the values and sizes where two libraries tend to part."""

import inspect
import itertools
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import porter
from porter.frameworks.tf_graph.lowering.operations import READERS
from porter.support.modules import execute

raw, BOTH = tf.raw_ops, (False, True)
EDGES = np.float32([0, 1e-3, 0.1, 0.3, 0.5, 1, 1.5, 2, 2.5, 6, 20.5, 80, 46_341, 1e6, 3e18])
ELEMENTS = {
    "edges": (np.float32, st.sampled_from([*EDGES, *-EDGES[1:]])),
    # Sums of these are exact, and they tie often.
    "ties": (np.float32, st.sampled_from([-2, -0.5, 0, 0, 0.5, 1, 1, 3])),
    "integers": (np.int64, st.sampled_from([-(2**31) + 1, -46_341, -7, -2, -1, 0, 1, 2, 3, 7, 46_341, 2**31 - 1])),
    "small": (np.int64, st.integers(0, 4)),
    "times": (np.int64, st.integers(1_700_000_000, 1_800_000_000)),
}


def apply(names, *operands, **attributes):
    """Run raw operations, whose first arguments are their operands."""
    for name in names.split():
        arguments = dict(zip(inspect.signature(getattr(raw, name)).parameters, operands, strict=False))
        yield f"{name} {attributes}", getattr(raw, name)(**arguments, **attributes)


def unary(x):
    yield from apply("Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Erfc Erfinv Exp Expm1 Floor Inv", x)
    yield from apply("IsFinite IsInf IsNan Log Log1p Neg Reciprocal Rint Round Rsqrt Sigmoid Sign Sin Sinh Sqrt", x)
    yield from apply("Square Tanh Elu Relu Relu6 Selu Softplus Softsign ZerosLike OnesLike StopGradient", x)
    # Away from their poles.
    yield from apply("Digamma Lgamma", tf.abs(x) + 0.25)
    yield from apply("Tan", tf.clip_by_value(x, -100, 100))
    for alpha in (0.2, -1.0, 3.0):
        yield from apply("LeakyRelu", x, alpha=alpha)
    for dtype in (tf.bool, tf.int32, tf.int64, tf.float64):
        yield from apply("Cast", tf.clip_by_value(x, -1e9, 1e9), DstT=dtype)
    yield from apply("Bucketize", x, boundaries=[-0.5, 0, 0.1, 2])


def binary(x, y):
    for first, second in ((x, y), (x, 0.1), (x, -0.3), (1.5, y)):
        yield from apply(
            "Add AddV2 Sub Mul RealDiv Div FloorDiv FloorMod Mod TruncateDiv DivNoNan MulNoNan", first, second
        )
        yield from apply("Maximum Minimum SquaredDifference Atan2 Xlogy Pow", first, second)
        yield from apply("Equal NotEqual Less LessEqual Greater GreaterEqual", first, second)
    yield from apply("LogicalAnd LogicalOr", x > 0, y > 0)
    yield from apply("LogicalNot", x > 0)
    yield from apply("Select SelectV2", x > y, x, y)
    yield from apply("Select", x[:, 0] > 0, x, y)
    yield from apply("ClipByValue", x, -0.5, 2.0)
    yield from apply("AddN", [x, y])


def integers(x, y):
    divisor = tf.where(tf.equal(y, 0), tf.ones_like(y), y)
    for second in (divisor, tf.constant(-3, tf.int64)):
        yield from apply("AddV2 Sub Mul Div FloorDiv FloorMod Mod TruncateDiv Maximum Minimum", x, second)
        yield from apply("BitwiseAnd BitwiseOr BitwiseXor Less Equal", x, second)
    yield from apply("Abs Neg Sign Square", x)
    yield from apply("Sum Mean Max Min ArgMax ArgMin", x, 1)
    for dtype in (tf.uint8, tf.int8, tf.int16, tf.float32, tf.float64, tf.bool):
        yield from apply("Cast", x, DstT=dtype)


def timestamps(x):
    seconds = tf.cast(x, tf.float64)
    yield "the time of day", tf.cast(seconds % 86400 / 86400, tf.float32)
    yield "a constant's digits", seconds - np.float64([1_700_000_001.25]) - tf.fill(tf.shape(x), np.float64(0.1))
    yield "a choice", tf.where(tf.equal(x % 2, 0), np.float64(1_700_000_001), np.float64(1_700_000_003)) - seconds
    yield "a bound", tf.math.floormod(tf.maximum(seconds, np.float64(1_750_000_001)), 7)


def along_axes(x):
    for axes, keeps in itertools.product((1, -1, [0, 2], []), BOTH):
        yield from apply("Sum Mean Max Min Prod EuclideanNorm", x, tf.constant(axes, tf.int32), keep_dims=keeps)
        yield from apply("Any All", x > 0, tf.constant(axes, tf.int32), keep_dims=keeps)
    for axis in (0, 1, -1):
        yield from apply("ArgMax ArgMin", x, axis)
    for exclusive, reverse in itertools.product(BOTH, BOTH):
        yield from apply("Cumsum Cumprod", x, 1, exclusive=exclusive, reverse=reverse)
    yield from apply("Softmax LogSoftmax", 100 * x)
    yield from zip(("values", "indices"), raw.TopKV2(input=x, k=2), strict=True)


def products(x):
    for first, second in itertools.product(BOTH, BOTH):
        left, right = (tf.transpose(x, (0, 2, 1)) if turned else x for turned in (first, not second))
        yield from apply("MatMul", left[0], right[0], transpose_a=first, transpose_b=second)
        yield from apply("BatchMatMul BatchMatMulV2", left, right, adj_x=first, adj_y=second)
        yield from apply("BatchMatMulV3", left, right, Tout=tf.float32, adj_x=first, adj_y=second)
    yield from apply("Einsum", [x, x], equation="bik,bjk->bij")
    yield from apply("BiasAdd", x, x[0, 0])
    ((_, waves),) = apply("Complex", x, x * x - 1)
    yield from apply("Real Imag Conj Angle ComplexAbs FFT IFFT FFT2D IFFT2D", waves)
    for length in (4, 5, 8):
        yield f"rfft {length}", tf.signal.rfft(x, [length])
        yield f"irfft {length}", tf.signal.irfft(waves, [length])
        yield f"rfft2d {length}", tf.signal.rfft2d(x, [3, length])
        yield f"irfft2d {length}", tf.signal.irfft2d(tf.signal.rfft2d(x, [3, length]), [3, length])


def moving(x):
    keys = np.s_[:, ::-1], np.s_[..., -1], np.s_[:, None, 1:-1], np.s_[:, -100:100:2], np.s_[:, 2:0:-2], np.s_[:, 5:2]
    yield from ((f"index {key}", x[key]) for key in keys)
    yield from apply("Slice", x, [0, 1, 2], [-1, 2, -1])
    yield from apply("ReverseV2", x, [-1, 0])
    yield from apply("Roll", x, [-7, 1], [1, -1])
    for below, above in ((0, -1), (-1, 0), (1, 2)):
        yield from apply("MatrixBandPart", x, tf.constant(below, tf.int64), tf.constant(above, tf.int64))
    yield from apply("ConcatV2", [x, -x], -2)
    yield from apply("Concat", 2, [x, -x])
    for axis in (0, 2, -1):
        yield from apply("Pack", [x, -x], axis=axis)
    yield "Unpack", raw.Unpack(value=x, num=5, axis=-1)[3]
    yield "Split", raw.Split(axis=2, value=x, num_split=5)[1]
    yield "SplitV", raw.SplitV(value=x, size_splits=[1, -1, 0], axis=1, num_split=3)[1]
    pads = [[0, 0], [2, 1], [0, 3]]
    yield from apply("Pad", x, pads)
    yield from apply("PadV2", x, pads, -1.5)
    for mode in ("REFLECT", "SYMMETRIC"):
        yield from apply("MirrorPad", x, pads, mode=mode)
    yield from apply("Tile", x, [2, 1, 3])
    yield from apply("BroadcastTo", x[:, :1], tf.shape(x))
    yield from apply("Fill", tf.shape(x), 0.1)
    yield from apply("Range", tf.shape(x)[1], -2, -2)
    yield from apply("Shape Size", x)
    yield from apply("Reshape", x, [-1, 1, 5])
    yield from apply("Transpose", x, [2, 0, 1])
    yield from apply("ExpandDims", x, -2)
    yield from apply("Squeeze", x[:, :, :1], axis=[-1])


def looking_up(ids):
    table = tf.cast(tf.one_hot(ids, 5), tf.float32) + np.float32([0, 1, 2, 3, 4])
    for axis, batch_dims in ((2, 0), (-1, 1), (2, 2)):
        yield from apply("GatherV2", table, ids, axis, batch_dims=batch_dims)
    yield from apply("Gather", tf.transpose(table, (2, 0, 1)), ids)
    yield from apply("GatherNd", tf.transpose(table, (2, 0, 1)), ids[..., None])
    yield from apply("OneHot", ids - 1, 3, 2.0, -1.0)
    yield from apply("ReverseSequence", table, ids[:, 0], seq_dim=2, batch_dim=0)
    for binary_output in BOTH:
        yield from apply("DenseBincount", ids, tf.constant(4, tf.int64), tf.zeros(0), binary_output=binary_output)


def windows(x):
    kernel = tf.reshape(tf.reshape(tf.tile(x[0], (3, 3, 1)), [-1])[:96], (3, 2, 4, 4))
    volume, volume_kernel = tf.stack([x, -x], 1), kernel[None]
    for padding, stride in itertools.product(("SAME", "VALID"), (1, 2, 3)):
        options = {"strides": [1, stride, stride, 1], "padding": padding}
        yield from apply("MaxPool AvgPool", x, ksize=[1, 3, 2, 1], **options)
        yield from apply("Conv2D DepthwiseConv2dNative", x, kernel, **options)
        yield from apply("ExtractImagePatches", x, ksizes=[1, 3, 2, 1], rates=[1, 1, 1, 1], **options)
        fixed = tf.ensure_shape(x[:, :3, :3], (2, 3, 3, 4))
        small = raw.Conv2D(input=fixed, filter=kernel, **options)
        yield from apply("Conv2DBackpropInput", fixed.shape, kernel, small, **options)
        options["strides"] = [1, 1, stride, stride, 1]
        yield from apply("MaxPool3D AvgPool3D", volume, ksize=[1, 2, 3, 2, 1], **options)
        yield from apply("Conv3D", volume, volume_kernel, **options)
        yield from apply("Conv3DBackpropInputV2", [2, 1, 3, 3, 4], volume_kernel, small[:, None], **options)
    options = {"strides": [1] * 4, "padding": "EXPLICIT", "explicit_paddings": [0, 0, 2, 1, 0, 1, 0, 0]}
    yield from apply("Conv2D", x, kernel, dilations=[1, 2, 1, 1], **options)
    yield from apply("MaxPool", x, ksize=[1, 3, 2, 1], **options)
    yield from apply("LRN", x, depth_radius=1, bias=0.5, alpha=0.3, beta=0.75)
    yield from apply("DepthToSpace", x, block_size=2)
    yield from apply("SpaceToDepth", x[:, :2, :2], block_size=2)
    vector = x[0, 0, 0]
    for version, is_training in itertools.product(("", "V2", "V3"), BOTH):
        statistics = (tf.zeros(0),) * 2 if is_training else (vector, tf.abs(vector))
        ((name, results),) = apply(
            f"FusedBatchNorm{version}", x, vector, -vector, *statistics, 0.01, is_training=is_training
        )
        yield name, results[0]


def resizing(x):
    for size in ((1, 2), (7, 5), (10, 14), (15, 21)):
        for aligned, centred in ((False, False), (True, False), (False, True)):
            names = "ResizeBilinear ResizeNearestNeighbor ResizeBicubic"
            for name, resized in apply(names, x, size, align_corners=aligned, half_pixel_centers=centred):
                yield f"{name} {size}", resized
        for method in ("bilinear", "bicubic"):
            yield f"smoothed {method} {size}", tf.image.resize(x, size, method, antialias=True)


def audio(x):
    wave = tf.tile(x[0], (40, 1)) + np.linspace(0, 1, 5, dtype="f4")
    for size, squared in itertools.product((16, 25), BOTH):
        yield from apply("AudioSpectrogram", wave, window_size=size, stride=7, magnitude_squared=squared)
    power = tf.tile(x * x + 0.1, (1, 1, 13))
    yield from apply("Mfcc", power, 8000, filterbank_channel_count=8, dct_coefficient_count=5)


MATRIX, SEQUENCE, IMAGE = (2, None), (2, None, 5), (2, None, None, 4)
GROUPS = {
    unary: ("edges", MATRIX),
    binary: ("edges", MATRIX),
    integers: ("integers", MATRIX),
    timestamps: ("times", MATRIX),
    along_axes: ("ties", SEQUENCE),
    products: ("ties", SEQUENCE),
    moving: ("ties", SEQUENCE),
    looking_up: ("small", MATRIX),
    windows: ("ties", IMAGE),
    resizing: ("ties", IMAGE),
    audio: ("ties", SEQUENCE),
}


def graph_of(group):
    kind, shape = GROUPS[group]
    with tf.Graph().as_default() as graph:
        inputs = [
            tf.compat.v1.placeholder(ELEMENTS[kind][0], shape, name) for name in inspect.signature(group).parameters
        ]
        outputs = [tf.identity(tensor, f"result{number}").op.name for number, (_, tensor) in enumerate(group(*inputs))]
    return graph, outputs


@pytest.mark.parametrize("group", GROUPS, ids=lambda group: group.__name__)
def test_edge_values(group):
    graph, outputs = graph_of(group)
    Path("graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    porter.translate("graph.pb", "net.pt", end=outputs, keep_layout=True, verify=False)
    model, (kind, shape) = execute(Path("net_pt.py")).load(), GROUPS[group]

    @settings(max_examples=25)
    @given(st.data())
    def agrees(data):
        sizes = [size or data.draw(st.integers(3, 9) if len(shape) > 2 else st.just(16)) for size in shape]
        dtype, elements = ELEMENTS[kind]
        drawn = arrays(dtype, sizes, elements=elements, fill=st.nothing())
        inputs = [data.draw(drawn) for _ in inspect.signature(group).parameters]
        wrong = []
        results = model(*map(torch.tensor, inputs))
        for (name, expected), actual in zip(group(*map(tf.constant, inputs)), results, strict=True):
            expected, actual = expected.numpy(), actual.detach().resolve_conj().numpy()
            is_single = expected.dtype in (np.float32, np.complex64)
            limits = (
                {"rtol": 1e-4, "atol": 1e-4 if kind == "ties" else 1e-7} if is_single else {"rtol": 1e-14, "atol": 0}
            )
            if expected.shape != actual.shape or not np.isclose(actual, expected, equal_nan=True, **limits).all():
                wrong.append(name)
        assert not wrong

    agrees()


def test_every_operation_is_tried():
    tried = {f"tf.{operation.type}" for group in GROUPS for operation in graph_of(group)[0].get_operations()}
    translated = {f"tf.{kind}" for kind in READERS}
    # Two libraries do not draw the same numbers.
    random = {"tf.RandomUniform", "tf.RandomStandardNormal"}
    # These two are only read around a convolution, and TensorFlow itself folds a Rank.
    assert translated - tried == {*random, "tf.SpaceToBatchND", "tf.BatchToSpaceND", "tf.Rank"}
