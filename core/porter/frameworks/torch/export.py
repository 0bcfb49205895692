"""Export a torch module to ONNX with torch's own exporter, under the names that its users expect."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from traceback import walk_tb
from typing import Any

import onnx_ir as ir
import torch

from porter.declare.probes import Tap
from porter.frameworks.torch import decoding, guards, library, running, tapping
from porter.running.calling import reporting_model_errors
from porter.running.exporting import (
    BATCH,
    LENGTH,
    PAST,
    PRESENT,
    AxisSizes,
    Blueprint,
    DeclaredShape,
    ExporterFailed,
    WrittenGraph,
    output_name,
)
from porter.running.outputs import pick
from porter.running.recorder import leaves
from porter.support.arrays import listed
from porter.support.errors import PorterError

# The exporter built on torch.export starts here. Older opsets need the one that traces.
_FIRST_DYNAMO_OPSET = 18
_INLINE_BYTES = 1_900_000_000
_PAST_LENGTH, _TOTAL_LENGTH = "past_length", "total_length"
# torch takes a size of 0 or 1 for a constant.
_TRACED_PAST = 3
_MASK = "attention_mask"
_LONGEST_REASON = 300
_NO_CACHE = "The file has no cache of keys and values, so each call computes the whole sequence."


class _Flat(torch.nn.Module):
    """The model as its file will be: tensors in, and tensors out.

    It returns the probes too, which is the only way to keep them through optimisation.
    """

    def __init__(self, model: torch.nn.Module, blueprint: Blueprint) -> None:
        super().__init__()
        self.model = model
        self.is_script = isinstance(model, torch.jit.ScriptModule)
        self._taps = sorted(blueprint.taps, key=lambda tap: tap.output is None)
        example = running.as_tensors(model, blueprint.example)
        self._keys = list(example) if isinstance(example, Mapping) else None
        self.example = dict(zip(_input_names(model, example, blueprint), listed(example), strict=True))
        self._own_count = len(self.example)
        #: For each input, the name of each free axis.
        self.axes: dict[str, dict[int, str]] = {name: {} for name in self.example}
        for free in blueprint.axes:
            for array, axis in free.places:
                self.axes[list(self.example)[array]][axis] = free.name
        if self.axes.get("input_ids", {}).get(1) == LENGTH and isinstance(example, Mapping):
            self._add_cache(decoding.cached_tensors(model, example))
        # What the first call shows. torch's exporter undoes any change to a module's own attributes.
        self.first_call = _FirstCall()

    @property
    def has_cache(self) -> bool:
        return len(self.example) > self._own_count

    def _add_cache(self, cached: Mapping[str, torch.Tensor]) -> None:
        of_batch = {0: BATCH} if 0 in self.axes["input_ids"] else {}
        for slot, tensor in cached.items():
            self.example[PAST + slot] = tensor.new_zeros(*tensor.shape[:2], _TRACED_PAST, tensor.shape[3])
            self.axes[PAST + slot] = {**of_batch, 2: _PAST_LENGTH}
        if cached and _MASK in self.example:
            self.example[_MASK] = torch.nn.functional.pad(self.example[_MASK], (_TRACED_PAST, 0), value=1)
            self.axes[_MASK][1] = _TOTAL_LENGTH

    def runs(self, sizes: AxisSizes) -> list[AxisSizes]:
        """A decoder takes a sequence as one prompt, or its last token from the cache."""
        if not self.has_cache:
            return [sizes]
        total = sizes[LENGTH]
        return [{**sizes, LENGTH: new, _PAST_LENGTH: total - new, _TOTAL_LENGTH: total} for new in (total, 1)]

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        first = self.first_call
        # After an error the exporter tries other ways, some of which keep one side of a branch on the values.
        if first.error:
            raise first.error
        try:
            outputs = self._outputs(tensors)
        except Exception as error:
            first.error = error
            raise
        if not first.outputs:
            first.inputs = {name: tuple(tensor.shape) for name, tensor in zip(self.example, tensors, strict=True)}
            first.outputs = {name: tuple(tensor.shape) for name, tensor in outputs.items()}
        return tuple(outputs.values())

    def _outputs(self, tensors: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        own, past = tuple(tensors[: self._own_count]), tensors[self._own_count :]
        arguments = own if self._keys is None else dict(zip(self._keys, own, strict=True))
        seen: dict[str, torch.Tensor] = {}

        def keep(tap: Tap, value: object) -> None:
            tensor = pick(value, 0)
            if tap.chunk:
                which, count = tap.chunk
                tensor = tensor.chunk(count, -1)[which]
            seen.setdefault(tap.probe, tensor.clone())

        present: dict[str, torch.Tensor] = {}
        with ExitStack() as stack:
            tapping.hook(self.model, self._taps, keep, stack)
            if past and isinstance(arguments, dict):
                result, present = decoding.with_cache(self.model, arguments, past)
            else:
                result = running.call(self.model, arguments)
        if self._taps:
            named = {output_name(tap): pick(result, tap.output) for tap in self._taps if tap.output is not None}
        else:
            named = {self._name_for(path): tensor for path, tensor in leaves(_with_numbers_as_tensors(result))}
        probes = {tap.probe: seen[tap.probe] for tap in self._taps if tap.output is None}
        return named | {PRESENT + slot: tensor for slot, tensor in present.items()} | probes

    def _name_for(self, path: str) -> str:
        name = f"output_{path}".rstrip("_") if not path or path[0].isdigit() else path
        return f"{name}_out" if name in self.example else name


class _FirstCall:
    """The shapes that a call saw, which are symbolic during an export, or its error."""

    def __init__(self) -> None:
        self.inputs: dict[str, tuple[Any, ...]] = {}
        self.outputs: dict[str, tuple[Any, ...]] = {}
        self.error: Exception | None = None

    def symbols(self, axes: Mapping[str, Mapping[int, str]]) -> dict[Any, str]:
        """The name of the axis for each of torch's symbols."""
        sizes = [(shape[axis], free) for name, shape in self.inputs.items() for axis, free in axes[name].items()]
        return {size.node._expr: free for size, free in reversed(sizes) if isinstance(size, torch.SymInt)}


