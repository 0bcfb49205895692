"""An architecture's canonical tensors, and the settings that decide them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from porter.declare.rules import Declared

#: One model, in JSON values: its size, its optional parts, its dimensions, its traits and `preprocess`.
Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Layer(Declared):
    name: str
    kind: str
    #: The canonical shape of each role. A string is a dimension that is read from the checkpoint.
    tensors: Mapping[str, tuple[int | str, ...]]
    #: The optional part that the layer belongs to. The setting of that name says whether it is present.
    part: str | None = None
    #: The roles that are tables, of which an input reaches only some rows.
    looked_up: tuple[str, ...] = ()
