"""A translated ResNet-50 against torchvision's own, on batches of 8: python benchmarks/translated_speed.py LOADER.py"""

import runpy
import sys
import time
from functools import partial

import torch

from timing import Cost, in_turns

ROUNDS = 9


def timed(model: torch.nn.Module, *inputs: torch.Tensor) -> Cost:
    start = time.perf_counter()
    with torch.inference_mode():
        model(*inputs)
    return Cost(time.perf_counter() - start, 0)


def compare(whose: str, library: torch.nn.Module, translated: torch.nn.Module, *inputs: torch.Tensor) -> None:
    contestants = (partial(timed, model, *inputs) for model in (library, translated))
    theirs, ours = (cost.seconds for cost in in_turns(ROUNDS, *contestants))
    goal = "1.1× (missed)" if ours > 1.1 * theirs else "1.1×"
    print(f"| Running it, against {whose} class | {theirs:.2f} s | {ours:.2f} s | {ours / theirs:.2f}× | {goal} |")


def main() -> None:
    import torchvision

    translated = runpy.run_path(sys.argv[1])["load"]()
    compare("torchvision's", torchvision.models.resnet50().eval(), translated, torch.rand(8, 3, 224, 224))


if __name__ == "__main__":
    main()
