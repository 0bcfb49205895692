"""The check itself: what must never pass, and what must."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import porter
from porter.declare.inputs.batch import Batch
from porter.proof.comparison import Look
from porter.proof.observation import Observation
from porter.proof.prefetch import Prefetched
from porter.verdict.report import Cause
from porter.verdict.standard import Pair, WithinNoise, WithinTolerance, standard_for
from porter.verdict.tally import Tally

pytestmark = pytest.mark.quick

GOOD = np.random.default_rng(0).normal(size=(2, 4)).astype(np.float32)


def judge(*sides, output=True):
    tally = Tally(WithinTolerance(1e-4))
    tally.add("case", [Pair(f"p{n}", "s", f"t{n}", *pair, output) for n, pair in enumerate(sides)])
    return tally.report()


def test_rounding_passes_and_a_small_real_error_does_not():
    assert judge((GOOD, GOOD * (1 + 5e-6))).passed
    assert judge((GOOD * 1e30, GOOD * 1e30), (GOOD * 1e-30, GOOD * 1e-30)).passed
    assert judge((GOOD, GOOD), (GOOD * 1e-9, GOOD * 1.0002e-9)).first_divergence == "t1"


@pytest.mark.parametrize(
    "sides",
    [
        (GOOD, GOOD[:1]),
        (np.zeros((0, 4)), np.zeros((1, 4))),
        (np.zeros((0, 4)), np.zeros((0, 4))),
        (GOOD, GOOD * np.nan),
        (GOOD * np.nan, GOOD * np.nan),
        (GOOD * np.inf, GOOD * np.inf),
        (GOOD, None),
        (GOOD * 0, GOOD),
        (np.ones((2, 4)), np.ones((2, 4))),
    ],
)
def test_never_a_pass(sides):
    report = judge(sides)
    assert report.passed is False and report.cause and not report


def test_nothing_to_compare_is_no_pass():
    assert judge().passed is False
    assert judge((GOOD, GOOD), output=False).passed is False


def test_a_sudden_rise_is_noted_below_the_tolerance():
    report = judge((GOOD, GOOD), (GOOD, GOOD * (1 + 6e-5)))
    assert report.passed and "suddenly at t1" in report.notes[0]


def test_a_saturated_softmax_is_judged_at_its_input():
    logits = np.array([[30.0, -10.0], [25.0, -80.0]], np.float32)
    seen = Observation("p", "p", np.exp(logits - logits[:, :1]), "softmax")
    assert judge(seen.beside(logits * np.float32(1 + 2e-6))).passed
    assert not judge(seen.beside(logits * np.float32(0.9))).passed


def test_a_planned_run_is_made_once_and_its_failure_waits_to_be_asked_for():
    made = []

    class Side:
        is_live = True

        def start(self, batch, look):
            made.append((batch.case, batch.nudge))
            if batch.case == "bad":
                raise porter.PorterError("refused")
            return lambda: batch.nudge

    good, bad = Batch("good", np.ones(1)), Batch("bad", np.ones(1))
    side = Prefetched(Side(), ThreadPoolExecutor(1))
    side.plan([(bad, Look.OUTPUTS), (replace(good, nudge=1), Look.OUTPUTS)])
    assert side.start(replace(good, nudge=1), Look.OUTPUTS)() == 1
    assert side.start(replace(good, nudge=2), Look.OUTPUTS)() == 2
    with pytest.raises(porter.PorterError, match="refused"):
        side.start(bad, Look.OUTPUTS)()
    assert made == [("bad", 0), ("good", 1), ("good", 2)]


def test_a_standard_is_what_it_says_whatever_its_numbers():
    pair = Pair("output", "", "", GOOD, GOOD * np.float32(1 + 5e-5), output=True)
    assert standard_for(None) == WithinNoise() and not WithinNoise().judge(pair).passed
    assert standard_for(WithinNoise().tolerance).judge(pair).passed
    assert standard_for(1e-6, 1e-3) == WithinTolerance(1e-6) and standard_for(None, 1e-3) == WithinTolerance(1e-3)


def test_any_check_can_withhold_a_pass_and_none_can_grant_one():
    def tally_of(actual):
        tally = Tally(WithinNoise())
        tally.add("case", [Pair("output", "", "head", GOOD, actual, output=True)])
        return tally

    refuted, doubted, excused, including = tally_of(GOOD), tally_of(GOOD), tally_of(GOOD * 2), tally_of(GOOD)
    assert refuted.report().passed
    refuted.refute(Cause("weights-differ", "an expert"), "experts.2")
    doubted.doubt("grey inputs")
    excused.doubt_failures("both sample")
    including.include(tally_of(GOOD * 2))
    reports = [tally.report() for tally in (refuted, doubted, excused, including)]
    assert [(report.passed, report.cause.kind, report.first_divergence) for report in reports] == [
        (False, "weights-differ", "experts.2"),
        (False, "inconclusive", None),
        (False, "inconclusive", None),
        (False, "unknown", "head"),
    ]
    with pytest.raises(AttributeError):
        reports[0].passed = True
