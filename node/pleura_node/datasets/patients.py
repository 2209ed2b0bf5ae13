"""Whose films are whose, by the operator's word: `patients.csv` and `different-people.txt`."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path

import charset_normalizer

from pleura_node.datasets.film_index import FilmIndex
from pleura_shared.errors import PleuraError
from pleura_shared.records import fold

DIFFERENT_PEOPLE = "different-people.txt"
# Windows hides a name's extension, so people type it again; and Excel saves Unicode text as .txt.
_TABLE = re.compile(r"patients(\.csv|\.tsv|\.txt)+")
_NEARLY_THE_TABLE = re.compile(r"patients?(\W.*)?\.(csv|tsv|txt|xlsx?|ods|numbers)|patients")
_DIFFERENT_PEOPLE = re.compile(r"different[ _-]people(\.txt)+")
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # a table is too short to tell more apart
_SEPARATORS = ",;\t|"
_ID_COLUMNS = {"id", "imageid", "image", "file", "filename"}
_PATIENT_COLUMNS = {"patient", "patientid"}
_NO_VALUE = {"", "na", "n/a", "#n/a", "nan", "null", "none", "unknown", "-", "?"}


class PatientFiles:
    """Messages give line numbers and films' ids, and never a cell's text, which could be a PatientID."""

    def __init__(self, root: Path, films: FilmIndex) -> None:
        self._root, self._films = root, films

    def listed(self) -> tuple[dict[str, str], list[str]]:
        """Each film's patient, and the rows that name no film."""
        patients: dict[str, str] = {}
        strays = []
        table = self._table()
        for line, name, patient in self._entries(table) if table else ():
            image_id = self._films.find(name)
            if image_id is None:
                strays.append(f"line {line}")
            elif fold(patients.setdefault(image_id, patient)) != fold(patient):
                raise PleuraError(f"{table}, line {line}: its film is listed twice, with different patients.")
        return patients, strays

    def different_people(self) -> set[str]:
        """Films that may resemble each other, and yet belong to different patients."""
        lines = [line for path in _named(self._root, _DIFFERENT_PEOPLE) for line in _text(path).splitlines()]
        return {image_id for line in lines if (image_id := self._films.find(line))}

    def _table(self) -> Path | None:
        """A table that is overlooked would split patients, so anything like one must be the one."""
        tables = _named(self._root, _TABLE)
        if len(tables) > 1:
            raise PleuraError(f"{tables[0]} and {tables[1]} could each be the table of patients. Keep one.")
        misplaced = [*_named(self._root, _NEARLY_THE_TABLE), *_named(self._films.folder, _TABLE)]
        if misplaced and not tables:
            raise PleuraError(
                f"{misplaced[0]} is not read. If it lists patients, save it as {self._root / 'patients.csv'}; "
                "if not, move it away."
            )
        return tables[0] if tables else None

    def _entries(self, table: Path) -> Iterator[tuple[int, str, str]]:
        """(line, image, patient) for each row that names both."""
        text = _text(table)
        separator, header_line, header = _find_header(table, text)
        columns = _find_columns(table, header)
        assert columns
        for line, row in _rows(table, text, separator, header_line):
            if any(self._holds_a_row(cell, separator, columns[0]) for cell in row):
                raise PleuraError(f"{table}, line {line}: a quote is not closed, and hides the rows after it.")
            if any(cell.strip() for cell in row[len(header) :]) and max(columns) > 1:
                raise PleuraError(
                    f"{table}, line {line}: it has more cells than the header. Quote any with a {separator!r}."
                )
            image, patient = (row[column].strip() if column < len(row) else "" for column in columns)
            if image and fold(patient) not in _NO_VALUE:
                yield line, image, patient

    def _holds_a_row(self, cell: str, separator: str, id_column: int) -> bool:
        """Two stray quotes make one cell of all that is between them."""
        hidden = (line.split(separator) for line in cell.splitlines()[1:])
        return any(len(row) > max(1, id_column) and self._films.find(row[id_column].strip(' "')) for row in hidden)


def _named(folder: Path, pattern: re.Pattern[str]) -> list[Path]:
    paths = [path for path in sorted(folder.iterdir()) if pattern.fullmatch(fold(path.name))]
    return [path for path in paths if not path.is_dir() and not path.name.startswith((".", "~$"))]


def _text(path: Path) -> str:
    decoded = charset_normalizer.from_bytes(path.read_bytes(), threshold=float("inf"), cp_isolation=_ENCODINGS).best()
    if decoded is None:
        raise PleuraError(f"{path} is in an encoding that pleura does not read. Save it as UTF-8.")
    return str(decoded)


def _find_header(table: Path, text: str) -> tuple[str, int, list[str]]:
    """The separator, the header's line number, and its cells."""
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        for separator in _SEPARATORS:
            cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True), [])
            if _find_columns(table, cells):
                return separator, number, cells
    raise PleuraError(f"{table} needs a header row with the columns 'id' and 'patient'.")


def _rows(table: Path, text: str, separator: str, header_line: int) -> Iterator[tuple[int, list[str]]]:
    """Each row below the header, with the line on which it starts."""
    lines = [line.rstrip(" \n") + "\n" for line in io.StringIO(text, newline=None)][header_line:]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    start = header_line + 1
    try:
        for row in reader:
            yield start, row
            start = header_line + reader.line_num + 1
    except csv.Error as error:
        raise PleuraError(f"{table}, line {start}: a quote is not closed, or has text after it.") from error


def _find_columns(table: Path, row: list[str]) -> tuple[int, int] | None:
    names = ["".join(filter(str.isalnum, fold(cell))) for cell in row]
    images = [place for place, name in enumerate(names) if name == "id"]
    images = images or [place for place, name in enumerate(names) if name in _ID_COLUMNS]
    patients = [place for place, name in enumerate(names) if name in _PATIENT_COLUMNS]
    if not (images and patients):
        return None
    if len(images) + len(patients) > 2:
        raise PleuraError(f"{table}: two columns could be the image, or the patient. Keep one of each.")
    return images[0], patients[0]
