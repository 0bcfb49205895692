"""Everything that a plugin needs from porter.

A plugin is a module named in the `porter` entry point group. It implements one or more of the hooks
in `Hooks`, each marked with `@hookimpl`.
"""

from collections.abc import Iterable
from pathlib import Path

import pluggy

from porter.errors import PorterError
from porter.formats.checkpoint import Checkpoint, Format, Tensor
from porter.mapping.architecture import (
    Architecture,
    Case,
    Flavour,
    Layer,
    Listing,
    Preprocess,
    Probe,
    Settings,
    Tap,
    Trait,
    Trim,
)
from porter.mapping.rules import Absent, Counter, Fixed, Fold, Ignore, Map, Rule

__all__ = [
    "Absent", "Architecture", "Case", "Checkpoint", "Counter", "Fixed", "Flavour", "Fold", "Format", "Hooks",
    "Ignore", "Layer", "Listing", "Map", "PorterError", "Preprocess", "Probe", "Rule", "Settings", "Tap", "Tensor",
    "Trait", "Trim", "hookimpl",
]  # fmt: skip

hookimpl = pluggy.HookimplMarker("porter")
_hookspec = pluggy.HookspecMarker("porter")


class Hooks:
    """Hooks only register objects."""

    @_hookspec
    def porter_architectures(self) -> Iterable[Architecture]:
        """The architectures that the plugin adds."""
        return ()

    @_hookspec
    def porter_formats(self) -> Iterable[Format]:
        """The file formats that the plugin adds."""
        return ()

    @_hookspec
    def porter_zoos(self) -> Iterable[Path]:
        """Folders of zoo entries that the plugin brings."""
        return ()
