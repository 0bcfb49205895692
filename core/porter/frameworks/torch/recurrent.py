"""Trace a stacked torch RNN one level at a time, since Keras has a separate layer for each level."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from porter.running.calling import into_model
from porter.running.recorder import Recorder
from porter.running.trace import Call
from porter.support.arrays import copied


@dataclass(frozen=True)
class Handle:
    """A module and the arguments of its call, kept so that it can be run again."""

    module: nn.Module
    name: str
    positional: tuple[Any, ...]
    named: dict[str, Any]


def run_level(module: nn.RNNBase, level: int, sequence: torch.Tensor, state: Any = None) -> list[torch.Tensor]:
    """Run one level, and return its outputs and final state. `state` is the initial state of all the levels."""
    size = module.hidden_size * _directions(module) if level else module.input_size
    options = {"bias": module.bias, "batch_first": module.batch_first, "bidirectional": module.bidirectional}
    if isinstance(module, nn.RNN):
        options["nonlinearity"] = module.nonlinearity
    kind = next(kind for kind in (nn.LSTM, nn.GRU, nn.RNN) if isinstance(module, kind))
    with torch.random.fork_rng([]):
        single = kind(size, module.hidden_size, **options).to(module.weight_ih_l0)
    single.load_state_dict({name: getattr(module, name.replace("_l0", f"_l{level}")) for name in single.state_dict()})
    own = slice(level * _directions(module), (level + 1) * _directions(module))
    if state is not None:
        state = state[own] if torch.is_tensor(state) else tuple(part[own] for part in state)
    return _top_level(module, into_model(single.eval(), sequence, state))


def _directions(module: nn.RNNBase) -> int:
    return 2 if module.bidirectional else 1


def _top_level(module: nn.RNNBase, result: Any) -> list[torch.Tensor]:
    steps, state = result
    hidden = state[0] if isinstance(state, tuple) else state
    return [steps, torch.cat(list(hidden[-_directions(module) :]), -1)]


def record_levels(recorder: Recorder, whole: Call, result: Any) -> None:
    handle: Handle = whole.handle
    module = handle.module
    arguments = dict(zip(("input", "hx"), handle.positional, strict=False)) | handle.named
    sequence, state = arguments.get("input"), arguments.get("hx")
    plainly_called = len(handle.positional) <= 2 and arguments.keys() <= {"input", "hx"}
    if not plainly_called or not torch.is_tensor(sequence) or module.proj_size:
        whole.kind = "other"
        recorder.end(whole, result)
        return
    parents = whole.parents
    for level in range(module.num_layers):
        suffixes = (f"_l{level}", f"_l{level}_reverse")
        call = replace(
            whole,
            parents=parents,
            inputs=[copied(sequence)],
            outputs=[],
            weights={name: values for name, values in whole.weights.items() if name.endswith(suffixes)},
            config=whole.config | {"level": level},
            handle=replace(handle, positional=(sequence, state), named={}),
        )
        # For the top level, record the module's real output, which includes any dropout between the levels.
        is_top = level == module.num_layers - 1
        outputs = _top_level(module, result) if is_top else run_level(module, level, sequence, state)
        recorder.end(call, outputs)
        sequence, parents = outputs[0], [call]
    recorder.alias(result[1], call)
