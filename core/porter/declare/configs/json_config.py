"""A JSON file of hyperparameters that a model's original code keeps beside the weights."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from porter.declare.configs.fields import Config, Fields
from porter.declare.layers import Settings
from porter.declare.listing import Listing
from porter.formats.hub_configs import read_json


@dataclass(frozen=True, kw_only=True)
class JsonConfig:
    """A config beside the weights, for reading and for writing."""

    name: str
    #: Its fields for a model. Those that `traits` does not read must agree with the tensors.
    arguments: Callable[[Settings], Config]
    #: (the config, the settings that the tensors gave) -> the traits that it states
    traits: Callable[[Fields, Settings], Settings]
    #: The fields that have no effect on inference.
    harmless: tuple[str, ...] = ()

    def stated(self, listing: Listing, settings: Settings) -> Settings | None:
        """Implement `Flavour.stated`: read the traits from the file, and check its other fields."""
        if listing.folder is None or not (listing.folder / self.name).is_file():
            listing.note(f"There is no {self.name} beside it.")
            return None
        config = Fields(read_json(listing.folder / self.name), self.name)
        traits = self.traits(config, settings)
        config.confirm(self.arguments({**settings, **traits}))
        config.account(listing, self.harmless, strict=True)
        return traits

    def folder(self, settings: Settings) -> dict[str, str]:
        """Implement `Flavour.folder`: return the file's name and text."""
        return {self.name: json.dumps(self.arguments(settings), indent=2) + "\n"}
