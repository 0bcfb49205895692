"""Write a plugin's module for one model: code that builds the model without reading any file."""

import ast
import re
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from porter.frameworks.framework import Framework
from porter.jobs.match.plugin.bundle import Bundle, Definition, bound, used_by
from porter.jobs.match.plugin.file_reads import Reads
from porter.running.runner import Runner
from porter.support import tidying
from porter.support.arrays import Inputs

#: Config keys that differ for each saved model, or that only training uses.
_NOT_STRUCTURE = ("compile_config", "date_saved")


class ModelModule:
    def __init__(self, given: str, is_factory: bool, framework: Framework, runner: Runner, fed: Inputs) -> None:
        """`given` is the word on the command line: MODULE:FACTORY, or a saved model."""
        self.given, self.framework, self.runner, self.fed = given, framework, runner, fed
        self._factory = ""
        self._statements: list[ast.stmt] = []
        self._with_stand_ins: list[ast.stmt] = []
        #: The author's files that the model is built from, besides code.
        self.reads = [Path(given)]
        self.folders = [Path.cwd()]
        if is_factory:
            self._read_code(Bundle(given))

    def _read_code(self, bundle: Bundle) -> None:
        self._factory = bundle.factory
        self.folders += [file.parent for file in bundle.files]
        reads = Reads(bundle.statements, self.runner.weights().values())
        if bundle.files:
            self.framework.forget_names()
            # Some code cannot be watched, as when it reads its own source. The written plugin is tested anyway.
            with suppress(Exception, SystemExit):
                reads.watch(bundle.factory, lambda model: self.framework.runner(model).trace(self.fed, inner=False))
        self.reads, self._statements = reads.files(), reads.removed()
        self._with_stand_ins = reads.removed(stand_ins=True)

    def versions(self) -> Iterator[str]:
        """Yield each version of the module's text that may work, the most readable first."""
        root = self._factory.partition(".")[0]
        whole = [code for code in (self._statements, self._with_stand_ins) if root in set(bound(code))]
        yield from dict.fromkeys(self._module(code, {root}, "", self._factory) for code in whole)
        if self.framework.from_config and (config := self._config()):
            words = set(re.findall(r"\w+", config))
            own = [node.name for node in self._statements if isinstance(node, Definition) and node.name in words]
            objects = f"{{{', '.join(f'{name!r}: {name}' for name in own)}}}"
            body = textwrap.indent(self.framework.from_config.format(config=config, objects=objects), "    ")
            yield self._module(self._statements, set(own), f"def from_config():\n{body}", "from_config")

    def _config(self) -> str:
        try:
            config = self.runner.config()
        except (NotImplementedError, TypeError, ValueError):
            return ""  # a class of the author's that does not describe itself
        return repr({key: value for key, value in config.items() if key not in _NOT_STRUCTURE})

    def _module(self, statements: list[ast.stmt], wanted: set[str], definition: str, factory: str) -> str:
        code = ast.unparse(ast.fix_missing_locations(ast.Module(used_by(statements, wanted), [])))
        body = textwrap.indent(self.framework.building(self.fed).replace("_factory(", f"{factory}(", 1), "    ")
        head = '"""The model with untrained weights."""'
        if any(
            getattr(node, "annotation", None) or getattr(node, "returns", None) for node in ast.walk(ast.parse(code))
        ):
            head += "\nfrom __future__ import annotations"
        return tidying.tidied(f"{head}\n{code}\n{definition}\ndef build(settings):\n{body}\n")
