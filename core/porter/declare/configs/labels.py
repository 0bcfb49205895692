"""The names of a classifier's classes, from either library's config."""

from collections.abc import Collection, Mapping
from typing import Any

from porter.declare.configs.fields import Config
from porter.declare.layers import Settings
from porter.declare.listing import Listing
from porter.support.errors import PorterError

#: The settings that this module reads.
SETTINGS = ("label_names", "label_descriptions", "problem_type")


def read(listing: Listing, sizes: Collection[int]) -> dict[str, Any]:
    """Read the class names, unless their number is none of the model's dimensions (`sizes`), as after a new head."""
    config = listing.config
    found = {key: value for key in ("label_descriptions", "problem_type") if (value := _field(config, key))}
    for key in ("id2label", "label_names", "labels"):
        stored = _field(config, key)
        if not stored:
            continue
        names = _by_number(key, stored)
        if all(name == _placeholder(number) for number, name in names.items()):
            continue
        count = max(names) + 1
        if key != "id2label" and isinstance(stored, Mapping) and isinstance(config.get("num_classes"), int):
            count = max(count, config["num_classes"])  # timm's may have gaps
        if count in sizes:
            return {"label_names": [names.get(number, _placeholder(number)) for number in range(count)], **found}
        listing.note(f"The {count} names in its config's {key} fit no head of the model, and were left behind.")
    return found


def to_transformers(settings: Settings, count: object) -> dict[str, Any]:
    """Return the label fields of a config.json. `count` is the number of classes, or None if it is unknown."""
    fields = {"problem_type": settings["problem_type"]} if "problem_type" in settings else {}
    names = settings.get("label_names")
    if names and count in (None, len(names)):
        fields["id2label"] = dict(enumerate(names))
        fields["label2id"] = {name: number for number, name in enumerate(names)}
        if "label_descriptions" in settings:
            fields["label_descriptions"] = settings["label_descriptions"]
    return fields


def _field(config: Config, key: str) -> Any:
    pretrained = config.get("pretrained_cfg")
    return config.get(key) or (pretrained.get(key) if isinstance(pretrained, Mapping) else None)


def _by_number(key: str, stored: object) -> dict[int, str]:
    if isinstance(stored, list):
        return {number: str(name) for number, name in enumerate(stored)}
    if isinstance(stored, Mapping) and all(str(number).isdecimal() for number in stored):
        return {int(number): str(name) for number, name in stored.items()}
    raise PorterError(f"has a {key} in its config that gives no name for each class's number. Correct it.")


def _placeholder(number: int) -> str:
    return f"LABEL_{number}"
