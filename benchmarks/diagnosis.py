"""Score porter.compare on the planted faults: python benchmarks/diagnosis.py [SEED] [WORD]"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/kit"))

import faults


def main(seed="0", word=""):
    chosen = [case for case in faults.cases() if word in case.name]
    rows = [(case, *faults.judge(case, int(seed))) for case in chosen]
    for case, report, *right in rows:
        detected, placed, explained = right
        if not (detected and explained and (placed or not case.layer)) or word:
            print(f"{case.name}: wanted {case.kind} at {case.layer}, got {report.cause} at {report.first_divergence}")
    planted, correct = ([row for row in rows if bool(row[0].kind) == wanted] for wanted in (True, False))
    detected, placed, explained = (sum(row[column] for row in planted) for column in (2, 3, 4))
    misled = sum(found and not right and report.cause.kind != "unknown" for _, report, found, _, right in planted)
    alarms = sum(not row[2] for row in correct)
    with_place = sum(row[0].layer is not None for row in planted)
    print(f"{len(planted)} faults: {detected} detected, {explained} explained, {misled} wrong causes")
    print(f"{with_place} of them have one right place: {placed} placed")
    print(f"{len(correct)} correct pairs: {alarms} false alarms")
    count = len(planted)
    return (
        detected == count
        and placed >= 0.95 * with_place
        and explained >= 0.9 * count
        and misled <= 0.02 * count
        and not alarms
    )


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
