"""Read the LoRA adapter that PEFT saved beside a model's weights, and merge it into them."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from porter.declare.configs.fields import Fields
from porter.declare.listing import Listing
from porter.formats import builtin
from porter.formats.checkpoint import Array, Checkpoint, Tensor
from porter.formats.detect import read_file
from porter.formats.hub_configs import read_json
from porter.running.runner import LowRank
from porter.support.errors import PorterError

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<role>[AB])(\.\w+)?\.weight")
_WRAPPERS = re.compile(r"^base_model\.model\.|(?<=\.)(base_layer|modules_to_save(\.default)?)\.")
#: They say where adapters were put and how they were trained. The tensors show the result.
_HARMLESS = (
    "task_type", "base_model_name_or_path", "revision", "auto_mapping", "inference_mode", "peft_version", "bias",
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "lora_dropout",
    "megatron_core", "qalora_group_size", "runtime_config", "eva_config",
)  # fmt: skip
#: The other ways to start an adapter also change the base weights, which the folder does not hold so.
_PLAIN_STARTS = dict.fromkeys((True, False, "gaussian", "eva", "orthogonal"), True)


@dataclass(frozen=True)
class Adapter:
    #: The weights to which the updates are added. It has the tensors that the adapter replaces whole.
    base: Checkpoint
    merged: Checkpoint
    #: By the checkpoint's name for the weight that each one changes.
    updates: Mapping[str, LowRank]
    replaces_tensors: bool


def read(checkpoint: Checkpoint, leave: tuple[str, ...]) -> Adapter:
    path = checkpoint.path.with_name(CONFIG)
    weights = next(filter(Path.is_file, map(path.with_name, WEIGHTS)), None)
    if weights is None:
        raise PorterError(f"{path} describes an adapter, but {WEIGHTS[0]} is missing. Download it, or move both away.")
    stored, config = read_file(weights, builtin.FORMATS), Fields(read_json(path), CONFIG)
    try:
        return _adapter(checkpoint, stored, config, leave, path)
    except PorterError as error:
        advice = "Or merge the adapter with PEFT's merge_and_unload(), and port what that saves."
        raise PorterError(f"{path.parent} {error}\n{advice}") from None


def _adapter(checkpoint: Checkpoint, stored: Checkpoint, config: Fields, leave: tuple[str, ...], path: Path) -> Adapter:
    config.choice("peft_type", {"LORA": True}, "LORA")
    config.choice("init_lora_weights", _PLAIN_STARTS, True)
    is_transposed = bool(config.get("fan_in_fan_out"))
    factors: dict[str, dict[str, str]] = {}
    replaced = {}
    for key in stored:
        bare = _WRAPPERS.sub("", key)
        if factor := _FACTOR.fullmatch(bare):
            factors.setdefault(factor["module"], {})[factor["role"]] = key
        elif "lora_" in bare:
            raise PorterError(f"has {key} in its adapter. porter merges only plain LoRA on linear layers.")
        elif ".original_module." not in bare:  # that is the copy from before training
            replaced[_own_name(checkpoint, bare) or bare] = stored.tensors[key]
    base = replace(checkpoint, tensors=checkpoint.tensors | replaced, files=[*checkpoint.files, stored.path, path])
    updates, merged = {}, dict(base.tensors)
    for module, keys in factors.items():
        name = _own_name(base, f"{module}.weight")
        if name is None or len(keys) != 2:
            raise PorterError(f"has an adapter for {module} that is incomplete, or for which the model has no weight.")
        down, up = (stored[keys[role]].astype(np.float32) for role in "AB")
        shape = base.tensors[name].shape
        if (down.ndim, up.ndim) != (2, 2) or (len(up), down.shape[1]) != (shape[::-1] if is_transposed else shape):
            raise PorterError(f"has an adapter for {module} that does not fit its weight of shape {shape}.")
        updates[name] = LowRank(down, up, _scale(config, module, len(down)))
        merged[name] = Tensor(shape, np.dtype(np.float32), partial(_merged, base, name, updates[name], is_transposed))
    # PEFT writes every option that it has, and most are switched off.
    switched_off = [key for key, value in config.items() if not value]
    config.account(Listing({}, leave=leave), [*_HARMLESS, *switched_off], strict=True)
    return Adapter(base, replace(base, tensors=merged), updates, bool(replaced))


def _own_name(checkpoint: Checkpoint, name: str) -> str | None:
    """Either side may have been saved from the base model alone, without the prefix of the class around it."""
    if name in checkpoint:
        return name
    found = [own for own in checkpoint if name.partition(".")[2] == own or own.partition(".")[2] == name]
    return found[0] if len(found) == 1 else None


def _scale(config: Fields, module: str, rank: int) -> float:
    def stated(field: str, patterns: str) -> float:
        special = Fields(config.get(patterns) or {}, patterns)
        usual = config.positive(field, 8)
        try:
            key = next((key for key in special if re.fullmatch(rf"(.*\.)?({key})", module)), None)
        except re.error:
            raise config.invalid(patterns, "keyed by regular expressions") from None
        return usual if key is None else special.positive(key, usual)

    if stated("r", "rank_pattern") != rank:
        raise PorterError(f"has an adapter of rank {rank} for {module}, which is not what {CONFIG} says.")
    return stated("lora_alpha", "alpha_pattern") / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _merged(base: Checkpoint, name: str, update: LowRank, is_transposed: bool) -> Array:
    """In float32, since 16 bits would round much of a small update away."""
    change = update.up @ update.down * np.float32(update.scale)
    return np.asarray(base[name].astype(np.float32) + (change.T if is_transposed else change))
