"""What a person decided about a film. It belongs to the film, so it outlasts any run, receipt or model."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pleura_node.imaging.film import Mask
from pleura_node.imaging.likeness import Likeness
from pleura_node.outputs import flat_name, make_folders
from pleura_node.png import from_png
from pleura_node.results.receipts import Receipt
from pleura_node.segmentation.dicom_objects import Involvement
from pleura_shared.identity import digest
from pleura_shared.records import Name, Record, Stored


class FilmKey(Record):
    """Knows a film again after a move, a new export or a new encoding."""

    checksum: str
    file: str  # a digest of its path under the input folder
    has_uid: bool
    likeness: Likeness

    @classmethod
    def of(cls, receipt: Receipt) -> Self:
        return cls(
            checksum=receipt.checksum,
            file=digest(receipt.row.file.encode(errors="surrogateescape")),
            has_uid=bool(receipt.row.image_uid),
            likeness=receipt.likeness or Likeness("", ""),
        )

    def matches(self, other: "FilmKey") -> bool:
        """Two plain pictures of one chest can look alike, so they must also have one path."""
        if self.checksum and self.checksum == other.checksum:
            return True
        return (self.has_uid or self.file == other.file) and self.likeness.matches(other.likeness)


class Label(Record):
    how: Involvement
    png: bytes  # on the film's stored grid

    @property
    def mask(self) -> Mask:
        return from_png(self.png)


class Review(Stored):
    """One with no labels and no rejection says that an earlier one was taken back."""

    film: FilmKey
    saved: int  # nanoseconds since 1970; the later of two reviews holds
    labels: dict[Name, Label]
    rejected: bool = False
    patient: str = ""  # as the person gave it, for a film whose header does not
    folder: str = ""  # a digest of the path of the labelled folder that it was saved to

    def in_words(self) -> str:
        return "rejected" if self.rejected else "; ".join(f"{name} {one.how}" for name, one in self.labels.items())


@dataclass(frozen=True)
class _Entry:
    name: str
    film: FilmKey
    saved: int
    labelled: bool


class Reviews:
    """A folder with a file for each. Their masks stay on disk until they are asked for."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._entries: dict[str, _Entry] = {}
        self._names: dict[str, set[str]] = defaultdict(set)  # by a film's checksum, and by its likeness's header
        for path in sorted(folder.glob("*.json")):
            self._index(path.stem, Review.load(path))

    @property
    def labelled(self) -> int:
        return sum(entry.labelled for entry in self._entries.values())

    def saved(self, receipt: Receipt) -> int:
        """When this film was last reviewed, or 0."""
        entry = self._find(receipt)
        return entry.saved if entry else 0

    def name(self, receipt: Receipt) -> str:
        """It differs for equal paths in two exports, and stays as it is once the film has a review here."""
        entry = self._find(receipt)
        return entry.name if entry else flat_name(f"{receipt.checksum}/{receipt.row.file}")

    def read(self, receipt: Receipt) -> Review | None:
        entry = self._find(receipt)
        return Review.load(self._path(entry.name)) if entry else None

    def write(self, receipt: Receipt, review: Review) -> None:
        name = self.name(receipt)
        make_folders(self._folder)
        review.store(self._path(name))
        self._index(name, review)

    def remove(self, receipt: Receipt) -> None:
        if entry := self._find(receipt):
            self._path(entry.name).unlink(missing_ok=True)
            del self._entries[entry.name]

    def _find(self, receipt: Receipt) -> _Entry | None:
        if not (self._entries and receipt.likeness):
            return None
        names = {*self._names.get(receipt.checksum, ()), *self._names.get(receipt.likeness.header, ())}
        entries = [self._entries[name] for name in sorted(names) if name in self._entries]
        film = FilmKey.of(receipt) if entries else None
        return next((entry for entry in entries if film and entry.film.matches(film)), None)

    def _index(self, name: str, review: Review) -> None:
        self._entries[name] = _Entry(name, review.film, review.saved, bool(review.labels))
        self._names[review.film.checksum].add(name)
        self._names[review.film.likeness.header].add(name)

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.json"
