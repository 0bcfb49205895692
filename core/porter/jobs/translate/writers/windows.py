"""Code for convolutions and pools."""

import math

from porter.jobs.translate.code import Code, Writers
from porter.jobs.translate.identifiers import Expression, call, literal, same_on_each_axis, unless
from porter.jobs.translate.values import Value
from porter.jobs.translate.writers.joining import padded
from porter.network.operators.layers import Convolution, Pool, TransposedConvolution, Window
from porter.network.steps import Untranslatable


def _even_pads(window: Window) -> list[int] | None:
    """Give the value for torch's `padding` argument, or None unless the padding is fixed and symmetric."""
    pads = window.pads
    return [before for before, _ in pads] if pads and all(before == after for before, after in pads) else None


def _padded(code: Code, window: Window, x: Value, value: float | None = None) -> str:
    if window.pads is None:
        filling = "" if value is None else f", {literal(value)}"
        return f"pad_same({x}, {literal(window.reach)}, {literal(window.stride)}{filling})"
    is_causal = not any(after for _, after in window.pads)
    code.comment("Only the start is padded." if is_causal else "The two ends are not padded alike.")
    return padded(x, window.pads, value)


def _convolved(code: Code, layer: Convolution | TransposedConvolution, x: object, **options: object) -> str:
    """A module states even its default options, so that equal blocks can make arguments of them."""
    window, is_transposed = layer.window, isinstance(layer, TransposedConvolution)
    rank, options = len(window.size), {"stride": same_on_each_axis(window.stride), **options}
    options |= {"dilation": same_on_each_axis(window.dilation), "groups": layer.groups}
    if not code.step.weights:
        operands = [Expression(code.arranged(code.extras[role])) for role in layer.roles if role in code.extras]
        options = {name: unless(value, int("padding" not in name)) for name, value in options.items()}
        return call(f"F.conv{'_transpose' * is_transposed}{rank}d", Expression(x), *operands, **options)
    weights = code.weights()
    widths = (weights["weight"].shape[1] * layer.groups, len(weights["weight"]))
    constructor = call(
        f"nn.Conv{'Transpose' * is_transposed}{rank}d",
        *(widths[::-1] if is_transposed else widths),
        same_on_each_axis(window.size),
        **options,
        bias=unless("bias" in weights, True),
    )
    return f"{code.module(constructor, weights)}({x})"


def _convolution(code: Code, layer: Convolution, x: Value) -> Value:
    x, pads = code.channels_first(x, layer.channels), _even_pads(layer.window)
    source = x if pads else _padded(code, layer.window, x)
    return code.like(x, _convolved(code, layer, source, padding=same_on_each_axis(pads or [0])), leads=True)


def _transposed(code: Code, layer: TransposedConvolution, x: Value) -> Value:
    x, window = code.channels_first(x, layer.channels), layer.window
    paddings, extensions, cuts = [], [], []
    for (before, after), stride, dilation in zip(window.pads or (), window.stride, window.dilation, strict=True):
        if before < 0 or before - after >= max(stride, dilation):
            raise Untranslatable("its output padding is as long as its stride")
        paddings.append(before)
        extensions.append(max(before - after, 0))
        cuts.append(f":{before - after}" if after > before else ":")
    options = {"padding": same_on_each_axis(paddings), "output_padding": same_on_each_axis(extensions)}
    text = _convolved(code, layer, x, **options)
    if set(cuts) != {":"}:
        code.comment("More is cut from the end than from the start.")
        text += f"[..., {', '.join(cuts)}]"
    return code.like(x, text, leads=True)


def _pool(code: Code, pool: Pool, x: Value) -> Value:
    x, window = code.channels_first(x, pool.channels), pool.window
    kind = f"nn.{'Max' if pool.is_max else 'Avg'}Pool{x.rank - 2}d"
    size, dilation = same_on_each_axis(window.size), unless(same_on_each_axis(window.dilation), 1)
    options = {"stride": unless(same_on_each_axis(window.stride), size), "dilation": dilation}
    options["ceil_mode"] = pool.rounds_up or None
    pads = _even_pads(window)
    if dilation and not pool.is_max:
        raise Untranslatable("torch has no dilated average")
    if pads and all(2 * pad <= width for pad, width in zip(pads, window.size, strict=True)):
        padding = unless(same_on_each_axis(pads), 0)
        counts_padding = False if padding and not (pool.is_max or pool.counts_padding) else None
        text = f"{code.module(call(kind, size, **options, padding=padding, count_include_pad=counts_padding))}({x})"
    elif window.pads is None and window.size == window.stride and max(window.size) <= 2 and not pool.counts_padding:
        text = f"{code.module(call(kind, size, ceil_mode=True))}({x})"
    elif pool.is_max or pool.counts_padding:
        filling = -math.inf if pool.is_max else None
        text = f"{code.module(call(kind, size, **options))}({_padded(code, window, x, filling)})"
    elif window.pads is None:
        text = f"average_same({code.module(call(kind, window.size, window.stride))}, {x})"
    else:
        sides = [side for pair in reversed(window.pads) for side in pair]
        text = call("average_within", Expression(code.module(call(kind, size, **options))), Expression(x), sides)
    return code.like(x, text, leads=True)


WRITERS: Writers = {Convolution: _convolution, TransposedConvolution: _transposed, Pool: _pool}
