"""`porter.compare`: any two models, with no declarations."""

from collections.abc import Sequence
from functools import partial

from porter.catalogue.registry import Registry
from porter.diagnosis import undeclared
from porter.parity import cases
from porter.parity.report import Report
from porter.parity.tally import checked_tolerance
from porter.parity.traced import Terms


def compare(
    source: object,
    target: object,
    inputs: object,
    *,
    target_inputs: object = None,
    tolerance: float | None = None,
    outputs: Sequence[str] | None = None,
    only_given_inputs: bool = False,
) -> Report:
    """Say whether two models compute the same thing, and if not, where they part and why.

    Each is a Keras model, a torch module, an ONNX file or a function. `inputs` is an array, a tuple or a
    dict of arrays, or the path of an array, an image or a folder of either, in the source's layout.
    """
    registry = Registry()
    runners = registry.runner_for(source, "source"), registry.runner_for(target, "target")
    batches = partial(cases.for_runners, *runners, inputs, target_inputs)
    chosen = [outputs] if isinstance(outputs, str) else [str(name) for name in outputs or ()]
    return undeclared.compare(*runners, batches, Terms(checked_tolerance(tolerance), chosen, only_given_inputs))
