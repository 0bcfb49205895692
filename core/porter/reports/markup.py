"""Build HTML in which text stays text."""

import html
from collections.abc import Iterable, Sequence

_COLOURS = "--line: #8884; --good: #1a7f37; --bad: #cf222e; --warn: #9a6700; --dot: #0969da;"
_PAGE_STYLE = f"""
:root {{ color-scheme: light dark; {_COLOURS} }}
body {{ font: 15px/1.5 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem; }}"""
_STYLE = """
h1 { font-size: 1.5rem; overflow-wrap: anywhere; } h2 { font-size: 1.1rem; margin-top: 2rem; }
table { border-collapse: collapse; width: 100%; font-size: 13px; }
td, th { text-align: left; padding: .25rem .6rem; border-bottom: 1px solid var(--line); overflow-wrap: anywhere; }
summary { cursor: pointer; margin-top: 1rem; font-weight: 600; }
dl { display: grid; grid-template-columns: max-content 1fr; gap: 0 1rem; } dt { opacity: .7; }
dd { margin: 0; overflow-wrap: anywhere; }
figure { display: inline-block; vertical-align: top; max-width: 15rem; margin: 0 1rem 1rem 0; }
figcaption, .quiet { opacity: .7; font-size: 13px; }
img { image-rendering: pixelated; width: 15rem; max-height: 20rem; min-height: 3rem; border: 1px solid var(--line); }
svg text { font-size: 11px; fill: currentColor; } svg .grid { stroke: var(--line); }
.passed { color: var(--good); } .failed, .error { color: var(--bad); } .skipped { color: var(--warn); }
.cause { border-left: 4px solid var(--bad); padding: .5rem 1rem; background: #cf222e14; overflow-wrap: anywhere; }
.remark { border-left: 4px solid var(--warn); padding: .5rem 1rem; overflow-wrap: anywhere; }
.cause, .remark { margin: .5rem 0; white-space: pre-line; }
"""


class Markup(str):
    """Text that is already HTML."""


def _escaped(content: object) -> str:
    if content is None:
        return ""
    if isinstance(content, Markup):
        return content
    if isinstance(content, str) or not isinstance(content, Iterable):
        return html.escape(str(content))
    return "".join(map(_escaped, content))


def tag(name: str, /, *content: object, **attributes: object) -> Markup:
    opening = name
    for key, value in attributes.items():
        attribute = key.rstrip("_").replace("_", "-")
        opening += f' {attribute}="{html.escape(str(value))}"'
    if name in ("img", "meta"):
        return Markup(f"<{opening}>")
    return Markup(f"<{opening}>{_escaped(content)}</{name}>")


def table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> Markup:
    return tag("table", _row("th", heading), [_row("td", row) for row in rows])


def _row(cell_tag: str, cells: Sequence[object]) -> Markup:
    return tag("tr", [tag(cell_tag, cell) for cell in cells])


def fragment(*body: object) -> str:
    """A part of someone else's page. Its rules are nested, so that they style nothing around it."""
    style = f".porter {{ max-width: 64rem; {_COLOURS} {_STYLE} }}"
    return tag("div", tag("style", Markup(style)), body, class_="porter")


def page(title: str, *body: object) -> str:
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", Markup(_PAGE_STYLE + _STYLE)),
    ]
    return "<!doctype html>\n" + tag("html", tag("head", head), tag("body", body), lang="en") + "\n"
