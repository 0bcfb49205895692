"""Run a transformers decoder as `generate` does: the prompt in one pass, then token by token from its cache."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from porter.running.calling import NotSupported, into_model
from porter.running.runner import decoding_steps
from porter.running.survey import CACHE_PARAMETERS

_BY_POSITION = ("input_ids", "position_ids", "token_type_ids")


def _cache_name(forward: Callable[..., Any]) -> str | None:
    parameters = inspect.signature(forward).parameters
    is_decoder = "input_ids" in parameters and "use_cache" in parameters
    return next((name for name in CACHE_PARAMETERS if name in parameters), None) if is_decoder else None


def has_cache(model: nn.Module) -> bool:
    """Whether it takes ids and a cache under the names that transformers gives them, and looks at the past only."""
    if getattr(getattr(model, "config", None), "is_encoder_decoder", True) or not _cache_name(model.forward):
        return False
    kind = type(model).__name__
    # A classifier or a sentence encoder pools over the positions, so its steps do not add up to its whole pass.
    if kind.endswith(("SequenceClassification", "MultipleChoice")) or hasattr(model, "sentence_head"):
        return False
    return kind.endswith("ForCausalLM") or any(getattr(part, "is_causal", 0) is True for part in model.modules())


def generates(model: nn.Module) -> bool:
    return has_cache(model) or bool(getattr(model, "can_generate", bool)())


def with_cache(
    model: nn.Module, arguments: Mapping[str, torch.Tensor], past: Sequence[torch.Tensor]
) -> tuple[object, dict[str, torch.Tensor]]:
    """Call a decoder with each layer's keys and values in turn. Gives its result, and those tensors afterwards."""
    import transformers

    # Without the config, no layer's cache is trimmed to a sliding window. The mask still applies that.
    cache = transformers.DynamicCache()
    for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
        cache.update(keys, values, layer)
    result = into_model(model, **arguments, **{_cache_name(model.forward) or "": cache}, use_cache=True)
    parts = [{"key": layer.keys, "value": layer.values} for layer in cache.layers]
    return result, {f"{layer}.{part}": tensor for layer, both in enumerate(parts) for part, tensor in both.items()}


def cached_tensors(model: nn.Module, arguments: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """A decoder's cache after a prompt. Empty for another model, or a cache that is more than keys and values."""
    if not has_cache(model):
        return {}
    if not all(
        "attention" in kind and "linear" not in kind for kind in getattr(model.config, "layer_types", None) or ()
    ):
        return {}
    try:
        cached = with_cache(model, arguments, ())[1]
    except Exception:  # the model needs a cache of its own class
        return {}
    length = arguments["input_ids"].shape[1]
    return cached if all(tensor is not None and tensor.shape[2:-1] == (length,) for tensor in cached.values()) else {}


@contextmanager
def stepping(model: nn.Module) -> Iterator[None]:
    """Within this context, each call of the model decodes its last few tokens one by one."""
    forward, own_forward = model.forward, vars(model).get("forward")

    @functools.wraps(forward)
    def in_steps(*positional: object, **named: object) -> object:
        names = inspect.signature(forward).parameters
        return _in_steps(forward, dict(zip(names, positional, strict=False)) | named)

    vars(model)["forward"] = in_steps
    try:
        yield
    finally:
        del vars(model)["forward"]
        if own_forward:
            vars(model)["forward"] = own_forward


def _in_steps(forward: Callable[..., Any], arguments: Mapping[str, Any]) -> object:
    ids = arguments.get("input_ids")
    if ids is None or ids.ndim != 2 or ids.shape[1] < 2 or not arguments.keys() <= {*_BY_POSITION, "attention_mask"}:
        raise NotSupported("only a sequence of token ids can be decoded step by step")
    length = ids.shape[1]
    cache_name, cache, steps = _cache_name(forward) or "", None, []
    for start, end in decoding_steps(length):
        step = {name: value[:, start if name in _BY_POSITION else 0 : end] for name, value in arguments.items()}
        result = into_model(forward, **step, **{cache_name: cache}, use_cache=True)
        if not isinstance(result, Mapping) or (cache := result.get(cache_name)) is None:
            raise NotSupported(f"the model does not return its cache under the name {cache_name}")
        steps.append({name: value for name, value in result.items() if name != cache_name})
    return {name: _joined([step[name] for step in steps], length) for name in steps[0]}


def _joined(parts: list[Any], length: int) -> object:
    if isinstance(parts[0], tuple):
        return tuple(_joined(list(column), length) for column in zip(*parts, strict=True))
    if not all(torch.is_tensor(part) and part.ndim == 3 for part in parts) or sum(p.shape[1] for p in parts) != length:
        raise NotSupported("the model has an output that is not one row for each token")
    return torch.cat(parts, 1)
