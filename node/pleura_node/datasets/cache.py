"""Films decoded once and kept small on disk, so that a node's memory does not grow with its archive."""

import io
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from pleura_node.datasets.folder import LabelledFolder
from pleura_node.imaging.discovery import stamp
from pleura_node.training.example import Example
from pleura_shared import __version__
from pleura_shared.files import private_folder, write_atomically
from pleura_shared.identity import digest

_MASK = "mask:"


@dataclass(frozen=True)
class CachedFilm:
    id: str
    path: Path
    header_patient: str | None
    structures: frozenset[str]

    def load(self) -> Example:
        with np.load(self.path) as stored:
            return Example.of(stored["image"], {name: stored[_MASK + name] for name in self.structures})


class FilmCache:
    def __init__(self, path: Path, folder: LabelledFolder) -> None:
        self._path, self._folder = private_folder(path), folder
        self._segs = digest(repr(sorted(_stamp(seg) for segs in folder.segs.values() for seg in segs)).encode())

    def get(self, image_id: str) -> CachedFilm:
        """Decodes the film unless it and its labels are unchanged. Raises `UnusableFile`."""
        sources = [self._folder.images[image_id], *self._folder.masks[image_id].values()]
        path = self._path / digest(repr([__version__, self._segs, *map(_stamp, sources)]).encode())
        try:
            return _describe(image_id, path)
        except (OSError, BadZipFile, EOFError, ValueError):
            film = self._folder.read(image_id)
        arrays = {"image": film.image.astype(np.float16), "patient": np.array(film.header_patient or "")}
        np.savez(buffer := io.BytesIO(), allow_pickle=False, **arrays, **{_MASK + k: m for k, m in film.masks.items()})
        write_atomically(path, buffer.getvalue(), private=True, durable=False)
        return _describe(image_id, path)

    def keep_only(self, films: list[CachedFilm]) -> None:
        """A film that was taken out of the folder must not linger here."""
        for stale in set(self._path.iterdir()) - {film.path for film in films}:
            stale.unlink()


def _describe(image_id: str, path: Path) -> CachedFilm:
    with np.load(path) as stored:
        arrays = dict(stored)  # reading them all checks their CRCs
    structures = frozenset(name.removeprefix(_MASK) for name in arrays if name.startswith(_MASK))
    return CachedFilm(image_id, path, str(arrays["patient"]) or None, structures)


def _stamp(path: Path) -> tuple[str, str]:
    return str(path.absolute()), stamp(path)
