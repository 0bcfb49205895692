"""porter against the scripts that it replaces: python benchmarks/speed.py [WORK...] [--rounds N] [--folder DIR]"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from timing import PORTER, Cost, heading, in_turns, measure, row

HERE = Path(__file__).resolve().parent
ORACLES = HERE.parent / "tests/oracles"


def baseline(name: str, *arguments: object) -> Cost:
    return measure(sys.executable, HERE / f"baselines/{name}.py", *arguments)


def made(path: str, *command: object) -> Path:
    if not Path(path).exists():
        measure(sys.executable, *command)
    return Path(path)


def out(name: str) -> Path:
    """In an empty folder, with no earlier write still on its way to the disk."""
    shutil.rmtree("out", ignore_errors=True)
    Path("out").mkdir()
    os.sync()
    return Path("out", name)


def inspect(rounds: int) -> None:
    prefix = made("slim", ORACLES / "make_source.py", "slim-inception_v3", "slim") / "model.ckpt"
    costs = in_turns(rounds, lambda: baseline("tf_list", prefix), lambda: measure(*PORTER, "inspect", prefix))
    row("`inspect` a slim InceptionV3", *costs, 0.06, 60)


def s3fd(rounds: int) -> None:
    source = made("S3FD.npy", ORACLES / "make_checkpoint.py", "S3FD.npy")
    costs = in_turns(
        rounds,
        lambda: baseline("s3fd_convert", source, out("s3fd.pt")),
        lambda: measure(*PORTER, "port", "s3fd", source, "--no-verify", "-o", out("s3fd.pt")),
    )
    row("`port s3fd --no-verify`", *costs, 0.2, 250)


def _install_copies(site: Path, count: int) -> None:
    """Of the Xception plugin, each under a name of its own."""
    code = (HERE.parent / "plugins/porter_xception/__init__.py").read_text(encoding="utf-8")
    (info := site / "copies-1.dist-info").mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text("Name: copies\nVersion: 1\n")
    names = [f"copy{number}" for number in range(count)]
    (info / "entry_points.txt").write_text("\n".join(["[porter.architectures]", *(f"{one} = {one}" for one in names)]))
    for name in names:
        (site / f"{name}.py").write_text(code.replace('    "xception",', f'    "{name}",'), encoding="utf-8")


def plugins(rounds: int) -> None:
    source = made("S3FD.npy", ORACLES / "make_checkpoint.py", "S3FD.npy")
    _install_copies(Path("site"), 170)
    for name, words in (
        ("port s3fd --dry-run", ["port", "s3fd", source, "--dry-run"]),
        ("inspect", ["inspect", source]),
    ):
        costs = in_turns(
            rounds, partial(measure, *PORTER, *words), partial(measure, *PORTER, *words, PYTHONPATH="site")
        )
        row(f"`{name}` with ten times the plugins, against the shipped ones", *costs, 1.1)


def resnet(rounds: int) -> None:
    source = made("keras", ORACLES / "make_source.py", "keras-resnet50", "keras") / "model.h5"

    def port(*, cold: bool) -> Cost:
        if cold:
            shutil.rmtree("cache", ignore_errors=True)
        return measure(*PORTER, "port", "resnet", source, "-o", out("resnet.pt"), PORTER_CACHE="cache")

    script, cold, cached = in_turns(
        rounds,
        lambda: baseline("resnet_convert_and_check", source, out("resnet.pt")),
        lambda: port(cold=True),
        lambda: port(cold=False),
    )
    row("`port resnet` from Keras, empty cache", script, cold, 1.0, 1400)
    row("The same, with cached activations", script, cached, 0.6, 2000)


def translate(rounds: int) -> None:
    source = made("keras", ORACLES / "make_source.py", "keras-resnet50", "keras") / "model.h5"
    costs = in_turns(
        rounds,
        lambda: baseline("through_onnx", source, out("resnet.pt")),
        lambda: measure(*PORTER, "translate", source, "-o", out("resnet.pt")),
    )
    row("`translate` ResNet-50, against tf2onnx and onnx2torch", *costs, 0.5)
    subprocess.run([sys.executable, HERE / "translated_speed.py", "out/resnet_pt.py"], check=True)


def _copy(source: Path) -> Cost:
    return measure("sh", "-c", 'cp "$0" "$1" && sync', source, out("copy"))


def _convert(rounds: int, mib: int) -> None:
    source = made(f"{mib}.pt", HERE / "large_files.py", "torch", mib, f"{mib}.pt")
    copy, script, ours = in_turns(
        rounds,
        lambda: _copy(source),
        lambda: baseline("torch_to_safetensors", source, out("weights.safetensors")),
        lambda: measure(*PORTER, "convert", source, out("weights.safetensors")),
    )
    row(f"`convert` {mib} MiB, against `cp` and `sync`", copy, ours, 1.3 if mib >= 2048 else None, 300)
    row("The same, against `torch_to_safetensors.py`", script, ours)


def convert(rounds: int) -> None:
    for mib in (200, 2048, 5120):
        _convert(rounds, mib)


def many(rounds: int) -> None:
    few, lots = (made(f"n{n}.pt", HERE / "large_files.py", "many", n, f"n{n}.pt") for n in (10_000, 100_000))
    costs = in_turns(
        rounds, *(lambda one=one: measure(*PORTER, "convert", one, out("many.safetensors")) for one in (few, lots))
    )
    row("`convert` 100,000 small tensors, against porter on 10,000", *costs, 10)


def onnx(rounds: int) -> None:
    source = made("large.onnx", HERE / "large_files.py", "onnx", 2304, "large.onnx")
    edit = [*PORTER, "onnx", "edit", source, "--rename", "x=features", "--batch", "N", "-o"]
    copy, unproven, proven = in_turns(
        rounds,
        lambda: _copy(Path("large.onnx.data")),
        lambda: measure(*edit, out("edited.onnx"), "--no-verify"),
        lambda: measure(*edit, out("edited.onnx")),
    )
    row("`onnx edit --no-verify` 2304 MiB, against `cp` and `sync`", copy, unproven, 2)
    row("The same, proven in onnxruntime", copy, proven, mib=4096)


def edits(rounds: int) -> None:
    source = made("chain.onnx", HERE / "large_files.py", "chain", 1000, "chain.onnx")
    recipes = [made(f"{n}.toml", HERE / "large_files.py", "recipe", n, f"{n}.toml") for n in (100, 1000)]

    def edit(recipe: Path) -> Cost:
        return measure(*PORTER, "onnx", "edit", source, "--recipe", recipe, "-o", out("edited.onnx"))

    costs = in_turns(rounds, lambda: edit(recipes[0]), lambda: edit(recipes[1]))
    row("1,000 ONNX edits on 1,000 nodes, against porter on 100 edits", *costs, 2)


def main() -> None:
    works = {work.__name__: work for work in (inspect, s3fd, plugins, resnet, translate, convert, many, onnx, edits)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="*", help=f"any of {', '.join(works)}; by default all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, help="keep the inputs here, on a real disk with 20 GB free")
    arguments = parser.parse_args()
    if unknown := set(arguments.work) - set(works):
        parser.error(f"unknown work: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.folder or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        os.chdir(folder)
        heading()
        for name in arguments.work or works:
            works[name](arguments.rounds)


if __name__ == "__main__":
    main()
