"""transformers' GPT-2. Read `.logits` from its output, or call `generate`."""

from typing import Any

from transformers import GPT2Config, GPT2LMHeadModel

from .transformers_config import config_for


def build(settings: Any) -> Any:
    return GPT2LMHeadModel(GPT2Config(**config_for(settings)))


def from_config(path: Any, settings: Any) -> Any:
    """With no cache of keys and values, which would grow with the depth."""
    return GPT2LMHeadModel(GPT2Config.from_pretrained(path, use_cache=False, return_dict=True))


def from_folder(path: Any, settings: Any) -> Any:
    return GPT2LMHeadModel.from_pretrained(path, dtype="float32").eval()
