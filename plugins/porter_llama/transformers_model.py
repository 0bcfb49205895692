"""transformers' Llama. Read `.logits` from its output, or call `generate`."""

from typing import Any

from transformers import LlamaConfig, LlamaForCausalLM

from .transformers_config import config_for


def build(settings: Any) -> Any:
    return LlamaForCausalLM(LlamaConfig(**config_for(settings)))


def from_config(path: Any, settings: Any) -> Any:
    """With no cache of keys and values, which would grow with the depth."""
    return LlamaForCausalLM(LlamaConfig.from_pretrained(path, use_cache=False, return_dict=True))


def from_folder(path: Any, settings: Any) -> Any:
    return LlamaForCausalLM.from_pretrained(path, dtype="float32").eval()
