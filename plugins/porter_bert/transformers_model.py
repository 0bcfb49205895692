"""transformers' BERT, in the class that has the checkpoint's heads."""

from typing import Any

import transformers

from .transformers_config import class_for, config_for


def _arguments(settings: Any) -> dict[str, bool]:
    """The config does not say whether a bare encoder has its pooler."""
    return {"add_pooling_layer": settings["pooler"]} if class_for(settings) == "BertModel" else {}


def build(settings: Any, config: Any = None) -> Any:
    config = config or transformers.BertConfig(**config_for(settings))
    return getattr(transformers, class_for(settings))(config, **_arguments(settings))


def from_config(path: Any, settings: Any) -> Any:
    labels = {"num_labels": settings["classes"]} if settings["classifier"] else {}
    return build(settings, transformers.BertConfig.from_pretrained(path, return_dict=True, **labels))


def from_folder(path: Any, settings: Any) -> Any:
    kind = getattr(transformers, class_for(settings))
    return kind.from_pretrained(path, dtype="float32", **_arguments(settings)).eval()
