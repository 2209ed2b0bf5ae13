"""Receipts say which film a set of outputs belongs to, and what was written, so that a later change to it shows."""

import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from itertools import count
from pathlib import Path
from typing import Self

from imagecodecs import deflate_crc32

from pleura_node.imaging.discovery import stamp
from pleura_node.imaging.likeness import Likeness
from pleura_node.outputs import flat_name, write_output
from pleura_node.results.table import Row
from pleura_shared.identity import digest


def checksum(content: bytes) -> str:
    """It need only show a change. A SHA-256 of every film and output would slow a run by several percent."""
    return f"{len(content)} {deflate_crc32(content):08x}"


def file_checksum(path: Path) -> str:
    """Empty if the file cannot be read."""
    size = crc = 0
    try:
        with path.open("rb") as file:
            while chunk := file.read(2**20):
                size, crc = size + len(chunk), deflate_crc32(chunk, crc)
    except OSError:
        return ""
    return f"{size} {crc:08x}"


@dataclass(frozen=True)
class Sighting:
    """What can be told of an input file without reading it."""

    stamp: str  # empty if the file is out of reach
    place: str  # a digest of its absolute path

    @classmethod
    def of(cls, path: Path) -> Self:
        return cls(stamp(path), digest(os.fsencode(path.absolute())))


@dataclass
class Unreviewed:
    """The model's own work on a film that a person has reviewed, so that the review can be changed or taken back."""

    row: Row
    masks: dict[str, str]  # by structure: a PNG, in base 64


@dataclass
class Receipt:
    maker: str  # pleura's version, what was asked for, and the model's digest
    stamp: str
    row: Row
    place: str = ""
    checksum: str = ""  # of the film's file
    likeness: Likeness | None = None
    written: dict[str, str] = field(default_factory=dict)  # each output's checksum, by its path
    corrected: list[str] = field(default_factory=list)  # outputs that a person changed, and that are never replaced
    reviewed: int = 0  # when the review that the outputs follow was saved
    unreviewed: Unreviewed | None = None

    def has_size_of(self, seen: Sighting) -> bool:
        return self.stamp.split()[:1] == seen.stamp.split()[:1]

    def is_of_the_same_film(self, new: "Receipt") -> bool:
        if self.likeness and new.likeness:
            return self.likeness.matches(new.likeness) or self.checksum == new.checksum != ""
        # The first release kept no likeness, and its listener no stamp, as it names a film by its content.
        same_size = not self.stamp or self.has_size_of(Sighting(new.stamp, new.place))
        return bool(self.row.outputs) and same_size and self.row.image_uid == new.row.image_uid


class Receipts:
    """A receipt has the name of its outputs. Different films that come under one path get NAME, NAME-2 and so on."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __iter__(self) -> Iterator[Receipt]:
        return filter(None, (self.read(path.stem) for path in sorted(self._folder.glob("*.json"))))

    def films(self, file: str) -> dict[str, Receipt]:
        """By name, those of every film that was segmented under this path."""
        found = {}
        for name in _names(file):
            if not self._path(name).exists():
                break
            receipt = self.read(name)
            if receipt and receipt.row.outputs:
                found[name] = receipt
        return found

    def name_for(self, new: Receipt) -> tuple[str, Receipt | None]:
        """The name that this film had before, and that receipt; or else the first name that no other film has."""
        films = self.films(new.row.file)
        for name, earlier in films.items():
            if earlier.is_of_the_same_film(new):
                return name, earlier
        return next(name for name in _names(new.row.file) if name not in films), None

    def read(self, name: str) -> Receipt | None:
        try:
            fields = json.loads(self._path(name).read_bytes())
            fields["row"] = Row(**{"model": fields["maker"].split()[-1], **fields["row"]})
            if fields.get("likeness"):
                fields["likeness"] = Likeness(**fields["likeness"])
            if own := fields.get("unreviewed"):
                fields["unreviewed"] = Unreviewed(Row(**own["row"]), own["masks"])
            return Receipt(**fields)
        except (OSError, ValueError, LookupError, TypeError, AttributeError):  # the film is then done again
            return None

    def of(self, row: Row) -> Receipt | None:
        """That of a row with outputs, which are named after it."""
        return self.read(Path(row.outputs["overlay"]).stem)

    def write(self, name: str, receipt: Receipt) -> None:
        write_output(self._path(name), json.dumps(asdict(receipt)).encode())

    def remove(self, name: str) -> None:
        self._path(name).unlink(missing_ok=True)

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.json"


def skipped_name(file: str) -> str:
    """That of the receipt which says why a file was skipped. It displaces no film's."""
    return f"{flat_name(file)}-skipped"


def _names(file: str) -> Iterator[str]:
    first = flat_name(file)
    yield first
    for number in count(2):
        yield f"{first}-{number}"
