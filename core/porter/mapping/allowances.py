"""Where a file may differ from a model and still load, as the model's own library would have it."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from porter.support.arrays import Array


class Alias(NamedTuple):
    """Another name under which a file may hold one of the model's tensors."""

    own: str
    other: str
    #: What is spelled in two ways, for the report.
    what: str


class Ignored(NamedTuple):
    """Tensors that the part of the model at `scope` has no use for. The pattern is searched in the rest of a name."""

    scope: str
    pattern: re.Pattern[str]
    what: str


@dataclass(frozen=True)
class Allowances:
    """All in the model's own names."""

    aliases: Sequence[Alias] = ()
    #: Tensors that the model makes itself and does not save, each with a way to get its values, if it has any.
    computed: Mapping[str, Callable[[], Array | None]] = field(default_factory=dict)
    ignored: Sequence[Ignored] = ()
    #: Tensors whose axes of size one carry meaning, so that they are never reshaped.
    rigid: Collection[str] = ()
    #: The paths of the layers that the library named by counting.
    numbered: Collection[str] = ()
