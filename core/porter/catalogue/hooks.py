"""The hooks through which a plugin registers what it declares."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import pluggy

from porter.declare.architecture import Architecture
from porter.formats.checkpoint import Format
from porter.frameworks.framework import Framework

if TYPE_CHECKING:
    from porter.network.translator import Translator

hookimpl = pluggy.HookimplMarker("porter")
_hookspec = pluggy.HookspecMarker("porter")


class Hooks:
    """The hooks that a plugin may implement. Each only returns objects to register."""

    @_hookspec
    def porter_architectures(self) -> Iterable[Architecture]:
        """The architectures that the plugin adds."""
        return ()

    @_hookspec
    def porter_formats(self) -> Iterable[Format]:
        """The file formats that the plugin adds."""
        return ()

    @_hookspec
    def porter_frameworks(self) -> Iterable[Framework]:
        """The frameworks that the plugin adds."""
        return ()

    @_hookspec
    def porter_layers(self) -> Iterable["Translator"]:
        """Translators for `porter translate`. They are asked before porter's own."""
        return ()

    @_hookspec
    def porter_zoos(self) -> Iterable[Path]:
        """Folders of zoo entries that the plugin brings."""
        return ()
