"""Where a port goes, in which flavour and format, and how it is written."""

import filecmp
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING

from porter.catalogue import files
from porter.catalogue.registry import Registry
from porter.declare.architecture import Architecture, counterparts
from porter.declare.flavour import Flavour
from porter.declare.model import Model
from porter.formats import onnx_weights
from porter.formats.checkpoint import Checkpoint, Tensor
from porter.frameworks.compose import FOLDER
from porter.frameworks.framework import framework_of
from porter.frameworks.onnx import flavour as onnx_flavour
from porter.jobs.delivery import ModelOutput
from porter.jobs.port import beside, stock, tokenizers
from porter.jobs.port.request import PortRequest
from porter.jobs.port.source import Source
from porter.mapping.plan import Plan
from porter.running.exporting import OLDEST_OPSET
from porter.support import requirements
from porter.support.errors import PorterError, some

if TYPE_CHECKING:
    from porter.proof.hosted import Hosted


class PortOutput(ModelOutput):
    """A file of weights that porter writes itself. Each other kind of output is a subclass."""

    #: Whether the target's model must be running for the output to be written.
    is_written_by_model = False

    def __init__(self, registry: Registry, source: Source, path: Path, flavour: Flavour, format_name: str) -> None:
        super().__init__(path, format_name, lambda: source.sha256)
        self.flavour = flavour
        self._registry = registry
        self._source = source

    def prepare(self, plan: Plan) -> Model:
        """Fit the plan to this kind of output, and give the model that the output will hold."""
        return plan.target

    def departures(self, model: Model) -> stock.Stock:
        return stock.departures(model)

    def runtime(self) -> str | None:
        """What runs the output, for the verdict, if that is not a class of the flavour's library."""
        return None

    def left_behind(self) -> list[str]:
        """Name what the source has beside its weights, and this output will lack."""
        return tokenizers.left_behind(self._source, self.flavour, {})

    def require_writer(self) -> None:
        """Refuse early if a library that is needed to write it is missing."""

    def write(self, checkpoint: Checkpoint, model: Model, path: Path, target: "Hosted | None") -> None:
        files.write(self._registry.formats[self.format], checkpoint, path)

    def load(self, target: "Hosted", stage_folder: Path) -> None:
        """Have the target's worker load what was written, or stream it if it is large."""
        from porter.jobs.port import streaming

        if target.author and streaming.is_wanted(target.model, self.format):
            target.stream(
                streaming.of_port(target.model, stage_folder / self.path.name, in_folder=False, axes={}), None
            )
        else:
            target.load()


class LibraryFile(PortOutput):
    """A file that only the target's library can write, such as a `.keras` archive."""

    is_written_by_model = True

    def write(self, checkpoint: Checkpoint, model: Model, path: Path, target: "Hosted | None") -> None:
        assert target
        target.build_in_float32(checkpoint.items())
        target.runner.save(path, checkpoint.metadata["porter"])


class ModelFolder(PortOutput):
    """The folder that a library loads, with its config and its tokenizer."""

    #: The axis along which each tensor was split over several files, if it was.
    _axes: Mapping[str, int] = MappingProxyType({})

    #: The names of the configs that it will hold.
    _configs: Sequence[str] = ()

    @cached_property
    def _carried(self) -> dict[str, Path]:
        return tokenizers.carried(self._source, self.flavour)

    @cached_property
    def _converted(self) -> dict[str, str]:
        return tokenizers.converted(self._source, self.flavour)

    def files(self) -> list[Path]:
        inside = [*self._configs, *self._converted, self.flavour.saved_in]
        # The user may have put the same tokenizer there already.
        inside += [name for name, origin in self._carried.items() if not _is_copy(self.path / name, origin)]
        return [self.loader, self.record, *(self.path / name for name in inside)]

    def leftovers(self) -> list[Path]:
        return [*super().leftovers(), *files.earlier_shards(self.path / self.flavour.saved_in)]

    def check_surroundings(self) -> None:
        if not self.path.is_dir():
            return
        if any(self.path.samefile(file.parent) for file in self._source.checkpoint.files):
            raise PorterError(
                f"{self.path} is the source's own folder, and would then hold two models. Choose another output."
            )
        replaced = {*self.files(), *self.leftovers(), *(self.path / name for name in self._carried)}
        # What the user added to a port of these same weights belongs to them.
        strangers = beside.deciding_files(self.path, self.flavour, with_tokenizer=not self.has_same_source())
        if staying := [file.name for file in strangers if file not in replaced]:
            raise PorterError(
                f"{self.path} holds {some(staying)}, which porter did not write, and which would be loaded with the "
                "new weights. Move that away, or choose another output."
            )

    def left_behind(self) -> list[str]:
        return [] if self._converted else tokenizers.left_behind(self._source, self.flavour, self._carried)

    def prepare(self, plan: Plan) -> Model:
        assert self.flavour.folder
        plan.narrow_to_folder()
        self._configs = list(self.flavour.folder({"dtype": "float32", **plan.target.settings}))
        return plan.target

    def write(self, checkpoint: Checkpoint, model: Model, path: Path, target: "Hosted | None") -> None:
        from porter.jobs.port import folders

        self._axes = folders.write(self._registry, path, checkpoint, model)
        for name, origin in self._carried.items():
            shutil.copyfile(origin, path / name)
        for name, text in self._converted.items():
            (path / name).write_text(text, encoding="utf-8")

    def load(self, target: "Hosted", stage_folder: Path) -> None:
        from porter.jobs.port import streaming

        folder = stage_folder / self.path.name
        weights = folder / self.flavour.saved_in
        if target.author and streaming.is_wanted(target.model, files.format_for(self._registry, weights).name):
            target.stream(streaming.of_port(target.model, weights, in_folder=True, axes=self._axes), folder)
        else:
            target.load()


