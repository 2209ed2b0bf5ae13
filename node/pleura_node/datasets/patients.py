"""`patients.csv`, as spreadsheets save it."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path

from pleura_shared.errors import PleuraError
from pleura_shared.records import fold

_ID_COLUMNS = {"id", "imageid", "image", "file", "filename"}
_PATIENT_COLUMNS = {"patient", "patientid"}
_NO_VALUE = {"", "na", "n/a", "#n/a", "nan", "null", "none", "unknown", "-", "?"}


def read_patients(path: Path) -> Iterator[tuple[int, str, str]]:
    """(line, image id, patient) for each row that names both."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise PleuraError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    for separator in ",;\t|":
        rows = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=False)
        try:
            columns = next(filter(None, map(_find_columns, rows)), None)
            found = [(rows.line_num, row) for row in rows]
        except csv.Error as error:
            raise PleuraError(f"{path}, line {rows.line_num}: {error}.") from error
        if columns:
            for line, row in found:
                image, patient = (row[column].strip() if column < len(row) else "" for column in columns)
                if image and fold(patient) not in _NO_VALUE:
                    yield line, image.replace("\\", "/"), patient
            return
    raise PleuraError(f"{path} needs a header row with the columns 'id' and 'patient'.")


def _find_columns(row: list[str]) -> tuple[int, int] | None:
    names = ["".join(filter(str.isalnum, fold(cell))) for cell in row]
    images = [i for i, name in enumerate(names) if name == "id"] or [i for i, n in enumerate(names) if n in _ID_COLUMNS]
    patients = [i for i, name in enumerate(names) if name in _PATIENT_COLUMNS]
    if images and patients and len(images) + len(patients) > 2:
        raise csv.Error("two columns could be the image, or the patient; keep one of each")
    return (images[0], patients[0]) if images and patients else None
