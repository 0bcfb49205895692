"""Why a port or a verification failed. A cause is named only if undoing it makes the first bad probe agree."""

import itertools
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from porter.diagnosis import relation
from porter.diagnosis.causes.norm_epsilon import USUAL
from porter.formats.checkpoint import Array
from porter.frameworks.compose import compose
from porter.mapping import inputs
from porter.mapping.plan import Plan, retarget
from porter.mapping.table import expand
from porter.parity.report import Cause, Report
from porter.porting.live import Live
from porter.porting.options import spelled
from porter.porting.proof import Proof
from porter.running.worker import ModelFailed
from porter.support import progress
from porter.support.errors import PorterError

_MOST_GUESSES = 8
Hypothesis = tuple[Cause, dict[str, Any]]


def diagnose(proof: Proof, report: Report) -> None:
    """Sharpens the report's cause where it can."""
    failure = proof.tally.first_failure
    if failure is None or report.cause is None or report.cause.kind != "unknown":
        return
    if proof.target.model.flavour.runner == "onnx":
        return  # a graph has no traits to try; `porter compare` can look into it
    progress.say("Looking for the cause")
    actual = {name.removesuffix(":0"): values for name, values in proof.target.ask("weights").items()}
    # With the source at hand, the right traits and weights are known. With a reference, they are guessed.
    families = [_from_source(proof, actual), _traits(proof), _input(proof), _rearranged(proof, actual, failure.target)]
    for cause, changes in itertools.chain(*families):
        if failure.name not in proof.trial(**changes).failed:
            report.cause = cause
            return
    own = {name: values for name, values in actual.items() if name.startswith(failure.target) and values.size > 8}
    narrow = {relation.rounded_to(values, values) for values in own.values()}
    evidence = f" Its weights all fit in {narrow.pop()}." if len(narrow) == 1 and None not in narrow else ""
    hint = "" if isinstance(proof.oracle, Live) else " A reference holds no weights; the live source can say more."
    report.cause = Cause("unknown", f"{report.cause.message}. No other trait or layout mends it.{evidence}{hint}")


def _from_source(proof: Proof, actual: Mapping[str, Array]) -> Iterator[Hypothesis]:
    if not isinstance(proof.oracle, Live) or proof.oracle.model.flavour.runner == "onnx":
        return
    source, model = proof.oracle.source, proof.target.model
    try:
        plan = source.plan(retarget(source.model, model.flavour, trim=proof.trim))
    except PorterError:
        return
    traits = [
        one
        for one in model.architecture.traits
        if one.carried and plan.target.settings[one.name] != model.settings[one.name]
    ]
    for trait in traits:
        wanted, found = (spelled(one.settings[trait.name]) for one in (plan.target, model))
        message = (
            f"the source has {trait.name}={wanted} ({trait.help}), but the target {found}. "
            f"With {wanted}, the layer agrees; `porter port` writes a loader that has it."
        )
        yield Cause(trait.cause, message), {"settings": {trait.name: plan.target.settings[trait.name]}}
    rows = expand(plan.target).rows
    expected = {name.removesuffix(":0"): plan.tensor(name).astype(np.float32) for name in rows}
    expected = {
        name: values for name, values in expected.items() if name in actual and values.shape == actual[name].shape
    }
    if wrong := relation.differing(expected, actual):
        layers = {name.removesuffix(":0"): row.canonical[0].rpartition(".")[0] for name, row in rows.items()}
        failure = proof.tally.first_failure
        assert failure
        here = [name for name in wrong if layers[name] == failure.name or name.startswith(failure.target)] or wrong
        kind, message = relation.classify(
            [name for name in here if layers[name] == layers[here[0]]], expected, actual, expected
        )
        others = f" {len(wrong) - 1} more tensors differ." if wrong[1:] else ""
        mended = {
            "settings": {one.name: plan.target.settings[one.name] for one in traits},
            "replaced": {name: expected[name] for name in wrong},
        }
        yield Cause(kind, f"{message} With the source's values, the layer agrees.{others}"), mended


def _traits(proof: Proof) -> Iterator[Hypothesis]:
    model = proof.target.model
    for trait in (one for one in model.architecture.traits if one.carried):
        for value in trait.choices or (USUAL[:4] if trait.cause == "norm-epsilon" else ()):
            if value != model.settings[trait.name]:
                option = f"{trait.name}={spelled(value)}"
                message = f"with {option} ({trait.help}), the layer agrees. Port with --option {option}."
                yield Cause(trait.cause, message), {"settings": {trait.name: value}}


def _input(proof: Proof) -> Iterator[Hypothesis]:
    model = proof.oracle.model
    for trait in model.architecture.traits:
        for value in trait.choices if not trait.carried and model.flavour.inside else ():
            if value != model.settings[trait.name]:
                other, option = model.changed(**{trait.name: value}), f"{trait.name}={spelled(value)}"
                message = f"the source ran with {option} ({trait.help}); then the layer agrees. Pass --option {option}."
                yield (
                    Cause(trait.cause, message),
                    {"change": lambda x, other=other: inputs.from_fed(other, inputs.to_fed(model, x))},
                )
    if model.flavour.preprocess and not isinstance(proof.oracle, Live):
        message = "with the input's channels reversed, the layer agrees: these weights take the other of RGB and BGR."
        yield Cause("input-convention", message), {"change": lambda x: x[:, ::-1]}


def _rearranged(proof: Proof, actual: Mapping[str, Array], at: str) -> Iterator[Hypothesis]:
    """Slips of layout that keep the shape, in the layer at the first bad probe."""
    failure, rows = proof.tally.first_failure, expand(proof.target.model).rows
    assert failure
    own = [
        name.removesuffix(":0")
        for name, row in rows.items()
        if row.canonical[0].startswith(f"{failure.name}.") or name.startswith(at)
    ]
    guesses = (
        (name, (one, other))
        for name in own
        for one, other in itertools.combinations(range(actual[name].ndim), 2)
        if actual[name].shape[one] == actual[name].shape[other] > 1
    )
    for name, axes in itertools.islice(guesses, _MOST_GUESSES):
        message = f"with axes {axes[0]} and {axes[1]} of {name} exchanged, the layer agrees. Correct its layout."
        yield Cause("weights-permuted", message), {"replaced": {name: actual[name].swapaxes(*axes)}}


def diagnose_own_class(proof: Proof, report: Report, plan: Plan) -> None:
    """Compare the user's class, layer by layer, with the flavour's own model on the same weights."""
    if not proof.tally.first_failure:
        return
    progress.say("Looking for the cause")
    with tempfile.TemporaryDirectory(prefix="porter-") as folder, suppress(PorterError, ModelFailed):
        loader = Path(folder, "flavour_model.py")
        loader.write_text(compose(plan.target), encoding="utf-8")
        for name in plan.shapes():
            proof.target.worker.tell("put", name, plan.tensor(name).astype(np.float32))
        fed = inputs.to_fed(plan.target, proof.kept[0][0].values)
        found: Report = proof.target.worker.call("explain", loader, fed, proof.tolerance)
        if found.cause and found.first_divergence:
            report.first_divergence = found.first_divergence
            report.cause = found.cause
