"""Recipes as people save them."""

from pathlib import Path

import pytest

import porter
from porter.jobs.onnx.recipe import read_recipe


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_from_windows_keeps_its_names(encoding):
    text = '[[edit]]\nkind = "rename"\ntensor = "x"\nto = "größe"\n'
    Path("r.toml").write_text(text, encoding=encoding, newline="\r\n")
    assert [edit.to for edit in read_recipe("r.toml")] == ["größe"]


def test_a_missing_kind_is_named():
    Path("r.toml").write_text('[[edit]]\ntensor = "x"\n')
    with pytest.raises(porter.PorterError, match="edit 1 has no kind. Add one of: rename"):
        read_recipe("r.toml")