def _with_numbers_as_tensors(result: Any) -> Any:
    """A model may return a size or a count beside its tensors."""
    if type(result) is tuple:
        return tuple(map(_with_numbers_as_tensors, result))
    if type(result) is dict:
        return {key: _with_numbers_as_tensors(value) for key, value in result.items()}
    if isinstance(result, int | torch.SymInt):
        return torch.scalar_tensor(result, dtype=torch.int64)
    return torch.scalar_tensor(result) if isinstance(result, float | torch.SymFloat) else result


def _input_names(model: torch.nn.Module, example: running.Tensors, blueprint: Blueprint) -> list[str]:
    if isinstance(example, Mapping):
        return list(example)
    if blueprint.input_name and len(example) == 1:
        return [blueprint.input_name]
    if isinstance(model, torch.jit.ScriptModule):
        names = [argument.name for argument in model.forward.schema.arguments[1:]]
    else:
        parameters = inspect.signature(model.forward).parameters.values()
        names = [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
    if len(names) >= len(example):
        return names[: len(example)]
    return ["input"] if len(example) == 1 else [f"input_{number}" for number in range(len(example))]


def _refusal(error: BaseException) -> PorterError:
    while error.__cause__:
        error = error.__cause__
    places = [(frame.f_code.co_filename, number) for frame, number in walk_tb(error.__traceback__)]
    where = f"\n  {line}" if (line := guards.line_among(reversed(places))) else ""
    if "DataDependent" in type(error).__name__:
        return PorterError(
            f"torch cannot export the model, because its Python code depends on the values in a tensor:{where}\n"
            "Write that with torch.where or torch.cond."
        )
    reason = str(error).strip().partition("\n")[0][:_LONGEST_REASON]
    return ExporterFailed(
        f"torch cannot export the model ({type(error).__name__}: {reason}){where}\n"
        "Write the operation in another way, or export the model's torch.jit.script."
    )


def _captured(flat: _Flat, output_names: Sequence[str], opset: int) -> ir.Model:
    # With AUTO, an axis that cannot stay free is no error.
    shapes = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in flat.axes.values())
    program = torch.onnx.export(
        flat,
        tuple(flat.example.values()),
        dynamo=True,
        dynamic_shapes=(shapes,),
        input_names=list(flat.example),
        output_names=output_names,
        opset_version=opset,
        verbose=False,
    )
    model: ir.Model = program.model
    return model


def _traced(flat: _Flat, output_names: Sequence[str], opset: int, path: Path) -> ir.Model:
    names = {"input_names": list(flat.example), "output_names": output_names}
    model, tensors = flat.model if flat.is_script else flat, tuple(flat.example.values())
    # This exporter ends the process if it makes its own constants on a GPU.
    with torch.device("cpu"):
        torch.onnx.export(model, tensors, str(path), dynamo=False, dynamic_axes=flat.axes, opset_version=opset, **names)
    return ir.load(path)


