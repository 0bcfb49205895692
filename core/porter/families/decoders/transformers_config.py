"""The arguments of the config class in transformers."""

from typing import Any


def head_width(settings: Any) -> int:
    return int(settings["queries"] // settings["heads"])


def key_rows(settings: Any) -> int:
    return int(settings["keys"] if "keys" in settings else (settings["qkv"] - settings["queries"]) // 2)


def windowed_layers(settings: Any, period: int) -> list[int]:
    """The numbers of the layers that have the window."""
    usual = [number for number in range(settings["depth"]) if not period or (number + 1) % period]
    return list(settings.get("details", {}).get("windowed", usual)) if settings["window"] else []


def _scaling(settings: Any) -> dict[str, Any] | None:
    kind = settings["rope_scaling"]
    if kind == "none":
        return None
    scaling = {"rope_type": kind, "factor": float(settings["rope_factor"])}
    if kind == "llama3":
        scaling["low_freq_factor"] = float(settings["rope_low"])
        scaling["high_freq_factor"] = float(settings["rope_high"])
    if kind != "linear":
        scaling["original_max_position_embeddings"] = settings["rope_context"]
    if kind in ("yarn", "longrope"):
        scaling |= settings.get("details", {}).get("rope", {})
    return scaling


def _window(settings: Any, windows: Any) -> dict[str, Any]:
    arguments: dict[str, Any] = {"sliding_window": settings["window"] or None}
    if windows["has_switch"]:
        arguments["use_sliding_window"] = bool(settings["window"])
    elif windows["by_layer"]:
        # Such a class makes the window's mask even if no layer uses it.
        arguments["sliding_window"] = settings["window"] or settings["context"]
    if windows["by_layer"]:
        windowed = windowed_layers(settings, windows["period"])
        kinds = ["sliding_attention" if number in windowed else "full_attention" for number in range(settings["depth"])]
        arguments["layer_types"] = kinds
    if windows["own_rope"]:
        arguments["rope_local_base_freq"] = float(settings["local_theta"])
    return arguments


def config_for(family: Any, settings: Any) -> dict[str, Any]:
    arguments = {
        "vocab_size": settings["vocabulary"],
        "hidden_size": settings["width"],
        **{field: settings[dimension] for dimension, field in family["dimensions"].items()},
        "num_hidden_layers": settings["depth"],
        "num_attention_heads": settings["heads"],
        "num_key_value_heads": key_rows(settings) // head_width(settings),
        "head_dim": head_width(settings),
        "max_position_embeddings": settings["context"],
        "rms_norm_eps": settings["epsilon"],
        # Version 4 would pass over `rope_parameters` in silence. Both versions read these.
        "rope_theta": float(settings["rope_theta"]),
        "rope_scaling": _scaling(settings),
        "tie_word_embeddings": settings["tied"],
    }
    for trait, (field, kind) in family["traits"].items():
        value = float(settings[trait]) if kind == "float" else settings[trait]
        arguments[field] = value if kind == "bool" else value or None
    if family["has_original_context"]:
        is_scaled = settings["rope_scaling"] != "none"
        arguments["original_max_position_embeddings"] = settings["rope_context" if is_scaled else "context"]
    return arguments | (_window(settings, family["windows"]) if family["windows"] else {})
