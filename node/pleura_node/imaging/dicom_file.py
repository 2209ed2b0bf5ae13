"""From a DICOM file to a dataset, with the slips of its writer mended."""

import io
import re
import zlib
from pathlib import Path
from typing import BinaryIO

import pydicom
from pydicom import Dataset, filereader, uid
from pydicom.datadict import DicomDictionary
from pydicom.dataelem import RawDataElement
from pydicom.dataset import FileMetaDataset
from pydicom.tag import Tag
from pydicom.valuerep import STR_VR

from pleura_node.imaging.faults import DamagedFile
from pleura_node.imaging.film import UnusableFile
from pleura_node.imaging.header import check_radiograph, number, text

MAX_DEFLATED_HEADER = 4 * 2**20
_MAX_BYTES_A_PIXEL = 4
_GROUPS_THAT_OPEN_A_FILE = (b"\x02\x00", b"\x08\x00", b"\x00\x08")
_FILE_META_GROUP, _PIXEL_DATA, _UNDEFINED_LENGTH = 2, Tag("PixelData"), 0xFFFFFFFF
_TEXT = re.compile(rb"[^\x00-\x1a]+\x00?")
_COLOUR_MODELS = ("RGB", "YBR", "PALETTE")


def is_dicom(start: bytes) -> bool:
    """From a file's first 132 bytes. Old files have no preamble, and begin with their first tag."""
    return start[128:132] == b"DICM" or start[:2] in _GROUPS_THAT_OPEN_A_FILE


def read_dataset(path: Path) -> Dataset:
    """Large values stay on disk until they are used, so rejecting a file by its header is quick."""
    with path.open("rb") as file:
        filereader.read_preamble(file, force=True)
        meta = filereader.read_dataset(file, False, True, stop_when=lambda tag, *_: tag.group != _FILE_META_GROUP)
        if text(meta, "TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian:
            return _inflated(file, FileMetaDataset(meta))
    dataset = mended(pydicom.dcmread(path, force=True, defer_size="1 MB"))
    pixels = dataset.get_item(_PIXEL_DATA, keep_deferred=True)
    if isinstance(pixels, RawDataElement) and path.stat().st_size < pixels.length < _UNDEFINED_LENGTH:
        raise DamagedFile("damaged or cut off: it is shorter than its pixel data")  # before that much is allocated
    return dataset


def mended(dataset: Dataset) -> Dataset:
    """The same dataset, with what an old, de-identified or faulty one lacks."""
    dataset.ensure_file_meta()
    meta = dataset.file_meta
    for part in (meta, dataset):
        _mend_value_representations(part)
    if text(meta, "MediaStorageSOPClassUID") == uid.MediaStorageDirectoryStorage:
        raise UnusableFile("a DICOMDIR index, not an image")
    for keyword in ("SOPClassUID", "SOPInstanceUID"):
        if not text(dataset, keyword) and text(meta, f"MediaStorage{keyword}"):
            dataset.add_new(keyword, "UI", text(meta, f"MediaStorage{keyword}"))
    if not text(meta, "TransferSyntaxUID"):
        implicit, little_endian = dataset.original_encoding
        explicit = uid.ExplicitVRBigEndian if little_endian is False else uid.ExplicitVRLittleEndian
        meta.add_new("TransferSyntaxUID", "UI", uid.ImplicitVRLittleEndian if implicit else explicit)
    _mend_pixel_description(dataset)
    return dataset


def _inflated(file: BinaryIO, meta: FileMetaDataset) -> Dataset:
    """pydicom would inflate all of it first, and 2 MB can hold 2 GB. The header says how much there should be."""
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    content = io.BytesIO()

    def inflate(size: int) -> None:
        content.seek(0, io.SEEK_END)
        while content.tell() < size and not inflater.eof:
            deflated = inflater.unconsumed_tail or file.read(2**16)
            if not content.write(inflater.decompress(deflated, size - content.tell())) and not deflated:
                break
        content.seek(0)

    inflate(MAX_DEFLATED_HEADER)
    header = filereader.read_dataset(content, False, True, stop_when=lambda tag, *_: tag == _PIXEL_DATA)
    header.file_meta = meta
    if content.tell() >= MAX_DEFLATED_HEADER:
        raise UnusableFile(f"too large: its deflated header is over {MAX_DEFLATED_HEADER // 2**20} MiB")
    check_radiograph(mended(header))

    pixels_start = content.tell()
    limit = MAX_DEFLATED_HEADER + header.Rows * header.Columns * _MAX_BYTES_A_PIXEL
    inflate(limit)
    if content.seek(0, io.SEEK_END) >= limit:
        raise UnusableFile("too large: it inflates to more than its header accounts for")
    content.seek(pixels_start)
    header.update(filereader.read_dataset(content, False, True, stop_when=lambda tag, *_: tag != _PIXEL_DATA))
    return header


def _mend_value_representations(dataset: Dataset) -> None:
    """Text that was stored under another VR, such as a spacing marked FD, gets the dictionary's."""
    for raw in list(dataset.values()):  # as they were read, with none parsed or fetched
        if isinstance(raw, RawDataElement) and raw.VR and raw.value and (entry := DicomDictionary.get(int(raw.tag))):
            proper = entry[0]
            if proper != raw.VR and proper in STR_VR and _TEXT.fullmatch(raw.value):
                dataset[raw.tag] = raw._replace(VR=proper)


def _mend_pixel_description(dataset: Dataset) -> None:
    """The decoders refuse a film over any of these, although each has an obvious value."""
    allocated = int(number(dataset, "BitsAllocated") or 0)
    if not allocated:
        return
    stored = int(number(dataset, "BitsStored") or 0)
    samples = int(number(dataset, "SamplesPerPixel") or 1)
    photometric = text(dataset, "PhotometricInterpretation").upper()
    if not photometric.startswith(_COLOUR_MODELS) and photometric != "MONOCHROME1":
        photometric = "MONOCHROME2" if samples == 1 else "RGB"
    dataset.add_new("PhotometricInterpretation", "CS", photometric)
    dataset.add_new("SamplesPerPixel", "US", samples)
    dataset.add_new("BitsStored", "US", stored if 0 < stored <= allocated else allocated)
    dataset.add_new("PixelRepresentation", "US", int(number(dataset, "PixelRepresentation") == 1))
    if samples > 1:
        dataset.add_new("PlanarConfiguration", "US", int(number(dataset, "PlanarConfiguration") == 1))
    if (number(dataset, "NumberOfFrames") or 1) <= 1:
        dataset.pop("NumberOfFrames", None)
