"""The layout of a labelled folder: `images/`, a folder of masks for each structure, and `patients.csv`."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from pleura_node.datasets import nnunet
from pleura_node.datasets.film_index import FilmIndex
from pleura_node.datasets.grid import Grid
from pleura_node.datasets.labelled_film import LabelledFilm
from pleura_node.datasets.masks import MaskFile, mask_id
from pleura_node.datasets.names import part_named, structure_name, structures_named
from pleura_node.datasets.parts import join_parts
from pleura_node.datasets.patients import PatientFiles
from pleura_node.datasets.seg import Identity, SegFile, identify, read_segs
from pleura_node.datasets.volumes import is_volume, read_volume
from pleura_node.imaging.discovery import check_folder, find_files, without_suffix
from pleura_node.imaging.faults import while_reading
from pleura_node.imaging.film import GREY, Film, InputFormat, Mask
from pleura_node.imaging.reader import read_film
from pleura_node.outputs import is_output, is_results_folder
from pleura_node.png import BY_A_MODEL, read_note
from pleura_shared.errors import PleuraError, listing
from pleura_shared.records import fold
from pleura_shared.structures import DEFAULT, KNOWN

_LITTER = ("thumbs.db", "desktop.ini", "__macosx")


class LabelledFolder:
    """`structures` is what the operator declares: the list given, or else the names of the mask folders, and `also`.

    No patient's files can change it, so it may leave the site. `labelled_structures` may not.
    """

    def __init__(
        self,
        root: Path,
        structures: Iterable[str] | None = None,
        *,
        also: Iterable[str] = (),
        may_be_bare: bool = False,
    ) -> None:
        """A bare folder is an export as it came, with films at any depth and no mask folder."""
        check_folder(root)
        self.root = root
        self.masks: dict[str, dict[str, list[MaskFile]]] = defaultdict(dict)  # by image id, then structure
        self.segs: dict[str, list[SegFile]] = defaultdict(list)  # by image id
        self.orphans: list[Path] = []  # labels without a film
        self.problems: list[str] = []  # labels that could mean several films
        self.automatic_segs = 0  # pleura's own, which are passed over
        self._automatic_masks: list[str] = []
        self._unused_folders: list[str] = []
        self._seg_files: list[SegFile] = []

        children = [child for child in sorted(root.iterdir()) if not self._passes_over(child, at_the_top=True)]
        folders = {fold(child.name): child for child in children if child.is_dir()}
        images = folders.get("images") or folders.get(fold(nnunet.IMAGES))
        self.is_bare = may_be_bare and images is None and not any(map(part_named, folders))
        if self.is_bare:
            images, children, folders = root, [], {}
        if images is None:
            masks = " or ".join(f"{name}/" for name in DEFAULT)
            raise PleuraError(f"{root} has no images/ folder. Put the films there, and masks in {masks}.")
        self._legend = None if "images" in folders or self.is_bare else nnunet.Legend(root / nnunet.DESCRIPTION)

        if structures is not None:
            declared = set(map(structure_name, structures))
        elif self._legend:
            declared = self._legend.structures()
        else:
            declared = structures_named([child.name for child in folders.values()])
        self.structures = tuple(sorted({*declared, *map(structure_name, also)}))
        self._wanted = {*self.structures, *(KNOWN if structures is None else ())}  # a SEG needs no folder

        self._films = self._index_films(images)
        self.images = self._films.paths
        self.patient_files = PatientFiles(root, self._films)
        for child in children:
            if child != images:
                self._add_labels(child)
        for seg in self._seg_files:
            self._add_seg(seg)

    @property
    def labelled_structures(self) -> tuple[str, ...]:
        """Those for which some film has a label. If no list was given, SEGs may add some that were not declared."""
        return tuple(sorted({name for image_id in self.images for name in self.structures_of(image_id)}))

    def structures_of(self, image_id: str) -> set[str]:
        """Those for which the film has a label, be it sound or not."""
        parts = [one.part for seg in self.segs.get(image_id, ()) for one in seg.segments if one.part]
        return {*self.masks.get(image_id, ()), *(part.structure for part in parts)} & self._wanted

    def notes(self) -> list[str]:
        """What was passed over, in paragraphs."""
        segs = {seg.path: seg for own in self.segs.values() for seg in own}
        unknown = Counter(one.label for seg in segs.values() for one in seg.segments if one.part is None)
        notes = []
        if self.automatic_segs:
            notes.append(
                f"Passed over {self.automatic_segs} of pleura's own automatic SEGs: a model's output is no label. "
                "A segment that a person has corrected must be saved as MANUAL or SEMIAUTOMATIC."
            )
        notes += listing(
            "These masks are just as a model drew them, so they are no labels. Accept or correct them in "
            "`pleura review`, or save them from an editor",
            self._automatic_masks,
        )
        notes += listing(
            "The masks in these folders are not used. To use one, name it after its structure alone, or ask for it",
            self._unused_folders,
        )
        notes += listing(
            "These segments are left out, as no structure has their label or code",
            [f"{label!r}, in {count} of the SEGs" for label, count in unknown.most_common()],
        )
        return notes + listing(
            "These labels match no film", [str(path.relative_to(self.root)) for path in self.orphans]
        )

    def film(self, image_id: str, input_format: InputFormat = GREY) -> Film:
        path = self.images[image_id]
        if not (self._legend and is_volume(path)):
            return read_film(path, input_format)
        with while_reading():
            volume = read_volume(path, None, "the film")
        return read_film(volume.layers[0], input_format)

    def read(self, image_id: str, input_format: InputFormat = GREY) -> LabelledFilm:
        """Raises `UnusableFile` if the film or one of its labels is bad."""
        film = self.film(image_id, input_format)
        return LabelledFilm.of(image_id, film, self.stored_masks(image_id, Grid.of(film)), input_format)

    def listed_patients(self) -> tuple[dict[str, str], list[str]]:
        """Each film's patient according to `patients.csv`, and the rows that name no film."""
        return self.patient_files.listed()

    def identity(self, image_id: str) -> Identity:
        return self._films.identities[image_id]

    def stored_masks(self, image_id: str, grid: Grid) -> dict[str, Mask]:
        masks = {}
        for name, files in self.masks.get(image_id, {}).items():
            parts = [(file.side, file.read(name, grid)) for file in files]
            masks[name] = join_parts(name, parts, f"its mask in {files[0].path.parent.name}/")
        if image_uid := self.identity(image_id).uid:
            masks |= read_segs(self.segs.get(image_id, ()), image_uid, grid, self._wanted - masks.keys())
        return masks

    def _passes_over(self, path: Path, *, at_the_top: bool = False) -> bool:
        """Films may lie beside the outputs in a results folder. But at the top, its name is no structure's."""
        if is_output(path) or (at_the_top and fold(path.name) != "images" and is_results_folder(path)):
            self.automatic_segs += sum(1 for _ in (path if path.name == "seg" else path / "seg").glob("*.dcm"))
            return True
        return path.name.startswith(".") or path.name.lower() in _LITTER

    def _index_films(self, images: Path) -> FilmIndex:
        films = FilmIndex(images)
        for path in find_files(images, skip=self._passes_over):
            name = path.relative_to(images).as_posix()
            if isinstance(found := identify(path, self._wanted), SegFile):
                self._seg_files.append(found)
            elif image_id := nnunet.case_id(name) if self._legend else without_suffix(name):
                films.add(image_id, path, found or Identity())
        if not films.paths:
            naming = " whose names end in _0000" if self._legend else ""
            raise PleuraError(f"{images} holds no films{naming}.")
        return films

    def _add_labels(self, child: Path) -> None:
        others = []
        for path in find_files(child, skip=self._passes_over) if child.is_dir() else [child]:
            if isinstance(found := identify(path, self._wanted), SegFile):
                self._seg_files.append(found)
            elif path != child:
                others.append(path)
        name = fold(child.name)
        if self._legend and name == fold(nnunet.LABELS):
            for path in others:
                self._add_label_map(self._legend, child, path)
        elif name in self.structures and not self._legend:
            for path in others:
                self._add_mask(name, child, path)
        elif any(mask_id(path.name) for path in others):
            self._unused_folders.append(f"{child.name}/")

    def _add_mask(self, structure: str, folder: Path, path: Path) -> None:
        if read_note(path) == BY_A_MODEL:
            self._automatic_masks.append(str(path.relative_to(self.root)))
            return
        name = mask_id(path.relative_to(folder).as_posix())
        if not name or not (match := self._films.for_mask(name, structure, path)):
            self.orphans.append(path)
            return
        image_id, side = match
        files = self.masks[image_id].setdefault(structure, [])
        for other in files:
            if {other.side, side} != {"right", "left"}:
                raise PleuraError(f"{other.path} and {path} label the same film. Keep one.")
        files.append(MaskFile(path, side))

    def _add_label_map(self, legend: nnunet.Legend, folder: Path, path: Path) -> None:
        name = mask_id(path.relative_to(folder).as_posix())
        if not name or not (image_id := self._films.find(name)):
            self.orphans.append(path)
            return
        if self.masks[image_id]:
            raise PleuraError(f"{path} is one of two label maps for its film. Keep one.")
        self.masks[image_id] = {one: files for one in self.structures if (files := legend.masks(path, one))}

    def _add_seg(self, seg: SegFile) -> None:
        self.automatic_segs += seg.automatic
        if seg.automatic and not seg.segments:
            return
        matches = [films for image_uid in seg.image_uids if (films := self._films.for_seg(seg, image_uid))]
        if not matches:
            self.orphans.append(seg.path)
        for films in matches:
            if self._films.are_one_file(films):
                for image_id in films:
                    self.segs[image_id].append(seg)
            else:
                self.problems.append(
                    f"{seg.path.relative_to(self.root)}: {films[0]} and {films[1]} share the UID that it refers to; "
                    "keep one of them, or use mask files"
                )
