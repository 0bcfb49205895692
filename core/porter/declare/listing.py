"""A checkpoint as a plugin sees it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from porter.support.arrays import Array


def _discard(_: str) -> None:
    """Ignore a note. This is the default when no report is being made."""


@dataclass(frozen=True)
class Listing:
    """What a plugin's hooks may know about a checkpoint."""

    #: The tensors' shapes, under the names that the model itself uses where the file records them.
    shapes: Mapping[str, tuple[int, ...]]
    config: Mapping[str, Any] = field(default_factory=dict)
    #: What the user or a port record has stated.
    given: Mapping[str, Any] = field(default_factory=dict)
    #: Reads a tensor, for the few that state a trait.
    read: Callable[[str], Array] | None = None
    #: Globs of what the user has named to leave behind.
    leave: tuple[str, ...] = ()
    #: Adds a remark to the verdict.
    note: Callable[[str], None] = field(default_factory=lambda: _discard, repr=False, compare=False)
    #: Where the checkpoint lies, for a library that keeps its config in a file of its own.
    folder: Path | None = None
    #: The plain values that the file itself holds, such as the keys of a GGUF file.
    metadata: Mapping[str, Any] = field(default_factory=dict)
    #: Whether two tensors are equal, bit for bit. It reads only as far as the first difference.
    _same: Callable[[str, str], bool] | None = field(default=None, repr=False, compare=False)

    def is_copy(self, ending: str, of: str) -> bool:
        """Check that the tensor ending in `ending` is absent, or equal bit for bit to the one ending in `of`."""
        copies, originals = ([name for name in self.shapes if name.endswith(end)] for end in (ending, of))
        return not copies or bool(originals and self._same and self._same(copies[0], originals[0]))

    def lone_dense(self, layer: str, stored: str = "") -> dict[str, str]:
        """Rename a dense layer to `layer` if it is the only one with weights in the Sequential `stored`.

        Use it in `Flavour.standardise` for heads such as `Sequential(Dropout(), Linear())`.
        """
        pattern = re.compile(rf"(.*[./])?{re.escape(stored or layer)}\.(.+)")
        scopes: dict[str, dict[str, str]] = {}
        for name in self.shapes:
            if found := pattern.fullmatch(name):
                scopes.setdefault(found[1] or "", {})[found[2]] = name
        renamed: dict[str, str] = {}
        for scope, inside in scopes.items():
            position = min(inside).partition(".")[0]
            weight, bias = f"{position}.weight", f"{position}.bias"
            if position.isdigit() and set(inside) == {weight, bias} and len(self.shapes[inside[weight]]) == 2:
                renamed |= {inside[weight]: f"{scope}{layer}.weight", inside[bias]: f"{scope}{layer}.bias"}
        return renamed

    def keras_layers(self, class_name: str = "") -> dict[str, Mapping[str, Any]]:
        """Return each Keras layer's config by name, including nested models' layers, optionally for one class only."""
        found: dict[str, Mapping[str, Any]] = {}
        pending = [self.config]
        while pending:
            layer = pending.pop()
            config = layer.get("config")
            # An old Sequential's config is the list of its layers.
            inner = config.get("layers") if isinstance(config, dict) else config
            if isinstance(inner, list):
                pending += reversed(inner)
            elif isinstance(config, dict) and "name" in config and class_name in ("", layer.get("class_name")):
                found[config["name"]] = config
        return found
