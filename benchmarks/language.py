"""Port Llamas to transformers and to GGUF: python benchmarks/language.py [copy] [depth] [large] [gguf] [llama.cpp]"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from timing import PORTER, Cost, heading, in_turns, measure, row

DEPTH = 22


def written(folder: Path, size: str, depth: int) -> Path:
    source = folder / f"{size}-{depth}"
    measure(sys.executable, Path(__file__).with_name("llama_files.py"), size, depth, source)
    os.sync()
    return source


def in_fresh_folder(source: Path, *command: object, name: str = "llama") -> Cost:
    """The command's last argument is the name to write."""
    out = source.with_name("out")
    out.mkdir()
    try:
        return measure(*command, out / name, PORTER_CACHE_GIB=0)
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


def gguf(folder: Path) -> None:
    """The trained SmolLM2-135M-Instruct, with its tokenizer."""
    source = folder / "smollm2"
    fetch = "import sys, huggingface_hub as hub; hub.snapshot_download(sys.argv[1], local_dir=sys.argv[2], "
    fetch += "allow_patterns=['*.json', 'model.safetensors'], ignore_patterns=['*/*'])"
    measure(sys.executable, "-c", fetch, "HuggingFaceTB/SmolLM2-135M-Instruct", source)
    plain = (sys.executable, Path(__file__).with_name("baselines") / "gguf_convert.py", source)
    ours = (*PORTER, "port", "auto", source, "--to", "gguf", "--dtype", "f16", "--no-verify", "-o")
    heading()
    costs = in_turns(
        5,
        lambda: in_fresh_folder(source, *plain, name="f16.gguf"),
        lambda: in_fresh_folder(source, *ours, name="f16.gguf"),
    )
    row("SmolLM2-135M as F16, `--no-verify`, against a script on transformers and `gguf`", *costs, ratio=0.4, mib=250)


def peaks(*command: object) -> dict[str, float]:
    """The highest peak in MiB among the processes of each name that a command starts. It needs Linux."""
    found: dict[str, float] = {}
    process = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error, OSError, IndexError):
            for one in (process, *process.children(recursive=True)):
                kib = int(Path(f"/proc/{one.pid}/status").read_text().split("VmHWM:")[1].split()[0])
                found[one.name()] = max(found.get(one.name(), 0), kib / 1024)
        time.sleep(0.1)
    if process.returncode:
        sys.exit(f"{command} failed")
    return found


def llama_cpp(folder: Path) -> None:
    source = folder / "transformers"
    measure(*PORTER, "port", "llama", written(folder, "1.1b", DEPTH), "--no-verify", "-o", source)
    to_gguf = (*PORTER, "port", "llama", source, "--dtype", "q8_0", "--option", "leave=tokenizer", "-o")
    cost = in_fresh_folder(source, *to_gguf[:-1], "--no-verify", "-o", name="q8.gguf")
    print(f"1.1 billion parameters as Q8_0, `--no-verify`: {cost.seconds:.0f} s, {cost.mib:.0f} MiB")
    started = time.perf_counter()
    found = ", ".join(f"{name} {mib:.0f} MiB" for name, mib in peaks(*to_gguf, folder / "q8.gguf").items())
    print(f"Proven: {time.perf_counter() - started:.0f} s; {found} (goal 2048 for each of porter's)")


if __name__ == "__main__":
    for name in sys.argv[1:] or ("copy", "depth"):
        with tempfile.TemporaryDirectory() as scratch:
            {"copy": copy, "depth": depth, "large": large, "gguf": gguf, "llama.cpp": llama_cpp}[name](Path(scratch))
