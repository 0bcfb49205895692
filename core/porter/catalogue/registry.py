"""Find the installed plugins, and hold what they declare."""

import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import pluggy

from porter.catalogue.hooks import Hooks, hookimpl
from porter.declare.architecture import Architecture
from porter.declare.flavour import Flavour
from porter.declare.spellings import EAGER
from porter.formats import builtin
from porter.formats.checkpoint import Format
from porter.frameworks.builtin import FRAMEWORKS, LAST_RESORT
from porter.frameworks.framework import Framework
from porter.running.runner import Runner
from porter.support import installed
from porter.support.errors import PorterError, WrongCommand, unknown
from porter.support.modules import import_file

# The entry point groups.
_ALWAYS_LOADED, _LOADED_ON_DEMAND, _FOR_MODELS = "porter", "porter.architectures", "porter.frameworks"


class _BuiltIn:
    @hookimpl
    def porter_formats(self) -> Sequence[Format]:
        return builtin.FORMATS

    @hookimpl
    def porter_frameworks(self) -> Sequence[Framework]:
        return (*FRAMEWORKS, LAST_RESORT)


def _is_shipped(entry: installed.EntryPoint) -> bool:
    return entry.group == _LOADED_ON_DEMAND and entry.distribution == "zoo_porter"


def _normalised(name: str) -> str:
    return name.lower().replace("-", "").replace("_", "")


class Declaration(NamedTuple):
    plugin: str
    #: Where the hook is defined.
    module: ModuleType | None
    item: Any


