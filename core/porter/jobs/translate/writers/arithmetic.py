"""Code for operators that compute new values."""

from dataclasses import replace

from porter.jobs.translate.code import Code, Writers, wide_dtype
from porter.jobs.translate.identifiers import Expression, call, same_on_each_axis, unless
from porter.jobs.translate.values import Value, completed, without
from porter.network.operators.arithmetic import (
    Bucketize,
    Cast,
    Cumulative,
    Determinant,
    Einsum,
    Fourier,
    MatMul,
    NonZero,
    Pointwise,
    Random,
    Reduce,
    Softmax,
    Suppression,
    TopK,
)
from porter.network.steps import Untranslatable

_IN_TORCH = (
    "angle", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "ceil", "complex", "conj", "cos",
    "cosh", "digamma", "erf", "erfc", "erfinv", "exp", "expm1", "floor", "fmod", "imag", "isfinite", "isinf", "isnan",
    "lgamma", "log", "log1p", "maximum", "minimum", "real", "reciprocal", "round", "rsqrt", "sigmoid", "sign", "sin",
    "sinh", "sqrt", "square", "tan", "tanh", "xlogy",
)  # fmt: skip
#: The functions that take only tensors.
FUNCTIONS = {
    **{name: f"torch.{name}" for name in _IN_TORCH},
    **{name: f"F.{name}" for name in ("elu", "gelu", "mish", "relu", "relu6", "selu", "silu", "softplus", "softsign")},
    "absolute": "torch.abs", "hard_sigmoid": "F.hardsigmoid", "hard_swish": "F.hardswish", "hard_tanh": "F.hardtanh",
    "log_sigmoid": "F.logsigmoid", "steep_hard_sigmoid": "hard_sigmoid", "identity": "nn.Identity()",
}  # fmt: skip
#: These take a Python number in any place, as long as one operand is a tensor.
_TEMPLATES = {
    "add": "{} + {}", "subtract": "{} - {}", "multiply": "{} * {}", "divide": "{} / {}", "floor_divide": "{} // {}",
    "remainder": "{} % {}", "power": "{} ** {}", "squared_difference": "({} - {}) ** 2", "equal": "{} == {}",
    "not_equal": "{} != {}", "less": "{} < {}", "less_equal": "{} <= {}", "greater": "{} > {}",
    "greater_equal": "{} >= {}", "bitwise_and": "{} & {}", "bitwise_or": "{} | {}", "bitwise_xor": "{} ^ {}",
    "left_shift": "{} << {}", "right_shift": "{} >> {}", "negative": "-{}", "invert": "~{}", "detach": "{}.detach()",
    "truncated_divide": "torch.div({}, {}, rounding_mode='trunc')", "gelu_tanh": "F.gelu({}, approximate='tanh')",
    "leaky_relu": "F.leaky_relu({}, {})", "where": "torch.where({}, {}, {})", "clip": "{}.clamp({}, {})",
    "divide_or_zero": "torch.where({1} == 0, 0, {0} / torch.where({1} == 0, 1, {1}))",
    "multiply_or_zero": "torch.where({1} == 0, 0, {0} * {1})",
}  # fmt: skip
_FIRST_IS_TENSOR = ("floor_divide", "truncated_divide", "where", "clip", "left_shift", "right_shift")
_CASTS = {
    "float32": "float", "float64": "double", "float16": "half", "bfloat16": "bfloat16", "bool": "bool",
    "uint8": "byte", "int8": "char", "int16": "short", "complex64": "cfloat", "complex128": "cdouble",
    **dict.fromkeys(("int32", "int64", "uint16", "uint32", "uint64"), "long"),
}  # fmt: skip


def _pointwise(code: Code, operator: Pointwise, *inputs: Value) -> Value:
    name = operator.function
    operands, layout = code.broadcast(inputs)
    first, last = operands[0], operands[-1]
    if name in ("maximum", "minimum") and first.is_number != last.is_number:
        number, tensor = (first, last) if first.is_number else (last, first)
        return code.like(layout, f"{tensor}.clamp({'min' if name == 'maximum' else 'max'}={number})")
    if name == "elu" and len(operands) > 1:
        return code.like(layout, f"F.elu({first}, {last})")
    needs_tensors = (name == "where" and wide_dtype(last.dtype)) or (
        name == "clip" and last.is_number != operands[1].is_number
    )
    if name in FUNCTIONS or needs_tensors or name.endswith("or_zero"):
        operands = list(map(code.tensor, operands))
    elif name in _FIRST_IS_TENSOR or all(operand.is_number for operand in operands):
        operands[0] = code.tensor(first)
    if name == "floor_divide" and first.is_float:
        # torch's // uses the exact remainder, so 0.5 // 0.1 is 4. The sources round the quotient first, and give 5.
        return code.like(layout, "torch.floor({} / {})".format(*operands))
    if name in FUNCTIONS:
        return code.like(layout, call(FUNCTIONS[name], *map(Expression, operands)))
    return code.like(layout, _TEMPLATES[name].format(*operands))


