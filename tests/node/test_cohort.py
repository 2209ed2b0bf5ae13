import shutil

import numpy as np
import pydicom
import pytest
import SimpleITK
from PIL import Image, ImageFilter

from pleura_node.datasets import masks
from pleura_node.datasets.cohort import load_cohort
from pleura_node.datasets.folder import LabelledFolder
from pleura_node.datasets.masks import BadLabel
from pleura_node.results.segment import segment_folder
from pleura_shared.errors import PleuraError
from support import overlap, phantom, radiograph, read_mask, save

FIRST, SECOND = "phantom-0000", "phantom-0001"


@pytest.fixture
def site(phantom_site, tmp_path):
    return shutil.copytree(phantom_site, tmp_path / "site")


def cohort_of(site, **options):
    return load_cohort(LabelledFolder(site), site.parent / "cache", **options)


def groups(cohort):
    return sorted(sorted(film.id for film in films) for films in cohort.films.values())


def retag(site, source, target, **tags):
    dataset = pydicom.dcmread(site / "images" / f"{source}.dcm")
    dataset.update(tags)
    save(dataset, site / "images" / f"{target}.dcm")


@pytest.mark.parametrize(
    "table",
    [
        "id,patient\n{0},p1\n{1},p1\n",
        "\ufeffID;Patient\r\n{0};p1\r\n;\r\n\r\n{1}; P1 \r\n",
        "Export of chest films\n\nPatient ID\tAge\tId\np1\t3\t{0}.dcm\np1\t3\timages\\{1}.DCM",
        'sep=;\n"id";"patient"\n"{0}";"Müller, A"\n"{1}";"MÜLLER, A"\n',
    ],
)
def test_patients_csv_as_spreadsheets_save_it(site, table):
    (site / "patients.csv").write_text(table.format(FIRST, SECOND), encoding="utf-8")
    assert groups(cohort_of(site))[0] == [FIRST, SECOND]


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (b"a,b\n1,2\n", "header row"),
        (b"id,patient\nphantom-0000,a\nphantom-0000,b", "line 3"),
        (b"id,patient\n\xfc,a", "UTF-8"),
    ],
)
def test_an_ambiguous_table_names_the_cause(site, table, cause):
    (site / "patients.csv").write_bytes(table)
    with pytest.raises(PleuraError, match=cause):
        cohort_of(site)


def test_a_mistyped_row_cannot_split_a_patient_silently(site):
    (site / "patients.csv").write_text(f"id,patient\n{FIRST},p1\nphantom-1,p1\n")
    assert "line 3: phantom-1" in cohort_of(site).errors[0]


def test_a_patient_is_not_split_between_the_table_and_the_tags(site):
    retag(site, SECOND, SECOND, PatientID=FIRST, IssuerOfPatientID="elsewhere")
    (site / "patients.csv").write_text(f"id,patient\n{FIRST},p1\n")
    assert groups(cohort_of(site))[0] == [FIRST, SECOND]


@pytest.mark.parametrize("placeholder", ["", "Anonymous", "000000", "UNKNOWN"])
def test_unknown_patients_stop_training_unless_declared(site, placeholder):
    retag(site, FIRST, FIRST, PatientID=placeholder)
    assert FIRST in cohort_of(site).errors[0]
    declared = cohort_of(site, one_film_per_patient=True)
    assert (declared.errors, len(declared.films)) == ([], 6)


def test_a_numbered_pseudonym_is_a_patient(site):
    retag(site, FIRST, FIRST, PatientID="ANON001")
    assert not cohort_of(site).errors


def test_a_results_folder_left_inside_does_not_label_anything(site):
    shutil.rmtree(site / "heart")
    for out in (site / "results", site / "images" / "results"):
        segment_folder(site / "images", out)
    folder = LabelledFolder(site)
    assert (folder.labelled_structures, len(folder.images), folder.orphans) == (("lungs",), 6, [])


