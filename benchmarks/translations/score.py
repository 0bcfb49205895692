"""Translate each case, and judge it by its own library: python benchmarks/translations/score.py [NAME]..."""

import os
import sys
import tempfile
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np
import torch
from cases import CASES

import porter
from porter.support.modules import execute

TOLERANCE = 1e-4


def fault(name: str, folder: Path) -> str:
    """Empty if the translation is right."""
    case = CASES[name](folder)
    try:
        result = porter.translate(case.source, folder / "net.pt", keep_layout=True, **case.options)
    except porter.PorterError as error:
        return f"refused: {error}"
    if not result.loader:
        return f"not proven: {result}"
    with torch.no_grad():
        outputs = execute(result.loader).load()(*map(torch.tensor, case.inputs))
    for ours, theirs in zip(outputs if isinstance(outputs, tuple) else [outputs], case.outputs, strict=True):
        if ours.shape != theirs.shape or not np.allclose(ours.numpy(), theirs, rtol=TOLERANCE, atol=TOLERANCE):
            return "PROVEN BUT WRONG"
    return ""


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
