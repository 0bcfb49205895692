"""The rules that `porter match --plugin` writes for fused projections and rotary rows."""

import numpy as np
import pytest

import decoders
import porter
from porter.catalogue.registry import Registry
from porter.jobs.match.plugin import isolated_build, writer
from porter.support.errors import PorterError

TOKENS = np.random.default_rng(0).integers(0, 50, (2, 9))
TORCH = Registry().frameworks["torch"]


def declarations(source, target, monkeypatch):
    """The writer itself checks that they give the placed tensors."""
    monkeypatch.setattr(isolated_build, "proven_code", lambda *_: "")
    found = porter.match(decoders.shaken(decoders.decoder(**source)), decoders.decoder(**target), TOKENS)
    assert found.passed
    files = writer.package(found, ("torch.nn:Tanh", "torch.nn:Tanh"), (TORCH, TORCH), "mine")
    return files["porter_mine/__init__.py"]


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ({}, {"attention": "qkv", "mlp": "gu", "pairs": True}),
        ({"attention": "qkv", "runs": 2, "bias": True}, {"pairs": True, "bias": True}),
    ],
)
def test_fused_and_turned_rows_are_written_as_rules(source, target, monkeypatch):
    assert "for i in range(2):" in declarations(source, target, monkeypatch)


def test_rows_that_no_layout_describes_are_refused(monkeypatch):
    with pytest.raises(PorterError, match="cannot say what match did with .*attention.* only some of its rows"):
        declarations({"turned": 6}, {"turned": 6, "pairs": True}, monkeypatch)
