"""What only training uses. It must not stop a file from loading, and the user must hear that it is gone."""

from collections.abc import Collection
from typing import Any

from porter.frameworks.keras.layers import Layer, walk
from porter.frameworks.keras.screening import entries

_ENDINGS = {"regularizer": "regularisers", "constraint": "constraints"}


def _word(key: str) -> str | None:
    return next((word for ending, word in _ENDINGS.items() if key.endswith(ending)), None)


def strip(config: dict[str, Any]) -> dict[str, list[str]]:
    """Changes the config. Gives what was removed, with the layers that had it."""
    removed: dict[str, list[str]] = {}
    config.pop("compile_config", None)
    for entry in entries(config):
        settings = entry.get("config")
        if isinstance(settings, dict):
            entry.pop("compile_config", None)
            for key, value in settings.items():
                # The weights are loaded, so zeros do, and are the quickest to make.
                if key.endswith("initializer") and value:
                    settings[key] = "zeros"
                elif (word := _word(key)) and value:
                    settings[key] = None
                    removed.setdefault(word, []).append(str(settings.get("name", entry["class_name"])))
    return removed


def of_layers(model: Layer, translated: Collection[object]) -> dict[str, list[str]]:
    """`translated` has the id of each layer that has a translator. The others are read as they run in inference."""
    found: dict[str, list[str]] = {}
    covered = {id(inner) for _, layer in walk(model) if id(layer) in translated for _, inner in walk(layer)}
    for _, layer in walk(model):
        kind = type(layer).__name__
        words = {_word(key) for key, value in vars(layer).items() if callable(value)}
        if getattr(layer, "renorm", False):
            words.add("batch renormalisation")
        if kind.startswith(("Random", "RandAugment", "AugMix", "MixUp", "CutMix")):
            words.add("random augmentation")
        if kind == "AddLoss":
            words.add("losses that the model adds")
        rates = [getattr(layer, name, 0) for name in ("dropout", "recurrent_dropout", "rate")]
        has_own = any(
            "Dropout" in type(inner).__name__ or inner is getattr(layer, "cell", None) for _, inner in walk(layer)
        )
        if (
            id(layer) not in translated
            and id(layer) not in covered
            and not has_own
            and any(isinstance(rate, float) and rate for rate in rates)
        ):
            words.add("dropout inside a layer")
        for word in filter(None, words):
            found.setdefault(word, []).append(layer.name)
    return found
