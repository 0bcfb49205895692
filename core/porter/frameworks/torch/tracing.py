"""Record every layer of a torch module, and every operation between them."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from porter.running.arrays import copied
from porter.running.calling import call_with
from porter.running.protocol import Call, Inputs, Trace
from porter.running.recorder import Recorder, leaves
from porter.support.arrays import Array

_KINDS = {
    "conv_transpose": (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    "conv": (nn.Conv1d, nn.Conv2d, nn.Conv3d),
    "dense": nn.Linear,
    "batch_norm": (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    "layer_norm": (nn.LayerNorm, nn.RMSNorm),
    "group_norm": (nn.GroupNorm, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
    "prelu": nn.PReLU,
    "embedding": nn.Embedding,
    "lstm": nn.LSTM,
    "gru": nn.GRU,
    "rnn": nn.RNN,
    "attention": nn.MultiheadAttention,
}
_EPSILONS = ("eps", "epsilon", "variance_epsilon")
# They read a tensor's shape or type, not its values.
_NO_DATAFLOW = ("__get__", "new_", "_like")


def _kind(module: Any) -> str | None:
    """None for a module that only holds others."""
    known = next((kind for kind, classes in _KINDS.items() if isinstance(module, classes)), None)
    return known or (None if next(module.children(), None) is not None else "other")


def _config(module: Any) -> dict[str, Any]:
    config = {
        key: getattr(module, key)
        for key in ("stride", "dilation", "groups")
        if isinstance(module, nn.modules.conv._ConvNd)
    }
    for key in _EPSILONS:
        if isinstance(getattr(module, key, None), float):
            config["epsilon"] = getattr(module, key)
    if isinstance(module, nn.RNNBase):
        config["functions"] = (getattr(module, "nonlinearity", "tanh"), "sigmoid")
    return config | {"training": module.training, "heads": getattr(module, "num_heads", None)}


def state_of(module: Any, prefix: str = "") -> dict[str, Any]:
    """The float tensors of a state dict, themselves and not copies."""
    state = module.state_dict(prefix=prefix, keep_vars=True)
    return {name: one for name, one in state.items() if isinstance(one, torch.Tensor) and one.is_floating_point()}


@contextmanager
def undisturbed(model: Any, weights: Mapping[str, Array] | None = None) -> Iterator[None]:
    """Run without gradients or TF32, and undo what running in training mode does to the buffers."""
    state = state_of(model) if weights else {}
    kept = [(one, one.detach().clone()) for one in [*model.buffers(), *(state[name] for name in weights or ())]]
    switches = [(torch.backends.cuda.matmul, "allow_tf32"), (torch.backends.cudnn, "allow_tf32")]
    with ExitStack() as stack, torch.no_grad():
        for owner, name in switches:
            if hasattr(owner, "fp32_precision"):
                # Newer versions refuse to read the old switch once the new one has been set.
                owners = [owner, *(getattr(owner, part) for part in ("conv", "rnn") if hasattr(owner, part))]
                for one in owners:
                    stack.callback(setattr, one, "fp32_precision", one.fp32_precision)
                for one in owners:
                    one.fp32_precision = "ieee"
            else:
                stack.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, False)
        try:
            for name, values in (weights or {}).items():
                state[name].copy_(torch.tensor(np.ascontiguousarray(values)).reshape(values.shape))
            yield
        finally:
            for tensor, values in kept:
                if not torch.equal(tensor, values):
                    tensor.copy_(values)


def _tensors(model: Any, inputs: Inputs) -> Any:
    """On the model's own device, and in its own float type."""
    like = next((one for one in [*model.parameters(), *model.buffers()] if one.is_floating_point()), torch.empty(0))

    def convert(values: Array) -> Any:
        dtype = like.dtype if values.dtype.kind == "f" else torch.int64 if values.dtype.kind == "i" else None
        return torch.tensor(np.ascontiguousarray(values), dtype=dtype, device=like.device).reshape(values.shape)

    if isinstance(inputs, Mapping):
        return {key: convert(values) for key, values in inputs.items()}
    return tuple(map(convert, inputs)) if isinstance(inputs, tuple) else (convert(inputs),)


class _Operations(TorchFunctionMode):
    def __init__(self, recorder: Recorder, scopes: list[str]) -> None:
        super().__init__()
        self._recorder, self._scopes = recorder, scopes

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **(kwargs or {})), getattr(function, "__name__", "operation")
        reads_values = not any(word in name for word in _NO_DATAFLOW) or (
            name == "__get__" and isinstance(result, torch.Tensor)
        )
        if not self._recorder.depth and reads_values:
            self._recorder.operation(
                self._scopes[-1], name.strip("_"), (args, kwargs), args[0] if name == "__setitem__" else result
            )
        return result


