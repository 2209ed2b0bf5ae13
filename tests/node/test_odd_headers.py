"""Sound films with faulty headers, and files that are not what they claim."""

import io
import zlib

import imagecodecs
import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate
from pydicom.filebase import DicomFile
from pydicom.filewriter import write_dataset
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

import pleura as api
from mishaps import cap_memory
from odd_dicom import with_bytes
from pleura_node.imaging.film import UnusableFile
from pleura_node.imaging.header import SIDE_VIEW_CODES
from pleura_node.imaging.reader import read_film
from pleura_node.segmentation.dicom_form import to_bytes
from support import phantom, radiograph, read_results, save

GREY = phantom()[0]
STORED = radiograph().pixel_array
CAPTURE = uid.SecondaryCaptureImageStorage


def read(dataset, tmp_path):
    return read_film(save(dataset, tmp_path / "film"))


def tagged(**tags):
    dataset = radiograph()
    dataset.update(tags)
    return dataset


def item(**tags):
    dataset = Dataset()
    dataset.update(tags)
    return dataset


def rectangle(left, right, upper, lower):
    edges = {"LeftVertical": left, "RightVertical": right, "UpperHorizontal": upper, "LowerHorizontal": lower}
    return {"ShutterShape": "RECTANGULAR", **{f"Shutter{name}Edge": edge for name, edge in edges.items()}}


@pytest.mark.parametrize(
    "tags",
    [
        *({"SOPClassUID": CAPTURE, "Modality": modality} for modality in ("DR", "RG", "OT", "")),
        {"SOPClassUID": "1.2.3.4"},
        {"PatientSpeciesDescription": "Mensch"},
        {"PhotometricInterpretation": "", "NumberOfFrames": 0},
        {"ShutterShape": ["RECTANGULAR", "CIRCULAR", "POLYGONAL"]},
        rectangle(0, 0, 0, 0),
        rectangle(300, 20, 1, 400),
        rectangle(200, 2800, 200, 2800),
        rectangle(1, 120, 1, 120),
        {"ShutterShape": "CIRCULAR", "CenterOfCircularShutter": [0, 0], "RadiusOfCircularShutter": 0},
        {"ShutterShape": "POLYGONAL", "VerticesOfThePolygonalShutter": [0] * 8},
        {"VOILUTSequence": [item(LUTExplanation="empty")], "ModalityLUTSequence": [Dataset()]},
        {"HighBit": 15},
        {"HighBit": 15, "PixelData": (STORED << 4).tobytes()},
        {"BitsStored": 10, "HighBit": 9},
        {"PixelData": (STORED | (np.indices(STORED.shape)[1] % 40 < 9).astype("u2") << 14).tobytes()},
    ],
    ids=lambda tags: "-".join(tags),
)
def test_a_tag_that_means_nothing_changes_nothing(tmp_path, tags):
    film = read(tagged(**tags), tmp_path)
    np.testing.assert_allclose(film.grey, GREY, atol=0.001)
    assert not film.doubts


@pytest.mark.parametrize(
    ("keyword", "vr", "value"),
    [
        ("WindowCenter", "DS", b"2048,0"),
        ("RescaleSlope", "DS", b"1,0"),
        ("RescaleSlope", "DS", b"NaN"),
        ("WindowWidth", "FD", b"4096.0"),
        ("NumberOfFrames", "IS", b"one"),
        ("PixelPaddingValue", "US", b"no"),
        ("ViewCodeSequence", "LO", b"PA"),
        *(("BodyPartExamined", "CS", word) for word in (b"T\xd3RAX", b"T?RAX", b"Pecho", b"UNKNOWN", b"CHEST ABDOMEN")),
        ("BodyPartExamined", "CS", "胸部".encode("gb18030")),
    ],
)
def test_a_value_that_is_oddly_written_changes_nothing(tmp_path, keyword, vr, value):
    film = read(with_bytes(radiograph(), keyword, vr, value), tmp_path)
    np.testing.assert_allclose(film.grey, GREY, atol=0.001)
    assert not film.doubts


def test_a_header_cut_down_to_its_pixel_tags(tmp_path):
    dataset = pydicom.dcmread(save(radiograph(), tmp_path / "film"))
    for tag in [tag for tag in dataset.keys() if tag.group not in (0x0028, 0x7FE0)]:  # noqa: SIM118
        del dataset[tag]
    dataset.save_as(tmp_path / "film")
    findings = api.Segmenter().segment(tmp_path / "film")
    (series,) = findings.seg().ReferencedSeriesSequence
    assert findings.status == "ok"
    assert series.ReferencedInstanceSequence[0].ReferencedSOPInstanceUID == dataset.file_meta.MediaStorageSOPInstanceUID


def test_an_overlay_in_a_jpeg_2000_films_unused_bits(tmp_path):
    marked = STORED.copy()
    marked[100:130, ::7] |= 1 << 14
    dataset = tagged(PixelData=encapsulate([imagecodecs.jpeg2k_encode(marked, 0, codecformat="j2k", reversible=True)]))
    dataset.file_meta.TransferSyntaxUID, dataset["PixelData"].VR = uid.JPEG2000Lossless, "OB"
    np.testing.assert_allclose(read(dataset, tmp_path).grey, GREY, atol=0.001)


