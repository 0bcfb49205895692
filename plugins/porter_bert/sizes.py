"""The sizes, which Google's config and that of transformers spell alike."""

from typing import Any


def sizes_for(settings: Any) -> dict[str, Any]:
    return {
        "vocab_size": settings["vocabulary"],
        "hidden_size": settings["width"],
        "num_hidden_layers": settings["depth"],
        "num_attention_heads": settings["heads"],
        "intermediate_size": settings["hidden"],
        "max_position_embeddings": settings["positions"],
        "type_vocab_size": settings["segments"],
    }
