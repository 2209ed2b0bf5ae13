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

from degrade import degraded
from pleura_node.datasets.pairs import LabelledPairs
from pleura_node.imaging.film import Frame, Orientation, UnusableFile
from pleura_node.parallel import in_parallel
from pleura_node.segmentation.film_result import Findings
from pleura_node.segmentation.predictor import Predictor, tidy
from pleura_shared.model.file import Model
from pleura_shared.phantom import Scanner, draw_chest, pose
from pleura_shared.phantom.other_parts import draw_other_part
from support import overlap, phantom, radiograph, read_mask, save

GREY, TRUTH = phantom()
PREDICTOR = Predictor.load(None)
orientations = st.builds(Orientation, st.booleans(), st.booleans(), st.booleans())


def findings(source):
    with suppress(UnusableFile):
        return Findings(PREDICTOR, source)


def status(source):
    return found.status if (found := findings(source)) else "skipped"


@given(orientations, orientations)
def test_two_orientations_make_one(first, second):
    plane = np.arange(6).reshape(2, 3)
    assert np.array_equal(first.then(second).upright(plane), second.upright(first.upright(plane)))


@given(st.integers(0, 2**32 - 1))
def test_tidying_agrees_with_scipy(seed):
    from scipy import ndimage

    logits = cv2.GaussianBlur(np.random.default_rng(seed).normal(size=(64, 64)).astype(np.float32), (0, 0), 2)
    parts, count = ndimage.label(ndimage.binary_fill_holes(logits > 0), np.ones((3, 3)))
    kept = tidy("lungs", logits)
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


def test_a_chest_that_is_cut_off_at_one_side_gets_no_ratio():
    edge = np.flatnonzero(TRUTH["lungs"].any(0))[0]
    cut, close = (Findings(PREDICTOR, GREY[:, first:]) for first in (edge + 25, max(0, edge - 8)))
    assert "a lung is cut off at the side" in cut.reasons
    assert cut.ctr is None
    assert close.ctr == pytest.approx(Findings(PREDICTOR, GREY).ctr, abs=0.03)


