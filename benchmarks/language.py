"""Port an untrained Llama from Meta's shards to transformers: python benchmarks/language.py [copy] [depth] [large]"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from timing import PORTER, Cost, heading, in_turns, measure, row

DEPTH = 22


def written(folder: Path, size: str, depth: int) -> Path:
    source = folder / f"{size}-{depth}"
    measure(sys.executable, Path(__file__).with_name("llama_files.py"), size, depth, source)
    os.sync()
    return source


def in_fresh_folder(source: Path, *command: object) -> Cost:
    """The command's last argument is the name to write."""
    out = source.with_name("out")
    out.mkdir()
    try:
        return measure(*command, out / "llama", PORTER_CACHE_GIB=0)
    finally:
        shutil.rmtree(out)
        os.sync()


def port(source: Path, *flags: str) -> Cost:
    return in_fresh_folder(source, *PORTER, "port", "llama", source, *flags, "-o")


def copy(folder: Path) -> None:
    source = written(folder, "1.1b", DEPTH)
    plain = ("sh", "-c", 'cp -r "$0" "$1" && sync', source)
    heading()
    costs = in_turns(3, lambda: in_fresh_folder(source, *plain), lambda: port(source, "--no-verify"))
    row("1.1 billion parameters, `--no-verify`, against `cp` and `sync`", *costs, ratio=1.5)


def depth(folder: Path) -> None:
    usual, deep = (port(written(folder, "1.1b", blocks)) for blocks in (DEPTH, 2 * DEPTH))
    print(f"1.1 billion parameters, proven: {usual.seconds:.0f} s, {usual.mib:.0f} MiB (goal 2048)")
    print(f"Twice the depth: {deep.seconds:.0f} s, {deep.mib:.0f} MiB, {deep.mib / usual.mib:.3f}× (goal 1.1×)")


def large(folder: Path) -> None:
    """It needs 27 GB of disk."""
    cost = port(written(folder, "7b", 32))
    print(f"6.7 billion parameters, 25.1 GiB in float32, proven: {cost.seconds:.0f} s, {cost.mib:.0f} MiB")


if __name__ == "__main__":
    for name in sys.argv[1:] or ("copy", "depth"):
        with tempfile.TemporaryDirectory() as scratch:
            {"copy": copy, "depth": depth, "large": large}[name](Path(scratch))
