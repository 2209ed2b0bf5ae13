"""`report.html`: one page that works offline, with the films to review first."""

from collections import Counter

from jinja2 import Environment, PackageLoader

from pleura_node.results.table import Row
from pleura_node.segmentation.overlay import RATIO_COLOUR
from pleura_shared.model.card import DISCLAIMER, Card
from pleura_shared.structures import structure

_ORDER = ("review", "ok", "skipped")
_PAGE_SIZE = 120  # films shown at once; the browser does not lay out the rest


def to_html(rows: list[Row], card: Card, model_name: str, missing: int = 0) -> bytes:
    templates = Environment(loader=PackageLoader("pleura_node.results", "."), autoescape=True, trim_blocks=True)
    columns = {column for row in rows for column in row.outputs}
    page = templates.get_template("report.html").render(
        rows=sorted(rows, key=lambda row: _ORDER.index(row.status)),
        counts=Counter(row.status for row in rows),
        outlines=[structure(name) for name in card.structures if f"{name}_mask" in columns],
        ratio_colour=RATIO_COLOUR,
        missing=missing,
        page_size=_PAGE_SIZE,
        card=card,
        model_name=model_name,
        disclaimer=DISCLAIMER,
    )
    return page.encode(errors="backslashreplace")