def test_chests_that_lie_off_centre_are_kept_for_review(public_data):
    films = [np.asarray(Image.open(path)) for path in sorted(public_data.glob("cxr/nih/images/*"))[::8]]
    cut = [film[:, film.shape[1] // 4 :] for film in films[::2]] + [
        film[:, : -film.shape[1] // 4] for film in films[1::2]
    ]
    statuses = list(in_parallel(status, cut))
    assert statuses.count("skipped") < 0.2 * len(cut)
    assert statuses.count("ok") < 0.1 * len(cut)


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


def test_other_body_parts_are_skipped_even_under_a_chests_tags(public_data):
    for pattern in ("hand*", "hip*", "lower_leg*", "dental*"):
        (path,) = (public_data / "dicom" / "other").glob(pattern)
        film = pydicom.dcmread(path)
        film.BodyPartExamined, film.ViewPosition, film.PatientOrientation = "CHEST", "PA", ["L", "F"]
        assert status(film) == "skipped", path


def test_drawn_laterals_and_other_parts_are_skipped_with_the_cause():
    for seed in range(12):
        rng = np.random.default_rng(seed)
        film = Scanner().expose(pose(draw_other_part(rng), rng).attenuation, rng)
        with pytest.raises(UnusableFile, match="does not look like a frontal chest"):
            Findings(PREDICTOR, film)


def test_real_laterals_and_other_parts_are_skipped_and_none_gets_a_ratio(public_data):
    found = list(in_parallel(findings, sorted(public_data.glob("not-frontal/*/*"))))
    assert len(found) > 50
    assert np.mean([one is None for one in found]) >= 0.95
    assert all(one.ctr is None for one in found if one)


def test_sound_films_of_adults_and_children_pass(public_data):
    for site, share in (("nih", 0.85), ("children-test", 0.75)):
        found = list(in_parallel(findings, sorted(public_data.glob(f"cxr/{site}/images/*"))[::3]))
        assert np.mean([bool(one) and one.status == "ok" for one in found]) >= share
        assert np.mean([one is None for one in found]) <= 0.02


def test_bad_masks_are_marked_and_good_ones_are_not(public_data):
    def outcome(numbered):
        seed, label = numbered
        pixels, truth = np.asarray(Image.open(site / "images" / f"{label.stem}.jpg")), read_mask(label)
        if seed % 3:
            pixels, truth = degraded(pixels, truth, seed)
        if not (found := findings(pixels)):
            return np.nan, False, np.nan
        return overlap(found.masks["lungs"], truth), found.status == "ok", found.expected_score

    site = public_data / "cxr" / "openist"
    scores, passed, expected = np.array(list(in_parallel(outcome, enumerate(sorted(site.glob("lungs/*")))))).T
    bad, good, drawn = scores < 0.75, scores > 0.92, ~np.isnan(scores)
    assert bad.sum() >= 15 and good.sum() >= 80  # so that refusing every film cannot pass
    assert passed[bad].mean() <= 0.3
    assert passed[good].mean() >= 0.9
    assert np.corrcoef(scores[drawn], expected[drawn])[0, 1] > 0.7


@pytest.mark.parametrize("level", [0, 1, 0.4])
def test_a_flat_border_changes_nothing(level):
    pixels, border = (GREY * 255).astype(np.uint8), [(100, 140), (150, 80)]
    plain = Findings(PREDICTOR, pixels)
    bordered = Findings(PREDICTOR, np.pad(pixels, border, constant_values=int(255 * level)))
    assert (bordered.status, bordered.ctr) == (plain.status, plain.ctr)
    assert all(np.array_equal(bordered.masks[name], np.pad(mask, border)) for name, mask in plain.masks.items())


def test_a_chest_in_a_corner_of_a_noisy_plate_is_found_for_segmenting_and_training():
    border = [(40, 520), (480, 60)]
    plate = np.random.default_rng(0).normal(0.1, 0.03, (960, 920)).clip(0, 1)
    plate[40:440, 480:860] = GREY
    truth = np.pad(TRUTH["lungs"], border)
    found = Findings(PREDICTOR, radiograph(plate))
    assert found.status == "ok"
    assert overlap(found.masks["lungs"], truth) > 0.92

    example = LabelledPairs([(radiograph(plate), {"lungs": truth})]).read("0")
    assert np.array_equal(example.image, found.image)
    assert overlap(PREDICTOR(example.image)["lungs"].mask, example.masks["lungs"] > 127) > 0.92


def test_a_false_orientation_tag_is_not_followed():
    plain = Findings(PREDICTOR, radiograph())
    for directions in (["R", "F"], ["L", "H"], ["F", "L"], ["H", "R"]):
        lying = radiograph()
        lying.PatientOrientation = directions
        found = Findings(PREDICTOR, lying)
        assert (found.status, found.ctr) == ("review", plain.ctr)
        assert np.array_equal(found.seg().pixel_array, plain.seg().pixel_array)


def test_a_mirrored_film_is_measured_as_well_as_any():
    plain, mirrored = (Findings(PREDICTOR, radiograph(grey)) for grey in (GREY, np.fliplr(GREY).copy()))
    assert mirrored.ctr == pytest.approx(plain.ctr, abs=0.005)
    assert overlap(np.fliplr(mirrored.masks["heart"]), plain.masks["heart"]) > 0.99


def test_a_made_up_structure_that_covers_the_film_is_marked():
    start = Model.load()
    structures = (*start.card.structures, "third")
    network = start.grown(structures, start.card.sites)
    network.heads[-1].fine.bias.data += 50
    model = start.succeeded_by(
        network, "adapted", "", structures=structures, sites=start.card.sites, labelled=["third"]
    )
    found = Findings(Predictor(model), radiograph())
    assert found.reasons == ["the mask of the third has an unlikely size"]
    assert found.ctr is not None


@given(orientations, st.lists(st.integers(0, 12), min_size=4, max_size=4))
def test_a_turned_frame_holds_the_same_pixels(turn, margins):
    plane, (left, top, right, bottom) = np.arange(30 * 40).reshape(30, 40), margins
    frame = Frame(left / 40, top / 30, 1 - right / 40, 1 - bottom / 30)
    assert np.array_equal(frame.turned(turn).cut(turn.upright(plane)), turn.upright(frame.cut(plane)))
    assert turn.then(turn.inverse()) == Orientation()


@given(st.integers(64, 3000), st.integers(64, 700), st.booleans(), st.floats(0, 0.45))
def test_any_shape_and_crop_gets_whole_outputs_or_a_reason(long, short, tall, crop):
    edge = int(380 * crop)
    grey = cv2.resize(GREY[edge:, : 380 - edge], (short, long) if tall else (long, short))
    with suppress(UnusableFile):
        found = Findings(PREDICTOR, radiograph(grey))
        assert np.array_equal(found.seg().pixel_array[:2].any(0), found.masks["lungs"])
        assert found.sr() and found.overlay()