def _cast(code: Code, cast: Cast, x: Value) -> Value:
    if cast.dtype not in _CASTS:
        raise Untranslatable(f"torch does not compute in {cast.dtype}")
    if _CASTS.get(x.dtype) == _CASTS[cast.dtype] and not x.is_constant:
        return replace(x, dtype=cast.dtype)
    return code.like(x, f"{code.tensor(x)}.{_CASTS[cast.dtype]}()")


def _bucketize(code: Code, _: Bucketize, x: Value, boundaries: Value) -> Value:
    return code.like(x, f"torch.bucketize({code.tensor(x)}.contiguous(), {code.arranged(boundaries)}, right=True)")


def _random(code: Code, random: Random) -> str:
    function = "torch.randn" if random.is_normal else "torch.rand"
    return call(function, code.sizes(random.axes), dtype=wide_dtype(random.dtype), device=code.device)


def _reduce(code: Code, reduce: Reduce, x: Value) -> Value:
    x, method = code.whole(x), {"max": "amax", "min": "amin"}.get(reduce.function, reduce.function)
    dims = sorted(map(x.dim, reduce.axes))
    text = f"{x}.long()" if method.startswith("arg") and x.dtype == "bool" else str(x)
    is_whole_mean = method == "mean" and "int" in x.dtype
    text += ".double()" if is_whole_mean else ""
    # prod takes one axis at a time.
    for group in [[dim] for dim in reversed(dims)] if method == "prod" else [dims]:
        text = call(
            f"{text}.{method}",
            *[2] * (method == "norm"),
            dim=group[0] if len(group) == 1 else group,
            keepdim=reduce.keeps or None,
        )
    text += ".long()" if is_whole_mean else ""
    if reduce.keeps:
        return code.like(x, text)
    channels = without((x.channels,), set(reduce.axes)) if x.channels is not None else ()
    return replace(code.result(text, without(x.order, set(reduce.axes))), channels=channels[0] if channels else None)


def _softmax(code: Code, softmax: Softmax, x: Value) -> Value:
    x = code.arranged(x, completed(x.order, {softmax.axis}))
    function, dim = "F.log_softmax" if softmax.is_log else "F.softmax", x.dim(softmax.axis)
    return code.like(x, f"{function}({x}, dim={-1 if dim == len(x.order) - 1 else dim})")


def _cumulative(code: Code, running: Cumulative, x: Value) -> Value:
    x = code.whole(x)
    dim = x.dim(running.axis)
    turn = f".flip({dim})" if running.is_reversed else ""
    text = f"{x}{turn}"
    if running.is_exclusive:
        first = f"torch.{'zeros' if running.function == 'sum' else 'ones'}_like({x}.narrow({dim}, 0, 1))"
        text = f"torch.cat([{first}, {text}.narrow({dim}, 0, {x}.shape[{dim}] - 1)], dim={dim})"
    return code.like(x, f"{text}.cum{running.function}({dim}){turn}")


def _top_k(code: Code, top: TopK, x: Value) -> list[str]:
    """Use a stable sort instead of topk, which does not keep equal values in their order."""
    x = code.arranged(x)
    is_last = top.axis == x.rank - 1
    ordered = call(
        "torch.sort", Expression(x), dim=None if is_last else top.axis, descending=top.is_largest, stable=True
    )
    before = "..., " if is_last else ":, " * top.axis
    return [f"{result}[{before}:{code.size(top.count)}]" for result in code.unpack("{}, {}", ordered)]


def _product(code: Code, _: MatMul, left: Value, right: Value) -> Value:
    result = code.result(f"{code.arranged(left)} @ {code.arranged(right)}")
    # A product of two batches of matrices is no image, so its axes stay where they are.
    return replace(result, channels=1) if right.rank > 3 else result


def _einsum(code: Code, einsum: Einsum, *operands: Value) -> Value:
    result = code.result(call("torch.einsum", einsum.equation, *(Expression(code.arranged(x)) for x in operands)))
    return replace(result, channels=1) if all(operand.rank > 3 for operand in operands) else result


def _fourier(code: Code, fourier: Fourier, x: Value) -> str:
    x, lengths = code.arranged(x), code.sizes(fourier.lengths)
    if len(lengths) == 2:
        return call(f"torch.fft.{fourier.function}2", Expression(x), s=lengths)
    default = None if fourier.function == "irfft" else x.length(-1)
    return call(f"torch.fft.{fourier.function}", Expression(x), n=unless(same_on_each_axis(lengths), default))


def _suppression(code: Code, _: Suppression, boxes: Value, scores: Value, *limits: Value) -> str:
    numbers = (x if x.is_number else code.arranged(x) for x in limits)
    return call("suppress_overlaps", *map(Expression, (code.arranged(boxes), code.arranged(scores), *numbers)))


WRITERS: Writers = {
    Pointwise: _pointwise,
    Cast: _cast,
    Bucketize: _bucketize,
    Random: _random,
    Reduce: _reduce,
    Softmax: _softmax,
    Cumulative: _cumulative,
    TopK: _top_k,
    MatMul: _product,
    Einsum: _einsum,
    Fourier: _fourier,
    Suppression: _suppression,
    Determinant: lambda code, _, x: f"torch.linalg.det({code.arranged(x)})",
    NonZero: lambda code, _, x: f"{code.arranged(x)}.nonzero()",
}
