"""Call a model with several inputs."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple


class _Arguments(NamedTuple):
    positional: Sequence[object]
    named: Mapping[str, object]


def call_with(
    function: Callable[..., object], like: Callable[..., object], inputs: Mapping[str, object] | Sequence[object]
) -> object:
    """Pass several inputs as `like` takes them: by name, one by one, or all in one argument."""
    if isinstance(inputs, Mapping):
        ways = [_Arguments((), inputs), _Arguments((inputs,), {}), _Arguments(tuple(inputs.values()), {})]
    else:
        ways = [_Arguments(inputs, {}), _Arguments((list(inputs),), {})]
    way = next((way for way in ways if _accepts(like, way)), ways[0])
    return function(*way.positional, **way.named)


def _accepts(function: Callable[..., object], arguments: _Arguments) -> bool:
    try:
        inspect.signature(function).bind(*arguments.positional, **arguments.named)
    except (TypeError, ValueError):
        return False
    return True
