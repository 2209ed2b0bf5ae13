"""A folder's films, as masks, SEGs and the rows of a table refer to them."""

import filecmp
from collections import defaultdict
from pathlib import Path

from pleura_node.datasets.names import film_names
from pleura_node.datasets.seg import Identity, SegFile
from pleura_node.imaging.discovery import without_suffix
from pleura_shared.errors import PleuraError
from pleura_shared.records import fold


class FilmIndex:
    """A label that could mean two films is never given to either: one patient's film would decide another's label."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.paths: dict[str, Path] = {}
        self.identities: dict[str, Identity] = {}
        self._by_id: dict[str, str] = {}
        self._by_file: dict[str, str] = {}
        self._by_uid: dict[str, list[str]] = defaultdict(list)

    def add(self, image_id: str, path: Path, identity: Identity) -> None:
        if (other := self._by_id.get(fold(image_id))) is not None:
            raise PleuraError(
                f"{self.paths[other]} and {path} have the same id, so a mask could mean either. Rename one."
            )
        self.paths[image_id] = path
        self._by_id[fold(image_id)] = image_id
        self._by_file[fold(path.relative_to(self.folder).as_posix())] = image_id
        self.identities[image_id] = identity
        if identity.uid:
            self._by_uid[identity.uid].append(image_id)

    def find(self, name: str) -> str | None:
        """By its id or its file's name, as a person might list it."""
        written = fold(name.replace("\\", "/"))
        file = written.removeprefix("./").removeprefix(f"{fold(self.folder.name)}/")
        return self._by_id.get(written) or self._by_file.get(file) or self._by_id.get(without_suffix(file))

    def for_mask(self, name: str, structure: str, path: Path) -> tuple[str, str] | None:
        """The film that a mask is named after, and the side that it names."""
        sides: dict[str, str] = {}
        for film_name, side in film_names(name, structure):
            if image_id := self._by_id.get(fold(film_name)) or self._by_file.get(fold(film_name)):
                sides.setdefault(image_id, side)
        if len(sides) > 1:
            raise PleuraError(f"{path} could be the mask of {' or of '.join(sides)}. Rename one of those films.")
        return next(iter(sides.items()), None)

    def for_seg(self, seg: SegFile, image_uid: str) -> list[str]:
        return [name for name in self._by_uid.get(image_uid, ()) if seg.could_label(self.identities[name])]

    def are_one_file(self, image_ids: list[str]) -> bool:
        first, *others = (self.paths[image_id] for image_id in image_ids)
        return all(filecmp.cmp(first, other, shallow=False) for other in others)
