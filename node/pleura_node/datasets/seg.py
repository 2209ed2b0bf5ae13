"""DICOM SEG as a label: which film it is for, which structures it holds, and whether a person made them."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import highdicom
import numpy as np
import pydicom
from pydicom import Dataset, uid
from pydicom.filereader import read_file_meta_info

from pleura_node.datasets.errors import BadLabel
from pleura_node.datasets.grid import Grid
from pleura_node.datasets.masks import unless_damaged
from pleura_node.datasets.names import Part, part_named, same_organ, side_named, words
from pleura_node.datasets.parts import join_parts
from pleura_node.imaging import header
from pleura_node.imaging.dicom_file import is_dicom, read_dataset
from pleura_node.imaging.faults import while_reading
from pleura_node.imaging.film import Mask, UnusableFile
from pleura_shared.records import fold
from pleura_shared.structures import KNOWN, by_code

_SEG_CLASSES = (uid.SegmentationStorage, "1.2.840.10008.5.1.4.1.1.66.7")  # the second is the label map's
_MAKER_TAGS = ["Manufacturer", "ManufacturerModelName", "SeriesDescription"]
_BY_A_PERSON = ("MANUAL", "SEMIAUTOMATIC")
_SIDE_CODES = {"24028007": "right", "G-A100": "right", "7771000": "left", "G-A101": "left"}  # SNOMED CT and RT
_SIDE_CODES |= {
    code.value: side for one in KNOWN.values() for code, side in zip(one.sides or (), ("right", "left"), strict=False)
}
Sides = list[tuple[str, Mask]]  # a structure's segments, each with its side or ""


@dataclass(frozen=True)
class Identity:
    """A film's SOPInstanceUID and PatientID, if it has them."""

    uid: str = ""
    patient: str | None = None


@dataclass(frozen=True)
class Segment:
    number: int
    label: str
    part: Part | None  # None if it is not recognised


@dataclass(frozen=True)
class SegFile:
    path: Path
    image_uids: tuple[str, ...] = ()
    patient: str | None = None
    segments: tuple[Segment, ...] = ()  # without those that pleura drew
    automatic: bool = False  # whether pleura drew any that no person has touched

    def could_label(self, film: Identity) -> bool:
        """Some anonymisers give many films one UID."""
        return not (self.patient and film.patient) or fold(self.patient) == fold(film.patient)


def identify(path: Path, wanted: Collection[str]) -> SegFile | Identity | None:
    """From the header alone. None if the file is not DICOM, or is damaged: the film reader will give the reason."""
    try:
        with while_reading():
            dataset = _read_header(path)
    except UnusableFile:
        return None
    if dataset is None:
        return None
    if header.text(dataset, "SOPClassUID") not in _SEG_CLASSES:
        return Identity(header.text(dataset, "SOPInstanceUID"), header.patient(dataset))
    try:
        return _describe(path, dataset, wanted)
    except Exception:  # it then labels no film, and is listed with the labels that match none
        return SegFile(path)


def read_segs(segs: Sequence[SegFile], image_uid: str, grid: Grid, structures: Collection[str]) -> dict[str, Mask]:
    """One film's masks. Each side of a structure may come from another file."""
    found: dict[str, dict[Path, Sides]] = defaultdict(lambda: defaultdict(list))  # by structure, then file
    unknown: dict[str, Mask] = {}
    for seg in segs:
        if not any(one.part and one.part.structure in structures for one in seg.segments):
            continue
        for segment, plane in zip(seg.segments, _planes(seg, image_uid, grid), strict=True):
            if segment.part is None:
                unknown[segment.label] = plane
            elif segment.part.structure in structures:
                found[segment.part.structure][seg.path].append((segment.part.side, plane))

    masks = {}
    for name, files in found.items():
        if _disagree(list(files.values())):
            raise BadLabel(f"two SEG files give it different {name}; keep one")
        masks[name] = join_parts(name, [part for parts in files.values() for part in parts], "its SEG", unknown)
    return masks


def _read_header(path: Path) -> Dataset | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        start = file.read(132)
    if start.endswith(b"DICM") and read_file_meta_info(path).get("MediaStorageSOPClassUID") in _SEG_CLASSES:
        return pydicom.dcmread(path, stop_before_pixels=True)  # the film reader inflates nothing but radiographs
    return read_dataset(path) if is_dicom(start) else None


