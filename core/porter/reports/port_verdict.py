"""The verdict on a port, in one screen."""

import collections
import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING

from porter.declare.spellings import spelled
from porter.frameworks.compose import arguments
from porter.mapping.plan import Plan
from porter.support.text import entry, table
from porter.verdict.text import findings, headline_of_pass, headline_without_pass

if TYPE_CHECKING:
    from porter.jobs.port.job import Port


def _accounts(plan: Plan) -> Iterator[str]:
    read, written = ({getattr(step, side) for step in plan.steps} - {None} for side in ("source", "target"))
    # The pieces of a tensor that both sides fuse are one step to the reader.
    distinct = {(step.action, step.source, step.target) for step in plan.steps}
    counts = collections.Counter[str](action for action, _, _ in distinct)
    words = {"map": "mapped", "tie": "tied", "fill": "filled with a constant", "fold": "folded", "drop": "dropped"}
    written_as = ", ".join(f"{counts[action]} {words[action]}" for action in ("map", "tie", "fill") if counts[action])
    not_written = [f"{counts[action]} {words[action]}" for action in ("fold", "drop") if counts[action]]
    yield ", ".join([f"{len(read)} read", *not_written, f"{len(written)} written ({written_as})"])
    for what, inference_only in plan.folds.items():
        yield f"folded {what} (exact in inference only)" if inference_only else f"folded {what}"
    reasons = collections.Counter(step.detail for step in plan.steps if step.action == "drop")
    if reasons:
        yield "dropped: " + "; ".join(f"{count} × {reason}" for reason, count in reasons.most_common())


def _traits(traits: dict[str, object]) -> str:
    return ", ".join(f"{name}={spelled(value)}" for name, value in traits.items())


def _headline(result: "Port") -> str:
    if result.passed is None:
        return "Ported, but NOT PROVEN: --no-verify skipped the proof"
    if not result.passed:
        return f"{headline_without_pass(result.report)}. No weights were written."
    return headline_of_pass(result.report, f"the port gives the same outputs as the source, in {_what_ran(result)}")


def _what_ran(result: "Port") -> str:
    stock, flavour = result._stock, result._plan.target.flavour
    if runtime := result._output.runtime():
        return runtime
    if result._into:
        return f"your own class, {result._into}"
    if flavour.rewritten and not stock.patches and not stock.arguments:
        return f"{flavour.name}'s model as the plugin rewrote it"
    # Agreeing with the default class on the test inputs does not make the model that class.
    if stock.patches:
        return f"the {flavour.name} class, with its {' and '.join(stock.patches)} patched by load()"
    if stock.arguments:
        return f"the {flavour.name} class, built with {_traits(stock.arguments)}"
    return f"the unmodified {flavour.name} class"


def _stock_warning(result: "Port") -> list[str]:
    """Warn if the library's class, as most people build it, would load these weights and answer wrongly."""
    stock = result._stock
    plain_class = f"the {result._plan.target.flavour.name} class with its default arguments"
    advice = "Build the model with load(), from the written loader."
    if stock.default_agrees is None and result.passed is None:
        return [f"{plain_class} lacks {_traits(stock.arguments | stock.patches)}, and may answer wrongly.", advice]
    if stock.default_agrees is False:
        size = "in shape" if stock.default_error is None else f"by a relative error of {stock.default_error:.2g}"
        return [f"{plain_class} loads these weights, but its outputs are off {size}.", advice]
    return []


def facts(result: "Port") -> list[str]:
    """The lines that the HTML page shows under the headline."""
    warning = _stock_warning(result)
    stock = [f"Warning: {' '.join(warning)}"] if warning else []
    return [
        f"Source: {result._source.label} ({result._plan.source})",
        *_accounts(result._plan),
        *stock,
        *result.adaptations,
    ]


def of_port(result: "Port") -> Iterator[str]:
    source, plan = result._source, result._plan
    yield _headline(result)
    yield from entry("source", [f"{source.label} ({plan.source})"])
    yield from entry("tensors", _accounts(plan))
    yield from entry("adapted", result.adaptations)
    yield from entry("warning", _stock_warning(result))
    yield from findings(result.report)
    if result.output and result.loader:
        kind = plan.target.input_kind
        if steps := kind.described(plan.target):
            assumed = " (assumed)" if "preprocess" in source.assumed else ""
            yield from entry("input", [f"{steps}{assumed}; preprocess() turns images into that"])
        yield from entry("wrote", [f"{result.output}, {result.loader}, {result.record}"])
        folder = f", in {result.loader.parent}" if result.loader.parent.name else ""
        yield f"Load it{folder}:"
        if preprocessing := kind.preprocessing(plan.target):
            yield f"  from {result.loader.stem} import load, preprocess"
            yield f"  outputs = load()(preprocess({preprocessing.argument}))"
        else:
            yield f"  from {result.loader.stem} import load"
            yield f"  outputs = load()({arguments(plan.target)})"
    elif result.output:
        yield from entry("wrote", [f"{result.output}, {result.record}"])
        yield "Run it:"
        yield f"  llama-cli -m {shlex.quote(str(result.output))}"
    if source.untrained:
        name = plan.source.architecture.name
        yield f"These weights are untrained. Port a real file with: porter port {name} YOUR_FILE"


def of_plan(result: "Port") -> Iterator[str]:
    plan = result._plan
    yield f"Plan for {result._source.label} ({plan.source}) to {plan.target.flavour.name}. Nothing was written."
    rows = [(step.action, step.source or "-", step.target or "-", step.detail) for step in plan.steps]
    yield from table([("action", "source", "target", "how"), *rows], "  ")
    yield from entry("tensors", _accounts(plan))
    yield from findings(result.report)
