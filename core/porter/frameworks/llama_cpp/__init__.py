"""GGUF files, in llama.cpp's own programs."""

from pathlib import Path
from types import MappingProxyType

from porter.declare.conventions import Conventions
from porter.formats import gguf_blocks, on_demand
from porter.frameworks.framework import Framework
from porter.running.runner import Runner
from porter.support import requirements

CONVENTIONS = Conventions(requirements.LLAMA_CPP, shows_layers=False, keeps_dtypes=True, rounds_inside=True)


class LlamaCpp(Framework):
    conventions = CONVENTIONS
    requires = MappingProxyType({**gguf_blocks.REQUIRES, requirements.LLAMA_CPP: ""})
    writes = MappingProxyType({".gguf": on_demand.GGUF.name})
    readers = MappingProxyType({})
    writes_weights = None

    def owns(self, model: object) -> bool:
        return False

    def runner(self, model: Path) -> Runner:
        from porter.formats import gguf_files
        from porter.frameworks.llama_cpp.copies import Copy
        from porter.frameworks.llama_cpp.runner import LlamaCppRunner

        return LlamaCppRunner(Copy.in_float32(gguf_files.contents(model)))

    def definitions(self) -> list[str]:
        return []