def test_one_film_under_two_patients_is_reported_and_not_merged(site):
    retag(site, FIRST, "twin", PatientID="other")
    Image.fromarray((pydicom.dcmread(site / "images" / f"{SECOND}.dcm").pixel_array // 16).astype(np.uint8)).save(
        site / "images" / "recoded.jpg"
    )
    cohort = cohort_of(site, one_film_per_patient=True)
    assert f"twin and {FIRST}" in cohort.errors[0]
    assert f"recoded and {SECOND}" in cohort.warnings[0]
    assert len(cohort.films) == 8


def test_a_film_without_a_mask_is_unlabelled_and_not_empty(site):
    (site / "heart" / f"{FIRST}.png").unlink()
    example = LabelledFolder(site).read(FIRST).example()
    assert example.labelled(("lungs", "heart")).tolist() == [1, 0]


def test_an_ambiguous_id_is_refused(site):
    shutil.copy(site / "lungs" / f"{FIRST}.png", site / "images")
    with pytest.raises(PleuraError, match="same id"):
        LabelledFolder(site)


@pytest.mark.parametrize(
    "resave",
    [
        lambda mask: Image.fromarray(mask),
        lambda mask: Image.fromarray(mask.astype(np.uint8)),
        lambda mask: Image.fromarray(mask.astype(np.uint16) * 65535),
        lambda mask: Image.fromarray(np.dstack([mask * 200, mask * 0, mask * 0]).astype(np.uint8)),
        lambda mask: Image.fromarray(np.dstack([mask * 0 + 255] * 3 + [mask * 255]).astype(np.uint8)),
        lambda mask: Image.fromarray(mask.astype(np.uint8) * 255).convert("P"),
    ],
)
def test_masks_as_tools_save_them(site, resave):
    expected, path = LabelledFolder(site).read(FIRST).masks["lungs"], site / "lungs" / f"{FIRST}.png"
    resave(read_mask(path)).save(path)
    path.rename(path.with_suffix(".PNG"))
    (site / "lungs").rename(site / "Lungs")
    assert np.array_equal(LabelledFolder(site).read(FIRST).masks["lungs"], expected)


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        (np.ones((99, 384)), "384 by 99"),
        (np.zeros((384, 384)), "empty"),
        (np.indices((384, 384))[0] // 150, "stray values"),
    ],
)
def test_a_bad_mask_is_named_with_the_cause(site, mask, cause):
    Image.fromarray(mask.astype(np.uint8)).save(site / "lungs" / f"{FIRST}.png")
    with pytest.raises(BadLabel, match=cause):
        LabelledFolder(site).read(FIRST)


@pytest.mark.parametrize("suffix", [".nrrd", ".seg.nrrd", ".nii", ".nii.gz"])
def test_masks_as_itk_saves_them_over_the_film(site, suffix):
    """3D Slicer and ITK-SNAP both read and write through ITK."""
    save(radiograph(), site / "images" / "tall.dcm")
    Image.fromarray(phantom()[1]["lungs"]).save(site / "lungs" / "tall.png")
    expected = LabelledFolder(site).read("tall").masks["lungs"]
    (site / "lungs" / "tall.png").unlink()
    label = SimpleITK.GetImageFromArray(phantom()[1]["lungs"][None].astype(np.uint16))
    label.CopyInformation(SimpleITK.ReadImage(site / "images" / "tall.dcm"))
    SimpleITK.WriteImage(label, site / "lungs" / f"tall{suffix}", useCompression=True)
    assert np.array_equal(LabelledFolder(site).read("tall").masks["lungs"], expected)


def test_a_smoothed_edge_is_no_stray_value(site):
    path = site / "lungs" / f"{FIRST}.png"
    expected = read_mask(path)
    Image.open(path).filter(ImageFilter.GaussianBlur(0.8)).save(path)
    assert overlap(masks.read_mask(path, expected.shape), expected) > 0.995


def test_the_cache_is_private_and_follows_the_folder(site, monkeypatch):
    cache = site.parent / "cache"
    cohort_of(site)
    assert {path.stat().st_mode & 0o077 for path in [cache, *cache.iterdir()]} == {0}

    (site / "images" / f"{FIRST}.dcm").unlink()
    shutil.copy(site / "lungs" / f"{FIRST}.png", site / "lungs" / f"{SECOND}.png")
    decoded, read = [], LabelledFolder.read
    monkeypatch.setattr(LabelledFolder, "read", lambda self, name: decoded.append(name) or read(self, name))
    cohort_of(site)
    assert decoded == [SECOND]
    assert len(list(cache.iterdir())) == 5
