"""Score `porter verify` on GGUF files whose true answers are known: python benchmarks/gguf_cases/score.py [NAME...]

A language model wrote the cases without seeing porter's code. All weights are untrained. It needs llama.cpp.
"""

import contextlib
import sys
import tempfile
from collections import Counter

from cases import CASES

import porter


def score(case, totals):
    case.build()
    try:
        report = porter.verify("auto", case.target, against="source")
    except porter.PorterError as error:
        totals["refused"] += 1
        return f"refused: {error}"
    if report.passed or report.is_inconclusive:
        outcome = "inconclusive" if report.is_inconclusive else "passed" if case.is_right else "WRONGLY PASSED"
    elif case.is_right:
        outcome = "WRONGLY FAILED"
    elif report.cause.kind == "unknown":
        outcome = "caught, and not named"
    else:
        outcome = f"caught, and named {'rightly' if report.cause.kind in case.kinds else 'wrongly'}"
    totals[outcome] += 1
    return f"{outcome}: {report.cause.kind}: {report.cause.message!r}" if report.cause else outcome


if __name__ == "__main__":
    chosen, totals = [case for case in CASES if case.name in sys.argv[1:] or not sys.argv[1:]], Counter()
    for case in chosen:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            print(f"{case.name}: {score(case, totals)}", flush=True)
    right = sum(case.is_right for case in chosen)
    print(f"\n{right} right and {len(chosen) - right} wrong files:", dict(totals))