def _graph(flat: _Flat, output_names: Sequence[str], opset: int, path: Path) -> ir.Model:
    """The older exporter does not tell what it assumed, so the model is captured even where that one is used."""
    if flat.is_script:
        return _traced(flat, output_names, opset, path)
    flat.first_call = _FirstCall()
    # The newer exporter bakes the length into what follows a recurrent layer.
    if opset >= _FIRST_DYNAMO_OPSET and not any(isinstance(part, torch.nn.RNNBase) for part in flat.modules()):
        return _captured(flat, output_names, opset)
    try:
        _captured(flat, output_names, max(opset, _FIRST_DYNAMO_OPSET))
    except Exception:
        if not flat.first_call.outputs:
            raise
    return _traced(flat, output_names, opset, path)


def _declare(model: ir.Model, flat: _Flat, symbols: Mapping[Any, str]) -> None:
    """Name the free axes. The shapes inside rest on what the exporter assumed, so the runtime must infer its own."""
    for node in model.graph.all_nodes():
        for value in node.outputs:
            value.shape = None
    for value, (name, tensor) in zip(model.graph.inputs, flat.example.items(), strict=True):
        value.shape = ir.Shape([flat.axes[name].get(axis, size) for axis, size in enumerate(tensor.shape)])
    for value, (name, shape) in zip(model.graph.outputs, flat.first_call.outputs.items(), strict=False):
        sizes = [_declared_size(size, symbols, f"{name}_axis_{axis}") for axis, size in enumerate(shape)]
        if flat.is_script:
            sizes = [f"{name}_axis_{axis}" for axis in range(len(shape))]
        elif name.startswith(PRESENT):
            sizes[2] = _TOTAL_LENGTH
        value.shape = ir.Shape(sizes)


def _declared_size(size: Any, symbols: Mapping[Any, str], otherwise: str) -> int | str:
    if not isinstance(size, torch.SymInt):
        return int(size)
    if size.node._expr in symbols:
        return symbols[size.node._expr]
    return int(size.node.expr) if size.node.expr.is_number else symbols.get(size.node.expr, otherwise)


def _without_traces_of_export(model: ir.Model) -> dict[str, str]:
    """Take out the wrapper's name, and the stack traces with their local paths. Give the model's line by node."""
    lines = {}
    for node in model.graph.all_nodes():
        lines[node.name or ""] = guards.line_in(node.metadata_props.get("pkg.torch.onnx.stack_trace", ""))
        node.metadata_props.clear()
    model.graph.metadata_props.clear()
    taken = set(ir.convenience.create_value_mapping(model.graph))
    for name, value in list(model.graph.initializers.items()):
        if (own := name.removeprefix("model.")) not in taken:
            value.name = own
    return lines


def _shapes(values: Sequence[ir.Value]) -> dict[str, DeclaredShape]:
    return {
        value.name or "": [size if isinstance(size, int) else str(size) for size in value.shape or ()]
        for value in values
    }


def export(model: torch.nn.Module, blueprint: Blueprint, path: Path) -> WrittenGraph:
    log, opset = guards.GuardLog(_Flat.forward.__code__), blueprint.opset
    with running.quietly(), running.undisturbed(model), library.exportable(model):
        flat = _Flat(running.uncompiled(model), blueprint)
        flat.training = False
        with running.undisturbed(model), reporting_model_errors("the model failed on the inputs to trace it on"):
            flat(*flat.example.values())
        output_names = list(flat.first_call.outputs)
        try:
            with log.listening():
                exported = _graph(flat, output_names, opset, path)
        except Exception as error:
            raise _refusal(flat.first_call.error or error) from None
    inputs = _shapes(exported.graph.inputs)
    if exported.opset_imports[""] != opset:
        raise PorterError(f"torch cannot export this model at opset {opset}. Try --opset {_FIRST_DYNAMO_OPSET}.")
    symbols = flat.first_call.symbols(flat.axes)
    del exported.graph.outputs[len(output_names) - sum(tap.output is None for tap in blueprint.taps) :]
    _declare(exported, flat, symbols)
    lines = _without_traces_of_export(exported)
    if blueprint.note:
        exported.metadata_props["porter"] = blueprint.note
    size = sum(value.const_value.nbytes for value in exported.graph.initializers.values() if value.const_value)
    ir.save(exported, path, external_data=f"{path.name}.data" if size > _INLINE_BYTES else None)
    follows = dict.fromkeys((_PAST_LENGTH, _TOTAL_LENGTH), LENGTH)
    constant = [
        free for name, axes in flat.axes.items() for axis, free in axes.items() if type(inputs[name][axis]) is int
    ]
    return WrittenGraph(
        inputs=_shapes(exported.graph.inputs),
        outputs=_shapes(exported.graph.outputs),
        constant_axes=list(dict.fromkeys(follows.get(free, free) for free in constant)),
        guards=list(log.guards(symbols, flat.runs, follows)),
        lines=lines,
        notes=[_NO_CACHE] if decoding.generates(model) and not flat.has_cache else [],
    )
