"""transformers' ViT. Read `.logits` from its output; without the top, those are the class token's features."""

from typing import Any

from transformers import ViTConfig, ViTForImageClassification

from .transformers_config import config_for


def build(settings: Any) -> Any:
    return ViTForImageClassification(ViTConfig(**config_for(settings)))


def from_folder(path: Any, settings: Any) -> Any:
    return ViTForImageClassification.from_pretrained(path, dtype="float32").eval()
