"""Call a model with several inputs."""

import inspect
from typing import Any


def call_with(function: Any, signature_of: Any, inputs: Any) -> Any:
    """Pass several inputs as the function takes them: by name, one by one, or all in one argument."""
    try:
        signature = inspect.signature(signature_of)
    except (TypeError, ValueError):
        return function(**inputs) if isinstance(inputs, dict) else function(*inputs)
    ways = (
        [((), inputs), ((inputs,), {}), (tuple(inputs.values()), {})]
        if isinstance(inputs, dict)
        else [(inputs, {}), ((list(inputs),), {})]
    )
    for args, kwargs in ways:
        try:
            signature.bind(*args, **kwargs)
        except TypeError:
            continue
        return function(*args, **kwargs)
    return function(*ways[0][0], **ways[0][1])
