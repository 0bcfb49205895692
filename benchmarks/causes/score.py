"""Score where porter places a fault and what it calls it, on model-written wrong ports of untrained models.

python benchmarks/causes/score.py [NAME...]            score porter
python benchmarks/causes/score.py --truth [NAME...]    check the cases themselves, without porter
"""

import argparse
import importlib
import os
import sys
import textwrap
from collections import Counter
from pathlib import Path

CASE_FILES = ("attention", "positions", "recurrence", "images", "norms", "operations")
TOTALS = ("detected", "placed", "named rightly", "vague", "named wrongly", "twins passed")


def load_cases():
    os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # The cases share their helpers with benchmarks/reported.
    sys.path.append(str(Path(__file__).resolve().parents[1]))
    for name in CASE_FILES:
        importlib.import_module(name)
    return importlib.import_module("exam").CASES


def compare(pair):
    """porter's report, or None and the error that it raised, so that one crash does not end the exam."""
    import porter

    try:
        return porter.compare(pair.source, pair.target, pair.inputs), ""
    except Exception as error:
        return None, f"{type(error).__name__}: {error}"


def is_placed(case, pair, place):
    from soundness import is_saved_model

    if place and is_saved_model(pair.target):
        # Inlining a function puts the caller's name before a node's.
        return any(f"/{place}".endswith(f"/{expected}") for expected in case.places)
    return place in case.places


def naming(case, kind):
    if kind in case.kinds:
        return "named rightly"
    return "vague" if kind in ("unknown", "operation") else "named wrongly"


def judge_wrong(case):
    """The totals that the wrong port counts towards, a summary, and what to show beneath it."""
    pair = case.build()
    report, error = compare(pair)
    if report is None:
        return [], "RAISED", [error]
    if report.passed:
        return [], "MISSED", []
    kind, message = (report.cause.kind, report.cause.message) if report.cause else ("unknown", "")
    place, named = report.first_divergence, naming(case, kind)
    placed = is_placed(case, pair, place)
    marks = ["detected", named, "placed"] if placed else ["detected", named]
    summary = f"{'placed' if placed else 'MISPLACED':10}{named:14}{kind} at {place}"
    if placed and named == "named rightly":
        return marks, summary, []
    return marks, summary, [f"expected {' or '.join(case.kinds)} at {' or '.join(case.places)}", message]


def judge_twin(case):
    """Why the repaired twin did not pass, or None if it did."""
    report, error = compare(case.build(repaired=True))
    if report is None:
        return error
    if report.passed:
        return None
    return f"{report.cause.kind}: {report.cause.message}" if report.cause else "no cause given"


def score(cases):
    totals = Counter()
    for case in cases:
        marks, summary, notes = judge_wrong(case)
        if objection := judge_twin(case):
            notes.append(f"TWIN FAILED: {objection}")
        else:
            marks.append("twins passed")
        totals.update(marks)
        print(f"{case.name:40}{summary}", *(textwrap.indent(note, "    ") for note in notes), sep="\n", flush=True)
    print(f"of {len(cases)}: " + ", ".join(f"{totals[total]} {total}" for total in TOTALS))


def check_truth(cases):
    from soundness import check

    sound_cases = 0
    for case in cases:
        sound, detail = check(case)
        sound_cases += bool(sound)
        print(f"{'sound' if sound else 'UNSOUND':9}{case.name:40}{detail}", flush=True)
    print(f"{sound_cases} of {len(cases)} cases are sound")
    return sound_cases == len(cases)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="the cases to run (default: all)")
    parser.add_argument("--truth", action="store_true", help="check the cases without porter")
    arguments = parser.parse_args()
    known = load_cases()
    if unknown := [name for name in arguments.names if name not in known]:
        parser.error(f"no such case: {', '.join(unknown)}")
    cases = [known[name] for name in arguments.names or known]
    if arguments.truth:
        sys.exit(0 if check_truth(cases) else 1)
    score(cases)


if __name__ == "__main__":
    main()
