"""Masks as tools save them: each is read to the right pixels, or refused with the cause."""

import json
import random

import cv2
import highdicom as hd
import nibabel
import nrrd
import numpy as np
import pydicom
import pytest
import SimpleITK
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image
from pydicom.sr.coding import Code

import pleura
from pleura_node.adaptation.inputs import read_inputs
from pleura_node.datasets import fit
from pleura_node.datasets.cohort import load_cohort
from pleura_node.datasets.errors import BadLabel
from pleura_node.datasets.folder import LabelledFolder
from pleura_node.datasets.pairs import LabelledPairs
from pleura_node.datasets.pixels import to_mask
from pleura_node.evaluation import episodes
from pleura_node.imaging.film import GREY, InputFormat
from pleura_node.segmentation.predictor import bundled_predictor
from pleura_shared.errors import PleuraError
from support import overlap, phantom, radiograph, save

FILM, TRUTH = phantom()
LUNGS, HEART = TRUTH["lungs"], TRUTH["heart"] & ~TRUTH["lungs"]
_, PIECES, STATISTICS, CENTRES = cv2.connectedComponentsWithStats(LUNGS.astype(np.uint8))
RIGHT = min(1 + np.argsort(STATISTICS[1:, cv2.CC_STAT_AREA])[-2:], key=lambda piece: CENTRES[piece, 0]) == PIECES
LEFT = LUNGS & ~RIGHT
BYTES = LUNGS.astype(np.uint8)
BLACK, WHITE, RED, GREEN, CLEAR = (0, 0, 0), (255, 255, 255), (128, 0, 0), (0, 128, 0), (0, 0, 0, 0)
TISSUE, LUNG = Code("85756007", "SCT", "Tissue"), Code("39607008", "SCT", "Lung")


@pytest.fixture
def root(tmp_path):
    save(radiograph(), tmp_path / "images" / "a.dcm")
    (tmp_path / "lungs").mkdir()
    return tmp_path


def assert_reads(root, **expected):
    """The same squares as when the true masks are handed over as arrays."""
    folder = LabelledFolder(root)
    found = folder.read("a").masks
    right = LabelledPairs([(folder.film("a").grey, expected or {"lungs": LUNGS})]).read("0").masks
    assert found.keys() == right.keys()
    assert all(np.array_equal(found[name], right[name]) for name in right)


def assert_refused(root, cause):
    with pytest.raises(BadLabel, match=cause):
        LabelledFolder(root).read("a")


def painted(ground, *layers):
    pixels = np.full((*LUNGS.shape, len(ground)), ground, np.uint8)
    for mask, colour in layers:
        pixels[mask] = colour
    return Image.fromarray(pixels)


def paletted(indices, *colours):
    picture = Image.fromarray(indices.astype(np.uint8))
    picture.putpalette(np.ravel(colours).tolist())
    return picture


PICTURES = {
    "one bit": Image.fromarray(LUNGS),
    "ones": Image.fromarray(BYTES),
    "sixteen bits": Image.fromarray(BYTES.astype(np.uint16) * 65535),
    "red on black": painted(BLACK, (LUNGS, RED)),
    "red on white": painted(WHITE, (LUNGS, RED)),
    "white on clear white": painted((*WHITE, 0), (LUNGS, (*WHITE, 255))),
    "black on clear": painted(CLEAR, (LUNGS, (*BLACK, 255))),
    "white on black with a clear margin": painted((*BLACK, 255), (np.s_[:2], CLEAR), (LUNGS, (*WHITE, 255))),
    "palette": paletted(LUNGS, BLACK, RED),
    "palette that starts with white": paletted(~LUNGS, WHITE, BLACK),
    "palette with white for index 0": paletted(LUNGS, WHITE, BLACK),
    "palette without colours": paletted(LUNGS, BLACK, BLACK),
    "a value for each lung": Image.fromarray(BYTES + LEFT),
    "a colour for each lung": painted(BLACK, (RIGHT, RED), (LEFT, GREEN)),
}


