"""What frameworks share when they open a saved model."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from porter.frameworks.framework import Opening
from porter.support.errors import PorterError

OWN_FACTORY = "If you trust it, load it in a function of your own, and name that as MODULE:FACTORY."
_LONGEST_REASON = 240
#: A library may make each weight several times while it loads, and have some that are not stored.
_BUILDS, _SPARE_VALUES = 8, 1 << 24


class NeedsLayers(PorterError):
    """A saved model has parts that only the user can give, or that cannot be translated."""

    def __init__(self, message: str, names: Mapping[str, str]) -> None:
        super().__init__(message)
        #: Those to give with --layer, each with the likely name of its original in the user's code.
        self.names = names


class Misfit(PorterError):
    """A config does not describe the weights beside it, so the two together are no model."""


def refuse_cuts(path: Path, opening: Opening) -> None:
    if opening.start or opening.end:
        raise PorterError(f"--start and --end cut a TensorFlow graph, which {path} is not. Leave them out.")


def refuse_weights(path: Path, opening: Opening) -> None:
    if opening.weights:
        raise PorterError(f"{path} has weights of its own. --weights is for a Keras architecture in JSON.")


@contextmanager
def loading(path: Path, library: str, advice: str = OWN_FACTORY) -> Iterator[None]:
    """A library may raise anything about a file that it cannot load."""
    try:
        yield
    except (PorterError, MemoryError):
        raise
    except Exception as error:
        # Keras wraps the reason in the config of each object around it.
        innermost = re.sub(r"\x1b\[\d*m", "", str(error)).rpartition("Exception encountered:")[2]
        reason = " ".join(innermost.split())[:_LONGEST_REASON]
        raise PorterError(f"{library} cannot load {path} ({type(error).__name__}: {reason}).\n{advice}") from None


@contextmanager
def within_size(stored: int, config: Path) -> Iterator[Callable[[str, Sequence[int]], None]]:
    """Give a function to call with each weight's name and shape. It refuses far more values than are `stored`."""
    claimed = 0
    refusals: list[PorterError] = []

    def claim(name: str, shape: Sequence[int]) -> None:
        nonlocal claimed
        claimed += math.prod(shape)
        if claimed > _BUILDS * stored + _SPARE_VALUES:
            wanted = f"the config of {config} gives {name} a weight of shape {tuple(shape)}"
            refusals.append(Misfit(f"{wanted}, but only {stored:,} values are stored. Correct its config."))
            raise refusals[0]

    try:
        yield claim
    finally:
        if refusals:  # a library may wrap it in errors of its own
            raise refusals[0] from None
