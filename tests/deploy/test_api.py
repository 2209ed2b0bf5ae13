import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.metrics import compute_dice, compute_hausdorff_distance, compute_iou
from scipy.ndimage import gaussian_filter

import pleura
from pleura_node import metrics
from support import overlap, phantom, radiograph, save

GREY, TRUTH = phantom()


def test_a_path_a_dataset_and_arrays_give_the_same_masks(tmp_path):
    dataset, segmenter = radiograph(), pleura.Segmenter()
    before, bare = copy.deepcopy(dataset), copy.deepcopy(dataset)
    del bare.file_meta
    films = [str(save(copy.deepcopy(dataset), tmp_path / "a")), dataset, bare]
    films += [dataset.pixel_array, GREY, GREY.astype(float) * 3000 - 1000, (GREY * 255).astype(np.uint8)]
    first, *others = map(segmenter.segment, films)
    assert overlap(first.masks["lungs"], TRUTH["lungs"]) > 0.93
    assert all(overlap(other.masks["lungs"], first.masks["lungs"]) > 0.985 for other in others)
    assert [bool(other.seg()) for other in others] == [True, True, False, False, False, False]
    assert dataset == before


@pytest.mark.parametrize(
    ("film", "reason"),
    [(GREY[None], "rows, columns"), (GREY * np.nan, "not numbers"), (GREY[:9], "too small"), ("nowhere", "missing")],
)
def test_a_bad_film_is_explained(film, reason):
    with pytest.raises(pleura.UnusableFile, match=reason):
        pleura.Segmenter().segment(film)


def test_segmenting_leaves_the_callers_settings_alone(tmp_path):
    script = """
import sys, warnings, PIL.Image, pydicom
def settings():
    about_dicom = [one for one in warnings.filters if "dicom" in str(one)]
    return PIL.Image.MAX_IMAGE_PIXELS, about_dicom, dict(vars(pydicom.config.settings)), pydicom.config.logger.level
before = settings()
import pleura
pleura.segment_folder(*sys.argv[1:])
assert settings() == before
"""
    films = save(radiograph(), tmp_path / "films" / "a.dcm").parent
    subprocess.run([sys.executable, "-c", script, films, tmp_path / "out"], check=True)


def test_pairs_score_as_their_folder_does(phantom_site):
    films = sorted((phantom_site / "images").iterdir())
    pairs = ((film, {"Lungs": phantom_site / "lungs" / f"{film.stem}.png"}) for film in films)
    ours, folder = (pleura.evaluate(one)["structures"]["lungs"]["jaccard"] for one in (pairs, str(phantom_site)))
    assert ours == folder


def test_a_mask_of_the_wrong_shape_is_named(tmp_path):
    pairs = [(GREY, TRUTH), (GREY, {"lungs": TRUTH["lungs"].T})]
    assert pleura.evaluate(pairs)["problems"][0].startswith("1: its mask of the lungs has the shape (380, 400)")
    with pytest.raises(pleura.PleuraError, match="has the shape"):
        pleura.adapt(pairs, tmp_path / "model")


@given(st.integers(0, 2**32 - 1))
def test_the_measures_agree_with_monai(seed):
    found, truth = gaussian_filter(np.random.default_rng(seed).normal(size=(2, 64, 64)), (0, 3, 3)) > 0
    batches = [torch.from_numpy(mask)[None, None] for mask in (found, truth)]
    assert metrics.jaccard(found, truth) == pytest.approx(float(compute_iou(*batches)))
    assert metrics.dice(found, truth) == pytest.approx(float(compute_dice(*batches)))
    expected = compute_hausdorff_distance(*batches, include_background=True, percentile=95)
    assert metrics.hd95(found, truth) == pytest.approx(float(expected), abs=1e-3)
