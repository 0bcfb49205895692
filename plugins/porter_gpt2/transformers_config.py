"""The arguments of transformers' GPT2Config."""

from typing import Any

_ACTIVATIONS = {"gelu_tanh": "gelu_new", "gelu_erf": "gelu", "relu": "relu"}


def config_for(settings: Any) -> dict[str, Any]:
    return {
        "vocab_size": settings["vocabulary"],
        "n_positions": settings["positions"],
        "n_embd": settings["width"],
        "n_inner": settings["hidden"],
        "n_layer": settings["depth"],
        "n_head": settings["heads"],
        "activation_function": _ACTIVATIONS[settings["activation"]],
        "layer_norm_epsilon": settings["epsilon"],
        "tie_word_embeddings": settings["tied"],
    }
