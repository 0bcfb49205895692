"""`porter.compare`: any two models, with no declarations."""

from porter.catalogue.registry import Registry
from porter.diagnosis import diagnose
from porter.parity import cases
from porter.parity.report import Report
from porter.parity.tally import checked_tolerance


def compare(
    source: object, target: object, inputs: object, *, target_inputs: object = None, tolerance: float | None = None
) -> Report:
    """Say whether two models compute the same thing, and if not, where they part and why.

    Each is a Keras model, a torch module, an ONNX file or a function. `inputs` is an array, a tuple or a
    dict of arrays, or the path of an array, an image or a folder of either, in the source's layout.
    """
    registry = Registry()
    runners = registry.runner_for(source, "source"), registry.runner_for(target, "target")
    batches = cases.for_runners(*runners, inputs, target_inputs)
    return diagnose.compare(*runners, batches, checked_tolerance(tolerance))
