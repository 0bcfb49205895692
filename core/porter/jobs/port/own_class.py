"""`--into MODULE:FACTORY`: port to the user's own class, which has a flavour's names."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from porter.formats.checkpoint import Array, Tensor
from porter.frameworks.compose import factory_code
from porter.mapping.plan import Plan
from porter.mapping.reconcile import Fit, Shapes, reconcile
from porter.proof.hosted import Hosted
from porter.support import reads
from porter.support.modules import split_factory


@dataclass(frozen=True)
class OwnClass:
    fit: Fit
    shapes: Shapes

    def tensors(self, planned: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Under the class's own names and shapes. What the flavour lacks is a counter."""

        def shaped(tensor: Tensor, shape: tuple[int, ...]) -> Array:
            return tensor.read().reshape(shape)

        found = {}
        for name, shape in self.shapes.items():
            tensor = planned[self.fit.origins[name]] if name in self.fit.origins else Tensor.of(np.zeros((), np.int64))
            found[name] = Tensor(shape, tensor.dtype, partial(shaped, tensor, shape))
        return found


def code_for(factory: str, loader_folder: Path) -> str:
    """The loader finds the user's module from its own folder, so that the two can move together."""
    where, name = split_factory(factory)
    home = Path(where).absolute().parent if where.endswith(".py") else Path.cwd()
    try:
        folder = Path(os.path.relpath(home.resolve(), loader_folder.resolve())).as_posix()
    except ValueError:  # another drive
        folder = home.as_posix()
    return factory_code(folder, Path(where).name if where.endswith(".py") else where, name)


def adopt(hosted: Hosted, plan: Plan, factory: str) -> OwnClass:
    """Fit the plan to the class, and keep those of the flavour's taps that it has a module for."""
    outline = hosted.outline(factory)
    reads.add_for_code(*outline.read)
    fit = reconcile(plan.shapes(), outline.shapes, f"the {plan.target.flavour.name} port")
    hosted.taps = {probe: replace(tap, at=fit.prefix + tap.at) for probe, tap in hosted.taps.items()}
    hosted.keep_taps(outline.places)
    return OwnClass(fit, outline.shapes)
