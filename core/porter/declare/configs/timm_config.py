"""timm's config.json."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from porter.declare.configs import general, processors
from porter.declare.configs.fields import Config, Fields, departures
from porter.declare.layers import Settings
from porter.declare.listing import Listing
from porter.declare.preprocess import Preprocess

_PLUGIN = "the plugin"
#: The arguments of any model that the tensors tell, or that only training uses.
_HARMLESS_ARGUMENTS = ("num_classes", "in_chans", "drop_rate", "drop_path_rate", "drop_block_rate")
_LABELS = ("num_classes", "labels", "label_names", "label_descriptions")
#: These include the fields that transformers' TimmWrapper saves.
_HARMLESS = (*_LABELS, "num_features", "architectures", "preprocessor", *general.HARMLESS)
_FIXED = {"do_pooling": True, **general.FIXED}
_PROVENANCE = (
    "architecture", "tag", "url", "file", "hf_hub_id", "hf_hub_filename", "source", "custom_load", "license",
    "description", "origin_url", "paper_name", "paper_ids", "notes",
)  # fmt: skip
#: These are hints for adapting the weights, and other input sizes to try.
_ADVICE = ("first_conv", "classifier", "fixed_input_size", "min_input_size", "pool_size", "test_*")
#: `processors.py` carries these.
_RESIZING = ("input_size", "interpolation", "crop_pct", "crop_mode")


@dataclass(frozen=True, kw_only=True)
class TimmConfig:
    """What the config beside a timm checkpoint says about one architecture."""

    #: A regular expression for timm's names of the models that the plugin ports.
    models: str = ".*"
    #: The traits that all of those have.
    traits: Settings = field(default_factory=dict)
    #: The fields and `model_args` of which the plugin ports only the default value.
    fixed: Config = field(default_factory=dict)
    #: The `model_args` that have no effect on inference. With None, a field that nothing reads gets only a note.
    harmless: tuple[str, ...] | None = None
    #: The `model_args` that follow from the tensors. A config that has other values is refused.
    arguments: Callable[[Settings], Config] | None = None
    #: (the model's name, its `model_args`, the settings that the tensors gave) -> the traits that those state
    read: Callable[[str, Config, Settings], Settings] | None = None

    def stated(self, listing: Listing, settings: Settings) -> Settings | None:
        """Implement `Flavour.stated`: read the traits and preprocessing, and check the config's other fields."""
        if "architecture" not in listing.config:
            return None
        strict = self.harmless is not None
        config = Fields(listing.config, "config")
        name = _without_tag(config.get("architecture"))
        # Older configs have these fields at the top.
        pretrained = Fields(config["pretrained_cfg"], "config") if config.get("pretrained_cfg") else config
        arguments = Fields(config.get("model_args", {}), "config's model_args")
        config.require({**_FIXED, **self.fixed}, _PLUGIN)
        arguments.require(self.fixed, _PLUGIN)
        # With an offset, timm drops the first classes as it loads.
        pretrained.require({"label_offset": 0}, _PLUGIN)
        traits = {**self.traits, **(self.read(name, arguments, settings) if self.read else {})}
        if self.arguments:
            expected = self.arguments({**settings, **traits})
            arguments.confirm(expected)
            if "img_size" in expected and "img_size" not in arguments:
                # timm then takes the size from here.
                size = Fields({"input_size": processors.input_size(pretrained)}, "config")
                size.confirm({"input_size": expected["img_size"]})
        preprocess = Preprocess.stated(pretrained.per_channel("mean"), pretrained.per_channel("std", divisor=True))
        arguments.account(listing, (*_HARMLESS_ARGUMENTS, *(self.harmless or ())), strict=strict)
        about_weights = (*_LABELS, *_PROVENANCE, *_ADVICE, *_RESIZING)
        if pretrained is config:
            config.account(listing, (*_HARMLESS, *about_weights), strict=strict)
        else:
            config.account(listing, _HARMLESS, strict=strict)
            pretrained.account(listing, about_weights, strict=strict)
        return {**traits, **preprocess}

    def relative(self, listing: Listing) -> str | None:
        """Implement `Architecture.lookalike`: name a timm model that has the same tensors but another config."""
        name = listing.config.get("architecture")
        if not name:
            return None
        arguments = listing.config.get("model_args")
        arguments = Fields(arguments if isinstance(arguments, Mapping) else {}, "config's model_args")
        changes = departures(listing.config, self.fixed) | departures(arguments, self.fixed)
        if self.harmless is None:  # `stated` will not stop at them
            known = (*_HARMLESS_ARGUMENTS, *self.fixed)
            changes |= {key: value for key, value in arguments.items() if key not in known}
        if changes:
            return f"timm's {name} with {changes}"
        if re.fullmatch(self.models, str(name)) or re.fullmatch(self.models, _without_tag(name)):
            return None
        return f"timm's {name}"


def _without_tag(name: object) -> str:
    """Remove the pretrained tag, as in `resnet50.a1_in1k`. It names the weights and not the network."""
    return str(name).partition(".")[0]