def _disagree(files: list[Sides]) -> bool:
    if sorted(side for parts in files for side, _ in parts) == ["left", "right"]:
        return False
    wholes = [np.logical_or.reduce([mask for _, mask in parts]) for parts in files]
    drawn = [whole for whole in wholes if whole.any()]
    return any((other != drawn[0]).any() for other in drawn[1:])


def _describe(path: Path, dataset: Dataset, wanted: Collection[str]) -> SegFile:
    series = header.items(dataset, "ReferencedSeriesSequence")
    sources = [item for one in series for item in header.items(one, "ReferencedInstanceSequence")]
    sources += header.items(dataset, "SourceImageSequence")
    images = {header.text(item, "ReferencedSOPInstanceUID") for item in sources}
    items = [item for item in dataset.SegmentSequence if item.SegmentNumber]  # 0 is a label map's background
    segments = [
        Segment(int(item.SegmentNumber), header.text(item, "SegmentLabel"), _part(item, wanted)) for item in items
    ]
    ours = [_is_our_own(dataset, item) for item in items]
    # Whoever corrects one side of a structure has seen the other.
    checked = {one.part.structure for one, own in zip(segments, ours, strict=True) if one.part and not own}
    kept = [
        one for one, own in zip(segments, ours, strict=True) if not own or (one.part and one.part.structure in checked)
    ]
    return SegFile(path, tuple(sorted(images)), header.patient(dataset), tuple(kept), len(kept) < len(segments))


def _is_our_own(dataset: Dataset, segment: Dataset) -> bool:
    """A PACS or an anonymiser may rewrite some of the tags that name the maker, so any one of them will do."""
    if header.text(segment, "SegmentAlgorithmType").upper() in _BY_A_PERSON:
        return False
    algorithms = header.items(segment, "SegmentationAlgorithmIdentificationSequence")
    makers = [header.text(dataset, keyword) for keyword in _MAKER_TAGS]
    makers += [header.text(segment, "SegmentAlgorithmName"), *(header.text(one, "AlgorithmName") for one in algorithms)]
    return any(words(maker)[:1] == [header.MANUFACTURER] for maker in makers)


def _part(segment: Dataset, wanted: Collection[str]) -> Part | None:
    """By code, then by label; never by number."""
    label = header.text(segment, "SegmentLabel")
    concept = (header.items(segment, "SegmentedPropertyTypeCodeSequence") or [Dataset()])[0]
    code, meaning = header.text(concept, "CodeValue"), header.text(concept, "CodeMeaning")
    coded, named = by_code(code), part_named(label) or part_named(meaning)
    if coded is None and named is None:
        return Part(fold(label)) if fold(label) in wanted else None
    structure = named.structure if named and (coded is None or same_organ(coded, named.structure)) else coded
    assert structure is not None

    modifiers = header.items(concept, "SegmentedPropertyTypeModifierCodeSequence")
    codes = [code, *(header.text(modifier, "CodeValue") for modifier in modifiers)]
    sides = [*(_SIDE_CODES.get(value) for value in codes), side_named(label), side_named(meaning)]
    return Part(structure, next(filter(None, sides), ""))


def _planes(seg: SegFile, image_uid: str, grid: Grid) -> list[Mask]:
    source = f"its SEG, {seg.path.name},"
    with unless_damaged(source):
        dataset = pydicom.dcmread(seg.path, force=True)
        grid.check((dataset.Rows, dataset.Columns), source)
        for group in dataset.get("SharedFunctionalGroupsSequence", ()):
            for measures in group.get("PixelMeasuresSequence", ()):
                measures.setdefault("SliceThickness", None)  # highdicom cannot parse the item without it
        parsed = highdicom.seg.Segmentation.from_dataset(dataset, copy=False)
        planes = []
        for segment in seg.segments:
            pixels = parsed.get_pixels_by_source_instance(
                [image_uid],
                segment_numbers=[segment.number],
                ignore_spatial_locations=True,
                assert_missing_frames_are_empty=True,
            )
            planes.append(np.asarray(pixels[0, ..., 0] >= 0.5))
    return planes
