"""Filing reviews in a labelled folder. What someone else put there is moved aside, and never deleted."""

import os
from contextlib import suppress
from pathlib import Path

from pleura_node.datasets.folder import LabelledFolder
from pleura_node.datasets.names import structure_name, structures_named
from pleura_node.imaging.discovery import without_suffix
from pleura_node.outputs import REVIEWS, make_folders, write_output
from pleura_node.results.receipts import Receipt
from pleura_node.results.replacing import set_aside
from pleura_node.results.reviews import Review, Reviews
from pleura_node.review.patients import PatientTable
from pleura_shared.errors import PleuraError
from pleura_shared.identity import digest
from pleura_shared.records import fold

_EARLIER = ".earlier"  # hidden, so that no reader of labels looks in it


class Filing:
    """The folder keeps its own copy of each review, so that any other results of these films can take it up."""

    def __init__(self, root: Path) -> None:
        self.root, self._images = root, root / "images"
        if not self._images.is_dir() and root.exists() and any(self._entries()):
            raise PleuraError(f"{root} holds other things, and no images/. Name a new folder, or a labelled one.")
        has_films = self._images.is_dir() and any(not path.name.startswith(".") for path in self._images.iterdir())
        self._present = LabelledFolder(root).masks if has_films else {}
        make_folders(self._images)
        make_folders(root / REVIEWS)
        self.place = digest(os.fsencode(root.resolve()))
        self.reviews, self.patients = Reviews(root / REVIEWS), PatientTable(root)

    def folder_name(self, typed: str) -> str:
        """The structure that a person means. Raises unless a folder of that name would be read as one."""
        name = structure_name("_".join(typed.split()))
        folders = [path.name for path in self._entries() if path.is_dir()]
        before = structures_named(folders)
        if "." in name or structures_named([*folders, name]) != {*before, name}:
            raise PleuraError(f"{name!r} would be taken for a kind of file or a copy. Name the anatomy alone.")
        return name

    def holds(self, film: Path) -> bool:
        """Whether the film lies in this folder already, so that it is labelled where it is."""
        return film.is_relative_to(self._images.resolve())

    def file(self, receipt: Receipt, review: Review, film: Path, patient: str) -> None:
        """The folder can be read after each step, and the record goes last to say that all were taken."""
        if self.holds(film):
            copy, image_id = None, without_suffix(film.relative_to(self._images.resolve()).as_posix())
        else:
            image_id = self.reviews.name(receipt)
            copy = self._copy_of(image_id, film, is_dicom=bool(receipt.row.image_uid))

        if review.labels and copy and not copy.exists():
            write_output(copy, film.read_bytes(), durable=True)
        if review.labels and patient:
            self.patients.enter(image_id, patient)
        self._replace_masks(image_id, self.reviews.read(receipt), review)
        if copy and not review.labels and not self._masks_of(image_id):
            self.patients.remove(image_id)
            copy.unlink(missing_ok=True)
        self.reviews.write(receipt, review)

    def _copy_of(self, image_id: str, film: Path, is_dicom: bool) -> Path:
        earlier = (path for path in self._images.glob(f"{image_id}*") if without_suffix(path.name) == image_id)
        suffix = ".dcm" if is_dicom else film.name.removeprefix(without_suffix(film.name))
        return next(earlier, self._images / f"{image_id}{suffix}")

    def _replace_masks(self, image_id: str, earlier: Review | None, review: Review) -> None:
        before = earlier.labels if earlier else {}
        for name in {*before, *review.labels}:
            old, new = before.get(name), review.labels.get(name)
            folder = next((path for path in self._entries() if fold(path.name) == name), self.root / name)
            path = folder / f"{image_id}.png"
            others = [file.path for file in self._present.get(image_id, {}).get(name, ())]
            present = [one for one in {path, *others} if one.exists()]
            if old == new and present:  # it may have been refined in another tool since
                continue
            for one in present:
                if one.read_bytes() not in (old and old.png, new and new.png):
                    set_aside(self.root, one.relative_to(self.root).as_posix(), _EARLIER)
            if new:
                write_output(path, new.png, durable=True)
            else:
                path.unlink(missing_ok=True)
                with suppress(OSError):  # an empty folder would still declare its structure
                    folder.rmdir()

    def _masks_of(self, image_id: str) -> list[Path]:
        folders = [path for path in self._entries() if path != self._images]
        return [path for folder in folders for path in folder.glob(f"{image_id}*")]

    def _entries(self) -> list[Path]:
        return [path for path in self.root.iterdir() if not path.name.startswith(".")]
