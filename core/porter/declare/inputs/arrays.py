"""Plain arrays: whatever a case's `make` returns."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from porter.declare.cases import Case
from porter.declare.inputs.kind import InputKind, Preprocessing

if TYPE_CHECKING:
    from porter.declare.model import Model


class Arrays(InputKind):
    def names(self, model: "Model") -> tuple[str, ...]:
        inputs = self.case(model, model.architecture.cases[0]).inputs
        return tuple(inputs) if isinstance(inputs, Mapping) else ()

    def can_make(self, case: Case) -> bool:
        return case.make is not None

    def preprocessing(self, model: "Model") -> Preprocessing | None:
        if self.names(model):
            return None
        summary = "The plugin declares no preprocessing, so the input passes unchanged."
        return Preprocessing("in this model's own layout and scale", summary, "np.asarray(images)")
