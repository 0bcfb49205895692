"""Where a port goes, in which flavour and format, and how it is written."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from porter.catalogue import files
from porter.catalogue.registry import Registry
from porter.declare.architecture import Architecture, counterparts
from porter.declare.flavour import Flavour
from porter.formats.checkpoint import Checkpoint, Tensor
from porter.frameworks.compose import ARRAY_FORMATS, loader_name
from porter.mapping.plan import Plan
from porter.porting import onnx_ports
from porter.porting import record as records
from porter.porting.sides import Side
from porter.porting.source import Source
from porter.support.errors import PorterError

#: Formats that only the library itself can write, in the worker.
BY_LIBRARY = ("keras-archive", "keras-h5")
_USUAL: dict[str, Mapping[str, str]] = {
    "torch": {".pt": "torch-zip"},
    "keras": {".keras": "keras-archive", ".h5": "keras-h5"},
    "graph": {".ckpt": "tf-bundle"},
}


@dataclass(frozen=True)
class Output:
    path: Path
    flavour: Flavour
    format: str

    @property
    def loader(self) -> Path:
        return self.path.with_name(loader_name(self.path))

    @property
    def record(self) -> Path:
        return self.path.with_name(self.path.name + records.SUFFIX)


def _endings(flavour: Flavour) -> Mapping[str, str]:
    return {"": "folder"} if flavour.folder else flavour.writes or _USUAL[flavour.runner]


def choose(
    registry: Registry, source: Source, to: str | None, out: files.PathLike | None, *, own_class: bool = False
) -> Output:
    architecture = source.model.architecture
    path = None if out is None else Path(out).expanduser()
    stem = architecture.name + "-untrained" * source.untrained
    if (to or "").lower() == "onnx" or (not to and path and path.suffix.lower() == ".onnx"):
        path = (path or Path()) / f"{stem}.onnx" if path is None or path.is_dir() else path
        if path.suffix.lower() != ".onnx" or own_class:
            raise PorterError(f"cannot write {path} as ONNX. End its name in .onnx, and leave --into out.")
        return Output(path, onnx_ports.origin(architecture), "onnx")
    flavour = architecture.choose(to)[0] if to else _implied(architecture, source.model.flavour, path)
    if own_class:
        if flavour.graph:
            raise PorterError(
                f"--into takes a torch module or a Keras model, and {flavour.name} is neither. Change --to."
            )
        # The user's class is built by their own code, so only its weights are written.
        flavour = replace(flavour, folder=None, writes={".weights.h5": "keras-h5"} if flavour.runner == "keras" else {})
    default = stem + next(iter(_endings(flavour)))
    if path is None or not path.name or path.name == ".." or (path.is_dir() and not flavour.folder):
        path = (path or Path()) / default
    for ending, name in _endings(flavour).items():
        if ending and path.name.endswith(ending):
            return Output(path, flavour, name)
    try:
        name = files.format_for(registry, path).name
    except PorterError:
        name = "folder" if flavour.folder else ""
    if name not in (*ARRAY_FORMATS, "folder") or (name == "torch-zip" and flavour.framework != "torch"):
        usual = " or ".join(_endings(flavour))
        raise PorterError(
            f"cannot write {path} for {flavour.name}. End its name in {usual} or .safetensors, or change --to."
        )
    return Output(path, flavour, name)


def _implied(architecture: Architecture, source: Flavour, path: Path | None) -> Flavour:
    """The other framework's default, unless the output's name belongs to another flavour."""
    others = counterparts(architecture, source)
    for flavour in [*others, *architecture.flavours]:
        if path and any(ending and path.name.endswith(ending) for ending in _endings(flavour)):
            return flavour
    return others[0]


def may_replace(output: Output, source: Source) -> tuple[Callable[[Path], bool], list[Path]]:
    """Allows only unchanged files from the same source. Also gives the files of that earlier port."""
    try:
        earlier = records.read(output.record)
    except PorterError:
        return lambda _: False, []
    ours = [output.path.parent / name for name in earlier.files if ".." not in name and not Path(name).is_absolute()]
    return lambda path: earlier.source_hash == source.sha256 and earlier.vouches_for(path), ours


def planned_tensors(source: Source, plan: Plan) -> dict[str, Tensor]:
    kinds = {name: source.checkpoint.tensors[stored].dtype for name, stored in source.stored.items()}
    return {
        name: Tensor(shape, plan.dtype(name, kinds), partial(plan.tensor, name))
        for name, shape in plan.shapes().items()
    }


def write(
    registry: Registry, output: Output, folder: Path, checkpoint: Checkpoint, plan: Plan, side: Side | None
) -> None:
    path = folder / output.path.name
    if output.format in BY_LIBRARY:
        assert side
        for name, tensor in checkpoint.tensors.items():
            side.worker.tell("put", name, np.asarray(tensor.read(), np.float32))
        side.worker.tell("build")
        side.ask("save", str(path.absolute()), checkpoint.metadata["porter"])
    elif output.format == "folder":
        assert output.flavour.folder
        path.mkdir()
        renamed = {(output.flavour.saved_as or str)(name): tensor for name, tensor in checkpoint.tensors.items()}
        files.write(
            registry.formats["safetensors"], Checkpoint(renamed, checkpoint.metadata), path / "model.safetensors"
        )
        for name, text in output.flavour.folder(plan.target.settings).items():
            (path / name).write_text(text, encoding="utf-8")
    else:
        files.write(registry.formats[output.format], checkpoint, path)
