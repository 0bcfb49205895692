"""Port a recognised source: plan, write, prove, and only then hand over."""

from porter.catalogue.registry import Registry
from porter.frameworks.compose import FOLDER
from porter.frameworks.onnx.flavour import exported
from porter.jobs.port import output as outputs
from porter.jobs.port import stock
from porter.jobs.port.job import Delivery
from porter.jobs.port.request import PortRequest
from porter.jobs.port.result import Port
from porter.jobs.port.source import Source
from porter.mapping.plan import retarget
from porter.support.errors import PorterError
from porter.verdict.report import Report

_OLDEST_OPSET = 7


def port_source(registry: Registry, source: Source, request: PortRequest, *, trim: bool = False) -> Port:
    output = outputs.choose(registry, source, request.to, request.out, own_class=bool(request.into))
    notes = [*source.notes, *_trim_notes(source, trim)]
    plan = source.plan(retarget(source.model, output.flavour, trim=trim))
    if output.format == FOLDER:
        plan.narrow_to_folder()
    if request.opset is not None and (not output.is_export or request.opset < _OLDEST_OPSET):
        raise PorterError(f"--opset is for --to onnx, and takes {_OLDEST_OPSET} or more.")
    if output.is_export:
        # The graph has any patch built in.
        target, departures = exported(plan.target), stock.Stock()
    else:
        target, departures = plan.target, stock.departures(plan.target)
    result = Port(Report(assumptions=source.assumptions()), source, plan, target, departures, _into=request.into)
    if not request.dry_run:
        Delivery(registry, request, output, result, trim).run()
    result.report.notes[:0] = notes
    return result


def _trim_notes(source: Source, trim: bool) -> list[str]:
    rule = source.model.architecture.trim
    if rule is None:
        return []
    used = {size for layer in source.model.layers() for shape in layer.tensors.values() for size in shape}
    amount = f"{rule.length} {rule.dimensions[0]}"
    if any(name in used and source.model.settings[name] == rule.length for name in rule.dimensions):
        state = "It was dropped." if trim else f"It was kept; --option {rule.option}=drop removes it."
        return [f"{amount}: {rule.help}. {state}"]
    if trim:
        raise PorterError(f"{rule.option}=drop is for {amount}, which {source.label} does not have.")
    return []
