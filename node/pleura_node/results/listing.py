"""All that the table and the report are made from. It is kept, so that a review can renew them with no model."""

import json
from collections import defaultdict
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Self

from pleura_node.outputs import LISTING, write_output
from pleura_node.results.report import Heading, to_html
from pleura_node.results.table import Extras, Row, to_csv
from pleura_shared.errors import PleuraError
from pleura_shared.records import check_version

_FORMAT_VERSION = 1
_DUPLICATE = "duplicate: "


@dataclass
class Listing:
    rows: list[Row]
    structures: list[str]  # those that the model was asked for
    extras: Extras
    heading: Heading
    source: str | None  # the films' folder; a listener keeps none
    colour: bool = False  # whether the model reads any picture, and not only a chest

    @classmethod
    def load(cls, out: Path) -> Self:
        try:
            stored = json.loads((out / LISTING).read_bytes())
            check_version(stored.pop("format_version"), _FORMAT_VERSION, out / LISTING)
            stored["rows"] = [Row(**row) for row in stored["rows"]]
            return cls(**stored | {"extras": Extras(**stored["extras"]), "heading": Heading(**stored["heading"])})
        except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):
            raise PleuraError(
                f"{out} is unfinished, or from an earlier pleura. Run `pleura segment` with this --out again."
            ) from None

    def publish(self, out: Path) -> None:
        """Writes the table, the report and itself. The caller keeps other writers out."""
        _note_repeated_uids(self.rows)
        drawn = (name for row in self.rows if row.reviewed for name in row.masks)
        structures = tuple(dict.fromkeys([*self.structures, *drawn]))
        write_output(out / "results.csv", to_csv(self.rows, structures, self.extras), durable=True)
        write_output(out / "report.html", to_html(self.rows, self.heading), durable=True)
        write_output(out / LISTING, self._to_json(), durable=True)

    def _to_json(self) -> bytes:
        columns = [column.name for column in fields(Row)]  # `asdict` would take a second over a large table
        rows = [{column: getattr(row, column) for column in columns} for row in self.rows]
        stored = vars(self) | {"rows": rows, "extras": asdict(self.extras), "heading": asdict(self.heading)}
        return json.dumps({"format_version": _FORMAT_VERSION, **stored}).encode()


def _note_repeated_uids(rows: list[Row]) -> None:
    by_uid = defaultdict(list)
    for row in rows:
        row.notes = [note for note in row.notes if not note.startswith(_DUPLICATE)]
        if row.image_uid:
            by_uid[row.image_uid].append(row)
    for first, *others in by_uid.values():
        if others:
            first.notes.append(f"{_DUPLICATE}{others[0].file} has the same SOPInstanceUID")
        for row in others:
            row.notes.append(f"{_DUPLICATE}{first.file} has the same SOPInstanceUID")
