"""What torch and the libraries built on it accept from files that were saved by their earlier versions."""

import re
from collections.abc import Iterator
from functools import partial

import torch
from torch import nn

from porter.mapping.allowances import Alias, Allowances, Ignored
from porter.support.arrays import Array, copied

_DECLARED = "_keys_to_ignore_on_load_unexpected"
#: Tables that each layer once saved, and that a model now computes in one place.
_MOVED = ("inv_freq", "position_ids")
#: The number that attention once filled its mask with.
_MASK_FILLER = re.compile(r"(^|\.)masked_bias$")
#: Before torch 0.4, a module's name could have a dot: `norm.1`.
_ONCE_DOTTED = re.compile(r"(?<![^.])(norm|conv)([0-9])\.$")
#: For each norm: what its hook adds to a tensor's name, and what its parametrization calls the same tensor.
_NORMS = {
    "WeightNorm": ("weight norm", {"_g": "original0", "_v": "original1"}),
    "SpectralNorm": ("spectral norm", {"_orig": "original", "_u": "0._u", "_v": "0._v"}),
}


def allowances(model: nn.Module) -> Allowances:
    saved = set(model.state_dict(keep_vars=True))
    norms: list[Alias] = []
    others: list[Alias] = []
    ignored: list[Ignored] = []
    for path, module in model.named_modules(remove_duplicate=False):
        scope = f"{path}." if path else ""
        norms += _norm_aliases(scope, module)
        others += _older_names(scope, module)
        ignored += _declared_unneeded(scope, module)
    unsaved = {name: buffer for name, buffer in model.named_buffers(remove_duplicate=False) if name not in saved}
    for table in _MOVED:
        if any(name.rpartition(".")[2] == table for name in unsaved):
            ignored.append(Ignored("", re.compile(rf"(^|\.){table}$"), "tables that the model computes elsewhere"))
    return Allowances(
        aliases=[alias for alias in norms + others if alias.own in saved and alias.other not in saved],
        computed={name: partial(_values, buffer) for name, buffer in unsaved.items()},
        ignored=ignored,
        # The shape of a weight norm's gain says along which axis it works.
        rigid={alias.own for alias in norms},
    )


def _values(buffer: torch.Tensor) -> Array | None:
    return None if buffer.is_meta or buffer.layout != torch.strided else copied(buffer)


def _norm_aliases(scope: str, module: nn.Module) -> Iterator[Alias]:
    """Yield aliases between the hook's and the parametrization's names for weight and spectral norm, both ways."""
    # A scripted module has no hooks to ask for.
    hooks = vars(module).get("_forward_pre_hooks", {}).values()
    found = [(hook, getattr(hook, "name", "")) for hook in hooks]
    if nn.utils.parametrize.is_parametrized(module):
        chains = module.get_submodule("parametrizations").named_children()
        found += [(next(chain.children()), name) for name, chain in chains if len(list(chain.children())) == 1]
    for norm, name in found:
        what, spellings = _NORMS.get(type(norm).__name__.lstrip("_"), ("", {}))
        for ending, part in spellings.items():
            hooked, parametrized = f"{scope}{name}{ending}", f"{scope}parametrizations.{name}.{part}"
            yield Alias(hooked, parametrized, what)
            yield Alias(parametrized, hooked, what)


def _older_names(scope: str, module: nn.Module) -> Iterator[Alias]:
    if scope.endswith("LayerNorm.") or any("LayerNorm" in kind.__name__ for kind in type(module).__mro__):
        yield Alias(f"{scope}weight", f"{scope}gamma", "layer norm")
        yield Alias(f"{scope}bias", f"{scope}beta", "layer norm")
    if (dotted := _ONCE_DOTTED.sub(r"\1.\2.", scope)) != scope:
        for name in module.state_dict(keep_vars=True):
            yield Alias(scope + name, dotted + name, "numbered layers")


def _declared_unneeded(scope: str, module: nn.Module) -> Iterator[Ignored]:
    if not hasattr(module, _DECLARED):
        return
    yield Ignored(scope, _MASK_FILLER, "constants of old attention masks")
    for pattern in sorted(getattr(module, _DECLARED) or ()):
        # Match only from the start of a name's segment: `attn.bias` is a mask, but `c_attn.bias` is a weight.
        anchored = re.compile(rf"(?:(?<![^.])|(?=\.))(?:{pattern})")
        yield Ignored(scope, anchored, f"tensors that {type(module).__name__} declares unneeded")
