"""The page of a comparison, in a browser."""

from pathlib import Path

import pytest

import porter
from porter.reports.page import write
from runtimes import dump, llama, tiny_llama, tokens

ABOUT = {"Source": "models.py:<b>net</b>", "Target": "dump.npz", "Input": "ids.npy"}


def opened(browser, report):
    write(Path("report.html"), report, str(report).partition("\n")[0], about=ABOUT)
    return browser("report.html")[0]


def heights(page, selector, attribute):
    return [float(mark.get_attribute(attribute)) for mark in page.locator(selector).all()]


def test_it_names_the_models_the_layers_and_the_loss(browser):
    report = porter.compare(
        tiny_llama(), tiny_llama().bfloat16(), tokens(), precision="bfloat16", only_given_inputs=True
    )
    page = opened(browser, report)
    assert page.locator("#about dd").all_inner_texts() == list(ABOUT.values())
    assert page.locator("#loss svg rect").count() == len(report.loss.layers)
    assert report.loss.worst_layers(1)[0].name in page.locator("#loss table").inner_text()
    for chart in page.locator("svg").all():
        labels, box = chart.locator("text").all(), chart.bounding_box()
        assert {"relative L2 error", "layers, from input to output", "lm_head"} & {
            label.text_content() for label in labels
        }
        for place in (label.bounding_box() for label in labels):
            assert box["x"] - 1 <= place["x"] and place["y"] + place["height"] <= box["y"] + box["height"] + 1


@pytest.mark.parametrize(
    ("dtype", "options", "words"),
    [
        ("float32", {}, "12 times its float32 noise"),
        ("float32", {"tolerance": 0.02}, "tolerance of 0.02"),
        ("bfloat16", {"precision": "bfloat16"}, "bfloat16 rounding"),
    ],
)
def test_a_dot_is_above_the_line_exactly_where_it_failed(browser, dtype, options, words):
    report = dump(tiny_llama(), llama, tokens(), "dump.npz", dtype=dtype, wrong_at="q_turned-0", base=5e5).compare(
        **options
    )
    page = opened(browser, report)
    assert words in page.locator("#standard").inner_text()
    above = [
        dot < limit for dot, limit in zip(heights(page, "circle", "cy"), heights(page, ".limit", "y1"), strict=True)
    ]
    assert above == [not probe.passed for probe in report.probes] and any(above) and not all(above)
    assert page.locator("svg text[font-weight=bold]").text_content() == "q_turned-0"
