"""Models return a tensor, a tuple, a dict or an object that is both."""

from collections.abc import Mapping
from typing import Any


def pick(outputs: Any, key: int | str) -> Any:
    """One output by position or key, or None if the model gave no such output."""
    if isinstance(outputs, Mapping):
        if isinstance(key, str):
            return outputs.get(key)
        outputs = list(outputs.values())
    listed = outputs if isinstance(outputs, list | tuple) else [outputs]
    return listed[key] if isinstance(key, int) and key < len(listed) else None
