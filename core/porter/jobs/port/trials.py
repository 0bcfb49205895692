"""What a port learns from further runs after its proof: why it failed, or how much its traits matter."""

from collections.abc import Collection, Iterable
from contextlib import ExitStack

from porter.declare.architecture import Trait
from porter.declare.flavour import stock_traits
from porter.declare.inputs.batch import Batch
from porter.declare.model import Model
from porter.frameworks.framework import needs
from porter.jobs.port.live_source import LiveSource
from porter.jobs.port.stock import Stock, departures
from porter.mapping.plan import Plan
from porter.proof.comparison import Witness
from porter.proof.declared import DeclaredProof, trial, trial_of_outputs
from porter.proof.hosted import Hosted
from porter.support import progress, requirements
from porter.verdict.report import Report


def explained_report(proof: DeclaredProof, plan: Plan | None = None) -> Report:
    """The report, with the cause of any difference. With a `plan`, the flavour's own class can serve as a witness."""
    if not proof.tally.first_failure:
        return proof.report()
    from porter.diagnosis.explain import declared_report  # the diagnosis is a tenth of porter's start-up

    oracle, target = proof.comparison.oracle, proof.comparison.target
    live = oracle if isinstance(oracle, LiveSource) else None
    right = live.source.plan_if_possible(target.model.flavour, trim=proof.comparison.trim) if live else None
    with ExitStack() as stack:

        def witness(batch: Batch) -> Witness | None:
            found = live.witness(batch) if live else None
            if found or plan is None or not all(map(requirements.is_installed, needs(plan.target.flavour))):
                return found
            twin = stack.enter_context(Hosted(plan.target))
            twin.build_in_float32((name, plan.tensor(name)) for name in plan.shapes())
            return Witness(twin.runner, twin.fed(batch))

        return declared_report(proof, witness, right if target.author else None)


def stock_settings(model: Model) -> dict[str, object]:
    """The values that the library's class has by default, for the traits in which the model differs from it."""
    known = departures(model)
    return _stock_values(model, [*known.arguments, *known.patches])


def _stock_values(model: Model, traits: Iterable[str]) -> dict[str, object]:
    stock = stock_traits(model.flavour, model.settings)
    return {name: stock[name] for name in traits}


def try_stock_class(proof: DeclaredProof) -> Stock:
    """Measure what the library's own class, unchanged, would make of the ported weights."""
    model = proof.comparison.target.model
    known = departures(model)
    if not known.arguments and not known.patches:
        return known
    progress.say("Trying the library's class with its default arguments")
    default = unpatched = trial_of_outputs(proof, stock_settings(model))
    if known.arguments and known.patches:
        unpatched = trial_of_outputs(proof, _stock_values(model, known.patches))
    return Stock(
        known.arguments,
        known.patches,
        needs_patch=bool(known.patches) and not unpatched.agrees,
        default_agrees=default.agrees,
        default_error=default.output_error,
    )


def confirmed_traits(proof: DeclaredProof, assumed: Collection[str]) -> set[str]:
    """The assumed traits whose other values all fail. The proof must have passed against a reference."""
    model = proof.comparison.target.model
    found = set()
    for trait in model.architecture.traits:
        if trait.carried and trait.name in assumed:
            progress.say("Trying other values of the assumed traits")
            changes = [{trait.name: value} for value in _other_values(trait, model.settings[trait.name])]
            changes = [change for change in changes if _can_exist(model.changed(**change))]
            others = (trial(proof, change) for change in changes)
            if changes and all(other.ran and not other.agrees for other in others):
                found.add(trait.name)
    return found


def _can_exist(model: Model) -> bool:
    checks = (model.architecture.check, model.flavour.cannot)
    return not any(check(model.settings) for check in checks if check)


def _other_values(trait: Trait, value: float) -> list[object]:
    if trait.choices:
        return [choice for choice in trait.choices if choice != value]
    if isinstance(value, int):
        return [other for other in (value // 2, value * 2) if other]
    return [value / 10, value * 10]
