"""Inputs, written by the formats' own libraries: large_files.py torch|onnx MIB OUT, or many|chain|recipe COUNT OUT"""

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


def write_chain(count: int, out: Path) -> None:
    import onnx

    nodes = " ".join(f"t{n + 1} = LeakyRelu <alpha = 0.999> (t{n})" for n in range(count))
    head = '<ir_version: 10, opset_import: ["": 18]>'
    onnx.save(onnx.parser.parse_model(f"{head} chain (float[1,8] t0) => (float[1,8] t{count}) {{ {nodes} }}"), out)


def write_recipe(count: int, out: Path) -> None:
    """For the chain: four kinds of edit in turn, from its end backwards."""
    kinds = [
        'kind = "rename"\ntensor = "t{n}"\nto = "renamed{n}"',
        'kind = "set_attribute"\nnode = "t{n}"\nname = "alpha"\nvalue = 0.998',
        'kind = "insert"\nop = "Mul"\nafter = "t{n}"\nconstants = [1.001]',
        'kind = "remove"\nnode = "t{n}"',
    ]
    # The first nodes are only renamed, so that the proof has tensors that must stay equal.
    entries = [kinds[n % 4 if n > 8 else 0].format(n=n) for n in range(1000, 1000 - count, -1)]
    out.write_text("version = 1\n" + "".join(f"[[edit]]\n{entry}\n" for entry in entries))


if __name__ == "__main__":
    writers = {
        "torch": write_torch,
        "many": write_many,
        "onnx": write_onnx,
        "chain": write_chain,
        "recipe": write_recipe,
    }
    writers[sys.argv[1]](int(sys.argv[2]), Path(sys.argv[3]))
