"""Chosen structures, and the table, crops and identifiers that a study needs."""

import numpy as np
import pydicom
import pytest
from PIL import Image

from pleura import PleuraError, Segmenter, segment_folder
from pleura_node.segmentation.measurement import PixelSize, measure, sizes
from pleura_shared.phantom import STRUCTURES
from support import overlap, phantom, pleura, radiograph, read_mask, read_results, save

GREY, TRUTH = phantom()


def test_structures_are_chosen_and_a_rerun_follows_the_choice(tmp_path):
    save(radiograph(), tmp_path / "in" / "a.dcm")

    def drawn(*options):
        pleura("segment", tmp_path / "in", "--out", tmp_path / "out", *options)
        row = read_results(tmp_path / "out")["a.dcm"]
        assert row["status"] == "ok" and row["ctr"]
        return {name[:-5]: read_mask(tmp_path / "out" / row[name]) for name in row if name.endswith("_mask")}, row

    assert list(drawn()[0]) == ["lungs", "heart"]
    assert list(drawn("--structures", "Spine, airways")[0]) == ["airways", "spine"]
    masks, row = drawn("--structures", "all")
    assert tuple(masks) == STRUCTURES
    assert all(overlap(masks[name], TRUTH[name]) > 0.5 for name in masks)
    assert len(pydicom.dcmread(tmp_path / "out" / row["seg"]).SegmentSequence) == len(STRUCTURES) + 1
    with pytest.raises(PleuraError, match="no structure 'liver'"):
        Segmenter(structures=["liver"])


def test_sizes_of_known_shapes():
    right, left, heart = np.zeros((3, 300, 400), bool)
    right[20:220, 40:160], left[30:210, 230:330], heart[150:250, 160:300] = True, True, True
    widths = measure({"lungs": right | left, "heart": heart})
    found = sizes({"lungs": (right, left), "left_lung": (heart,)}, widths, PixelSize((2, 0.5), 0.5, 2, "detector"))
    assert found == {
        "heart_width_mm": 70,
        "chest_width_mm": 145,
        "right_lung_area_cm2": 240,
        "right_lung_width_mm": 60,
        "right_lung_height_mm": 400,
        "left_lung_area_cm2": 180,
        "left_lung_width_mm": 50,
        "left_lung_height_mm": 360,
    }


@pytest.mark.parametrize("on_its_side", [False, True])
def test_a_phantom_of_known_size_is_measured(tmp_path, on_its_side):
    film = radiograph(GREY.T.copy() if on_its_side else GREY)
    film.ImagerPixelSpacing, film.PatientOrientation = (
        ([0.9, 1.2], ["F", "L"]) if on_its_side else ([1.2, 0.9], ["L", "F"])
    )
    save(film, tmp_path / "in" / "a.dcm")
    segment_folder(tmp_path / "in", tmp_path / "out")
    row = read_results(tmp_path / "out")["a.dcm"]
    on_the_right = np.arange(GREY.shape[1]) < np.nonzero(TRUTH["spine"])[1].mean()
    for side, lung in (("right", TRUTH["lungs"] & on_the_right), ("left", TRUTH["lungs"] & ~on_the_right)):
        assert float(row[f"{side}_lung_area_cm2"]) == pytest.approx(lung.sum() * 0.9 * 1.2 / 100, rel=0.05)
        assert float(row[f"{side}_lung_width_mm"]) == pytest.approx(lung.any(0).sum() * 0.9, rel=0.07)
        assert float(row[f"{side}_lung_height_mm"]) == pytest.approx(lung.any(1).sum() * 1.2, rel=0.07)
    assert float(row["heart_width_mm"]) == pytest.approx(TRUTH["heart"].any(0).sum() * 0.9, rel=0.05)
    assert float(row["heart_area_cm2"]) == pytest.approx(TRUTH["heart"].sum() * 0.9 * 1.2 / 100, rel=0.1)
    assert row["size_basis"] == "detector" and 85 < float(row["expected_score"]) <= 100


def test_identifiers_and_crops_come_only_when_asked_for(tmp_path):
    film = radiograph(np.rot90(GREY).copy())
    film.AccessionNumber = "=ACC77"
    save(film, tmp_path / "in" / "a.dcm")
    out = tmp_path / "out"
    segment_folder(tmp_path / "in", out)
    assert not any(b"ACC77" in path.read_bytes() for path in (out / "results.csv", *out.glob(".receipts/*")))
    assert not (out / "crops").exists()

    pleura("segment", tmp_path / "in", "--out", out, "--identifiers", "--crops")
    row = read_results(out)["a.dcm"]
    assert row["accession_number"] == "'=ACC77"
    assert (row["study_instance_uid"], row["sop_instance_uid"]) == (film.StudyInstanceUID, film.SOPInstanceUID)
    crop, masked = (np.asarray(Image.open(out / row[column])) for column in ("crop", "masked_crop"))
    rows, columns = (1.1 * (np.ptp(np.flatnonzero(TRUTH["lungs"].any(axis))) + 1) for axis in (1, 0))
    assert crop.shape == pytest.approx((rows, columns), rel=0.06)
    assert np.array_equal(masked[masked > 0], crop[masked > 0])
    assert np.sort(masked, None)[-1000:].mean() == pytest.approx(
        255 * np.sort(GREY[TRUTH["lungs"]])[-1000:].mean(), rel=0.1
    )
    assert np.count_nonzero(masked) == pytest.approx(TRUTH["lungs"].sum(), rel=0.05)
