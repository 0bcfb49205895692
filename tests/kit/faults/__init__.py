"""Planted faults and correct pairs, to score `porter.compare` on. Weights are copied by hand, not by porter."""

import os
from collections.abc import Callable
from dataclasses import dataclass

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


@dataclass(frozen=True)
class Case:
    name: str
    #: seed -> (source, target, inputs)
    build: Callable
    #: The right cause, or None for a correct pair.
    kind: str | None = None
    #: The right layer. None where a function has no layers to name.
    layer: str | None = None
    slow: bool = False


def cases():
    from . import cnn, contract, pitfalls, rnn, shipped, transformer

    return [case for module in (cnn, rnn, transformer, pitfalls, contract, shipped) for case in module.CASES]


def judge(case, seed=0):
    """The report, and whether the fault was detected, placed and explained."""
    import porter

    report = porter.compare(*case.build(seed))
    if case.kind is None:
        return report, report.passed is True, True, True
    detected = report.passed is False
    placed = detected and case.layer is not None and case.layer == report.first_divergence
    return report, detected, placed, detected and report.cause.kind == case.kind
