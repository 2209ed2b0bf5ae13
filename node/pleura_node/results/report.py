"""`report.html`: one page that works offline, with the films to review first. The review page extends it."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader
from markupsafe import Markup

from pleura_node.results.table import Row
from pleura_node.segmentation.overlay import RATIO_COLOUR
from pleura_shared.identity import digest
from pleura_shared.model.card import DISCLAIMER
from pleura_shared.structures import structure

_STATUSES = ("review", "ok", "skipped")
_PAGE_SIZE = 120  # films shown at once; the rest are only data


@dataclass(frozen=True)
class Heading:
    about: list[str]  # the model, and its privacy
    missing: int = 0  # films that other shards have yet to do


def film_id(row: Row) -> str:
    """Names a film in an address, and shows nothing of it. Another film under the same path has another."""
    return digest(row.outputs.get("overlay", row.file).encode(errors="surrogateescape"))[:16]


def film_entry(row: Row) -> dict[str, Any]:
    """What the pages know of a film. None of it is text from a header."""
    return {
        "id": film_id(row),
        "file": row.file,
        "status": row.status,
        "reasons": row.reasons,
        "notes": row.notes,
        "ctr": None if row.ctr is None else round(row.ctr, 3),  # as in the table, so that a filter on each agrees
        "view": row.view,
        "score": row.expected_score,
        "measurements": row.measurements,
        "outputs": row.outputs,
        "reviewed": row.reviewed,
    }


def page_content(rows: list[Row], heading: Heading) -> dict[str, Any]:
    drawn = dict.fromkeys(name for row in rows for name in row.masks)
    return {
        "films": [film_entry(row) for row in sorted(rows, key=lambda row: _STATUSES.index(row.status))],
        "statuses": _STATUSES,
        "outlines": [structure(name) for name in drawn],
        "ratio_colour": RATIO_COLOUR,
        "about": heading.about,
        "missing": heading.missing,
        "page_size": _PAGE_SIZE,
        "disclaimer": DISCLAIMER,
    }


@cache
def templates(*packages: str) -> Environment:
    """Those in `page/`, here and in `packages`. In them, `source(name)` is a script or a style sheet, as it is."""
    loader = ChoiceLoader([PackageLoader(package, "page") for package in ("pleura_node.results", *packages)])
    environment = Environment(loader=loader, autoescape=True, trim_blocks=True)
    environment.globals["source"] = lambda name: Markup(loader.get_source(environment, name)[0])
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment


def to_html(rows: list[Row], heading: Heading) -> bytes:
    page = templates().get_template("report.html").render(page_content(rows, heading))
    return page.encode(errors="backslashreplace")
