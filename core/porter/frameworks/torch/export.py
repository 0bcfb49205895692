"""Export a torch module to ONNX, with its probes as named tensors."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

from porter.declare.probes import Tap
from porter.running.outputs import pick
from porter.support.arrays import Array
from porter.support.errors import PorterError

# The exporter built on torch.export starts here. Older opsets need the one that traces.
_FIRST_DYNAMO_OPSET = 18
_INLINE_BYTES = 1_900_000_000


class _Tapped(torch.nn.Module):
    """Returns the probes as outputs, which is the one way to keep them through every optimisation."""

    def __init__(self, model: Any, taps: Sequence[Tap]) -> None:
        super().__init__()
        self.model, self.taps = model, taps

    def forward(self, x: Any) -> Any:
        modules, seen = dict(self.model.named_modules()), dict[str, Any]()

        def keep(tap: Tap, value: Any) -> None:
            tensor = pick(value, 0)
            seen.setdefault(tap.probe, (tensor.chunk(tap.chunk[1], -1)[tap.chunk[0]] if tap.chunk else tensor).clone())

        with ExitStack() as stack:
            for tap in self.taps:
                if tap.output is None:
                    module = modules[f"{tap.at}.{tap.inside}".rstrip(".")]
                    register = module.register_forward_pre_hook if tap.before else module.register_forward_hook
                    stack.enter_context(register(lambda _, *given, tap=tap: keep(tap, given[-1])))
            outputs = self.model(x)
        return tuple(seen[tap.probe] if tap.output is None else pick(outputs, tap.output) for tap in self.taps)


def export(model: Any, examples: Sequence[Array], taps: Sequence[Tap], path: Path, opset: int, note: str) -> None:
    """The first example that the model runs on is traced. If that is not the last, its sides are dynamic."""
    taps = sorted(taps, key=lambda tap: tap.output is None)
    tapped, names = _Tapped(model, taps).eval(), [tap.probe for tap in taps]
    for position, example in enumerate(examples, 1):
        try:
            with torch.no_grad():
                tapped(x := torch.tensor(example))
            break
        except Exception:
            if position == len(examples):
                raise
    axes = {0: "batch", **({2: "height", 3: "width"} if position < len(examples) else {})}
    options = {"input_names": ["input"], "output_names": names, "opset_version": opset}
    if opset >= _FIRST_DYNAMO_OPSET:
        exported = torch.onnx.export(tapped, (x,), dynamo=True, dynamic_shapes=[axes], verbose=False, **options).model
    else:
        outputs = {name: {0: "batch"} for name in names}
        torch.onnx.export(tapped, (x,), str(path), dynamo=False, dynamic_axes={"input": axes, **outputs}, **options)
        exported = ir.load(path)
    if exported.opset_imports[""] != opset:
        raise PorterError(f"torch cannot export this model at opset {opset}. Try --opset {_FIRST_DYNAMO_OPSET}.")
    del exported.graph.outputs[sum(tap.output is not None for tap in taps) :]
    for node in exported.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with local paths
    exported.metadata_props["porter"] = note
    size = sum(value.const_value.nbytes for value in exported.graph.initializers.values() if value.const_value)
    ir.save(exported, path, external_data=f"{path.name}.data" if size > _INLINE_BYTES else None)
