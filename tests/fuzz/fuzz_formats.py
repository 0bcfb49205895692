"""Mutate the stored checkpoints and read them: python tests/fuzz/fuzz_formats.py [SECONDS] [--seed N].

A read must succeed or raise PorterError, soon and in little memory. Inputs that do neither are kept in --keep.
Zip members and table blocks are mutated under fresh checksums, or the parsers behind them would never run.
"""

import argparse
import io
import json
import pickle
import random
import resource
import shutil
import signal
import struct
import sys
import tarfile
import tempfile
import time
import traceback
import warnings
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np

from porter import PorterError
from porter.catalogue import files
from porter.catalogue.registry import Registry
from porter.cli import contents
from porter.formats.tf_table import SortedTable, is_table, write_table
from porter.jobs.checkpoints.inspect import describe

DATA = Path(__file__).parents[1] / "data"
SECONDS_EACH = 20
MEMORY = 2 << 30
NUMBERS = [0, 1, 0x7F, 0x80, 0xFF, 0xFFFF, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**63 - 1, 2**63, 2**64 - 1]
WORDS = [b"-1", b"1e999", b"null", b"[]", b"{}", b'"', b"9" * 30, b"../", b"\xff" * 9 + b"\x01", b"(", b"h\x01", b"\\"]


class Hang(BaseException):
    pass


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        # Headers are mostly at the start.
        at = rng.randrange(min(len(data), rng.choice([300, 2000, len(data)])) or 1)
        other, size = rng.randrange(len(data) or 1), rng.choice([1, 2, 4, 8])
        match rng.randrange(9):
            case 0 | 1 if data:
                data[at] ^= 1 << rng.randrange(8)
            case 2 | 3:
                data[at : at + 1] = rng.randbytes(1)
            case 4:
                data[at : at + size] = rng.choice(NUMBERS).to_bytes(8, "little")[:size]
            case 5:
                word = rng.choice(WORDS)
                data[at : at + rng.choice([0, len(word)])] = word
            case 6:
                del data[at : at + rng.choice([size, size, len(data)])]
            case _:
                data[at : at + rng.choice([0, size])] = data[other : other + size]
    return bytes(data)


def mutate(path, rng):
    inside = rng.random() < 0.7
    # A .distcp file is several archives in a row.
    if inside and path.suffix != ".distcp" and zipfile.is_zipfile(path):
        with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as old, zipfile.ZipFile(path, "w") as new:
            chosen = rng.choice([name for name in old.namelist() if "." in name.rpartition("/")[2][1:]])
            for member in old.infolist():
                data = old.read(member)
                new.writestr(
                    member.filename, mutated(data, rng) if member.filename == chosen else data, member.compress_type
                )
    elif inside and is_table(path):
        items = [[key, bytes(value)] for key, value in SortedTable(path).items()]
        item, side = rng.choice(items), rng.random() < 0.9
        item[side] = mutated(item[side], rng)
        write_table(path, sorted(map(tuple, items)))
    else:
        path.write_bytes(mutated(path.read_bytes(), rng))


def exercise(registry, path, out):
    checkpoint = files.open_with(registry, path)
    found = describe(registry, checkpoint, None, sha256=True, stats=False, values=False)
    json.dumps(found, default=str)
    list(contents.of_checkpoint(found, None, fold=True))
    for name, tensor in checkpoint.tensors.items():
        values = checkpoint[name]
        assert (values.shape, values.dtype) == (tensor.shape, tensor.dtype), "the values are not as listed"
    if out:
        files.save(checkpoint, out)


def extra_cases(root):
    """What the stored cases lack: the text pickle protocols, arrays of strings, and torch's tar container."""
    tree = {"w": np.ones((2, 3), "f2").T, "words": np.array(["a", "bc"]), "step": np.int64(1), "more": [{1}, b"x", 1j]}
    contents = {f"pickle{protocol}": pickle.dumps(tree, protocol) for protocol in (0, 1, 2, 5)}
    np.savez(buffer := io.BytesIO(), **tree | {"more": {"w": tree["w"]}})
    contents["npz"], kind = buffer.getvalue(), b"ctorch\nFloatStorage\n"
    members = {
        "pickle": b"}Vw\nV2\nQs.",
        "tensors": b"K\x01.(K\x02K\x01" + kind + b"t." + struct.pack("<i4x5q", 2, 2, 3, 1, 2, 0),
        "storages": b"K\x01.(K\x01Vcpu\n" + kind + b"t." + struct.pack("<q", 6) + bytes(24) + b"].",
    }
    contents["tar"] = b""
    for name, data in members.items():
        member = tarfile.TarInfo(name)
        member.size = len(data)
        contents["tar"] += member.tobuf() + data.ljust(512, b"\0")
    for name, data in contents.items():
        (root / name).mkdir()
        (root / name / "model").write_bytes(data)
        yield root / name, {"path": "model", "tensors": list(files.open(root / name / "model"))}


def hang(*_):
    raise Hang


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seconds", nargs="?", type=float, default=120)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, default=Path(tempfile.gettempdir(), "porter-fuzz"))
    options = parser.parse_args()
    described = sorted([*DATA.glob("checkpoints/*/case.json"), *DATA.glob("formats/*/case.json")])
    cases = {path.parent: json.loads(path.read_bytes()) for path in described}
    extras = tempfile.TemporaryDirectory()
    cases.update(extra_cases(Path(extras.name)))
    folders = [folder for folder, case in cases.items() if "tensors" in case and len(case["tensors"]) < 200]
    # Each HDF5 file costs a process, and the parser in it is not porter's.
    weights = [0.03 if "keras" in folder.name else 1 for folder in folders]
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    signal.signal(signal.SIGALRM, hang)
    warnings.simplefilter("error")
    registry, outcomes, faults, end = Registry(), Counter(), set(), time.monotonic() + options.seconds
    while time.monotonic() < end:
        label = f"{options.seed}-{outcomes.total()}"
        rng = random.Random(label)
        (folder,) = rng.choices(folders, weights)
        with tempfile.TemporaryDirectory() as scratch:
            work = Path(shutil.copytree(folder, Path(scratch, "case"), ignore=shutil.ignore_patterns("case.json")))
            targets = sorted(path for path in work.rglob("*") if path.is_file() and path.suffix != ".meta")
            mutate(rng.choice(targets), rng)
            ending = rng.choice([".pt", ".npz", ".safetensors", ".ckpt", ".npy", *[None] * 20])
            signal.alarm(SECONDS_EACH)
            try:
                exercise(registry, work / cases[folder]["path"], ending and Path(scratch, "out" + ending))
                outcomes["read"] += 1
            except (Exception, Hang) as error:
                fine = isinstance(error, PorterError) and "more memory" not in str(error)
                outcomes["refused" if fine else "faults"] += 1
                place = traceback.extract_tb(error.__traceback__)[-1][:2]
                if not fine and (type(error), place) not in faults:
                    faults.add((type(error), place))
                    kept = shutil.copytree(work, options.keep / label, dirs_exist_ok=True)
                    print(f"{kept} ({folder.name}):\n{traceback.format_exc(-3)}", flush=True)
            finally:
                signal.alarm(0)
    extras.cleanup()
    print(f"{outcomes.total():,} inputs: {dict(outcomes)}")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
