"""Small untrained Keras and TensorFlow models that are easy to translate wrongly.

Each case saves a model into an existing folder and returns the original library's outputs for it.
Run this file to check that the cases build: `python cases.py [NAME]...`.
"""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import graph_cases
import keras2_cases
import keras3_cases
import numpy as np
from case_tools import Case

CASES: dict[str, Callable[[Path], Case]] = {
    case.__name__: case for case in (*keras2_cases.ALL, *keras3_cases.ALL, *graph_cases.ALL)
}


def check(name: str) -> None:
    """Build one case, and make sure that its outputs are finite and differ between samples."""
    with tempfile.TemporaryDirectory() as folder:
        case = CASES[name](Path(folder))
    for output in case.outputs:
        if not np.isfinite(output).all():
            raise ValueError(f"{name}: an output is not finite")
    first = case.outputs[0]
    spread = np.ptp(first, axis=0 if len(first) > 1 else None).max()
    if spread < 1e-3:
        raise ValueError(f"{name}: the first output hardly depends on the input")
    print(f"{name}: shapes {[output.shape for output in case.outputs]}, spread {spread:.3g}")


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        check(name)
