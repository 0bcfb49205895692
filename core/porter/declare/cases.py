"""The inputs on which a port is proven."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from porter.declare.layers import Settings
from porter.declare.rules import Declared


@dataclass(frozen=True)
class Case(Declared):
    """An input on which ports are proven: images or tokens of a size, or whatever `make(random)` returns."""

    name: str
    size: tuple[int, int] | Callable[[Settings], tuple[int, int]] | None = None
    make: Callable[[Any], Any] | None = None

    def size_for(self, settings: Settings) -> tuple[int, int] | None:
        return self.size(settings) if callable(self.size) else self.size
