"""porter's own scan of the installed distributions must agree with importlib.metadata."""

import json
import zipfile
from importlib import metadata

import pytest

from porter.support import installed

FILES = {
    "My.Plugin-2.0.dist-info/METADATA": "Name: My.Plugin\nVersion: 2.0\n\nVersion: 9 is planned.\n",
    "My.Plugin-2.0.dist-info/entry_points.txt": (
        "[other]\nno = os\n\n[mine]\n# old = os\nmodule=json\n  nested = json : JSONDecoder.decode [extra]\n"
    ),
}


def test_entry_points_and_versions_are_those_of_the_standard_library():
    groups = ("console_scripts", "porter.architectures")
    expected = [(group, entry.name, entry.value) for group in groups for entry in metadata.entry_points(group=group)]
    assert sorted(entry[:3] for entry in installed.entry_points(*groups)) == sorted(expected)
    for name in ("numpy", "zoo-porter", "Zlib.NG"):
        assert installed.version(name) == metadata.version(name)
    assert installed.version("not-installed") is None


@pytest.mark.parametrize("zipped", [False, True])
def test_the_first_distribution_on_the_path_wins(tmp_path, monkeypatch, zipped):
    hidden = tmp_path / "later/my_plugin.egg-info"
    hidden.mkdir(parents=True)
    (hidden / "PKG-INFO").write_text("Name: my-plugin\nVersion: 1.0\n")
    (hidden / "entry_points.txt").write_text("[mine]\nhidden = os\n")
    monkeypatch.syspath_prepend(hidden.parent)
    assert installed.version("my-plugin") == "1.0"

    with zipfile.ZipFile(tmp_path / "site.zip", "w") as archive:
        for name, text in FILES.items():
            archive.writestr(name, text)
        archive.extractall(tmp_path / "site")
    monkeypatch.syspath_prepend(tmp_path / ("site.zip" if zipped else "site"))
    loaded = {entry.name: entry.load() for entry in installed.entry_points("mine")}
    assert loaded == {"module": json, "nested": json.JSONDecoder.decode}
    assert installed.version("my-plugin") == "2.0"
