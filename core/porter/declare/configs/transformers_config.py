"""transformers' config.json, and the image processor's beside it."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import ClassVar

from porter.declare.configs import general, labels, processors
from porter.declare.configs.fields import Config, Fields
from porter.declare.layers import Settings
from porter.declare.listing import Listing
from porter.declare.preprocess import Preprocess

_TEXT_FILES = (
    "tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json", "added_tokens.json",
    "vocab.txt", "vocab.json", "merges.txt", "chat_template.jinja", "chat_template.json", "generation_config.json",
)  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class TransformersConfig:
    """How transformers describes one architecture in a folder, for reading and for writing."""

    model_type: str
    #: The class that loads the folder, or a function of the settings that names it.
    model_class: str | Callable[[Settings], str]
    #: The config's fields for a model: the arguments of its config class.
    arguments: Callable[[Settings], Config]
    #: (the config, the settings that the tensors gave) -> the traits that it states
    traits: Callable[[Fields, Settings], Settings] | None = None
    #: The fields of which the plugin ports only the default value.
    fixed: Config = field(default_factory=dict)
    #: The name under which `model_class` keeps the base model, which is also saved by itself.
    base_prefix: str = ""
    #: How the base model's names begin. The first must be in every file, and marks where the model lies.
    base_names: tuple[str, ...] = ()
    #: The fields of preprocessor_config.json besides the mean and std, if the model takes images.
    processor: Callable[[Settings], Config] | None = None
    #: The fields that have no effect on inference. With None, a field that nothing reads gets only a note.
    harmless: tuple[str, ...] | None = None
    #: The other classes that may have saved the folder, such as the base model's.
    other_classes: tuple[str, ...] = ()
    #: The ids of its special tokens, such as `eos_token_id`, for a source that states none.
    token_ids: Callable[[Settings], Config] | None = None
    #: How the names of a head and its embedding end. The setting `tied` is false if the file has other values for each.
    tied: tuple[str, str] | None = None

    #: For `Flavour.carries`: the files of its tokenizers and of generation.
    TEXT_FILES: ClassVar[Mapping[str, tuple[str, ...]]] = MappingProxyType({name: (name,) for name in _TEXT_FILES})

    def stated(self, listing: Listing, settings: Settings) -> Settings | None:
        """Implement `Flavour.stated`: read the traits and preprocessing, and check the config's other fields."""
        if not self._describes(listing.config, settings):
            return None
        strict, plugin = self.harmless is not None, f"the {self.model_type} plugin"
        config = Fields(listing.config, "config", nulls=True)
        config.require({**(general.FIXED if strict else {}), **self.fixed}, plugin)
        traits = self.traits(config, settings) if self.traits else {}
        if self.tied and traits.get("tied") and not listing.is_copy(*self.tied):
            traits = {**traits, "tied": False}
        expected = dict(self.arguments({**settings, **traits}))
        # A head is often replaced without a word to the config.
        expected.pop("num_labels", None)
        if strict:
            config.confirm(expected)
        harmless = [*general.HARMLESS, *(self.harmless or ()), *expected, "label_descriptions", "preprocessor"]
        if not strict or self._knows_its_class(listing.config):
            harmless.append("architectures")
        config.account(listing, harmless, strict=strict)
        usual = self.processor({**settings, **traits}) if self.processor else {}
        return {**traits, **processors.normalisation(listing, usual, plugin, strict=strict)}

    def _describes(self, config: Config, settings: Settings) -> bool:
        if "model_type" in config or self.harmless is None:
            return bool(config.get("model_type") == self.model_type)
        # The class itself loads a config that does not name its type.
        return any(key in config for key in [*self.fixed, *self.arguments(settings)])

    def _knows_its_class(self, config: Config) -> bool:
        """Check that the config names only known classes, since a subclass may do anything with the same tensors."""
        names = config.get("architectures") or []
        known = (self.model_class, *self.other_classes)
        return isinstance(names, list) and all(re.sub("^(TF|Flax)", "", str(name)) in known for name in names)

    def standardise(self, listing: Listing) -> dict[str, str]:
        """Implement `Flavour.standardise`: add the prefix under which `model_class` keeps the base model."""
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
        """Implement `Flavour.folder`: return the text of each config file by its name."""
        name = self.model_class(settings) if callable(self.model_class) else self.model_class
        config = {"model_type": self.model_type, "architectures": [name], **self.arguments(settings)}
        config |= settings.get(general.DROPOUT, {})
        if self.token_ids:
            config |= {**self.token_ids(settings), **settings.get(general.TOKEN_IDS, {})}
        if settings.get("dtype") in ("float16", "bfloat16"):
            config["dtype"] = settings["dtype"]
        files = {"config.json": config | labels.to_transformers(settings, config.get("num_labels"))}
        if self.processor and (normalisation := Preprocess.to_processor(settings["preprocess"])):
            resizing = dict(self.processor(settings))
            if processors.SETTING in settings:
                # What the source left out has the default of its class, not the plugin's value.
                kind = {key: value for key, value in resizing.items() if key == "image_processor_type"}
                resizing = kind | settings[processors.SETTING]
            files["preprocessor_config.json"] = resizing | normalisation
        return {name: json.dumps(content, indent=2) + "\n" for name, content in files.items()}
