"""Score `translate` on ONNX's own cases: python benchmarks/conformance_score.py [--verbose] [PART_OF_A_NAME...]"""

import collections
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/kit"))

from onnx_conformance import results

if __name__ == "__main__":
    found = results([word for word in sys.argv[1:] if word != "--verbose"])
    for name, _, outcome, details in found:
        if outcome in ("wrong", "crashed") or (outcome == "refused" and "--verbose" in sys.argv):
            print(f"{outcome:8} {name}: {details[:200]}")
    translated = {operator for _, operators, outcome, _ in found if outcome == "right" for operator in operators}
    alone = {operators[0] for _, operators, _, _ in found if len(operators) == 1}
    print("Left out:", ", ".join(sorted(alone - translated)))
    print(dict(collections.Counter(outcome for _, _, outcome, _ in found)), f"of {len(found)}")
