"""How a ported model differs from what the library's own class computes by default."""

from dataclasses import dataclass, field

from porter.declare.flavour import patched, stock_traits
from porter.declare.model import Model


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
    """Find the differences that can be told without running anything."""
    stock = stock_traits(model.flavour, model.settings)
    carried = [trait.name for trait in model.architecture.traits if trait.carried]
    changed = {name: model.settings[name] for name in carried if model.settings[name] != stock[name]}
    patches = patched(model.flavour, changed)
    arguments = {name: value for name, value in changed.items() if name not in patches}
    if model.flavour.configured:
        arguments = {}
    return Stock(arguments, patches, None if patches else False, None if arguments or patches else True)
