"""See each call of a module and each operation of one run. MLX has no hooks, so its functions are wrapped meanwhile."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import mlx.core as mx

from porter.plugin import leaves

#: They read no values, or only arrange how others are computed.
_NO_OPERATIONS = ("eval", "async_eval", "compile", "zeros_like", "ones_like", "item", "tolist")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
_OPERATORS = (
    *(f"{form}{name}" for name in _ARITHMETIC for form in ("", "r", "i")),
    "neg", "abs", "invert", "eq", "ne", "lt", "le", "gt", "ge", "getitem", "setitem",
)  # fmt: skip

# It is not wrapped, and so can be used while a run is watched.
_ASTYPE = mx.array.astype


def unchanging(tensor: Any) -> Any:
    """Another array of the same memory, which stays as it is if this one is updated in place."""
    return _ASTYPE(tensor, tensor.dtype)


class Step(NamedTuple):
    """One operation that has run."""

    label: str
    function: Callable[..., Any]
    positional: Sequence[Any]
    named: Mapping[str, Any]
    result: Any


def _functions() -> Iterator[tuple[Any, str]]:
    for home in (mx, mx.fast, mx.linalg, mx.fft, mx.array):
        for name, value in vars(home).items():
            is_public = not name.startswith("_") or name.strip("_") in _OPERATORS
            if is_public and type(value).__name__ in ("nb_func", "nb_method") and name not in _NO_OPERATIONS:
                yield home, name


def _label(name: str) -> str:
    plain = name.strip("_")
    plain = plain[1:] if plain[1:] in _ARITHMETIC and name.startswith("__") and plain != "xor" else plain
    return {"astype": "cast", "truediv": "div", "getitem": "index", "T": "transpose"}.get(plain, plain)


def _reporting(label: str, function: Callable[..., Any], report: Callable[[Step], None]) -> Callable[..., Any]:
    def run(*positional: Any, **named: Any) -> Any:
        # An operator such as `+=` gives its first operand other values.
        before = [unchanging(value) if isinstance(value, mx.array) else value for value in positional]
        result = function(*positional, **named)
        written = positional[0] if label == "setitem" else result
        if any(leaves(written)):
            report(Step(label, function, before, named, written))
        return result

    return run


def _spelled_attention(
    q: Any, k: Any, v: Any, *, scale: float, mask: Any = None, sinks: Any = None, stream: Any = None
) -> Any:
    """What `mx.fast.scaled_dot_product_attention` computes, in steps that show the scores and the mask."""
    if (repeats := q.shape[1] // k.shape[1]) > 1:
        k, v = mx.repeat(k, repeats, 1), mx.repeat(v, repeats, 1)
    scores = (q * scale) @ k.swapaxes(-1, -2)
    if isinstance(mask, str):
        queries, keys = scores.shape[-2:]
        mask = mx.arange(keys - queries, keys)[:, None] >= mx.arange(keys) if mask else None
    if mask is not None:
        scores = mx.where(mask, scores, mx.finfo(scores.dtype).min) if mask.dtype == mx.bool_ else scores + mask
    if sinks is None:
        return mx.softmax(scores, -1, precise=True) @ v
    sinks = mx.broadcast_to(sinks[:, None, None], (*scores.shape[:-1], 1))
    return mx.softmax(mx.concatenate([scores, sinks], -1), -1, precise=True)[..., :-1] @ v


def _replace(stack: ExitStack, home: Any, name: str, new: object) -> None:
    stack.callback(setattr, home, name, vars(home)[name])
    setattr(home, name, new)


@contextmanager
def watching(
    model: Any,
    around: Callable[[Any, str, Callable[..., Any], Any, Any], Any],
    report: Callable[[Step], None],
    *,
    fused: bool = True,
) -> Iterator[None]:
    """`around` is given a module, its path, its method and its arguments, and calls the method."""
    paths = {id(module): path for path, module in model.named_modules()}
    running: list[object] = [None]

    def watched(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(module: Any, *positional: Any, **named: Any) -> Any:
            # A subclass may call its base.
            if id(module) not in paths or running[-1] is module:
                return method(module, *positional, **named)
            running.append(module)
            try:
                return around(module, paths[id(module)], functools.partial(method, module), positional, named)
            finally:
                running.pop()

        return call

    with ExitStack() as stack:
        # A compiled function would run its code only once.
        if not os.environ.get("MLX_DISABLE_COMPILE"):
            mx.disable_compile()
            stack.callback(mx.enable_compile)
        for kind in {kind for module in model.modules() for kind in type(module).__mro__ if "__call__" in vars(kind)}:
            _replace(stack, kind, "__call__", watched(vars(kind)["__call__"]))
        for home, name in list(_functions()):
            _replace(stack, home, name, _reporting(_label(name), vars(home)[name], report))
        _replace(stack, mx.array, "T", property(_reporting("transpose", vars(mx.array)["T"].fget, report)))
        if not fused:
            _replace(stack, mx.fast, "scaled_dot_product_attention", _spelled_attention)
        yield
