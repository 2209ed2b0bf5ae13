"""Films decoded once and kept small on disk, so that a node's memory does not grow with its archive."""

import io
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

import pleura_node
from pleura_node.datasets.folder import LabelledFolder
from pleura_node.datasets.labelled_film import LabelledFilm
from pleura_node.imaging import decoding, dicom_file
from pleura_node.imaging.discovery import stamp
from pleura_node.imaging.faults import while_reading
from pleura_node.imaging.film import Grey
from pleura_node.training.example import Example
from pleura_shared import __version__, structures
from pleura_shared.files import private_folder, write_atomically
from pleura_shared.identity import digest
from pleura_shared.model.card import STARTING_WEIGHTS
from pleura_shared.model.screening import SCREENING_WEIGHTS

_MASK = "mask:"
_READERS = ("datasets", "imaging", "segmentation")


@dataclass(frozen=True)
class CachedFilm:
    id: str
    path: Path
    structures: frozenset[str]
    empty: tuple[str, ...]  # structures whose masks are empty
    image_uid: str
    pixel_digest: str

    def load(self) -> Example:
        with np.load(self.path) as stored:
            return Example.of(stored["image"], {name: stored[_MASK + name] for name in self.structures})

    def thumbnail(self) -> Grey:
        with np.load(self.path) as stored:
            return stored["thumbnail"]


class FilmCache:
    def __init__(self, path: Path, folder: LabelledFolder) -> None:
        self._path, self._folder = private_folder(path), folder

    def get(self, image_id: str) -> CachedFilm:
        """Decodes the film unless it, its labels and the reading rules are unchanged. Raises `UnusableFile`."""
        path = self._path / self._key(image_id)
        try:
            return self._describe(image_id, path)
        except (OSError, BadZipFile, EOFError, ValueError):
            film = self._folder.read(image_id)
        arrays: dict[str, np.ndarray] = {
            "image": film.image.astype(np.float16),
            "thumbnail": film.thumbnail,
            "empty": np.array(film.empty, str),
            "pixels": np.array(self._pixel_digest(film)),
            **{_MASK + name: mask for name, mask in film.masks.items()},
        }
        buffer = io.BytesIO()
        np.savez(buffer, allow_pickle=False, **arrays)
        write_atomically(path, buffer.getvalue(), private=True, durable=False)
        return self._describe(image_id, path)

    def keep_only(self, films: list[CachedFilm]) -> None:
        """A film that was taken out of the folder must not linger here."""
        for stale in set(self._path.iterdir()) - {film.path for film in films}:
            stale.unlink()

    def _key(self, image_id: str) -> str:
        masks, segs = self._folder.masks.get(image_id, {}), self._folder.segs.get(image_id, [])
        labels = [*(file.path for files in masks.values() for file in files), *(seg.path for seg in segs)]
        stamps = [(str(path.absolute()), stamp(path)) for path in (self._folder.images[image_id], *labels)]
        wanted = sorted(self._folder.structures_of(image_id))
        return digest(repr([_reading_rules(), stamps, masks, segs, wanted]).encode())

    def _pixel_digest(self, film: LabelledFilm) -> str:
        """Of a DICOM film's stored values, which another window, polarity or lossless encoding leaves as they are."""
        path = self._folder.images[film.id]
        with while_reading(), path.open("rb") as file:
            if not dicom_file.is_dicom(file.read(132)):
                return digest(film.image.tobytes())
            stored = decoding.stored_values(dicom_file.read_dataset(path))
        return digest(stored.astype(np.uint16).tobytes())

    def _describe(self, image_id: str, path: Path) -> CachedFilm:
        with np.load(path) as stored:
            arrays = dict(stored)  # reading them all checks their CRCs
        return CachedFilm(
            image_id,
            path,
            structures=frozenset(name.removeprefix(_MASK) for name in arrays if name.startswith(_MASK)),
            empty=tuple(arrays["empty"].tolist()),
            image_uid=self._folder.identity(image_id).uid,
            pixel_digest=str(arrays["pixels"]),
        )


@cache
def _reading_rules() -> str:
    """Changes with the code that reads films and labels, and with the weights that frame films and check masks."""
    package = Path(pleura_node.__file__).parent
    code = sorted(path for name in _READERS for path in (package / name).glob("*.py"))
    files = (*code, Path(structures.__file__), STARTING_WEIGHTS, SCREENING_WEIGHTS)
    return digest(repr([__version__, *(digest(path.read_bytes()) for path in files)]).encode())
