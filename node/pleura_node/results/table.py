"""`results.csv`: a row for every input file."""

import csv
import io
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from pleura_node.segmentation.measurement import size_columns

IDENTIFIERS = {
    "accession_number": "AccessionNumber",
    "study_instance_uid": "StudyInstanceUID",
    "series_instance_uid": "SeriesInstanceUID",
    "sop_instance_uid": "SOPInstanceUID",
}
CROPS = {"crop": "crops/chest", "masked_crop": "crops/lungs"}  # each column's folder


@dataclass(frozen=True)
class Extras:
    """What a results folder holds only if it is asked to."""

    identifiers: bool = False
    crops: bool = False
    captures: bool = False  # for a PACS, so not in the table


NO_EXTRAS = Extras()


@dataclass(slots=True)
class Row:
    """One line of the table. `file` is the path under the input folder."""

    file: str
    status: Literal["ok", "review", "skipped"]
    reasons: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    ctr: float | None = None
    view: str = ""
    outputs: dict[str, str] = field(default_factory=dict)  # paths in the results folder, by column
    image_uid: str = ""  # to find repeats; it is not in the table
    model: str = ""  # the SHA-256 of the file of the model that made it
    expected_score: float | None = None  # the lungs' likely Jaccard index, from 0 to 100
    measurements: dict[str, float] = field(default_factory=dict)  # by column
    size_basis: str = ""
    identifiers: dict[str, str] = field(default_factory=dict)  # by column, and only if they were asked for
    reviewed: str = ""  # what a person did, such as "lungs corrected; heart accepted", or "rejected"

    @property
    def masks(self) -> dict[str, str]:
        """Their paths, by structure."""
        return {column.removesuffix("_mask"): path for column, path in self.outputs.items() if column.endswith("_mask")}


def tally(rows: list[Row]) -> str:
    counts = Counter(row.status for row in rows)
    return f"{counts['ok']} ok, {counts['review']} to review, {counts['skipped']} skipped"


def to_csv(rows: list[Row], structures: tuple[str, ...], extras: Extras = NO_EXTRAS) -> bytes:
    columns = ["file", "status", "reason", "notes", "ctr", "view"]
    columns += [*(f"{structure}_mask" for structure in structures), "seg", "sr", "overlay", "model"]
    columns += ["expected_score", *size_columns(structures), "size_basis", "reviewed"]
    if extras.crops:
        columns += CROPS
    if extras.identifiers:
        columns += IDENTIFIERS
    writer = csv.DictWriter(buffer := io.StringIO(), columns, extrasaction="ignore")
    writer.writeheader()
    writer.writerows(map(_cells, rows))
    return buffer.getvalue().encode(errors="backslashreplace")


def _cells(row: Row) -> dict[str, object]:
    return {
        **row.outputs,
        **row.measurements,
        **{column: _as_text(value, "'") for column, value in row.identifiers.items()},
        "file": _as_text(row.file, "./"),  # which is still the same path
        "status": row.status,
        "reason": "; ".join(row.reasons),
        "notes": "; ".join(row.notes),
        "ctr": "" if row.ctr is None else f"{row.ctr:.3f}",
        "view": row.view,
        "model": row.model,
        "expected_score": "" if row.expected_score is None else f"{row.expected_score:.1f}",
        "size_basis": row.size_basis,
        "reviewed": row.reviewed,
    }


def _as_text(cell: str, guard: str) -> str:
    """A spreadsheet would run a cell such as "=1+1" as a formula."""
    return guard + cell if cell.lstrip().startswith(tuple("=+-@")) else cell
