"""Write the samples beside this file. It needs torch, flax, gguf, joblib and lz4, which the tests do not.

Every tensor is a ramp: 0, 0.25, 0.5 and so on. `case.json` gives the path to open, each tensor's shape and dtype,
and the names that are listed as not read.
"""

import argparse
import collections
import importlib.util
import json
import os
import shutil
from pathlib import Path

import gguf
import joblib
import ml_dtypes
import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

HERE = Path(__file__).absolute().parent


def ramp(*shape, dtype="float32"):
    return (np.arange(np.prod(shape)).reshape(shape) / 4).astype(dtype)


def case(name, path, tensors, unreadable=()):
    """Describe a case, and give the path to write it to."""
    shutil.rmtree(HERE / name, ignore_errors=True)
    (HERE / name).mkdir()
    listing = {key: [values.shape, values.dtype.name] for key, values in tensors.items()}
    described = {"path": path, "tensors": listing, "unreadable": unreadable}
    (HERE / name / "case.json").write_text(json.dumps(described) + "\n")
    return HERE / name / path


def write_joblib():
    ragged = np.empty(2, object)
    ragged[:] = [ramp(2), ramp(3)]
    arrays = {"fortran": np.asfortranarray(ramp(3, 5)), "big": ramp(4, dtype=">f8"), "empty": ramp(0, 2)}
    arrays |= {"half": ramp(3, dtype=ml_dtypes.bfloat16), "scalar": np.array(0, "f4")}
    others = {"words": np.array(["a", "bc"]), "dates": np.zeros(2, "M8[s]"), "nodes": np.zeros(2, "i8,f8")}
    others["text"] = np.array(["a", "bc"], np.dtypes.StringDType())
    annotated = collections.OrderedDict(step=1)
    annotated.scale = ramp(2)
    tree = {"ragged": ragged, **others, **arrays, "model": argparse.Namespace(coef_=ramp(2, 2)), "state": annotated}
    tensors = {**arrays, "ragged/0": ramp(2), "ragged/1": ramp(3), "model/coef_": ramp(2, 2), "state/scale": ramp(2)}
    for method in ("zlib", "gzip", "bz2", "lzma", "xz", "lz4"):
        joblib.dump(tree, case(f"joblib_{method}", "model.joblib", tensors, ["nodes"]), compress=(method, 3))
    for protocol in (1, 2, 5):
        joblib.dump(tree, case(f"joblib_protocol{protocol}", "model.pkl", tensors, ["nodes"]), protocol=protocol)
    joblib.dump(ramp(2, 3), case("joblib_lone", "array.pkl", {"tensor": ramp(2, 3)}))


def write_gguf():
    tensors = {"a.weight": ramp(3, 5), "b.weight": ramp(7, dtype="f2"), "c.weight": ramp(2, 1, 3, dtype="f8")}

    def write(path, alignment=None, quantized=False, **options):
        writer = gguf.GGUFWriter(path, "llama", **options)
        if alignment:
            writer.add_custom_alignment(alignment)
        writer.add_token_list(["a", "b"])
        if quantized:
            kind = gguf.GGMLQuantizationType.Q4_0
            writer.add_tensor("q.weight", gguf.quantize(ramp(2, 32), kind), raw_dtype=kind)
        for name, values in tensors.items():
            writer.add_tensor(name, values.copy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    write(case("gguf_aligned", "model.gguf", tensors), alignment=128)
    write(case("gguf_big_endian", "model.gguf", tensors), endianess=gguf.GGUFEndian.BIG)
    write(case("gguf_quantized", "model.gguf", tensors, ["q.weight"]), quantized=True)
    write(case("gguf_split", ".", tensors) / "model.gguf", split_max_tensors=2, small_first_shard=True)


def write_flax():
    # The package itself imports far more than its serializer needs.
    source = Path(importlib.util.find_spec("flax").origin).with_name("serialization.py")
    spec = importlib.util.spec_from_file_location("serialization", source)
    spec.loader.exec_module(flax := importlib.util.module_from_spec(spec))
    flax.MAX_CHUNK_SIZE = 24
    kernel, half, zero = ramp(3, 5), ramp(3, dtype=ml_dtypes.bfloat16), np.float32(0)
    tree = {"params": {"kernel": kernel, "half": half}, "opt_state": ({"count": zero}, {}), "step": 3, "phase": 1j}
    tensors = {"params/kernel": kernel, "params/half": half, "opt_state/0/count": zero}
    case("flax_chunked", "checkpoint_3", tensors).write_bytes(flax.to_bytes(tree))
    case("flax_lone", "array.msgpack", {"tensor": half}).write_bytes(flax.to_bytes(half))
    numbered = flax.msgpack_serialize([{0: {"kernel": kernel}}, half])
    case("flax_numbered", "model.msgpack", {"0/0/kernel": kernel, "1": half}).write_bytes(numbered)


def write_export():
    layer = torch.nn.Linear(3, 2)
    layer.load_state_dict({"weight": torch.from_numpy(ramp(2, 3)), "bias": torch.from_numpy(ramp(2))})
    program = torch.export.export(layer, (torch.zeros(1, 3),))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds the writer's paths
    torch.export.save(program, case("export", "model.pt2", {"weight": ramp(2, 3), "bias": ramp(2)}))


SHARDED = {
    "rows": (ramp(5, 3), Shard(0)), "columns": (ramp(3, 5), Shard(1)),
    "one_row": (ramp(1, 4), Shard(0)), "replicated": (ramp(2), Replicate()),
}  # fmt: skip


def write_rank(rank):
    os.chdir(HERE / "distributed_two_ranks")
    dist.init_process_group("gloo", store=dist.FileStore("meeting", 2), rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    model = {name: distribute_tensor(torch.from_numpy(values), mesh, [way]) for name, (values, way) in SHARDED.items()}
    dcp.save({"model": model, "step": 7}, checkpoint_id="step_7")
    dist.destroy_process_group()


if __name__ == "__main__":
    write_joblib()
    write_gguf()
    write_flax()
    write_export()
    folder = case("distributed_two_ranks", "step_7", {f"model.{name}": pair[0] for name, pair in SHARDED.items()})
    torch.multiprocessing.spawn(write_rank, nprocs=2)
    folder.with_name("meeting").unlink(missing_ok=True)
