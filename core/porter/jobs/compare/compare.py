"""`porter.compare`: any two models, with no declarations."""

import os
from collections.abc import Sequence
from functools import partial

from porter.catalogue import models
from porter.catalogue.registry import Registry
from porter.diagnosis.explain import traced_report
from porter.proof import cases
from porter.proof.driver import prove
from porter.proof.hunt.budget import factor_for
from porter.proof.traced import TracedComparison, TracedSource
from porter.verdict.report import Report
from porter.verdict.standard import standard_for


def compare(
    source: object,
    target: object,
    inputs: object,
    *,
    target_inputs: object = None,
    tolerance: float | None = None,
    outputs: Sequence[str] | None = None,
    only_given_inputs: bool = False,
    budget: float = 1,
    start: Sequence[str] | None = None,
    end: Sequence[str] | None = None,
    weights: str | os.PathLike[str] | None = None,
) -> Report:
    """Say whether two models compute the same thing, and if not, where they part and why.

    Each is a Keras model, a torch module, a function, or the path or `hf://` name of a saved model. `inputs` is an
    array, a tuple or a dict of arrays, or the path of an array, an image or a folder of either, in the source's layout.
    `start` and `end` cut a saved graph, and `weights` goes with a file that holds only an architecture.
    """
    registry = Registry()
    source, target = models.opened(registry, (source, target), models.opening(start, end, weights))
    runners = registry.runner_for(source, "source"), registry.runner_for(target, "target")
    batches = partial(cases.for_runners, *runners, inputs, target_inputs)
    chosen = [outputs] if isinstance(outputs, str) else [str(name) for name in outputs or ()]
    source_runner, target_runner = runners
    standard = standard_for(tolerance)
    comparison = TracedComparison(TracedSource(source_runner, batches), target_runner, standard, outputs=chosen)
    with prove(comparison, standard, budget=factor_for(budget, only_given_inputs=only_given_inputs)) as proof:
        return traced_report(proof)
