"""Llama as the kit for decoders takes it, and what the sizes of a checkpoint say about its release."""

from porter.plugin import Decoder, Settings, decoder

from . import frequencies

#: The vocabulary size of Llama 3 and later.
_LARGE_VOCABULARY = 128256
#: Llama 3.2's 1B and 3B, by width and depth.
_SMALL = ((2048, 16), (3072, 28))


def usual(settings: Settings) -> Settings:
    """The traits of the Llama release that has these sizes."""
    is_third = settings["vocabulary"] == _LARGE_VOCABULARY
    is_small = is_third and (settings["width"], settings["depth"]) in _SMALL
    return {
        **({"heads": 32} if is_small and settings["width"] == 2048 else {}),
        "rope_theta": 500000.0 if is_third else 10000.0,
        "rope_factor": 32.0 if is_small else 8.0,
        "context": 131072 if settings.get("rope_scaling") == "llama3" else 8192 if is_third else 4096,
    }


def _token_ids(settings: Settings) -> Settings:
    if settings["vocabulary"] == _LARGE_VOCABULARY:
        return {"bos_token_id": 128000, "eos_token_id": [128001, 128008, 128009]}
    return {"bos_token_id": 1, "eos_token_id": 2}


_FAMILY = Decoder(
    "llama",
    "Llama 1 to 3.3, of any depth and width and in any number of shards",
    model_class="LlamaForCausalLM",
    gguf="llama",
    gguf_scalings=("llama3", "longrope"),
    fixed={"rope_interleaved": False},
    harmless=("is_llama_config", "max_sequence_length"),
    other_classes=("LLaMAForCausalLM",),
    token_ids=_token_ids,
    without_config=frequencies.traits,
    assumes=usual,
)
#: It has no `signs`, since a checkpoint that has Llama's tensors and no config is taken for Llama.
from_kit = decoder(
    _FAMILY,
    signs=None,
    special_tokens={"bos_token_id": ("<s>", "<|begin_of_text|>"), "eos_token_id": ("</s>", "<|end_of_text|>")},
)
