"""Export a torch module to ONNX, with its probes as named tensors."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import onnx_ir as ir
import torch

from porter.declare.inputs.kind import Example
from porter.declare.probes import Tap
from porter.frameworks.torch import running, tapping
from porter.running.outputs import pick
from porter.support.arrays import listed
from porter.support.errors import PorterError

# The exporter built on torch.export starts here. Older opsets need the one that traces.
_FIRST_DYNAMO_OPSET = 18
_INLINE_BYTES = 1_900_000_000


class _Tapped(torch.nn.Module):
    """Wraps a model to return its probes as outputs, which is the only way to keep them through optimisation."""

    def __init__(self, model: torch.nn.Module, taps: Sequence[Tap], names: Sequence[str]) -> None:
        """`names` are those of the model's inputs, if it has several."""
        super().__init__()
        self.model = model
        self.taps = taps
        self.names = names

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        seen: dict[str, torch.Tensor] = {}

        def keep(tap: Tap, value: object) -> None:
            tensor = pick(value, 0)
            if tap.chunk:
                which, count = tap.chunk
                tensor = tensor.chunk(count, -1)[which]
            seen.setdefault(tap.probe, tensor.clone())

        with ExitStack() as stack:
            tapping.hook(self.model, self.taps, keep, stack)
            outputs = running.call(self.model, dict(zip(self.names, tensors, strict=True)) if self.names else tensors)
        return tuple(seen[tap.probe] if tap.output is None else pick(outputs, tap.output) for tap in self.taps)


def _tensors(example: Example) -> tuple[torch.Tensor, ...]:
    return tuple(torch.tensor(values) for values in listed(example.inputs))


def _first_that_runs(tapped: _Tapped, examples: Sequence[Example]) -> Example:
    for example in examples[:-1]:
        with suppress(Exception), torch.no_grad():  # a model may take one size only
            tapped(*_tensors(example))
            return example
    return examples[-1]


def _exported(tapped: _Tapped, example: Example, path: Path, opset: int) -> ir.Model:
    tensors, axes = _tensors(example), dict(example.free_axes)
    input_names = list(tapped.names) or ["input"]
    output_names = [tap.probe for tap in tapped.taps]
    options = {"input_names": input_names, "output_names": output_names, "opset_version": opset}
    if opset >= _FIRST_DYNAMO_OPSET:
        shapes = ((axes,) * len(tensors),)
        program = torch.onnx.export(tapped, tensors, dynamo=True, dynamic_shapes=shapes, verbose=False, **options)
        model: ir.Model = program.model
        return model
    free_axes = dict.fromkeys(input_names, axes) | {name: {0: "batch"} for name in output_names}
    torch.onnx.export(tapped, tensors, str(path), dynamo=False, dynamic_axes=free_axes, **options)
    return ir.load(path)


def export(
    model: torch.nn.Module, examples: Sequence[Example], taps: Sequence[Tap], path: Path, opset: int, note: str
) -> None:
    """Export the model, tracing it on the first example that it accepts."""
    taps = sorted(taps, key=lambda tap: tap.output is None)
    inputs = examples[0].inputs
    tapped = _Tapped(model, taps, list(inputs) if isinstance(inputs, Mapping) else []).eval()
    exported = _exported(tapped, _first_that_runs(tapped, examples), path, opset)
    if exported.opset_imports[""] != opset:
        raise PorterError(f"torch cannot export this model at opset {opset}. Try --opset {_FIRST_DYNAMO_OPSET}.")
    del exported.graph.outputs[sum(tap.output is not None for tap in taps) :]
    for node in exported.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with local paths
    exported.metadata_props["porter"] = note
    size = sum(value.const_value.nbytes for value in exported.graph.initializers.values() if value.const_value)
    ir.save(exported, path, external_data=f"{path.name}.data" if size > _INLINE_BYTES else None)
