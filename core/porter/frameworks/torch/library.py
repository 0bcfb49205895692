"""What a model of timm or transformers says about itself: its folder, and the inputs that its users give it."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from porter.frameworks.torch import decoding
from porter.support.arrays import Array, Inputs, listed

_SAMPLES, _TOKENS, _DECODER_TOKENS, _PADDED = 2, 12, 5, 3
_USUAL_SIDE, _SECOND_OF_SOUND = 224, 16_000


def _is_of_transformers(model: nn.Module) -> bool:
    return isinstance(getattr(model, "main_input_name", None), str) and hasattr(model, "config")


def folder_of(model: nn.Module) -> Path | None:
    """The folder that it was loaded from, which may lie in the hub's cache."""
    name = getattr(model, "name_or_path", "") if _is_of_transformers(model) else ""
    if not name or Path(name).is_dir():
        return Path(name) if name else None
    import huggingface_hub

    try:
        config = huggingface_hub.try_to_load_from_cache(name, "config.json")
    except ValueError:  # a folder that is gone
        return None
    return Path(config).parent if isinstance(config, str) else None


@contextmanager
def exportable(model: nn.Module) -> Iterator[None]:
    """Within this context, a mixture of experts computes with operations that ONNX has."""
    usual = getattr(model.config, "_experts_implementation", None) if _is_of_transformers(model) else None
    with ExitStack() as stack:
        if usual in ("auto", "grouped_mm"):
            stack.callback(model.set_experts_implementation, usual)
            model.set_experts_implementation("batched_mm")
        yield


def completed(model: nn.Module, given: Inputs) -> Inputs:
    """Name a transformers model's inputs, and give token ids the mask, types and positions that go with them."""
    if not _is_of_transformers(model):
        return given
    parameters = list(inspect.signature(model.forward).parameters)
    if isinstance(given, Mapping):
        named = dict(given)
    else:
        others = [name for name in parameters if name != model.main_input_name]
        named = dict(zip([model.main_input_name, *others], listed(given), strict=False))
    if not named.keys() <= set(parameters):
        return given
    if (ids := named.get("input_ids")) is not None and ids.ndim == 2:
        mask = named.get("attention_mask", np.ones(ids.shape, np.int64))
        usual = {"attention_mask": mask}
        if getattr(model.config, "type_vocab_size", 0) > 1:
            usual["token_type_ids"] = np.zeros(ids.shape, np.int64)
        if decoding.has_cache(model):
            usual["position_ids"] = np.maximum(np.cumsum(mask, 1, np.int64) - 1, 0)
        named = {name: values for name, values in usual.items() if name in parameters} | named
    return {name: named[name] for name in parameters if name in named}


def made_inputs(model: nn.Module) -> Inputs | None:
    """Random inputs of the shapes that its config states. None for a model that has no config, or an unusual input."""
    generator = np.random.default_rng(0)
    if size := (getattr(model, "pretrained_cfg", None) or {}).get("input_size"):
        # A transformer that was built for another size says so only in its first layer.
        sides = getattr(getattr(model, "patch_embed", None), "img_size", None) or size[1:]
        first = next((layer for layer in model.modules() if isinstance(layer, nn.Conv2d)), None)
        return generator.standard_normal((_SAMPLES, first.in_channels if first else size[0], *sides), np.float32)
    if not _is_of_transformers(model):
        return None
    config, parameters = model.config, inspect.signature(model.forward).parameters
    names = [model.main_input_name]
    if hasattr(config, "text_config") and hasattr(config, "vision_config") and not decoding.generates(model):
        names = ["input_ids", "pixel_values"]
    made: dict[str, Array] = {}
    for name in names:
        if name == "input_ids":
            made |= _tokens(getattr(config, "text_config", config), generator)
        elif shape := _shape_of_signal(name, config):
            # A model of texts and images takes any number of each.
            made[name] = generator.standard_normal((_SAMPLES + len(names) - 1, *shape), np.float32)
        else:
            return None
    if "decoder_input_ids" in parameters:
        rows = config.get_text_config(decoder=True).vocab_size
        made["decoder_input_ids"] = generator.integers(rows, size=(_SAMPLES, _DECODER_TOKENS))
    return completed(model, {name: values for name, values in made.items() if name in parameters})


def _shape_of_signal(name: str, config: Any) -> tuple[int, ...] | None:
    if name == "pixel_values":
        config = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
        side = getattr(config, "image_size", None) or _USUAL_SIDE
        frames = (config.num_frames,) if getattr(config, "num_frames", None) else ()
        return (*frames, getattr(config, "num_channels", 3), *((side, side) if isinstance(side, int) else side))
    if name == "input_features" and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        return config.num_mel_bins, 2 * config.max_source_positions
    return (_SECOND_OF_SOUND,) if name == "input_values" else None


def _tokens(config: Any, generator: np.random.Generator) -> dict[str, Array]:
    """Texts of ordinary ids, of which the last is padded. Some models pool at the id that ends a text."""
    rows = config.vocab_size
    stated = {role: getattr(config, f"{role}_token_id", None) for role in ("pad", "eos")}
    special = {role: number for role, number in stated.items() if isinstance(number, int) and 0 <= number < rows}
    length = min(_TOKENS, getattr(config, "max_position_embeddings", None) or _TOKENS)
    lengths = np.array([length] * (_SAMPLES - 1) + [max(length - _PADDED, 1)])
    ids = generator.choice(np.setdiff1d(np.arange(rows), list(special.values())), (_SAMPLES, length))
    if "eos" in special:
        ids[np.arange(_SAMPLES), lengths - 1] = special["eos"]
    mask = np.arange(length) < lengths[:, None]
    made = {"input_ids": np.where(mask, ids, special.get("pad", 0)), "attention_mask": mask.astype(np.int64)}
    if getattr(config, "type_vocab_size", 0) > 1:
        made["token_type_ids"] = (mask & (np.arange(length) >= lengths[:, None] // 2)).astype(np.int64)
    return made
