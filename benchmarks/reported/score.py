"""Score porter on model-written ports drawn from public bug reports.

python benchmarks/reported/score.py [NAME...]            score porter
python benchmarks/reported/score.py --truth [NAME...]    check the cases themselves, without porter
python benchmarks/reported/score.py --modern [NAME...]   either of those, on today's models and dormant faults
"""

import argparse
import importlib
import os
import sys
from collections import Counter

CASE_FILES = ("wrong_keras", "wrong_torch", "wrong_onnx", "right_ports")
MODERN_FILES = ("wrong_dormant", "wrong_today", "right_today")


def load_cases(files):
    os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    for name in files:
        importlib.import_module(name)
    return importlib.import_module("kit").CASES


def first_line(message):
    return str(message).strip().partition("\n")[0]


def judge(case):
    """What porter makes of one case: an outcome and a line of detail."""
    import porter

    pair = case.build()
    try:
        result = porter.compare(pair.source, pair.target, pair.inputs)
    except porter.PorterError as error:
        return "refused", first_line(error)
    except Exception as error:
        return "crashed", f"{type(error).__name__}: {first_line(error)}"
    if result.passed:
        dormant = pair.revealing_inputs is not None
        return "missed" if case.is_wrong else "passed", "dormant on the given input" if dormant else ""
    cause = f"{result.cause.kind}: {first_line(result.cause.message)}" if result.cause else ""
    return "caught" if case.is_wrong else "rejected", cause


def score(cases):
    outcomes = {True: Counter(), False: Counter()}
    for case in cases:
        outcome, detail = judge(case)
        outcomes[case.is_wrong][outcome] += 1
        print(f"{outcome:9}{case.name:45}{detail}", flush=True)
    for is_wrong, label, success, failure in (
        (True, "wrong", "caught", "missed"),
        (False, "right", "passed", "rejected"),
    ):
        counts = outcomes[is_wrong]
        others = ", ".join(f"{counts[outcome]} {outcome}" for outcome in (failure, "refused", "crashed"))
        print(f"{label} ports: {counts[success]} of {counts.total()} {success}; {others}")


def check_truth(cases):
    from truth import check

    sound_cases = 0
    for case in cases:
        sound, detail = check(case)
        sound_cases += bool(sound)
        print(f"{'sound' if sound else 'UNSOUND':9}{case.name:45}{detail}", flush=True)
    wrong_cases = sum(case.is_wrong for case in cases)
    print(
        f"{sound_cases} of {len(cases)} cases are sound ({wrong_cases} wrong ports, {len(cases) - wrong_cases} right)"
    )
    return sound_cases == len(cases)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="the cases to run (default: all)")
    parser.add_argument("--truth", action="store_true", help="check the cases without porter")
    parser.add_argument("--modern", action="store_true", help="take the second set: today's models, and dormant faults")
    arguments = parser.parse_args()
    known = load_cases(MODERN_FILES if arguments.modern else CASE_FILES)
    if unknown := [name for name in arguments.names if name not in known]:
        parser.error(f"no such case: {', '.join(unknown)}")
    cases = [known[name] for name in arguments.names or known]
    if arguments.truth:
        sys.exit(0 if check_truth(cases) else 1)
    score(cases)


if __name__ == "__main__":
    main()
