"""porter inside a test: an assertion for any two models, and tests for any plugin from its declarations alone.

from porter.testing import assert_same, plugin_tests

assert_same(source, target, inputs)
TestMyNet = plugin_tests("my_net")
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from porter.catalogue.registry import Registry
from porter.jobs.compare.compare import compare
from porter.verdict.report import Report

__all__ = ["assert_same", "plugin_tests"]


def assert_same(source: object, target: object, inputs: object, **options: Any) -> Report:
    """Raise `AssertionError` with the verdict, unless the models are proven equal. It takes what `compare` takes."""
    __tracebackhide__ = True  # pytest then shows the user's line, and not this one
    report = compare(source, target, inputs, **options)
    if not report.passed:
        raise AssertionError(str(report))
    return report


def plugin_tests(
    arch: str,
    *,
    flavours: Sequence[str] | None = None,
    plugin_file: str | os.PathLike[str] | None = None,
    every_tensor: bool = False,
) -> type:
    """A test class for pytest to collect. Assign it to a name that starts with `Test`.

    The key maps of all flavours are checked. The models of `flavours`, by default all, are also run. Mutation
    corrupts two tensors for each rule, or with `every_tensor`, all of them.
    """
    # Only these tests need pytest.
    import pytest

    from porter.testing import plugin_checks

    registry = Registry([Path(plugin_file)] if plugin_file else [])
    architecture = registry.architecture(arch)
    every = [flavour.name for flavour in architecture.flavours]
    running = list(every if flavours is None else flavours)
    # Each to the next, in a ring, so that every flavour is a source and a target.
    ring = list(zip(running, [*running[1:], *running[:1]], strict=True))

    class TestPlugin:
        @pytest.mark.parametrize("flavour", every)
        def test_every_tensor_is_accounted_for(self, flavour: str) -> None:
            plugin_checks.accounting(architecture, architecture.choose(flavour)[0])

        @pytest.mark.parametrize("flavour", every)
        def test_round_trips(self, flavour: str) -> None:
            plugin_checks.round_trips(architecture, architecture.choose(flavour)[0])

        @pytest.mark.parametrize(("source", "target"), ring)
        def test_parity_on_each_case(self, source: str, target: str, tmp_path: Path) -> None:
            plugin_checks.parity(registry, architecture, source, target, tmp_path)

        @pytest.mark.parametrize("flavour", running)
        def test_the_probes_notice_corrupted_tensors(self, flavour: str) -> None:
            plugin_checks.mutation(architecture, architecture.choose(flavour)[0], every_tensor=every_tensor)

    return TestPlugin