class OnnxFile(PortOutput):
    """A graph that is exported from one of the plugin's torch flavours."""

    def __init__(self, registry: Registry, source: Source, path: Path, opset: int | None) -> None:
        flavour = onnx_flavour.origin(source.model.architecture)
        super().__init__(registry, source, path, flavour, onnx_weights.FORMAT.name)
        self._opset = opset

    def prepare(self, plan: Plan) -> Model:
        return onnx_flavour.exported(plan.target)

    def departures(self, model: Model) -> stock.Stock:
        """The graph has any patch built in."""
        return stock.Stock()

    def runtime(self) -> str:
        return "onnxruntime"

    def require_writer(self) -> None:
        requirements.require(onnx_flavour.export_needs(self.flavour), "exporting to ONNX")

    def write(self, checkpoint: Checkpoint, model: Model, path: Path, target: "Hosted | None") -> None:
        from porter.jobs.port import onnx_ports

        onnx_ports.export(model, self._source, checkpoint, path, self._opset)


def _is_copy(path: Path, origin: Path) -> bool:
    return path.is_file() and filecmp.cmp(path, origin, shallow=False)


def _endings(flavour: Flavour) -> Mapping[str, str]:
    if flavour.folder:
        return {"": FOLDER}
    return flavour.writes or framework_of(flavour).writes


def choose(registry: Registry, source: Source, request: PortRequest) -> PortOutput:
    architecture, to = source.model.architecture, request.to
    path = Path() if request.out is None else Path(request.out).expanduser()
    stem = f"{architecture.name}-untrained" if source.untrained else architecture.name
    is_onnx = request.is_for_onnx
    if request.opset is not None and (not is_onnx or request.opset < OLDEST_OPSET):
        raise PorterError(f"--opset is for --to onnx, and takes {OLDEST_OPSET} or more.")
    flavour = None
    if not is_onnx:
        flavour = architecture.choose(to)[0] if to else _default_flavour(architecture, source.model.flavour, path)
    if request.dtype and not (flavour and flavour.gguf):
        raise PorterError("--dtype is for --to gguf. To cast another checkpoint, use `porter convert --dtype`.")
    if flavour is None:
        if path.is_dir():
            path /= f"{stem}.onnx"
        if path.suffix.lower() != ".onnx" or request.into:
            raise PorterError(f"cannot write {path} as ONNX. End its name in .onnx, and leave --into out.")
        return OnnxFile(registry, source, path, request.opset)
    if request.into:
        flavour = _weights_only(flavour)
    if path.name in ("", "..") or (path.is_dir() and not flavour.folder):
        path /= stem + next(iter(_endings(flavour)))
        if any(file.parent.resolve() == path.resolve() for file in source.checkpoint.files):
            path = path.with_name(f"{stem}-{flavour.name}")
    format_name = _format(registry, flavour, path)
    if flavour.gguf:
        from porter.jobs.port.gguf_output import GgufFile

        return GgufFile(registry, source, path, flavour, request.dtype)
    if format_name == FOLDER:
        return ModelFolder(registry, source, path, flavour, format_name)
    if format_name in framework_of(flavour).saves:
        return LibraryFile(registry, source, path, flavour, format_name)
    return PortOutput(registry, source, path, flavour, format_name)


def _weights_only(flavour: Flavour) -> Flavour:
    """The flavour for the user's own class, which their code builds, so that the output holds weights alone."""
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
        other = [".safetensors"] if framework_of(flavour).readers else []
        usual = " or ".join(dict.fromkeys([*filter(None, _endings(flavour)), *other]))
        raise PorterError(f"cannot write {path} for {flavour.name}. End its name in {usual}, or change --to.")
    return name


def _default_flavour(architecture: Architecture, source: Flavour, path: Path) -> Flavour:
    """The other framework's default, unless the output's name belongs to another flavour."""
    others = counterparts(architecture, source)
    for flavour in [*others, *architecture.flavours]:
        # Any flavour can be written as safetensors, so only one that says so claims that ending.
        telling = tuple(ending for ending in _endings(flavour) if ending not in ("", ".safetensors"))
        telling += tuple(flavour.writes)
        if path.name.endswith(telling):
            return flavour
    return others[0]


def planned_tensors(source: Source, plan: Plan) -> dict[str, Tensor]:
    read = {name: source.checkpoint.tensors[stored] for name, stored in source.stored.items()}
    kinds = {name: tensor.dtype for name, tensor in read.items()}
    planned = {}
    for name, shape in plan.shapes().items():
        dtype, same = plan.dtype(name, kinds), read.get(plan.unchanged(name) or "")
        stream = same.stream if same and same.dtype == dtype else None
        planned[name] = Tensor(shape, dtype, partial(plan.tensor, name), stream)
    return planned
