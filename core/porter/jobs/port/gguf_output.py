"""A GGUF file as the output of a port."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from porter.catalogue.registry import Registry
from porter.declare.flavour import Flavour
from porter.declare.model import Model
from porter.declare.spellings import spelled
from porter.formats import gguf_blocks, on_demand, tokenizer_files
from porter.formats.checkpoint import Checkpoint
from porter.formats.tokenizer_files import TokenizerFiles
from porter.frameworks.llama_cpp import vocabulary, writing
from porter.jobs.port import tokenizers
from porter.jobs.port.output import PortOutput
from porter.jobs.port.source import Source
from porter.mapping.plan import Plan
from porter.support import requirements
from porter.support.errors import NeedsArguments

if TYPE_CHECKING:
    from porter.proof.hosted import Hosted


def departures(model: Model) -> list[str]:
    """Say in what llama.cpp is known to compute something else than the source."""
    header, traits = model.flavour.gguf, {trait.name: trait for trait in model.architecture.traits}
    assert header
    found = []
    for name, value in header.departures(model.settings).items():
        if name in traits:
            theirs = f"the source has {name}={spelled(model.settings[name])} ({traits[name].help})"
            found.append(f"{theirs}, but llama.cpp runs {header.architecture} with {spelled(value)}")
        else:
            found.append("llama.cpp has its own beta_fast, beta_slow and truncation for YaRN")
    return [f"{departure}, whatever the file says" for departure in found]


class GgufFile(PortOutput):
    """It holds the config and the tokenizer too, and llama.cpp needs no loader."""

    has_loader = False

    def __init__(self, registry: Registry, source: Source, path: Path, flavour: Flavour, dtype: str | None) -> None:
        super().__init__(registry, source, path, flavour, on_demand.GGUF.name)
        self._kind = writing.type_named(dtype) if dtype else None

    def runtime(self) -> str:
        return "llama.cpp"

    def prepare(self, plan: Plan) -> Model:
        plan.narrow_to_folder()
        return plan.target

    @cached_property
    def tokenizer(self) -> TokenizerFiles | None:
        source = self._source
        if not source.checkpoint.files or source.checkpoint.stands_alone or tokenizers.is_left(source):
            return None
        if files := tokenizer_files.read(source.checkpoint.path.parent):
            return files
        raise NeedsArguments(
            f"a GGUF file holds its tokenizer, but {source.label} has no tokenizer.json, and no tokenizer.model of "
            "SentencePiece. Put one beside its weights; a tokenizer's save_pretrained writes the first.\n"
            "To write a file that takes only ids",
            ["--option", f"leave={tokenizers.NAME}"],
        )

    @cached_property
    def _text_keys(self) -> dict[str, Any]:
        source = self._source
        if self.tokenizer:
            name = Path(source.label).resolve().name or source.model.architecture.name
            return vocabulary.keys_for(self.tokenizer, source.model.settings["vocabulary"], name)
        if source.checkpoint.stands_alone and not tokenizers.is_left(source):
            from porter.formats import gguf_files

            keys = gguf_files.contents(source.checkpoint.path).keys
            return {key: entry.value for key, entry in keys.items() if key.startswith(("tokenizer.", "general.name"))}
        return vocabulary.NO_TOKENIZER

    def left_behind(self) -> list[str]:
        return (
            ["The file has no tokenizer, so it takes only ids."] if self._text_keys is vocabulary.NO_TOKENIZER else []
        )

    def require_writer(self) -> None:
        requirements.require(gguf_blocks.REQUIRES, f"writing {self.path.name}")

    def write(self, checkpoint: Checkpoint, model: Model, path: Path, target: "Hosted | None") -> None:
        writing.write(
            path, model, checkpoint.tensors, self._kind or writing.usual_type(checkpoint.tensors), self._text_keys
        )
