"""Find the installed plugins, and hold what they declare."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any

import pluggy

from porter.declare.architecture import Architecture
from porter.declare.hooks import Hooks, hookimpl
from porter.formats import builtin
from porter.formats.checkpoint import Format
from porter.support.errors import PorterError, unknown
from porter.support.modules import import_file


class _BuiltIn:
    @hookimpl
    def porter_formats(self) -> Sequence[Format]:
        return builtin.FORMATS


class Registry:
    """A plugin that fails to load, or clashes on a name, goes into `problems` and stops no other."""

    def __init__(self, files: Sequence[Path] = (), zoo: Path | None = None) -> None:
        """`files` are one-file plugins. `zoo` is a folder of entries that replaces all others."""
        self.files, self.zoo = tuple(files), zoo and zoo.expanduser()
        #: (the plugin's name, what is wrong with it)
        self.problems: list[tuple[str, str]] = []
        self._manager = pluggy.PluginManager("porter")
        self._manager.add_hookspecs(Hooks)
        self._manager.register(_BuiltIn(), "porter")
        self._valid: dict[str, bool] = {}
        for path in files:
            self._register(str(path), import_file(path))
        # porter's own plugins come first, so that a stranger's cannot take their names.
        entries = metadata.entry_points(group="porter")
        for entry in sorted(entries, key=lambda one: (not one.dist or one.dist.name != "zoo-porter", one.name)):
            name = entry.name if not self._manager.has_plugin(entry.name) else f"{entry.name} ({entry.value})"
            try:
                self._register(name, entry.load())
            except (Exception, SystemExit) as error:
                self.problems.append((name, f"failed to load: {type(error).__name__}: {error}"))

    def _register(self, name: str, plugin: object) -> None:
        if self._manager.is_registered(plugin):
            return
        try:
            self._manager.register(plugin, name)
            self._manager.check_pending()
            if not self._manager.get_hookcallers(plugin):
                self.problems.append((name, "implements no hook; mark one with @porter.plugin.hookimpl"))
        except pluggy.PluginValidationError as error:
            self._manager.unregister(name=name)
            self.problems.append((name, f"failed to load: {error}"))

    def declared(self, hook: str, kind: type[Any]) -> Iterator[tuple[str, Any, Any]]:
        """(plugin name, the hook's function, object) for everything that a hook registers."""
        for implementation in getattr(self._manager.hook, hook).get_hookimpls():
            plugin = implementation.plugin_name
            try:
                items = list(implementation.function() or ())
                if not all(isinstance(item, kind) for item in items):
                    raise TypeError(f"{hook} must return a list of {kind.__name__}")
            except (Exception, SystemExit) as error:
                self.problems.append((plugin, f"failed to load: {type(error).__name__}: {error}"))
                continue
            yield from ((plugin, implementation.function, item) for item in items)

    def _by_name(self, hook: str, kind: type[Any]) -> dict[str, tuple[str, Any, Any]]:
        found: dict[str, tuple[str, Any, Any]] = {}
        for plugin, function, item in self.declared(hook, kind):
            name = str(item.name)
            if name in found:
                self.problems.append((plugin, f"declares {name}, which the plugin {found[name][0]} already has"))
            else:
                found[name] = (plugin, function, item)
        return found

    @cached_property
    def formats(self) -> dict[str, Format]:
        return {name: item for name, (_, _, item) in self._by_name("porter_formats", Format).items()}

    @cached_property
    def unvalidated(self) -> dict[str, tuple[str, Architecture]]:
        """Each architecture and its plugin's name. Good enough to look at a file, but not to port it."""
        found = {}
        for name, (plugin, function, item) in self._by_name("porter_architectures", Architecture).items():
            try:
                found[name] = (plugin, _with_model_paths(item, sys.modules.get(function.__module__)))
            except Exception as error:
                self.problems.append((plugin, f"declares {name} wrongly: {error}"))
        return found

    def _is_valid(self, name: str) -> bool:
        from porter.catalogue.validation import validate

        if name not in self._valid:
            plugin, architecture = self.unvalidated[name]
            try:
                validate(architecture)
                self._valid[name] = True
            except Exception as error:
                reason = f"no field or setting {error}" if isinstance(error, KeyError) else error
                self.problems.append((plugin, f"declares {name} wrongly: {reason}"))
                self._valid[name] = False
        return self._valid[name]

    def architectures(self) -> list[Architecture]:
        return [self.unvalidated[name][1] for name in sorted(self.unvalidated) if self._is_valid(name)]

    def architecture(self, name: str) -> Architecture:
        spellings = {known.replace("-", "").replace("_", ""): known for known in self.unvalidated}
        known = name if name in self.unvalidated else spellings.get(name.lower().replace("-", "").replace("_", ""))
        if known and self._is_valid(known):
            return self.unvalidated[known][1]
        wanted = self.unvalidated[known][0] if known else name
        for plugin, problem in self.problems:
            if plugin == wanted:
                raise PorterError(f"the plugin {plugin} {problem}")
        raise unknown("architecture", name, sorted(self.unvalidated))


def _with_model_paths(architecture: Architecture, plugin: ModuleType | None) -> Architecture:
    """Turn each ".module" into the file beside the plugin, without importing it."""
    folder = Path(getattr(plugin, "__file__", None) or ".").parent

    def located(model: Any) -> Any:
        if not isinstance(model, str):
            return model
        return folder / (model if model.endswith(".py") else model.lstrip(".").replace(".", "/") + ".py")

    return replace(architecture, flavours=[replace(one, model=located(one.model)) for one in architecture.flavours])
