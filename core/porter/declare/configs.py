"""The config.json of timm and of transformers. All that porter reads from either is read here."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from porter.declare.layers import Settings
from porter.declare.listing import Listing
from porter.declare.preprocess import Preprocess
from porter.support.errors import PorterError

Config = Mapping[str, Any]


def _departures(config: Config, fixed: Config) -> dict[str, Any]:
    """A field that is left out has its default, which is the fixed value."""
    return {key: config[key] for key, value in fixed.items() if config.get(key, value) != value}


@dataclass(frozen=True, kw_only=True)
class TimmConfig:
    """What the config beside a timm checkpoint says about one architecture."""

    #: A regular expression for timm's names of the models that the plugin ports.
    models: str = ".*"
    #: The traits that all of those have.
    traits: Settings = field(default_factory=dict)
    #: The fields of which the plugin ports only the default value.
    fixed: Config = field(default_factory=dict)

    def stated(self, listing: Listing, settings: Settings) -> Settings | None:
        """For `Flavour.stated`."""
        if "architecture" not in listing.config:
            return None
        # Older configs have these fields at the top.
        pretrained = listing.config.get("pretrained_cfg") or listing.config
        return {**self.traits, **Preprocess.stated(pretrained.get("mean"), pretrained.get("std"))}

    def relative(self, listing: Listing) -> str | None:
        """For `Architecture.lookalike`: timm has models with the same tensors, which only the config tells apart."""
        name = listing.config.get("architecture")
        if not name:
            return None
        if changes := listing.config.get("model_args") or _departures(listing.config, self.fixed):
            return f"timm's {name} with {changes}"
        return None if re.fullmatch(self.models, str(name)) else f"timm's {name}"


@dataclass(frozen=True, kw_only=True)
class TransformersConfig:
    """How transformers describes one architecture in a folder, for reading and for writing."""

    model_type: str
    #: The class that loads the folder.
    model_class: str
    #: The config's fields for a model: the arguments of its config class.
    arguments: Callable[[Settings], Config]
    #: (the config, the settings that the tensors gave) -> the traits that it states
    traits: Callable[[Config, Settings], Settings] | None = None
    #: The fields of which the plugin ports only the default value.
    fixed: Config = field(default_factory=dict)
    #: The name under which `model_class` keeps the base model, which is also saved by itself.
    base_prefix: str = ""
    #: How the base model's names begin. The first must be in every file, and marks where the model lies.
    base_names: tuple[str, ...] = ()
    #: The fields of preprocessor_config.json besides the mean and std, if the model takes images.
    processor: Callable[[Settings], Config] | None = None

    def stated(self, listing: Listing, settings: Settings) -> Settings | None:
        """For `Flavour.stated`."""
        config = listing.config
        if config.get("model_type") != self.model_type:
            return None
        if departures := _departures(config, self.fixed):
            fields = ", ".join(f"{key}={value}" for key, value in departures.items())
            raise PorterError(f"has {fields} in its config, which the {self.model_type} plugin does not port.")
        traits = self.traits(config, settings) if self.traits else {}
        return {**traits, **Preprocess.of_processor(config.get("preprocessor"))}

    def standardise(self, listing: Listing) -> dict[str, str]:
        """For `Flavour.standardise`: a base model's names, as `model_class` has them."""
        if not self.base_prefix or not self.base_names:
            return {}
        marker = re.compile(rf"(.*[./])?{re.escape(self.base_names[0])}")
        scopes = {found[1] or "" for name in listing.shapes if (found := marker.match(name))}
        renamed = {}
        # A reference's keys may lack the marker, and have no scope.
        for scope in sorted(scopes) or [""]:
            if re.search(rf"(^|[./]){re.escape(self.base_prefix)}\.$", scope):
                continue
            starts = tuple(scope + start for start in self.base_names)
            for name in listing.shapes:
                if name.startswith(starts):
                    renamed[name] = f"{scope}{self.base_prefix}.{name.removeprefix(scope)}"
        return renamed

    def folder(self, settings: Settings) -> dict[str, str]:
        """For `Flavour.folder`."""
        config = {"model_type": self.model_type, "architectures": [self.model_class], **self.arguments(settings)}
        files = {"config.json": config}
        if self.processor and (normalisation := Preprocess.to_processor(settings["preprocess"])):
            files["preprocessor_config.json"] = {**self.processor(settings), **normalisation}
        return {name: json.dumps(content, indent=2) + "\n" for name, content in files.items()}
