"""Films that are not what their tags say."""

from contextlib import suppress

import cv2
import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pydicom import uid

from pleura_node.datasets.folder import LabelledFolder
from pleura_node.imaging.film import Orientation, UnusableFile
from pleura_node.parallel import in_parallel
from pleura_node.segmentation.film_result import Findings
from pleura_node.segmentation.predictor import Predictor, tidy
from pleura_node.segmentation.quality import predict_and_judge
from pleura_shared.phantom import Scanner, draw_chest, pose
from support import overlap, phantom, radiograph, save

GREY, TRUTH = phantom()
PREDICTOR = Predictor.load(None)
orientations = st.builds(Orientation, st.booleans(), st.booleans(), st.booleans())


def status(source):
    try:
        return Findings(PREDICTOR, source).status
    except UnusableFile:
        return "skipped"


@given(orientations, orientations)
def test_two_orientations_make_one(first, second):
    plane = np.arange(6).reshape(2, 3)
    assert np.array_equal(first.then(second).upright(plane), second.upright(first.upright(plane)))


@given(st.integers(0, 2**32 - 1))
def test_tidying_agrees_with_scipy(seed):
    from scipy import ndimage

    logits = cv2.GaussianBlur(np.random.default_rng(seed).normal(size=(64, 64)).astype(np.float32), (0, 0), 2)
    parts, count = ndimage.label(ndimage.binary_fill_holes(logits > 0), np.ones((3, 3)))
    kept = tidy("lungs", logits).mask
    numbers = np.unique(parts[kept])
    assert len(numbers) == min(2, count)
    assert np.array_equal(kept, np.isin(parts, numbers))


@pytest.mark.parametrize("negative", [False, True])
@pytest.mark.parametrize("turns", [1, 2, 3])
def test_a_turned_film_is_corrected_and_marked(turns, negative):
    found = Findings(PREDICTOR, radiograph(np.rot90(1 - GREY if negative else GREY, turns).copy()))
    assert "turned upright" in found.reasons[0]
    assert any("negative" in reason for reason in found.reasons) == negative
    assert overlap(found.masks["lungs"], np.rot90(TRUTH["lungs"], turns)) > 0.93
    assert found.ctr == pytest.approx(Findings(PREDICTOR, radiograph()).ctr, abs=0.005)
    assert "NEEDS REVIEW" in found.seg().SeriesDescription


def test_a_mirrored_film_is_marked_whether_its_pixels_or_its_tag_lie():
    lying = radiograph()
    lying.PatientOrientation = ["R", "F"]
    for film in (lying, radiograph(np.fliplr(GREY).copy()), radiograph(np.flipud(GREY).copy()), GREY.T):
        assert "it may be mirrored, or show dextrocardia" in Findings(PREDICTOR, film).reasons


@pytest.mark.parametrize("seed", range(4))
def test_one_lung_across_the_film_as_in_a_lateral_is_not_ok(seed):
    grey = phantom(seed)[0]
    for half in (grey[:, :215], grey[:, 175:]):
        assert status(radiograph(cv2.resize(half, (340, 400)))) != "ok"


def test_one_chest_gives_the_same_masks_however_it_is_stored(tmp_path):
    signed = radiograph()
    signed.set_pixel_data(np.round(GREY * 4095 - 2048).astype(np.int16), "MONOCHROME2", 12)
    signed.WindowCenter = 0
    Image.fromarray((GREY * 4095).astype(np.uint16)).save(tmp_path / "deep.png")
    films = [radiograph(bits=bits, inverse=inverse) for bits in (8, 12, 16) for inverse in (False, True)]
    reference, *others = (Findings(PREDICTOR, film).masks for film in [*films, signed, tmp_path / "deep.png"])
    assert all(overlap(masks[name], reference[name]) > 0.985 for masks in others for name in reference)


@pytest.mark.parametrize("shape", [(2048, 1900), (2049, 2051), (2050, 2047), (1100, 1001)])
def test_a_large_jpeg_2000_film_read_coarsely_gives_the_same_masks(tmp_path, shape):
    rng = np.random.default_rng(3)
    film = radiograph(cv2.resize(Scanner().expose(pose(draw_chest(rng), rng, 400).attenuation, rng), shape))
    whole = Findings(PREDICTOR, film)
    film.compress(uid.JPEG2000Lossless)
    coarse = Findings(PREDICTOR, save(film, tmp_path / "film"))
    assert all(overlap(coarse.masks[name], mask) > 0.993 for name, mask in whole.masks.items())
    assert np.array_equal(coarse.seg().pixel_array[2], coarse.masks["heart"])

    frame = next(pydicom.encaps.generate_frames(film.PixelData, number_of_frames=1))
    film.PixelData = pydicom.encaps.encapsulate([frame[: len(frame) // 2]])
    assert status(film) == "skipped"


def test_other_body_parts_are_not_ok_even_without_their_tags(public_data):
    for pattern in ("hand*", "hip*", "lower_leg*", "dental*"):
        (path,) = (public_data / "dicom" / "other").glob(pattern)
        film = pydicom.dcmread(path)
        film.BodyPartExamined, film.ViewPosition, film.PatientOrientation = "CHEST", "PA", ["L", "F"]
        assert status(film) != "ok", path


def test_bad_masks_are_marked_and_good_ones_are_not_at_public_hospitals(public_data):
    def judge(film):
        try:
            verdict = predict_and_judge(PREDICTOR, film.image)
        except UnusableFile:
            return 0, False
        return overlap(verdict.predictions["lungs"].mask, film.masks["lungs"] > 127), not verdict.doubts

    names = ("wingspan", "wingspan-f", "openist", "shenzhen", "montgomery")
    folders = [LabelledFolder(public_data / "cxr" / name) for name in names]
    films = (folder.read(name) for folder in folders for name in folder.images if "lungs" in folder.masks[name])
    scores, passed = np.array(list(in_parallel(judge, films))).T
    assert passed[scores < 0.7].mean() <= 0.2
    assert passed[scores > 0.9].mean() >= 0.9


@given(st.integers(64, 3000), st.integers(64, 700), st.booleans(), st.floats(0, 0.45))
def test_any_shape_and_crop_gets_whole_outputs_or_a_reason(long, short, tall, crop):
    edge = int(380 * crop)
    grey = cv2.resize(GREY[edge:, : 380 - edge], (short, long) if tall else (long, short))
    with suppress(UnusableFile):
        found = Findings(PREDICTOR, radiograph(grey))
        assert np.array_equal(found.seg().pixel_array[:2].any(0), found.masks["lungs"])
        assert found.sr() and found.overlay()