def trace(model: Any, inputs: Inputs, weights: Mapping[str, Array] | None, inner: bool) -> Trace:
    recorder, scopes, open_calls = Recorder("torch", copied), [""], list[Call]()

    def before(name: str, module: Any, args: Any, kwargs: Any) -> None:
        kind = _kind(module)
        scopes.append(name)
        if kind == "other" and not name:
            return  # a model of one module is all operations
        recorder.depth += bool(kind or recorder.depth)
        if recorder.depth == 1 and kind:
            call = recorder.begin(name or type(module).__name__, kind, type(module).__name__, (args, kwargs))
            call.weights = {key: copied(one) for key, one in state_of(module, f"{name}." * bool(name)).items()}
            call.config = _config(module)
            if call.weights or "epsilon" in call.config:
                call.handle = (module, name, _cloned(args), _cloned(kwargs))
            open_calls.append(call)

    def after(module: Any, _: Any, result: Any) -> None:
        scopes.pop()
        if recorder.depth == 1:
            call = open_calls.pop()
            if isinstance(module, nn.RNNBase):
                _end_recurrent(recorder, call, result)
            else:
                recorder.end(call, result)
        recorder.depth = max(recorder.depth - 1, 0)

    tensors, state = _tensors(model, inputs), state_of(model)
    with ExitStack() as stack:
        stack.enter_context(undisturbed(model, weights))
        if inner and not isinstance(model, torch.jit.ScriptModule):
            for name, tensor in state.items():
                recorder.weight(tensor, name, tensor)
            recorder.inputs(tensors if isinstance(inputs, Mapping | tuple) else tensors[0])
            for name, module in model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    stack.enter_context(
                        module.register_forward_pre_hook(lambda *seen, name=name: before(name, *seen), with_kwargs=True)
                    )
                    stack.enter_context(module.register_forward_hook(after, prepend=True))
            stack.enter_context(_Operations(recorder, scopes))
        result = call_with(model, model.forward, tensors)
    unique = {id(tensor): name for name, tensor in reversed(state.items())}
    return recorder.finish(result, [name for name in state if name in unique.values()] if recorder.calls else ())


def _cloned(value: Any) -> Any:
    """A later layer may change these in place."""
    if isinstance(value, dict):
        return {key: _cloned(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_cloned, value))
    return value.clone() if isinstance(value, torch.Tensor) else value


def _single_layer(module: Any, level: int) -> Any:
    size = module.input_size if level == 0 else module.hidden_size * (1 + module.bidirectional)
    extra = {"nonlinearity": module.nonlinearity} if isinstance(module, nn.RNN) else {}
    base = next(kind for kind in (nn.LSTM, nn.GRU, nn.RNN) if isinstance(module, kind))
    options = {"bias": module.bias, "batch_first": module.batch_first, "bidirectional": module.bidirectional, **extra}
    with torch.random.fork_rng([]):
        single = base(size, module.hidden_size, **options).to(module.weight_ih_l0)
    single.load_state_dict({name: getattr(module, name.replace("_l0", f"_l{level}")) for name in single.state_dict()})
    return single.eval()


def _sequence_and_last(result: Any) -> list[Any]:
    hidden = result[1][0] if isinstance(result[1], tuple) else result[1]
    return [result[0], torch.cat(list(hidden), -1)]


def _end_recurrent(recorder: Recorder, whole: Call, result: Any) -> None:
    """Keras has a layer for each level of the stack, so torch's one module is recorded level by level too."""
    module, name, args, kwargs = whole.handle
    if len(args) != 1 or kwargs or not isinstance(args[0], torch.Tensor) or getattr(module, "proj_size", 0):
        whole.kind = "other"
        recorder.end(whole, result)
        return
    x, call = args[0], whole
    for level in range(module.num_layers):
        outputs = _sequence_and_last(_single_layer(module, level)(x))
        weights = {
            key: one for key, one in whole.weights.items() if key.removesuffix("_reverse").endswith(f"_l{level}")
        }
        parents = [call] if level else whole.parents
        call = Call(
            whole.name,
            whole.kind,
            whole.label,
            "torch",
            parents,
            [copied(x)],
            [],
            weights,
            whole.config | {"level": level},
            (module, name, (x,), {}),
        )
        # The top level gives what the module really gave, with any dropout between the levels.
        directions = 1 + module.bidirectional
        hidden = (result[1][0] if isinstance(result[1], tuple) else result[1])[-directions:]
        recorder.end(call, _sequence_and_last((result[0], hidden)) if level == module.num_layers - 1 else outputs)
        x = outputs[0]
    recorder.alias(result[1], call)


def rerun(call: Call, weights: Mapping[str, Array] | None, config: Mapping[str, Any]) -> list[Array]:
    module, name, args, kwargs = call.handle
    twin = copy.deepcopy(module).float().eval()
    for key in _EPSILONS:
        if "epsilon" in config and hasattr(twin, key):
            setattr(twin, key, config["epsilon"])

    def widened(value: Any) -> Any:
        return value.float() if isinstance(value, torch.Tensor) and value.is_floating_point() else value

    with undisturbed(twin, {key.removeprefix(f"{name}."): values for key, values in (weights or {}).items()}):
        if "level" in call.config:
            return [
                copied(one) for one in _sequence_and_last(_single_layer(twin, call.config["level"])(widened(args[0])))
            ]
        return [
            copied(one)
            for _, one in leaves(twin(*map(widened, args), **{key: widened(one) for key, one in kwargs.items()}))
        ]