class Registry:
    """Holds what the plugins declare. One that fails to load, or clashes on a name, is only noted in `problems`."""

    def __init__(self, files: Sequence[Path] = (), zoo: Path | None = None) -> None:
        """`files` are one-file plugins. `zoo` is a folder of entries that replaces all others."""
        self.files = tuple(files)
        self.zoo = zoo.expanduser() if zoo else None
        #: (the plugin's name, what is wrong with it)
        self.problems: list[tuple[str, str]] = []
        self._manager = pluggy.PluginManager("porter")
        self._manager.add_hookspecs(Hooks)
        self._manager.register(_BuiltIn(), "porter")
        self._valid: dict[str, bool] = {}
        self._shipped: set[str] = set()
        self._architectures: dict[str, tuple[str, Architecture]] | None = None
        for path in files:
            self._register(str(path), import_file(path))
        entries = sorted(
            installed.entry_points(_ALWAYS_LOADED, _LOADED_ON_DEMAND, _FOR_MODELS), key=lambda entry: entry.name
        )
        #: The plugins that are loaded only when a framework is looked for.
        self._frameworks_waiting = [entry for entry in entries if entry.group == _FOR_MODELS]
        #: The plugins that are loaded only when their architecture is asked for, porter's own first.
        self._waiting = [entry for entry in entries if entry.group == _LOADED_ON_DEMAND]
        self._waiting.sort(key=lambda entry: not _is_shipped(entry))
        for entry in entries:
            if entry.group == _ALWAYS_LOADED:
                self._load(entry)

    def _load(self, entry: installed.EntryPoint) -> None:
        name = entry.name if not self._manager.has_plugin(entry.name) else f"{entry.name} ({entry.value})"
        if _is_shipped(entry):
            self._shipped.add(name)
        try:
            self._register(name, entry.load())
        except (Exception, SystemExit) as error:
            self.problems.append((name, f"failed to load: {type(error).__name__}: {error}"))

    def _load_waiting(self, name: str | None = None) -> None:
        """Load the on-demand plugins for one architecture, or all of them."""
        for entry in [entry for entry in self._waiting if name is None or _normalised(entry.name) == _normalised(name)]:
            self._waiting.remove(entry)
            self._load(entry)
            self._architectures = None

    def add_own(self, name: str, plugin: object) -> None:
        """Register built-in objects that only one job needs, so that other commands do not import them."""
        self._register(name, plugin)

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

    def declared(self, hook: str, kind: type) -> Iterator[Declaration]:
        """Yield everything that the plugins register through this hook."""
        for implementation in getattr(self._manager.hook, hook).get_hookimpls():
            plugin = implementation.plugin_name
            try:
                items = list(implementation.function() or ())
                if not all(isinstance(item, kind) for item in items):
                    raise TypeError(f"{hook} must return a list of {kind.__name__}")
            except (Exception, SystemExit) as error:
                self.problems.append((plugin, f"failed to load: {type(error).__name__}: {error}"))
                continue
            module = sys.modules.get(implementation.function.__module__)
            yield from (Declaration(plugin, module, item) for item in items)

    def _by_name(self, hook: str, kind: type) -> dict[str, Declaration]:
        found: dict[str, Declaration] = {}
        given = {str(path) for path in self.files}
        # Files that the user names win, then porter's own plugins, so that a third party cannot take their names.
        ranked = sorted(
            self.declared(hook, kind),
            key=lambda declared: (declared.plugin not in {"porter", *given}, declared.plugin not in self._shipped),
        )
        for declared in ranked:
            try:
                name = str(declared.item.name)
            except AttributeError as error:
                self.problems.append((declared.plugin, f"declares an incomplete {kind.__name__}: {error}"))
                continue
            if name in found:
                clash = f"declares {name}, which the plugin {found[name].plugin} already has"
                self.problems.append((declared.plugin, clash))
            else:
                found[name] = declared
        return found

    @cached_property
    def formats(self) -> dict[str, Format]:
        return {name: declared.item for name, declared in self._by_name("porter_formats", Format).items()}

    @cached_property
    def frameworks(self) -> dict[str, Framework]:
        """The frameworks by name, in the order in which they are tried on a model."""
        while self._frameworks_waiting:
            self._load(self._frameworks_waiting.pop(0))
        found = {name: declared.item for name, declared in self._by_name("porter_frameworks", Framework).items()}
        found[LAST_RESORT.name] = found.pop(LAST_RESORT.name)
        return found

    def framework_for(self, model: object, side: str = "model") -> Framework:
        for framework in self.frameworks.values():
            if framework.owns(model):
                return framework
        raise PorterError(
            f"the {side} is of the type {type(model).__name__}. Give a torch, Keras, Flax or MLX model, or a function."
        )

    def runner_for(self, model: object, side: str = "model") -> Runner:
        return self.framework_for(model, side).runner(model)

    @property
    def unvalidated(self) -> dict[str, tuple[str, Architecture]]:
        """Each architecture with its plugin's name, not yet validated. Use it to identify a file, not to port one."""
        self._load_waiting()
        return self._loaded()

    def _loaded(self) -> dict[str, tuple[str, Architecture]]:
        if self._architectures is not None:
            return self._architectures
        found = self._architectures = dict[str, tuple[str, Architecture]]()
        for name, (plugin, module, architecture) in self._by_name("porter_architectures", Architecture).items():
            try:
                flavours = [self._bound(*numbered, module) for numbered in enumerate(architecture.flavours)]
                found[name] = (plugin, replace(architecture, flavours=flavours))
            except Exception as error:
                self.problems.append((plugin, f"declares {name} wrongly: {error}"))
        return found

    def _bound(self, number: int, flavour: Flavour, plugin: ModuleType | None) -> Flavour:
        """Give a flavour its Framework object and the path of its model code, without importing that code."""
        if flavour.runner not in self.frameworks:
            known = dict.fromkeys(framework.family or name for name, framework in self.frameworks.items())
            del known[EAGER]  # it is asked for with `eager`
            raise ValueError(f"flavours.{number}.framework: {unknown('framework', flavour.framework, known)}")
        framework, model = self.frameworks[flavour.runner], flavour.model
        if isinstance(model, str):
            folder = Path(getattr(plugin, "__file__", None) or ".").parent
            model = folder / (model if model.endswith(".py") else model.lstrip(".").replace(".", "/") + ".py")
        return replace(flavour, model=model, _framework=framework)

    def _is_valid(self, name: str) -> bool:
        plugin, architecture = self._loaded()[name]
        # porter's tests validate its own, which saves each command the import of pydantic.
        if plugin in self._shipped:
            return True
        from porter.catalogue.validation import validate

        if name not in self._valid:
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
        self._load_waiting(name)
        if _normalised(name) not in map(_normalised, self._loaded()):
            self._load_waiting()  # an entry point may have kept an architecture's old name
        loaded = self._loaded()
        known = name if name in loaded else {_normalised(known): known for known in loaded}.get(_normalised(name))
        if known and self._is_valid(known):
            return loaded[known][1]
        wanted = loaded[known][0] if known else name
        for plugin, problem in self.problems:
            if plugin == wanted:
                raise PorterError(f"the plugin {plugin} {problem}")
        if re.search(r"[./\\:]", name) or Path(name).exists():
            raise WrongCommand(f"{name} is no architecture. Put one from `porter list` before it, or `auto`.")
        raise unknown("architecture", name, sorted(self.unvalidated))
