"""The SEG, the SR and the capture, as other programs read them."""

import io
import json
import subprocess
from types import SimpleNamespace

import highdicom
import nrrd
import numpy as np
import pydicom
import pytest
from pydicom.sr.coding import Code

import pleura
from odd_dicom import assert_conformant, with_bytes
from pleura_node.segmentation.dicom_form import to_bytes
from pleura_shared.model.file import Model
from pleura_shared.structures import structure
from support import ROOT, needs, phantom, radiograph, save

GREY = phantom()[0]
OHIF = ROOT / "tests" / "node" / "ohif"


@pytest.fixture(scope="module")
def segmenter():
    return pleura.Segmenter()


@pytest.fixture(scope="module")
def cases(segmenter, tmp_path_factory):
    """A film whose frames end in mid-byte, and one that lies on its side and states a plane."""
    folder, turned = tmp_path_factory.mktemp("viewers"), radiograph(np.rot90(GREY).copy())
    turned.PatientOrientation, turned.ImageOrientationPatient = ["F", "R"], [0, 0, -1, -1, 0, 0]
    found = []
    for name, film in (("odd", radiograph(GREY[1:, 1:].copy())), ("turned", turned)):
        findings = segmenter.segment(film)
        seg = save(findings.seg(), folder / f"{name}-seg.dcm")
        found.append(SimpleNamespace(film=save(film, folder / f"{name}.dcm"), seg=seg, findings=findings))
    return found


def planes(path):
    seg = pydicom.dcmread(path)
    return {
        segment.SegmentLabel: frame > 0 for segment, frame in zip(seg.SegmentSequence, seg.pixel_array, strict=True)
    }


@needs("npm")
@pytest.mark.skipif(not (OHIF / "node_modules").exists(), reason="run `npm ci` in tests/node/ohif")
def test_ohif_loads_every_segment_in_its_place(cases):
    paths = [path for case in cases for path in (case.film, case.seg)]
    printed = subprocess.check_output(["npm", "run", "--silent", "load", "--", *paths], cwd=OHIF, text=True)
    for case, loaded in zip(cases, json.loads(printed.splitlines()[-1]), strict=True):
        assert {"Right lung", "Left lung", "Heart"} <= loaded.keys()
        assert loaded == {
            label: np.flatnonzero(mask).tolist() for label, mask in planes(case.seg).items() if mask.any()
        }


@needs("segimage2itkimage")
def test_dcmqi_converts_every_segment(cases, tmp_path):
    for case in cases:
        command = ["segimage2itkimage", "--inputDICOM", case.seg, "--outputDirectory", tmp_path]
        subprocess.run(command, check=True, capture_output=True)
        for number, mask in enumerate(planes(case.seg).values(), 1):
            assert np.array_equal(nrrd.read(str(tmp_path / f"{number}.nrrd"))[0][..., 0].T > 0, mask)


def test_the_frames_are_those_that_highdicom_would_write(cases):
    seg, film = highdicom.seg.segread(cases[0].seg), pydicom.dcmread(cases[0].film)
    film.update(dict.fromkeys(["PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID", "StudyDate"], ""))
    film.StudyTime = ""
    masks = np.stack(list(planes(cases[0].seg).values()), -1)[None]
    identity = highdicom.UID(), 1, highdicom.UID(), 1, "test", "test", "1", "1"
    plain = highdicom.seg.Segmentation([film], masks, "BINARY", seg.SegmentSequence, *identity, omit_empty_frames=False)
    assert np.array_equal(masks[0, ..., 2], cases[0].findings.masks["heart"])
    assert np.array_equal(plain.pixel_array, seg.pixel_array)
    assert np.array_equal(seg.get_pixels_by_source_instance([film.SOPInstanceUID]), masks)


@pytest.mark.parametrize(
    ("character_set", "values"),
    [
        (None, {"PatientName": "测试^病人 ".encode("gbk"), "PatientID": "门诊0001".encode("gbk")}),
        (None, {"AccessionNumber": b"A" * 20, "PatientID": b"B" * 80, "PatientName": b"C" * 80, "PatientSex": b"U "}),
        ("ISO_IR 192", {"PatientName": "Müller".encode("latin-1"), "IssuerOfPatientID": b"a\\bc"}),
        (["", "ISO 2022 IR 87"], {"PatientName": b"Yamada^Taro=" + "山田^太郎".encode("iso2022_jp") + b" "}),
    ],
)
def test_each_object_carries_the_films_own_bytes(segmenter, tmp_path, character_set, values):
    film = radiograph()
    if character_set:
        film.SpecificCharacterSet = character_set
    for keyword, value in values.items():
        with_bytes(film, keyword, pydicom.datadict.dictionary_VR(keyword), value)
    findings = segmenter.segment(save(film, tmp_path / "film"))
    for derived in (findings.seg(), findings.sr(), findings.capture()):
        saved = pydicom.dcmread(io.BytesIO(to_bytes(derived)))
        assert {keyword: saved.get_item(keyword).value for keyword in values} == values
        assert saved.get("SpecificCharacterSet") == character_set
        assert saved.StudyInstanceUID == film.StudyInstanceUID


