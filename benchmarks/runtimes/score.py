"""Score porter on dumps, programs and lossy models whose true answers are known.

A language model wrote the cases without seeing porter's code. All weights are untrained.

`score.py [NAME...]` scores the named cases, or all of them. With `--verbose` it also prints the report of each miss.
With `--fixtures` it only builds the cases and checks them without porter.
"""

import argparse
import contextlib
import logging
import os
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter


def use_one_quiet_thread():
    """Configure the frameworks, which must happen before they are imported."""
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"):
        os.environ.setdefault(name, "1")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


def score(name, case, totals, verbose):
    """Compare one case, print its line and add it to the totals."""
    import porter

    started = time.perf_counter()
    report = porter.compare(case.source, case.target, case.inputs, precision=case.precision)
    seconds = time.perf_counter() - started
    kind = report.cause.kind if report.cause else None
    verdict = "inconclusive" if kind == "inconclusive" else "pass" if report.passed else "fail"
    caught = not case.is_right and verdict == "fail"
    outcome = {
        "caught": caught,
        "placed": caught and case.accepts_place(report.first_divergence),
        "named rightly": caught and kind in case.kinds,
        "named wrongly": caught and kind not in (*case.kinds, "unknown", None),
        "passed": case.is_right and verdict == "pass",
        "inconclusive": verdict == "inconclusive",
    }
    totals.update(label for label, holds in outcome.items() if holds)
    expected = "pass" if case.is_right else "fail"
    place = "-" if not caught else "ok" if outcome["placed"] else "missed"
    print(f"{name:56} expected {expected}  got {verdict:12} place {place:6} {kind or '-':17} {seconds:5.1f} s")
    if verbose and not (outcome["passed"] or (outcome["placed"] and outcome["named rightly"])):
        print(f"Acceptable places: {case.places}. Acceptable kinds: {case.kinds}.\n{report}\n")


def check_fixture(name, case):
    assert case.is_right == name.startswith("right_"), "The name contradicts the case."
    print(f"{name:56} {case.check()}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="run only these cases")
    parser.add_argument("--verbose", action="store_true", help="print the report of each miss")
    parser.add_argument("--fixtures", action="store_true", help="only build and check the fixtures")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    use_one_quiet_thread()
    from cases import CASES

    names = arguments.names or list(CASES)
    if unknown := [name for name in names if name not in CASES]:
        parser.error(f"There is no case called {', '.join(unknown)}.")
    totals = Counter()
    for name in names:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            try:
                case = CASES[name]()
                if arguments.fixtures:
                    check_fixture(name, case)
                else:
                    score(name, case, totals, arguments.verbose)
            except Exception as error:
                totals["errors"] += 1
                print(f"{name:56} error {error!r:.300}")
                if arguments.verbose:
                    traceback.print_exc()
    right = sum(name.startswith("right_") for name in names)
    wrong = len(names) - right
    print(f"\n{len(names)} cases: {right} right and {wrong} wrong")
    if not arguments.fixtures:
        for label in ("caught", "placed", "named rightly", "named wrongly"):
            print(f"wrong ports {label}: {totals[label]} of {wrong}")
        print(f"right ports passed: {totals['passed']} of {right}")
        print(f"inconclusive: {totals['inconclusive']}")
    print(f"errors: {totals['errors']}")
    return 1 if totals["errors"] else 0


if __name__ == "__main__":
    sys.exit(main())
