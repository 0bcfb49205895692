"""What the library's own class would make of the ported weights (measured, not assumed)."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from porter.declare.flavour import patched, stock_traits
from porter.declare.inputs.batch import Batch
from porter.declare.model import Model
from porter.support import progress

if TYPE_CHECKING:
    from porter.proof.declared import DeclaredProof


@dataclass(frozen=True)
class Stock:
    #: The traits that the loader sets through the constructor, and those that it patches in.
    arguments: dict[str, object] = field(default_factory=dict)
    patches: dict[str, object] = field(default_factory=dict)
    #: Whether the class as its constructor builds it would disagree. None if that was not run.
    needs_patch: bool | None = False
    #: Whether the class with default arguments agrees, and its error at the outputs.
    default_agrees: bool | None = True
    default_error: float | None = None


def departures(model: Model) -> Stock:
    """What can be said without running anything."""
    stock = stock_traits(model.flavour, model.settings)
    carried = [trait.name for trait in model.architecture.traits if trait.carried]
    changed = {name: model.settings[name] for name in carried if model.settings[name] != stock[name]}
    patches = patched(model.flavour, changed)
    arguments = {name: value for name, value in changed.items() if name not in patches}
    if model.flavour.configured:
        arguments = {}
    return Stock(arguments, patches, None if patches else False, None if arguments or patches else True)


def foresee(proof: "DeclaredProof", batches: Sequence[Batch]) -> None:
    known = departures(proof.target.model)
    if defaults := _as_in_stock(proof, [*known.arguments, *known.patches]):
        proof.foresee_trial(defaults, batches[:1])


def measure(proof: "DeclaredProof") -> Stock:
    known = departures(proof.target.model)
    if not known.arguments and not known.patches:
        return known
    progress.say("Trying the stock class")
    default = unpatched = proof.trial_of_outputs(_as_in_stock(proof, [*known.arguments, *known.patches]))
    if known.arguments and known.patches:
        unpatched = proof.trial_of_outputs(_as_in_stock(proof, known.patches))
    needs_patch = bool(known.patches) and not unpatched.agrees
    return Stock(known.arguments, known.patches, needs_patch, default.agrees, default.output_error)


def _as_in_stock(proof: "DeclaredProof", traits: Iterable[str]) -> dict[str, object]:
    stock = stock_traits(proof.target.model.flavour, proof.target.model.settings)
    return {name: stock[name] for name in traits}
