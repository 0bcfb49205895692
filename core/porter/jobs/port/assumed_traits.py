"""Which assumed traits an oracle has confirmed. It must be shown to tell their values apart."""

from collections.abc import Collection

from porter.declare.architecture import Trait
from porter.proof.declared import DeclaredProof
from porter.support import progress


def confirmed(proof: DeclaredProof, assumed: Collection[str]) -> set[str]:
    """After a pass against an oracle that does not rest on these assumptions itself."""
    model = proof.target.model
    found = set()
    for trait in model.architecture.traits:
        if trait.carried and trait.name in assumed:
            progress.say("Trying other values of the assumed traits")
            trials = (proof.trial({trait.name: value}) for value in _others(trait, model.settings[trait.name]))
            if all(trial.ran and not trial.agrees for trial in trials):
                found.add(trait.name)
    return found


def _others(trait: Trait, value: float) -> list[object]:
    if trait.choices:
        return [choice for choice in trait.choices if choice != value]
    if isinstance(value, int):
        return [other for other in (value // 2, value * 2) if other]
    return [value / 10, value * 10]
