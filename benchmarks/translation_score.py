"""Translate each case, and judge it by its own library: python benchmarks/translation_score.py [NAME]..."""

import os
import sys
import tempfile
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/kit"))

from translations.cases import CASES, fault


def main() -> None:
    names, right = sys.argv[1:] or list(CASES), 0
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            try:
                problem = fault(name, Path(folder))
            except Exception as error:
                problem = f"crashed: {error!r}"
        right += not problem
        print(f"{name}: {problem or 'right'}", flush=True)
    print(f"{right} of {len(names)} right")


if __name__ == "__main__":
    main()
