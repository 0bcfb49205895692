"""A checkpoint as a plugin sees it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Listing:
    """What a plugin's hooks may know about a checkpoint."""

    #: By the names that the model itself uses, where the file has them.
    shapes: Mapping[str, tuple[int, ...]]
    config: Mapping[str, Any] = field(default_factory=dict)
    #: What the user or a port record has stated.
    given: Mapping[str, Any] = field(default_factory=dict)
    #: Reads a tensor, for the few that state a trait.
    read: Callable[[str], Any] | None = None

    def keras_layers(self) -> dict[str, Mapping[str, Any]]:
        """Each layer's config by name, nested models' too. Empty unless the file stores a Keras config."""
        found, pending = dict[str, Mapping[str, Any]](), [self.config]
        while pending:
            config = pending.pop().get("config")
            inner = config.get("layers") if isinstance(config, dict) else config
            if isinstance(inner, list):
                pending += reversed(inner)
            elif isinstance(config, dict) and "name" in config:
                found[config["name"]] = config
        return found