def test_a_palette_is_read_only_if_it_is_grey(tmp_path):
    dataset = radiograph(1 - GREY, bits=8)
    dataset.PhotometricInterpretation = "PALETTE COLOR"
    for colour in ("Red", "Green", "Blue"):
        dataset.add_new(f"{colour}PaletteColorLookupTableDescriptor", "US", [256, 0, 16])
        dataset.add_new(f"{colour}PaletteColorLookupTableData", "OW", np.arange(65535, -1, -257, "<u2").tobytes())
    np.testing.assert_allclose(read(dataset, tmp_path).grey, GREY, atol=0.1)
    dataset.BluePaletteColorLookupTableData = bytes(512)
    with pytest.raises(UnusableFile, match="colour"):
        read(dataset, tmp_path)


@pytest.mark.parametrize(
    ("tags", "doubt"),
    [
        ({"BodyPartExamined": "SKULL"}, "another body part"),
        ({"BodyPartExamined": "TSPINE"}, "another body part"),
        ({"ViewPosition": "LL"}, "lateral"),
        ({"PatientOrientation": ["A", "F"]}, "lateral"),
        ({"ViewCodeSequence": [item(CodeValue="R-10236", CodingSchemeDesignator="SRT")]}, "lateral"),
    ],
)
def test_a_chest_that_one_tag_contradicts_is_for_review(tags, doubt):
    findings = api.Segmenter().segment(tagged(**tags))
    assert (findings.status, len(findings.reasons)) == ("review", 1)
    assert doubt in findings.reasons[0]


def test_the_codes_of_side_views_are_the_standards():
    for current, old in SIDE_VIEW_CODES.items():
        (view,) = [view for view in codes.cid4010.concepts.values() if view.value == current]
        assert view == Code(old, "SRT", "")
        assert "lateral" in view.meaning or "oblique" in view.meaning


@pytest.fixture(scope="module")
def segmenter():
    return api.Segmenter()


@given(
    st.sampled_from(
        [
            "ImagerPixelSpacing",
            "PixelSpacing",
            "SOPInstanceUID",
            "StudyInstanceUID",
            "SeriesInstanceUID",
            "PatientID",
            "PatientName",
            "StudyDate",
            "PatientSex",
            "Modality",
            "ViewPosition",
            "PatientOrientation",
            "ImageOrientationPatient",
            "WindowCenter",
            "EstimatedRadiographicMagnificationFactor",
            "LossyImageCompression",
            "VOILUTSequence",
            "ShutterShape",
        ]
    ),
    st.sampled_from(["FD", "UL", "US", "OB", "UN", "SQ", "DS", "LO", "AT"]),
    st.sampled_from([b"MARKER", b"0.139\\0.139", b"\x01\x02\xfe\xff\x00\x09"]),
)
def test_no_damaged_tag_costs_a_film_its_objects_or_is_quoted(segmenter, tmp_path_factory, keyword, vr, value):
    path = tmp_path_factory.getbasetemp() / "damaged"
    dataset = with_bytes(radiograph(), keyword, vr, value)
    with DicomFile(path, "wb") as file:  # without the file meta, for which pydicom would parse the UIDs
        file.is_implicit_VR, file.is_little_endian = False, True
        write_dataset(file, dataset)
    findings = segmenter.segment(path)
    assert "MARKER" not in str(findings.reasons + findings.notes)
    assert [pydicom.dcmread(io.BytesIO(to_bytes(one))).Modality for one in (findings.seg(), findings.sr())] == [
        "SEG",
        "SR",
    ]


def deflated(dataset, filling):
    """A file whose last element goes on for 2 GiB."""
    dataset.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    del dataset.PixelData
    whole = to_bytes(dataset)
    start = 144 + int.from_bytes(whole[140:144], "little")  # after the file meta
    header = zlib.decompress(whole[start:], -zlib.MAX_WBITS) + filling + b"OB\0\0" + (2**31).to_bytes(4, "little")
    deflater = zlib.compressobj(wbits=-zlib.MAX_WBITS)
    first = deflater.compress(header) + deflater.flush(zlib.Z_FULL_FLUSH)
    zeros = deflater.compress(bytes(2**24)) + deflater.flush(zlib.Z_FULL_FLUSH)
    return whole[:start] + first + zeros * 2**7 + deflater.flush()


def test_files_that_would_fill_memory_are_refused_from_their_headers_and_nothing_is_quoted(tmp_path, start):
    films, pixel_data = tmp_path / "films", b"\xe0\x7f\x10\x00"
    sound = with_bytes(radiograph(), "StudyInstanceUID", "UI", b"MARKER")
    sound.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    save(sound, films / "sound")
    save(with_bytes(tagged(SOPClassUID=CAPTURE, PixelData=b"\0\0"), "Modality", "CS", b"MARKER"), films / "short")
    (films / "huge").write_bytes(deflated(tagged(Rows=32768, Columns=32768), pixel_data))
    (films / "lying").write_bytes(deflated(radiograph(), pixel_data))
    (films / "private").write_bytes(deflated(radiograph(), b"\x29\x00\x00\x10"))
    length = pixel_data + b"OW\0\0" + STORED.nbytes.to_bytes(4, "little")
    (films / "long").write_bytes(to_bytes(radiograph()).replace(length, length[:-4] + b"\0\0\0\xf0"))

    command = start("segment", films, "--out", tmp_path / "out", prepare=cap_memory)
    assert command.wait() == 0, command.err
    assert {file: row["reason"].split(":")[0][:18] for file, row in read_results(tmp_path / "out").items()} == {
        **dict.fromkeys(["huge", "lying", "private"], "too large"),
        **dict.fromkeys(["long", "short"], "damaged or cut off"),
        "sound": "",
    }
    assert "MARKER" not in command.out + command.err + (tmp_path / "out" / "results.csv").read_text()
