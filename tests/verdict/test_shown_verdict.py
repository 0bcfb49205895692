"""The verdict in a test, at a prompt and in a notebook."""

from pathlib import Path

import pytest
import torch
from torch import nn

import porter
from helpers import python
from porter.testing import assert_same


@pytest.fixture
def models():
    torch.manual_seed(0)
    source = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 3)).eval()
    wrong = nn.Sequential()
    for name, layer in {"<b>first": source[0], "<script>act": nn.GELU("tanh"), "last": source[2]}.items():
        wrong.add_module(name, layer)
    return source, wrong.eval(), 3 * torch.randn(4, 8)


def test_assert_same_raises_the_verdict(models):
    source, wrong, x = models
    assert assert_same(source, nn.Sequential(*source).eval(), x).passed
    with pytest.raises(AssertionError, match=r"Not equal.*\n.*activation"):
        assert_same(source, wrong, x)
    with pytest.raises(AssertionError, match="Inconclusive"):
        assert_same(source, source, 0 * x, only_given_inputs=True)


def test_assert_same_needs_no_pytest():
    assert python("import sys, porter.testing; print('pytest' in sys.modules)").strip() == "False"


def test_a_result_shows_its_verdict(models):
    source, _, x = models
    found = porter.match(source, nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 3)).eval(), x)
    assert repr(found) == repr(found.report) and repr(found).startswith("Proven") and "Proven" in found._repr_html_()


def test_the_page_in_a_notebook_and_in_a_file(models, browser):
    report = porter.compare(*models)
    Path("notebook.html").write_text(f"<h1 id=own>Mine</h1>{report._repr_html_()}", encoding="utf-8")
    report.write_html("page.html")
    for name in ("page.html", "notebook.html"):
        page = browser(name)[0]
        assert (
            "<script>act" in page.locator("#verdict").inner_text()
            and "activation" in page.locator("#cause").inner_text()
        )
    sizes = [page.locator(part).evaluate("part => getComputedStyle(part).fontSize") for part in ("#own", "#verdict")]
    assert sizes == ["32px", "24px"]
    with pytest.raises(porter.PorterError, match="must end in .html"):
        report.write_html("weights.pt")


def test_other_sets_of_outputs_suggest_the_flag():
    x = torch.arange(12.0).reshape(3, 4)
    report = porter.compare(lambda x: {"a": 2 * x, "b": x * x}, lambda x: {"a": 2 * x}, x)
    assert "--output a" in report.cause.message
