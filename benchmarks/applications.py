"""Port every model of `keras.applications`, and print the table of docs/applications.md.

    python benchmarks/applications.py [NAME ...]

Keras seeds, calibrates and saves each one, untrained. After porter's own proof, the loader's model is held against
Keras's outputs on two other images.
"""

import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import torch

import porter

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
sys.path.insert(0, str(Path(__file__).parents[1] / "tests/kit"))
from helpers import error
from oracles.keras_applications import application, loader_of, pictures, preprocessed

SIZE = (96, 96)
LIBRARIES = ("timm", "torchvision")


def outside_error(weights: Path, images: Any, expected: Any) -> float:
    loader = loader_of(weights)
    fed = loader.preprocess(images) if hasattr(loader, "preprocess") else torch.from_numpy(images).permute(0, 3, 1, 2)
    with torch.no_grad():
        return float(error(expected, loader.load()(fed).numpy()))


def ported(source: Path, library: str, images: Any, expected: Any) -> str | None:
    """None if the library has no class for it."""
    out = source.with_name(f"{library}.pt")
    try:
        porter.port("auto", source, to=library, out=out, verify=False)
    except porter.PorterError:
        return None
    result = porter.port("auto", source, to=library, out=out)
    if not result.passed:
        return f"NOT PROVEN at {result.report.first_divergence}"
    stock = json.loads(Path(result.record).read_text(encoding="utf-8"))["stock"]
    off = "equal" if stock["default_agrees"] else f"{stock['default_error']:.2g}"
    return f"{outside_error(out, images, expected):.1e} | {off}"


def cells(name: str, folder: Path) -> Iterator[str]:
    model, source = application(keras, name, SIZE), folder / "model.keras"
    model.save(source)
    images = pictures(2, SIZE, seed=1).astype(np.uint8)
    fed = preprocessed(keras, name, images.astype(np.float32))
    expected = np.asarray(model(fed, training=False))
    del model
    yield name
    yield f"{error(expected[0], expected[1]):.2f}"
    ports = [ported(source, library, images, expected) for library in LIBRARIES]
    if any(ports):
        yield from (port or " | " for port in ports)
    elif porter.translate(source, folder / "translated.pt").passed:
        yield f"`translate`: {outside_error(folder / 'translated.pt', fed, expected):.1e} | | |"
    else:
        yield "`translate`: NOT PROVEN | | |"


if __name__ == "__main__":
    print("| Model | Two images differ by | timm | Its stock class | torchvision | Its stock class |")
    print("|---|---|---|---|---|---|")
    for name in sys.argv[1:] or [name for name in dir(keras.applications) if name[0].isupper()]:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["PORTER_CACHE"] = folder
            print(f"| {' | '.join(cells(name, Path(folder)))} |", flush=True)
