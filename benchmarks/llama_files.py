"""A seeded, untrained bfloat16 Llama in two of Meta's shards, written by torch: llama_files.py SIZE DEPTH OUT"""

import json
import sys
from pathlib import Path

import torch

#: The width, the heads, the heads of keys, and the MLP's width. The first is TinyLlama's, the second Llama 2 7B's.
SIZES = {"1.1b": (2048, 32, 4, 5632), "7b": (4096, 32, 32, 11008)}
VOCABULARY, SHARDS = 32000, 2


def shard(size: str, depth: int, rank: int) -> dict[str, torch.Tensor]:
    width, heads, key_heads, hidden = SIZES[size]
    own, common = torch.Generator().manual_seed(rank + 1), torch.Generator().manual_seed(0)

    def matrix(rows: int, columns: int, axis: int = 0) -> torch.Tensor:
        shape = (rows // SHARDS, columns) if axis == 0 else (rows, columns // SHARDS)
        limit = (3 / columns) ** 0.5
        return torch.empty(shape).uniform_(-limit, limit, generator=own).bfloat16()

    def norm() -> torch.Tensor:
        return torch.empty(width).uniform_(0.5, 1.5, generator=common).bfloat16()

    keys = width // heads * key_heads
    tensors = {"tok_embeddings": matrix(VOCABULARY, width) * 32, "norm": norm(), "output": matrix(VOCABULARY, width)}
    for number in range(depth):
        block = {
            "attention.wq": matrix(width, width), "attention.wk": matrix(keys, width),
            "attention.wv": matrix(keys, width), "attention.wo": matrix(width, width, 1),
            "feed_forward.w1": matrix(hidden, width), "feed_forward.w3": matrix(hidden, width),
            "feed_forward.w2": matrix(width, hidden, 1), "attention_norm": norm(), "ffn_norm": norm(),
        }  # fmt: skip
        tensors |= {f"layers.{number}.{name}": values for name, values in block.items()}
    return {f"{name}.weight": values for name, values in tensors.items()}


def write(size: str, depth: int, out: Path) -> None:
    out.mkdir()
    for rank in range(SHARDS):
        torch.save(shard(size, depth, rank), out / f"consolidated.{rank:02d}.pth")
    width, heads, key_heads, _ = SIZES[size]
    params = {"dim": width, "n_layers": depth, "n_heads": heads, "n_kv_heads": key_heads, "vocab_size": -1}
    (out / "params.json").write_text(json.dumps(params | {"multiple_of": 256, "norm_eps": 1e-5}))


if __name__ == "__main__":
    write(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
