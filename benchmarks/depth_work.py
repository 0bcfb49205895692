"""One piece of work for depth.py. Prints the seconds that porter's call took, and the peak memory in MiB."""

import copy
import importlib
import resource
import sys
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from torch import nn

import porter

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests/kit"))
from decoders import decoder, shaken

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = np.random.default_rng(0).integers(0, 50, (2, 16))
META_STYLE = {"attention": "qkv", "mlp": "gu", "pairs": True}


class Residual(nn.Sequential):
    def __init__(self) -> None:
        first, second = ((nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16)) for _ in range(2))
        super().__init__(*first, nn.ReLU(), *second)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


def llama(depth: int) -> nn.Module:
    config = transformers.LlamaConfig(
        vocab_size=50, hidden_size=32, intermediate_size=40, num_hidden_layers=depth, num_attention_heads=4,
        num_key_value_heads=2, rms_norm_eps=1e-6, use_cache=False,
    )  # fmt: skip
    return shaken(transformers.LlamaForCausalLM(config), 0.05)


def seconds(work: str, depth: int) -> float:
    torch.manual_seed(0)
    if work == "cnn":
        source = shaken(nn.Sequential(nn.Conv2d(3, 16, 3), *(Residual() for _ in range(depth))), 0.02)
        target, inputs = copy.deepcopy(source), torch.randn(2, 3, 16, 16).numpy()
        target[-1][2] = nn.GELU()
    elif work == "llama":
        source, inputs = llama(depth), TOKENS
        target = copy.deepcopy(source)
        target.model.layers[-1].mlp.act_fn = nn.ReLU()
    else:
        source, target, inputs = llama(depth), decoder(depth=depth, **META_STYLE), TOKENS
    start = time.perf_counter()
    result = (porter.match if work == "match" else porter.compare)(source, target, inputs)
    if result.passed is not (work == "match"):
        sys.exit(str(result))
    return time.perf_counter() - start


def empty_smollm2(framework: str) -> object:
    if framework != "torch":
        return importlib.import_module(f"smollm2_{framework}").Decoder()
    return decoder(
        depth=30, width=576, head=64, shared_heads=3, hidden=1536, vocabulary=49152, base=100000, epsilon=1e-5,
        tied=True, **META_STYLE,
    )  # fmt: skip


def smollm2(framework: str, *, match: bool) -> None:
    source = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, use_cache=False)
    target = empty_smollm2(framework)
    texts = ["The quick brown fox jumps over the lazy dog, and then it runs into the forest to look for food."]
    tokens = np.array(transformers.AutoTokenizer.from_pretrained(SMOLLM2)(texts)["input_ids"])
    if match and not (found := porter.match(source, target, tokens)).passed:
        sys.exit(str(found))


def smollm2_twins(*, hunts: bool) -> float:
    """Time a passing `compare` of eager against fused attention."""
    source, target = (
        transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32, attn_implementation=kind)
        for kind in ("eager", "sdpa")
    )
    start = time.perf_counter()
    if not (report := porter.compare(source, target, TOKENS + 1000, only_given_inputs=not hunts)):
        sys.exit(str(report))
    return time.perf_counter() - start


if __name__ == "__main__":
    if sys.argv[1] in ("load", "smollm2"):
        smollm2(sys.argv[2], match=sys.argv[1] == "smollm2")
    else:
        seconds("cnn" if sys.argv[1] == "hunt" else sys.argv[1], 1)  # porter's own imports are lazy
        size = int(sys.argv[2])
        taken = smollm2_twins(hunts=bool(size)) if sys.argv[1] == "hunt" else seconds(sys.argv[1], size)
        print(
            taken, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        )
