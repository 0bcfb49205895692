"""The class of transformers. Read `.logits` from its output, or call `generate`."""

from typing import Any

import transformers

from .transformers_config import config_for

FAMILY: dict[str, Any]
MODEL_CLASS = getattr(transformers, FAMILY["model_class"])  # noqa: F821 - a loader defines it first


def build(settings: Any) -> Any:
    arguments = config_for(FAMILY, settings)  # noqa: F821
    # Some classes pad with a token that a small vocabulary lacks.
    return MODEL_CLASS(MODEL_CLASS.config_class(**arguments, pad_token_id=None))


def from_config(path: Any, settings: Any) -> Any:
    """With no cache of keys and values, which would grow with the depth."""
    return MODEL_CLASS(MODEL_CLASS.config_class.from_pretrained(path, use_cache=False, return_dict=True))


def from_folder(path: Any, settings: Any) -> Any:
    return MODEL_CLASS.from_pretrained(path, dtype="float32").eval()
