"""A checkpoint as a plugin sees it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from porter.support.arrays import Array


@dataclass(frozen=True)
class Listing:
    """What a plugin's hooks may know about a checkpoint."""

    #: By the names that the model itself uses, where the file has them.
    shapes: Mapping[str, tuple[int, ...]]
    config: Mapping[str, Any] = field(default_factory=dict)
    #: What the user or a port record has stated.
    given: Mapping[str, Any] = field(default_factory=dict)
    #: Reads a tensor, for the few that state a trait.
    read: Callable[[str], Array] | None = None

    def keras_layers(self, class_name: str = "") -> dict[str, Mapping[str, Any]]:
        """Each layer's config by name, nested models' too, or those of one class. Empty without a Keras config."""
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
