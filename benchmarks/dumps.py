"""Judge the dumps of an untrained decoder as wide as SmolLM2-135M: python benchmarks/dumps.py"""

import sys
import tempfile
from pathlib import Path

from timing import Cost, in_turns, measure

TOKENS, DEPTH = 128, 30


def built(depth):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=depth, vocab_size=8192, use_cache=False)
    return transformers.LlamaForCausalLM(config).eval(), torch.randint(8192, (1, TOKENS))


def write(depth, every, folder):
    """Dump the output of every so many layers, in torch's own run."""
    import numpy as np
    import torch

    model, ids = built(int(depth))
    layers = [layer for name, layer in model.named_modules() if not list(layer.children()) and "rotary" not in name]
    Path(folder).mkdir()
    for number, layer in enumerate(layers[: -1 : int(every)]):
        layer.register_forward_hook(lambda _, __, out, path=f"{folder}/{number}.npy": np.save(path, out[0].numpy().T))
    with torch.no_grad():
        np.save(f"{folder}/output.npy", model(ids).logits.numpy())


def timed(depth, folder, seconds):
    """Run the source alone, or judge a dump. The time that this takes, without the imports, goes to a file."""
    import time

    import torch

    import porter

    model, ids = built(int(depth))
    compare, start = porter.compare, time.perf_counter()
    if folder:
        report = compare(model, folder, ids)
        assert report.passed and len(report.probes) == len(list(Path(folder).iterdir())), report
    else:
        with torch.no_grad():
            model(ids)
    Path(seconds).write_text(str(time.perf_counter() - start))


def main():
    with tempfile.TemporaryDirectory() as scratch:

        def dumped(depth, every):
            measure(sys.executable, __file__, "write", depth, every, folder := Path(scratch, f"{depth}-{every}"))
            return depth, folder

        def cost(depth, folder):
            mib = measure(sys.executable, __file__, "timed", depth, folder, seconds := Path(scratch, "seconds")).mib
            return Cost(float(seconds.read_text()), mib)

        runs = {
            "the source alone": (DEPTH, ""),
            "every layer": dumped(DEPTH, 1),
            "every tenth layer": dumped(DEPTH, 10),
        }
        runs["every layer of a tenth of the blocks"] = dumped(DEPTH // 10, 1)
        costs = dict(zip(runs, in_turns(2, *(lambda run=run: cost(*run) for run in runs.values())), strict=True))
        print("| Work | Arrays | Time | Memory |\n|---|---|---|---|")
        for title, (_, folder) in runs.items():
            count = len(list(folder.iterdir())) if folder else ""
            print(f"| {title} | {count} | {costs[title].seconds:.2f} s | {costs[title].mib:.0f} MiB |")
    alone, whole, *tenths = costs.values()
    for ratio in (whole.seconds / tenth.seconds for tenth in tenths):
        print(f"Ten times the arrays: {ratio:.1f}× the time (goal 12×){' (missed)' * (ratio > 12)}")
    print(f"Memory: {whole.mib / alone.mib:.2f}× the source's own")


if __name__ == "__main__":
    {"write": write, "timed": timed}[sys.argv[1]](*sys.argv[2:]) if sys.argv[1:] else main()
