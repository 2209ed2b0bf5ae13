"""`results.csv`: a row for every input file."""

import csv
import io
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal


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


def tally(rows: list[Row]) -> str:
    counts = Counter(row.status for row in rows)
    return f"{counts['ok']} ok, {counts['review']} to review, {counts['skipped']} skipped"


def to_csv(rows: list[Row], structures: tuple[str, ...]) -> bytes:
    outputs = [*(f"{structure}_mask" for structure in structures), "seg", "sr", "overlay"]
    writer = csv.writer(buffer := io.StringIO())
    writer.writerow(["file", "status", "reason", "notes", "ctr", "view", *outputs, "model"])
    for row in rows:
        # A spreadsheet would run a name such as "=1+1" as a formula. With "./" it is text, and still the same path.
        file = f"./{row.file}" if row.file.lstrip().startswith(tuple("=+-@")) else row.file
        ctr = "" if row.ctr is None else f"{row.ctr:.3f}"
        texts = [file, row.status, "; ".join(row.reasons), "; ".join(row.notes), ctr, row.view]
        writer.writerow([*texts, *(row.outputs.get(column, "") for column in outputs), row.model])
    return buffer.getvalue().encode(errors="backslashreplace")
