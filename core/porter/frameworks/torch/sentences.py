"""The steps with which sentence-transformers turns a model's last hidden state into one embedding for each text."""

import inspect
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from porter.formats import locate
from porter.formats.builtin import FORMATS
from porter.formats.dtypes import readable
from porter.formats.hub_configs import read_json
from porter.frameworks.torch.folders import SENTENCE_MODULES
from porter.running.exporting import EMBEDDING
from porter.support import reads
from porter.support.errors import PorterError, some

_STATES = "last_hidden_state"
#: The flag that older configs have for each mode, in the order in which the results are joined.
_FLAGS = {
    "cls": "cls_token", "max": "max_tokens", "mean": "mean_tokens", "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens", "lasttoken": "lasttoken",
}  # fmt: skip
_DENSE_FIELDS = {"in_features", "out_features", "bias", "activation_function"}
_OWN_CODE = "To export it, return its SentenceTransformer from a function, and name that as MODULE:FACTORY."


def _pooled(mode: str, states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """`mask` is (samples, length, 1), with ones at the real tokens. The padding may be on either side."""
    if mode == "max":
        return states.masked_fill(mask == 0, -torch.inf).amax(1)
    count, rank = mask.sum(1, keepdim=True), mask.cumsum(1)
    weights = {"cls": mask * (rank == 1), "lasttoken": mask * (rank == count), "weightedmean": mask * rank}.get(
        mode, mask
    )
    total = weights.sum(1).clamp(min=1e-9)
    return (states * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


class _Normalize(nn.Module):
    def forward(self, embedding: torch.Tensor) -> torch.Tensor:
        return nn.functional.normalize(embedding, dim=-1)


def _modes(path: Path) -> list[str]:
    config = read_json(path)
    modes = config.get("pooling_mode") or [mode for mode, flag in _FLAGS.items() if config.get(f"pooling_mode_{flag}")]
    modes = [modes] if isinstance(modes, str) else list(modes or ["mean"])
    if unknown := [str(mode) for mode in modes if mode not in _FLAGS]:
        raise PorterError(f"{path} pools by {some(unknown)}, which porter does not know. {_OWN_CODE}")
    return modes


def _dense(folder: Path) -> list[nn.Module]:
    config = read_json(folder / "config.json")
    function = str(config.get("activation_function", "torch.nn.Tanh"))
    activation = getattr(nn, function.rpartition(".")[2], None) if function.startswith("torch.nn.") else None
    others = [key for key, value in config.items() if key not in _DENSE_FIELDS and value and value != EMBEDDING]
    if others or activation is None:
        raise PorterError(f"{folder} has {some(others) or function}, which porter does not apply. {_OWN_CODE}")
    stored = locate.read(folder, FORMATS)
    tensors = {name.removeprefix("linear."): torch.tensor(readable(stored[name])) for name in stored}
    linear = nn.Linear(*reversed(tensors["weight"].shape), bias="bias" in tensors)
    linear.load_state_dict(tensors)
    return [linear, activation()]


def _steps(folder: Path) -> tuple[list[str], nn.Module]:
    """The modes of pooling, and the layers after it."""
    path = folder / SENTENCE_MODULES
    reads.add(path)
    try:
        steps = [(str(step["type"]), folder / Path(step["path"]).name) for step in json.loads(path.read_bytes())]
    except (ValueError, TypeError, KeyError) as error:
        raise PorterError(f"{path} is no list of modules ({error}). Download it again.") from None
    kinds = [kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind for kind, _ in steps]
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= {"Dense", "Normalize", "Dropout"}:
        raise PorterError(f"{path} has the steps {some(kinds, 8)}, which porter cannot all apply. {_OWN_CODE}")
    layers: list[nn.Module] = []
    for kind, (_, own_folder) in zip(kinds, steps, strict=True):
        if kind in ("Pooling", "Dense") and not (own_folder / "config.json").is_file():
            raise PorterError(f"{path} names {own_folder}, which has no config.json. Download that folder too.")
        if kind == "Dense":
            layers += _dense(own_folder)
        elif kind == "Normalize":
            layers.append(_Normalize())
    return _modes(steps[1][1] / "config.json"), nn.Sequential(*layers).eval()


def attach(model: nn.Module, folder: Path) -> None:
    """Have the model give the embedding in place of `pooler_output`, which has its shape and was not trained for it."""
    modes, model.sentence_head = _steps(folder)
    names = list(inspect.signature(model.forward).parameters)

    def embed(_: nn.Module, positional: Sequence[Any], named: dict[str, Any], result: Any) -> dict[str, Any]:
        states, mask = result[_STATES], (dict(zip(names, positional, strict=False)) | named).get("attention_mask")
        mask = torch.ones_like(states[..., :1]) if mask is None else mask[..., None].to(states.dtype)
        pooled = torch.cat([_pooled(mode, states, mask) for mode in modes], -1)
        return {_STATES: states, EMBEDDING: model.sentence_head(pooled)}

    model.register_forward_hook(embed, with_kwargs=True)