@pytest.mark.parametrize("kind", PICTURES)
def test_pictures(root, kind):
    PICTURES[kind].save(root / "lungs" / "a.PNG")
    assert_reads(root)


@pytest.mark.parametrize(
    ("picture", "cause"),
    [
        (Image.fromarray(BYTES[:99]), "by 99 pixels"),
        (Image.fromarray(BYTES.T), "turned or transposed"),
        (Image.fromarray(255 - 255 * BYTES), "inverted"),
        (paletted(~LUNGS, BLACK, WHITE), "inverted"),
        (Image.fromarray(BYTES + 2 * HEART.astype(np.uint8)), "several labels"),
        (painted(BLACK, (LUNGS, RED), (HEART, GREEN)), "several labels"),
        (painted(WHITE, (RIGHT, RED), (HEART, GREEN)), "several labels"),
        (Image.fromarray((np.indices(LUNGS.shape)[0] // 150).astype(np.uint8)), "several labels"),
        (Image.fromarray((FILM * 255).astype(np.uint8)), "stray values"),
    ],
)
def test_a_bad_picture_is_refused_with_the_cause(root, picture, cause):
    picture.save(root / "lungs" / "a.png")
    assert_refused(root, cause)


@given(st.floats(0.3, 1.5), st.sampled_from([1, 2]), st.integers(0, 2**32 - 1))
def test_a_smoothed_edge_is_cut_halfway(sigma, labels, seed):
    specks = np.random.default_rng(seed).random(LUNGS.shape) < 0.0005
    sharp = np.where(LEFT, 255 // labels, 255 * (LUNGS ^ specks)).astype(np.uint8)
    assert overlap(to_mask(cv2.GaussianBlur(sharp, (0, 0), sigma), "lungs", "it"), LUNGS) > 0.96


@pytest.mark.parametrize("name", ["a_mask.png", "A-seg.tif", "mask_a.TIFF", "a.dcm.png", "a_lung_mask.png"])
def test_names_that_tools_give(root, name):
    Image.fromarray(BYTES * 255).save(root / "lungs" / name)
    assert_reads(root)


def test_booleans_as_tifffile_saves_them(root):
    tifffile.imwrite(root / "lungs" / "a.tif", LUNGS)
    assert_reads(root)


def test_a_file_for_each_lung(root):
    Image.fromarray(RIGHT).save(root / "lungs" / "a_right.png")
    assert_refused(root, "only the right side")
    Image.fromarray(LEFT).save(root / "lungs" / "a_left.png")
    assert_reads(root)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("film_is_turned", [False, True])
def test_a_mask_is_turned_as_its_exif_says(root, suffix, film_is_turned):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(BYTES)).save(root / "lungs" / f"a{suffix}", exif=exif)
    if film_is_turned:
        (root / "images" / "a.dcm").unlink()
        Image.fromarray((np.rot90(FILM) * 255).astype(np.uint8)).save(root / "images" / "a.png", exif=exif)
    assert_reads(root)


@pytest.mark.parametrize("suffix", [".seg.nrrd", ".nii.gz"])
@pytest.mark.parametrize("axes", [None, "RAS", "LAS", "PLS", "ARI", "RSP"])
@pytest.mark.parametrize("cosines", [None, [1, 0, 0, 0, 0, -1]])
def test_volumes_as_itk_saves_them_over_the_film(root, suffix, axes, cosines):
    """3D Slicer and ITK-SNAP both read and write through ITK."""
    film = radiograph()
    film.ImageOrientationPatient = cosines
    label = SimpleITK.GetImageFromArray(LUNGS[None].astype(np.uint16))
    label.CopyInformation(SimpleITK.ReadImage(save(film, root / "images" / "a.dcm")))
    SimpleITK.WriteImage(SimpleITK.DICOMOrient(label, axes) if axes else label, root / "lungs" / f"a{suffix}", True)
    assert_reads(root)


@pytest.mark.parametrize("suffix", [".nrrd", ".nii"])
def test_a_flat_volume_with_an_axis_that_runs_backwards(root, suffix):
    SimpleITK.WriteImage(SimpleITK.Flip(SimpleITK.GetImageFromArray(BYTES), [True, False]), root / f"lungs/a{suffix}")
    assert_reads(root)


@pytest.mark.parametrize("affine", [None, np.eye(4)])
def test_a_nifti_that_says_nothing_keeps_its_order_and_is_checked(root, affine):
    nibabel.save(nibabel.Nifti1Image(BYTES.T, affine), root / "lungs" / "a.nii")
    assert_reads(root)
    nibabel.save(nibabel.Nifti1Image(BYTES[::-1].T, affine), root / "lungs" / "a.nii")
    assert_refused(root, "better flipped upside down")


def write_slicer(path, segments, *, layered=False, box=np.s_[:, :], **fields):
    for number, label in enumerate(segments):
        layer, value = (number, 1) if layered else (0, number + 1)
        fields |= {f"Segment{number}_{key}": str(one) for key, one in [("Name", label), ("Layer", layer)]}
        fields[f"Segment{number}_LabelValue"] = str(value)
    masks = np.stack([mask[box].T[..., None] for mask in segments.values()]).astype(np.uint8)
    if layered:
        fields |= {"kinds": ["list", *["domain"] * 3], "space directions": np.vstack([[np.nan] * 3, np.eye(3)])}
    voxels = masks if layered else sum(number * mask for number, mask in enumerate(masks, 1))
    nrrd.write(str(path), voxels, {"space": "left-posterior-superior", **fields})


@pytest.mark.parametrize("layered", [False, True])
@pytest.mark.parametrize("labels", [("Right lung", "Heart", "Lung_L"), ("Segment_1", "heart", "Segment_2")])
def test_slicers_segments(root, labels, layered):
    write_slicer(root / "lungs" / "a.seg.nrrd", dict(zip(labels, (RIGHT, HEART, LEFT), strict=True)), layered=layered)
    assert_reads(root)


def test_slicers_cropped_segmentation(root):
    (top, left), (rows, columns) = np.argwhere(LUNGS).min(0), LUNGS.shape
    geometry = ";".join(map(str, [*np.eye(4).ravel(), 0, columns - 1, 0, rows - 1, 0, 0]))
    fields = {
        "Segmentation_ReferenceImageExtentOffset": f"{left} {top} 0",
        "Segmentation_ConversionParameters": f"Reference image geometry|{geometry};|Text&",
    }
    write_slicer(root / "lungs" / "a.seg.nrrd", {"Segment_1": LUNGS}, box=np.s_[top:, left:], **fields)
    assert_reads(root)


@pytest.mark.parametrize(
    ("segments", "cause"),
    [({"Segment_1": LUNGS, "Segment_2": HEART}, "several labels"), ({"Heart": HEART}, "none for the lungs")],
)
def test_slicers_segments_that_are_not_the_lungs(root, segments, cause):
    write_slicer(root / "lungs" / "a.seg.nrrd", segments)
    assert_refused(root, cause)


def write_seg(root, segments, film="a", name="seg"):
    source = pydicom.dcmread(root / "images" / f"{film}.dcm")
    for keyword in ("PatientBirthDate", "PatientSex", "StudyDate", "StudyTime", "StudyID", "AccessionNumber"):
        source.setdefault(keyword, None)
    described = [
        hd.seg.SegmentDescription(number, label, TISSUE, code, "MANUAL")
        for number, (label, code, _) in enumerate(segments, 1)
    ]
    planes = np.stack([mask for *_, mask in segments], -1)[None]
    seg = hd.seg.Segmentation([source], planes, "BINARY", described, hd.UID(), 1, hd.UID(), 1, "a", "viewer", "1", "1")
    seg.save_as(root / f"{name}.dcm")


@pytest.mark.parametrize(
    "segments",
    [
        [("Right lung", TISSUE, RIGHT), ("Lt lung", TISSUE, LEFT)],
        [("Lunge rechts", TISSUE, RIGHT), ("Segment_2", Code("44029006", "SCT", "Left lung"), LEFT)],
        [("Segment_1", Code("T-28000", "SRT", "Pulmo"), LUNGS)],
    ],
)
def test_a_segs_segments(root, segments):
    write_seg(root, [*segments, ("Shadow", TISSUE, HEART)])
    assert_reads(root)
    assert "'Shadow', in 1 of the SEGs" in LabelledFolder(root).notes()[0]


@pytest.mark.parametrize(
    ("segments", "cause"),
    [
        ([("Lung", LUNG, RIGHT), ("Vasen keuhko", TISSUE, LEFT)], "'Vasen keuhko', that looks like one side"),
        ([("Right lung", LUNG, RIGHT)], "only the right side"),
    ],
)
def test_a_seg_never_gives_one_lung_for_two(root, segments, cause):
    write_seg(root, segments)
    assert_refused(root, cause)


def test_each_lung_may_have_its_own_seg_but_two_may_not_disagree(root):
    write_seg(root, [("Right lung", LUNG, RIGHT)], name="right")
    write_seg(root, [("Left lung", LUNG, LEFT)], name="left")
    assert_reads(root)
    write_seg(root, [("Lungs", LUNG, LUNGS | HEART)])
    assert_refused(root, "two SEG files")


def test_a_seg_labels_only_its_own_film_among_those_that_share_a_uid(root):
    write_seg(root, [("Lungs", LUNG, LUNGS)])
    other = radiograph(phantom(4)[0], patient="another")
    other.SOPInstanceUID = pydicom.dcmread(root / "images" / "a.dcm").SOPInstanceUID
    save(other, root / "images" / "b.dcm")
    assert_reads(root)
    assert LabelledFolder(root).read("b").masks == {}

    other.PatientID = "Anonymous"
    save(other, root / "images" / "b.dcm")
    assert not LabelledFolder(root).segs
    with pytest.raises(PleuraError, match="a and b share the UID"):
        read_inputs(root, None, GREY, 1)


def test_one_patients_mask_does_not_switch_on_anothers_seg(root):
    write_seg(root, [("Shadow", TISSUE, HEART)])
    save(radiograph(patient="another"), root / "images" / "b.dcm")
    (root / "shadow").mkdir()
    assert_reads(root, shadow=HEART)
    Image.fromarray(HEART).save(root / "shadow" / "b.png")
    assert_reads(root, shadow=HEART)
    assert LabelledFolder(root, ["lungs"]).read("a").masks == {}


@pytest.mark.parametrize("through_a_pacs", [False, True])
def test_our_own_seg_is_no_label_until_a_person_corrects_it(root, through_a_pacs):
    seg = pleura.Segmenter().segment(root / "images" / "a.dcm").seg()
    if through_a_pacs:
        seg.Manufacturer = seg.ManufacturerModelName = seg.SeriesDescription = "ARCHIVE"
        seg.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
    pydicom.dcmwrite(root / "images" / "back", seg)
    cohort = load_cohort(LabelledFolder(root), root / ".cache")
    assert cohort.summary() == "1 films of 1 patients (none labelled)."
    assert "Passed over 1 of pleura's own" in cohort.warnings[0]
    for job in (lambda: pleura.evaluate(root), lambda: pleura.adapt(root, root / "model")):
        with pytest.raises(PleuraError, match="Passed over 1 of pleura's own"):
            job()

    lung = next(segment for segment in seg.SegmentSequence if "lung" in segment.SegmentLabel.lower())
    lung.SegmentAlgorithmType = "SEMIAUTOMATIC"
    pydicom.dcmwrite(root / "images" / "back", seg)
    scores = pleura.evaluate(root)
    assert (list(scores["structures"]), scores["automatic_segs"]) == (["lungs"], 1)
    assert scores["structures"]["lungs"]["jaccard"]["mean"] > 95


@pytest.mark.parametrize(
    ("labels", "suffix"),
    [
        ({"background": 0, "right_lung": 1, "left_lung": 2, "Heart": 3}, ".png"),
        ({"background": 0, "lungs": [1, 2], "heart": 3}, ".nrrd"),
        ({"0": "background", "1": "lung_r", "2": "lung_l", "3": "heart"}, ".nii.gz"),
    ],
)
def test_nnunets_raw_layout(tmp_path, labels, suffix):
    def write(name, pixels):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        SimpleITK.WriteImage(SimpleITK.GetImageFromArray(pixels.astype(np.uint8)), tmp_path / f"{name}{suffix}")

    (tmp_path / "dataset.json").write_text(json.dumps({"labels": labels, "file_ending": suffix}))
    (tmp_path / "patients.csv").write_text(f"id,patient\na_0000{suffix},p1\n")
    write("imagesTr/a_0000", FILM * 255)
    write("labelsTr/a", RIGHT + 2 * LEFT + 3 * HEART)
    assert LabelledFolder(tmp_path).structures == ("heart", "lungs")
    assert_reads(tmp_path, lungs=LUNGS, heart=HEART)
    assert load_cohort(LabelledFolder(tmp_path), tmp_path / ".cache").errors == []
    write("labelsTr/a", 255 * LUNGS)
    assert_refused(tmp_path, "the value 255")


def read_pair(film, masks, input_format=GREY):
    return LabelledPairs([(film, masks)]).read("0", input_format)


def square(plane):
    return cv2.resize(plane.astype(np.float32), (256, 256), interpolation=cv2.INTER_AREA)


@pytest.mark.parametrize("turn", fit.TURNS, ids=fit.TURNS.values())
def test_a_turned_mask_is_refused_with_the_turn_that_mends_it(turn):
    with pytest.raises(BadLabel, match=f"better {fit.TURNS[turn]};"):
        read_pair(square(FILM), {"lungs": turn.stored(square(LUNGS) > 0.5)})


@pytest.mark.parametrize("change", [np.rot90, np.flipud, np.fliplr])
def test_a_film_that_is_itself_turned_and_negative_is_judged_by_its_own_way_up(change):
    film, lungs, heart = change(1 - FILM), change(LUNGS), change(TRUTH["heart"])
    assert len(read_pair(film, {"lungs": lungs, "heart": heart}).masks) == 2
    with pytest.raises(BadLabel, match="plainly better"):
        read_pair(film, {"lungs": lungs[::-1, ::-1]})


def test_a_structure_that_the_model_lacks_is_judged_by_the_nearest():
    assert len(read_pair(FILM, {"air": LUNGS, "one side": LEFT, "body": np.percentile(FILM, 10) < FILM}).masks) == 3
    for mask, cause in ((LUNGS[::-1], "upside down"), (~LEFT, "inverted")):
        with pytest.raises(BadLabel, match=cause):
            read_pair(FILM, {"air": mask})


def test_a_picture_that_is_no_chest_is_not_judged_as_one():
    rng, (rows, columns) = np.random.default_rng(0), np.indices((150, 200))
    for row, column in rng.uniform(50, 100, (3, 2)):
        disc = np.hypot(rows - row, columns - column) < 40
        picture = rng.normal(np.where(disc[..., None], (200, 60, 60), (60, 130, 130)), 15).clip(0, 255)
        masks = {"disc": disc, "sky": rows < 100}
        assert read_pair(picture.astype(np.uint8), masks, InputFormat(400, colour=True)).masks.keys() == masks.keys()


def test_the_check_leaves_the_callers_generator_alone():
    bundled_predictor.cache_clear()
    state = torch.get_rng_state()
    read_pair(FILM, {"lungs": LUNGS})
    assert torch.equal(torch.get_rng_state(), state)


def test_adapting_and_episodes_go_on_without_a_film_whose_mask_is_empty(root):
    Image.fromarray(LUNGS).save(root / "lungs" / "a.png")
    tifffile.imwrite(root / "images" / "b.tif", (FILM * 65535).astype(np.uint16))
    Image.fromarray(0 * BYTES).save(root / "lungs" / "b.png")
    films, others = read_inputs(root, None, GREY, 5)
    assert [list(film.masks) for film in films + others] == [["lungs"], []]
    folder = LabelledFolder(root)
    with pytest.raises(PleuraError, match="need 2 masks of the lungs, and there are 1"):
        episodes._draw([(folder, "a"), (folder, "b")], "lungs", 2, random.Random(0))
