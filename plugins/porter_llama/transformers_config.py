"""The arguments of transformers' LlamaConfig."""

from typing import Any


def _scaling(settings: Any) -> dict[str, Any] | None:
    if settings["rope_scaling"] == "none":
        return None
    scaling = {"rope_type": settings["rope_scaling"], "factor": float(settings["rope_factor"])}
    if settings["rope_scaling"] == "llama3":
        scaling["low_freq_factor"] = float(settings["rope_low"])
        scaling["high_freq_factor"] = float(settings["rope_high"])
        scaling["original_max_position_embeddings"] = settings["rope_context"]
    return scaling


def config_for(settings: Any) -> dict[str, Any]:
    return {
        "vocab_size": settings["vocabulary"],
        "hidden_size": settings["width"],
        "intermediate_size": settings["hidden"],
        "num_hidden_layers": settings["depth"],
        "num_attention_heads": settings["heads"],
        "num_key_value_heads": settings["heads"] * settings["keys"] // settings["queries"],
        "head_dim": settings["queries"] // settings["heads"],
        "max_position_embeddings": settings["context"],
        "rms_norm_eps": settings["epsilon"],
        # Version 4 would pass over `rope_parameters` in silence. Both versions read these.
        "rope_theta": float(settings["rope_theta"]),
        "rope_scaling": _scaling(settings),
        "tie_word_embeddings": settings["tied"],
    }
