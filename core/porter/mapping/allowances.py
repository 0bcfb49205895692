"""The differences between a file and a model that the model's own library tolerates when it loads weights."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from porter.support.arrays import Array


class Alias(NamedTuple):
    """Another name under which a file may hold one of the model's tensors."""

    own: str
    other: str
    #: What has the two names, in words for the report.
    what: str


class Ignored(NamedTuple):
    """Tensors under `scope` that the model does not need. `pattern` is searched for in the name after the scope."""

    scope: str
    pattern: re.Pattern[str]
    what: str


@dataclass(frozen=True)
class Allowances:
    """The tolerated differences for one model, in that model's tensor names."""

    aliases: Sequence[Alias] = ()
    #: Tensors that the model makes itself and does not save, each with a way to get its values, if it has any.
    computed: Mapping[str, Callable[[], Array | None]] = field(default_factory=dict)
    ignored: Sequence[Ignored] = ()
    #: Tensors whose axes of size one carry meaning, so that they are never reshaped.
    rigid: Collection[str] = ()
    #: The paths of the layers that the library named automatically, such as `dense_2`.
    numbered: Collection[str] = ()
