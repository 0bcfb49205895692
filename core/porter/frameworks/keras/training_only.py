"""Find what only training uses, so that it cannot stop a file from loading and can be reported as left out."""

from collections.abc import Collection
from typing import Any

from porter.frameworks.keras.config_guard import entries
from porter.frameworks.keras.layers import Layer, library_of, walk

_ENDINGS = {"regularizer": "regularisers", "constraint": "constraints"}


def _feature_name(key: str) -> str | None:
    return next((word for ending, word in _ENDINGS.items() if key.endswith(ending)), None)


def strip(config: dict[str, Any]) -> dict[str, list[str]]:
    """Remove regularisers, constraints and initialisers in place. Return the layers that had the first two."""
    removed: dict[str, list[str]] = {}
    config.pop("compile_config", None)
    for entry in entries(config):
        settings = entry.get("config")
        if isinstance(settings, dict):
            entry.pop("compile_config", None)
            for key, value in settings.items():
                # The weights are loaded afterwards, so use the cheapest initialiser.
                if key.endswith("initializer") and value:
                    settings[key] = "zeros"
                elif (word := _feature_name(key)) and value:
                    settings[key] = None
                    removed.setdefault(word, []).append(str(settings.get("name", entry["class_name"])))
    return removed


def of_layers(model: Layer, changing: Collection[Layer]) -> dict[str, list[str]]:
    """Map each training-only feature that a translation loses to the layers that have it.

    `changing` are the layers that behave differently in training, and were translated as they run in inference.
    """
    found: dict[str, list[str]] = {}
    for _, layer in [("", model), *walk(model)]:
        kind = type(layer).__name__
        words = {_feature_name(key) for key, value in vars(layer).items() if callable(value)}
        if getattr(layer, "renorm", False) or getattr(layer, "virtual_batch_size", None):
            words.add("renormalisation, or virtual batches")
        # Some of these hold both paths in one graph, which is then the same in training.
        if kind.startswith("Rand") and type(layer).__module__.startswith(library_of(layer).__name__):
            words.add("random augmentation")
        elif any(layer is other for other in changing):
            words.add("what a layer does only in training")
        if kind == "AddLoss":
            words.add("losses that the model adds")
        is_by_frame = kind == "TimeDistributed" and hasattr(library_of(layer), "ops")
        if is_by_frame and any(hasattr(inner, "moving_mean") and inner.trainable for _, inner in walk(layer)):
            words.add("a batch norm's separate statistics for each frame")
        for word in filter(None, words):
            found.setdefault(word, []).append(layer.name)
    return found
