"""Keeping `patients.csv` in step with the films that are filed. A film with a PatientID needs no row."""

import csv
import io
from collections.abc import Iterable
from pathlib import Path

from pleura_node.datasets.film_index import FilmIndex
from pleura_node.datasets.patients import PatientFiles
from pleura_node.datasets.seg import Identity
from pleura_node.imaging.discovery import without_suffix
from pleura_node.outputs import write_output
from pleura_shared.errors import PleuraError
from pleura_shared.progress import say
from pleura_shared.records import fold

_HEADER = ["id", "patient"]


def listed_patients(source: Path, files: Iterable[str]) -> dict[str, str]:
    """By file, according to a table that lies among the films, or beside their `images/` folder."""
    root = source.parent if fold(source.name) == "images" else source
    if not any(root.glob("[Pp]atients.*")):
        return {}
    films = FilmIndex(source)
    try:
        for file in files:
            films.add(without_suffix(file), source / file, Identity())
        patients, _ = PatientFiles(root, films).listed()
    except PleuraError as error:
        say(f"No patient is taken from the films' table. {error}")
        return {}
    return {films.paths[image_id].relative_to(source).as_posix(): one for image_id, one in patients.items()}


class PatientTable:
    def __init__(self, root: Path) -> None:
        self._root, self._path = root, root / "patients.csv"

    def check(self) -> None:
        """Raises unless rows can be added without harm to a table that is there already."""
        tables = [path for path in self._root.glob("*") if fold(path.name).startswith("patients.")]
        if tables and (tables != [self._path] or self._rows()[:1] != [_HEADER]):
            raise PleuraError(
                f"The patient cannot be added to {tables[0]}. Save that as patients.csv, in UTF-8 and with only "
                "the columns id,patient."
            )

    def enter(self, image_id: str, patient: str) -> None:
        self.check()
        self._write([*self._without(image_id), [image_id, patient]])

    def remove(self, image_id: str) -> None:
        if self._rows()[:1] == [_HEADER]:
            self._write(self._without(image_id))

    def _without(self, image_id: str) -> list[list[str]]:
        return [row for row in self._rows()[1:] if row and without_suffix(row[0]) != image_id]

    def _rows(self) -> list[list[str]]:
        try:
            with self._path.open(encoding="utf-8-sig", newline="") as table:
                return list(csv.reader(table, strict=True))
        except (FileNotFoundError, UnicodeError, csv.Error):
            return []

    def _write(self, rows: list[list[str]]) -> None:
        csv.writer(buffer := io.StringIO()).writerows([_HEADER, *rows])
        write_output(self._path, buffer.getvalue().encode(), durable=True)