def test_nothing_of_one_film_passes_into_the_next_ones_objects(segmenter):
    films = radiograph(patient="first"), radiograph(phantom(4)[0], patient="second")
    found = [segmenter.segment(film) for film in films]
    for make in (pleura.Findings.seg, pleura.Findings.sr):
        first, second = (pydicom.dcmread(io.BytesIO(to_bytes(make(findings)))) for findings in found)
        uids = [{one.value for one in made.iterall() if one.VR == "UI"} for made in (first, second)]
        assert sum(not shared.keyword for shared in uids[0] & uids[1]) == (make is pleura.Findings.sr)  # the device's
        assert {films[1].StudyInstanceUID, films[1].SeriesInstanceUID, films[1].SOPInstanceUID} <= uids[1] - uids[0]
        assert second.PatientID == "second" and b"first" not in to_bytes(second)
    figures = [one.value for one in second.iterall() if one.keyword == "NumericValue"]
    assert figures == [round(found[1].ctr, 3), *(found[1].measurements[f"{x}_width_mm"] for x in ("heart", "chest"))]


def test_a_name_that_was_set_in_memory_survives(segmenter):
    seg = segmenter.segment(radiograph(patient="山田")).seg()
    assert pydicom.dcmread(io.BytesIO(to_bytes(seg))).PatientID == seg.PatientID == "山田"


@pytest.mark.parametrize(
    ("tags", "mm_a_pixel", "method"),
    [
        ({}, 1.0, "AT_DETECTOR"),
        ({"PixelSpacing": [1, 1], "EstimatedRadiographicMagnificationFactor": 1.25}, 0.8, "CORRECTED"),
        ({"PixelSpacing": [0.9, 0.9], "EstimatedRadiographicMagnificationFactor": 1.25}, 0.9, "CALIBRATED"),
        ({"PixelSpacing": [0, 0], "EstimatedRadiographicMagnificationFactor": 0}, 1.0, "AT_DETECTOR"),
    ],
)
def test_the_report_says_where_its_millimetres_are(segmenter, tmp_path, tags, mm_a_pixel, method):
    film = radiograph()
    film.update(tags)
    findings = segmenter.segment(save(with_bytes(film, "ImagerPixelSpacing", "FD", b"1,0\\1,0"), tmp_path / "film"))
    (group,) = highdicom.sr.srread(save(findings.sr(), tmp_path / "sr")).content.get_image_measurement_groups()
    chest = group.get_measurements()[2]
    pixels = np.ptp(np.flatnonzero(findings.masks["lungs"].any(0))) + 1
    assert (chest.value, group.method.value) == (pytest.approx(pixels * mm_a_pixel, abs=0.06), method)


def test_the_capture_shows_the_outlines_and_is_never_taken_for_a_film(segmenter, cases, tmp_path):
    capture = pydicom.dcmread(save(cases[0].findings.capture(), tmp_path / "capture"))
    for name in ("lungs", "heart"):
        assert (capture.pixel_array == structure(name).colour).all(2).sum() > 500
    for lost in ("StudyID", "Manufacturer"):  # as de-identification may lose it
        del capture[lost]
        with pytest.raises(pleura.UnusableFile, match="pleura drew"):
            segmenter.segment(capture)
    assert_conformant(tmp_path / "capture", *(case.seg for case in cases))


def test_a_sites_own_structures_get_their_own_segments(tmp_path):
    own = ("left lung", "a very long structure name one", "a very long structure name two", "胸骨")
    model = Model.load()
    structures = (*model.card.structures, *own)
    network = model.grown(structures, model.card.sites)
    card = model.card.model_copy(update={"structures": structures, "labelled": own})
    Model(card, network).save(tmp_path / "model")
    findings = pleura.Segmenter(tmp_path / "model").segment(radiograph())
    path = save(findings.seg(), tmp_path / "seg")
    masks, segments = planes(path), highdicom.seg.segread(path).SegmentSequence
    assert np.array_equal(masks["Right lung"] | masks["Left lung"], findings.masks["lungs"])
    assert list(masks)[-4:] == ["Left lung (local)", own[1].capitalize(), own[2].capitalize(), "胸骨"]
    assert [one.segmented_property_type for one in segments[-4:]] == [Code(*structure(name).code) for name in own]
    assert len({one.segmented_property_type.value for one in segments[-4:]}) == 4
    assert_conformant(path)
