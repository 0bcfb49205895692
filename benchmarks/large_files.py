"""Large inputs, written by the formats' own libraries: large_files.py torch|onnx MIB OUT, or many COUNT OUT"""

import sys
from pathlib import Path

import numpy as np

SIDE = 1448  # a float32 matrix of 8 MiB


def matrices(mib: int) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    scale = np.float32((12 / SIDE) ** 0.5)
    return {f"layer{n}.weight": (random.random((SIDE, SIDE), np.float32) - 0.5) * scale for n in range(mib // 8)}


def write_torch(mib: int, out: Path) -> None:
    import torch

    torch.save({name: torch.from_numpy(values) for name, values in matrices(mib).items()}, out)


def write_many(count: int, out: Path) -> None:
    import torch

    torch.save({f"layer{n}.weight": torch.full((4,), float(n)) for n in range(count)}, out)


def write_onnx(mib: int, out: Path) -> None:
    import onnx_ir as ir

    first = last = ir.val("x", ir.DataType.FLOAT, ir.Shape([1, SIDE]))
    weights, nodes = [ir.val(name, const_value=ir.tensor(values)) for name, values in matrices(mib).items()], []
    for weight in weights:
        last = ir.val(f"{weight.name}.out", ir.DataType.FLOAT, ir.Shape([1, SIDE]))
        nodes.append(ir.node("MatMul", [nodes[-1].outputs[0] if nodes else first, weight], outputs=[last]))
    graph = ir.Graph([first], [last], nodes=nodes, initializers=weights, opset_imports={"": 18}, name="large")
    ir.save(ir.Model(graph, ir_version=10), out, external_data=f"{out.name}.data")


if __name__ == "__main__":
    {"torch": write_torch, "many": write_many, "onnx": write_onnx}[sys.argv[1]](int(sys.argv[2]), Path(sys.argv[3]))
