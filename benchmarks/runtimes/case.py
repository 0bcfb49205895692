"""This module says what a case is, and how far apart two arrays are."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

# A right port may differ from its source by this much, relative to the size of the result.
RIGHT_PORT_ERROR = {None: 1e-5, "float16": 0.01, "bfloat16": 0.08, "quantized": 0.35}


@dataclass
class Case:
    """A case is one comparison together with its true answer.

    A report names an acceptable place when its first divergence contains one of `places`. The function `check` proves
    without porter that the fixture is what it claims to be, and returns its measurements as text.
    """

    source: Any
    target: Any
    inputs: Any
    precision: str | None
    is_right: bool
    places: tuple[str, ...]
    kinds: tuple[str, ...]
    check: Callable[[], str]

    def accepts_place(self, place):
        return place is not None and any(part in str(place) for part in self.places)


def relative_error(actual, expected):
    """Return the norm of the difference over the norm of `expected`, or infinity if `actual` is not finite."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape, f"The shapes {actual.shape} and {expected.shape} differ."
    if np.array_equal(actual, expected):
        return 0.0
    if not np.isfinite(actual).all():
        return float("inf")
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def check_right_port(actual, expected, precision):
    """Assert that a result is within rounding of the source's result, and return its error."""
    error = relative_error(actual, expected)
    assert error <= RIGHT_PORT_ERROR[precision], f"The right port is off by {error:.1e}."
    return error


def cases_in(namespace):
    """Return the functions of a module whose names begin with `right_` or `wrong_`."""
    return {name: value for name, value in namespace.items() if name.startswith(("right_", "wrong_"))}
