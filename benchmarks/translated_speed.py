"""A translated ResNet-50 against torchvision's own, on batches of 8: python benchmarks/translated_speed.py LOADER.py"""

import runpy
import sys
import time
from functools import partial

import torch
import torchvision

from timing import Cost, in_turns

ROUNDS = 9


def timed(model: torch.nn.Module, images: torch.Tensor) -> Cost:
    start = time.perf_counter()
    with torch.inference_mode():
        model(images)
    return Cost(time.perf_counter() - start, 0)


def main() -> None:
    models = torchvision.models.resnet50().eval(), runpy.run_path(sys.argv[1])["load"]()
    images = torch.rand(8, 3, 224, 224)
    theirs, ours = (cost.seconds for cost in in_turns(ROUNDS, *(partial(timed, model, images) for model in models)))
    goal = "1.1× (missed)" if ours > 1.1 * theirs else "1.1×"
    print(
        f"| Running it, against torchvision's class | {theirs:.2f} s | {ours:.2f} s | {ours / theirs:.2f}× | {goal} |"
    )


if __name__ == "__main__":
    main()
