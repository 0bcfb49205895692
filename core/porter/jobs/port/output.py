"""Where a port goes, in which flavour and format, and how it is written."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from porter.catalogue import files
from porter.catalogue import record as records
from porter.catalogue.registry import Registry
from porter.declare.architecture import Architecture, counterparts
from porter.declare.flavour import Flavour
from porter.formats import onnx_weights
from porter.formats.checkpoint import Tensor
from porter.frameworks.compose import FOLDER, loader_name
from porter.frameworks.framework import framework_of
from porter.frameworks.onnx import flavour as onnx_flavour
from porter.jobs.port.source import Source
from porter.mapping.plan import Plan
from porter.support.errors import PorterError


@dataclass(frozen=True)
class PortOutput:
    path: Path
    flavour: Flavour
    format: str

    @property
    def loader(self) -> Path:
        return self.path.with_name(loader_name(self.path))

    @property
    def record(self) -> Path:
        return self.path.with_name(self.path.name + records.SUFFIX)

    @property
    def is_export(self) -> bool:
        """The flavour's model is exported as a graph."""
        return self.format == onnx_weights.FORMAT.name

    @property
    def is_saved_by_library(self) -> bool:
        return self.format in framework_of(self.flavour).saves


def _endings(flavour: Flavour) -> Mapping[str, str]:
    if flavour.folder:
        return {"": FOLDER}
    return flavour.writes or framework_of(flavour).writes


def choose(
    registry: Registry, source: Source, to: str | None, out: files.PathLike | None, *, own_class: bool = False
) -> PortOutput:
    architecture = source.model.architecture
    path = Path() if out is None else Path(out).expanduser()
    stem = f"{architecture.name}-untrained" if source.untrained else architecture.name
    if onnx_flavour.is_asked_for(to) or (not to and path.suffix.lower() == ".onnx"):
        if path.is_dir():
            path /= f"{stem}.onnx"
        if path.suffix.lower() != ".onnx" or own_class:
            raise PorterError(f"cannot write {path} as ONNX. End its name in .onnx, and leave --into out.")
        return PortOutput(path, onnx_flavour.origin(architecture), onnx_weights.FORMAT.name)
    flavour = architecture.choose(to)[0] if to else _implied(architecture, source.model.flavour, path)
    if own_class:
        flavour = _weights_only(flavour)
    if path.name in ("", "..") or (path.is_dir() and not flavour.folder):
        path /= stem + next(iter(_endings(flavour)))
        if any(file.parent.resolve() == path.resolve() for file in source.checkpoint.files):
            path = path.with_name(f"{stem}-{flavour.name}")
    return PortOutput(path, flavour, _format(registry, flavour, path))


def _weights_only(flavour: Flavour) -> Flavour:
    """The user's class is built by their own code."""
    writes = framework_of(flavour).writes_weights
    if writes is None:
        raise PorterError(f"--into takes a torch module or a Keras model, and {flavour.name} is neither. Change --to.")
    return replace(flavour, folder=None, writes=dict(writes))


def _format(registry: Registry, flavour: Flavour, path: Path) -> str:
    for ending, name in _endings(flavour).items():
        if ending and path.name.endswith(ending):
            return name
    try:
        name = files.format_for(registry, path).name
    except PorterError:
        name = FOLDER if flavour.folder else ""
    if name != FOLDER and name not in framework_of(flavour).readers:
        usual = " or ".join(dict.fromkeys([*filter(None, _endings(flavour)), ".safetensors"]))
        raise PorterError(f"cannot write {path} for {flavour.name}. End its name in {usual}, or change --to.")
    return name


def _implied(architecture: Architecture, source: Flavour, path: Path) -> Flavour:
    """The other framework's default, unless the output's name belongs to another flavour."""
    others = [flavour for flavour in counterparts(architecture, source) if flavour.implied] or [source]
    for flavour in [*others, *(flavour for flavour in architecture.flavours if flavour.implied)]:
        # Any flavour can be written as safetensors, so only one that says so claims that ending.
        telling = tuple(ending for ending in _endings(flavour) if ending not in ("", ".safetensors"))
        telling += tuple(flavour.writes)
        if path.name.endswith(telling):
            return flavour
    return others[0]


def may_replace(output: PortOutput, source: Source) -> tuple[Callable[[Path], bool], list[Path]]:
    """Allows only unchanged files from the same source. Also gives the files of that earlier port."""
    try:
        earlier = records.read(output.record)
    except PorterError:
        return lambda _: False, []
    ours = [output.path.parent / name for name in earlier.files if ".." not in name and not Path(name).is_absolute()]
    return lambda path: earlier.source_hash == source.sha256 and earlier.vouches_for(path), ours


def planned_tensors(source: Source, plan: Plan) -> dict[str, Tensor]:
    read = {name: source.checkpoint.tensors[stored] for name, stored in source.stored.items()}
    kinds = {name: tensor.dtype for name, tensor in read.items()}
    planned = {}
    for name, shape in plan.shapes().items():
        dtype, same = plan.dtype(name, kinds), read.get(plan.unchanged(name) or "")
        stream = same.stream if same and same.dtype == dtype else None
        planned[name] = Tensor(shape, dtype, partial(plan.tensor, name), stream)
    return planned
