import re
import shutil

import numpy as np
import pydicom
import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from pleura_node.datasets import cache as film_cache
from pleura_node.datasets import duplicates
from pleura_node.datasets.cohort import load_cohort
from pleura_node.datasets.folder import LabelledFolder
from pleura_node.results.segment import segment_folder
from pleura_shared.errors import PleuraError
from support import radiograph, save

FIRST, SECOND, THIRD = "phantom-0000", "phantom-0001", "phantom-0002"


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
        'id,patient,note\r{0},p1,"two lines,\nof notes"\r{1},p1,5" scar\r',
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
        (b"id,patient\n\x81\x8d,a", "UTF-8"),
        (b'id,patient,note\nphantom-0000,a,"to check\nphantom-0001,a,\n', "line 2: a quote is not closed"),
        (b'id,patient\nphantom-0000,a\n"phantom-0001,a', "line 3: a quote is not closed"),
        (b'id,patient,note\nphantom-0000,a,"x\nphantom-0001,a,\nphantom-0002,b,14"\n', "line 2: a quote is not closed"),
        (b"id,note,patient\nphantom-0000,sick, old,a\n", "line 2: it has more cells"),
    ],
)
def test_an_ambiguous_table_names_the_cause(site, table, cause):
    (site / "patients.csv").write_bytes(table)
    with pytest.raises(PleuraError, match=cause):
        cohort_of(site)


def test_a_mistyped_row_cannot_split_a_patient_silently(site):
    (site / "patients.csv").write_text(f"id,patient\n{FIRST},p1\nphantom-1,p1\n")
    error = cohort_of(site).errors[0]
    assert error.endswith("line 3")
    assert "phantom-1" not in error  # the column may hold PatientIDs


@pytest.mark.parametrize(
    ("name", "encoding", "separator"),
    [("patients.csv", "cp1252", ";"), ("patients.txt", "utf-16", "\t"), ("Patients.csv.csv", "utf-8", ",")],
)
def test_the_table_under_windows_names_and_encodings(site, name, encoding, separator):
    (site / "images" / f"{FIRST}.dcm").rename(site / "images" / "hélène-röntgen.dcm")
    table = f"id,patient\r\nhélène-röntgen,Muñoz\r\n{SECOND},MUÑOZ\r\n"
    (site / name).write_bytes(table.replace(",", separator).encode(encoding))
    assert groups(cohort_of(site))[0] == ["hélène-röntgen", SECOND]


@pytest.mark.parametrize(
    "names", [["patients.xlsx"], ["patients (1).csv"], ["images/patients.csv"], ["patients.csv", "patients.csv.csv"]]
)
def test_a_table_is_never_overlooked(site, names):
    for name in names:
        (site / name).write_text("id,patient\n")
    with pytest.raises(PleuraError, match=re.escape(names[-1])):
        cohort_of(site)


def test_a_table_that_splits_a_patient_id_is_pointed_out(site):
    for name in (FIRST, SECOND, THIRD):
        retag(site, name, name, PatientID="SECRET")
    (site / "patients.csv").write_text(f"id,patient\n{FIRST},p1\n{SECOND},p2\n")
    cohort = cohort_of(site, one_film_per_patient=True)
    assert re.search(f"splits them.*\n  {FIRST} and {SECOND}", cohort.warnings[0])
    assert THIRD in cohort.errors[0]
    assert "secret" not in repr([cohort.warnings, cohort.errors]).lower()


def test_a_film_that_is_left_out_still_links_its_patients_others(site):
    retag(site, SECOND, SECOND, PatientID=FIRST)
    (site / "lungs" / f"{FIRST}.png").write_text("damaged")
    (site / "patients.csv").write_text(f"id,patient\n{FIRST},p1\n{THIRD},p1\n")
    assert groups(cohort_of(site))[0] == [SECOND, THIRD]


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
    assert folder.automatic_segs == 12


def test_films_that_lie_beside_results_are_read(site, tmp_path):
    save(radiograph(), tmp_path / "other" / "a.dcm")
    for out in (site, site / "images", site / "images" / "2024"):
        segment_folder(tmp_path / "other", out)
    (site / "images" / f"{FIRST}.dcm").rename(site / "images" / "2024" / f"{FIRST}.dcm")
    folder = LabelledFolder(site)
    assert (folder.structures, len(folder.images), folder.automatic_segs) == (("heart", "lungs"), 6, 3)


def test_a_models_own_mask_is_no_label_until_a_person_saves_it(site, tmp_path):
    row = segment_folder(site / "images", tmp_path / "results")[0]
    label = shutil.copy(tmp_path / "results" / row.masks["lungs"], site / "lungs" / f"{FIRST}.png")
    folder = LabelledFolder(site)
    assert folder.structures_of(FIRST) == {"heart"}
    assert "just as a model drew them" in folder.notes()[0] and label.name in folder.notes()[0]
    with Image.open(label) as picture:  # as an editor that keeps the file's text
        (text := PngInfo()).add_text("pleura", picture.text["pleura"])
        picture.putpixel((100, 100), 255 - picture.getpixel((100, 100)))
        picture.save(label, pnginfo=text)
    assert LabelledFolder(site).structures_of(FIRST) == {"heart", "lungs"}


@pytest.mark.parametrize("all_pairs", [0, 100])
def test_one_film_under_two_patients_is_refused_unless_they_are_said_to_differ(site, monkeypatch, all_pairs):
    monkeypatch.setattr(duplicates, "_ALL_PAIRS", all_pairs)
    monkeypatch.setattr(duplicates, "_BLOCK", 4)
    first = pydicom.dcmread(site / "images" / f"{FIRST}.dcm")
    retag(site, SECOND, SECOND, SOPInstanceUID=first.SOPInstanceUID)
    retag(site, THIRD, "windowed", PatientID="other", SOPInstanceUID="1.2.3", WindowCenter=1500, WindowWidth=600)
    grey = pydicom.dcmread(site / "images" / "phantom-0003.dcm").pixel_array / 4095
    low, high = np.percentile(grey, (10, 90))
    export = Image.fromarray((255 * ((grey - low) / (high - low)).clip(0, 1) ** 1.5).astype(np.uint8))
    export.resize((300, 300)).save(site / "images" / "recoded.jpg")

    (error,) = cohort_of(site, one_film_per_patient=True).errors
    assert error.splitlines()[1:] == [
        f"  {SECOND} and {FIRST} have the same SOPInstanceUID",
        f"  windowed and {THIRD} have the same pixels",
        "  recoded and phantom-0003 look like one exposure",
    ]
    (site / "different-people.txt").write_text(f"{FIRST}\nimages/{SECOND}.dcm\nrecoded\n")
    (site / "patients.csv").write_text(f"id,patient\nwindowed,p1\n{THIRD},p1\n")
    (error,) = cohort_of(site, one_film_per_patient=True).errors
    assert error.splitlines()[1:] == ["  recoded and phantom-0003 look like one exposure"]


def test_a_large_site_is_searched_for_copies_in_a_small_share_of_its_pairs():
    rng = np.random.default_rng(0)
    sketches = rng.normal(0, 30, (10_000, 576))
    sketches[-500:] = rng.choice([-0.85, 0.85], (500, 1)) * sketches[:500] + 0.53 * sketches[-500:]
    groups = duplicates._groups(sketches.round())
    assert sum(len(group) ** 2 for group in groups) < 0.1 * len(sketches) ** 2
    assert len({place for group in groups for place in np.intersect1d(group, group - 9500)}) == 500


def test_the_declared_structures_do_not_show_who_has_a_mask(site):
    before = LabelledFolder(site).structures
    for path in (site / "heart").iterdir():
        path.unlink()
    folder = LabelledFolder(site)
    assert folder.structures == before
    assert set(folder.structures) - set(folder.labelled_structures) == {"heart"}
    assert list(LabelledFolder(site, ["Lungs"]).read(FIRST).masks) == ["lungs"]


def test_only_a_folder_named_for_a_structure_becomes_one(site):
    before = LabelledFolder(site).structures
    strays = ["masks", "lungs - Copy", "Copy of lungs", "lungs (2)", "lungs_v2", "lungs - másolat", "oldLabels"]
    for name in [*strays, "Ribs"]:
        shutil.copytree(site / "lungs", site / name)
    folder = LabelledFolder(site)
    assert set(folder.structures) == set(folder.read(FIRST).masks) == {*before, "ribs"}
    assert all(f"  {name}/" in folder.notes()[0] for name in strays)
    assert "lungs_v2" in LabelledFolder(site, also=["lungs_v2"]).read(FIRST).masks


def test_a_mask_that_could_be_either_of_two_films_is_refused(site):
    retag(site, SECOND, f"{FIRST}_mask")
    (site / "lungs" / f"{FIRST}.png").rename(site / "lungs" / f"{FIRST}_mask.png")
    with pytest.raises(PleuraError, match="could be the mask of"):
        LabelledFolder(site)


def test_an_empty_mask_leaves_the_films_other_masks(site):
    Image.new("L", Image.open(site / "heart" / f"{FIRST}.png").size).save(site / "heart" / f"{FIRST}.png")
    for cohort in (cohort_of(site), cohort_of(site)):  # the second is from the cache
        assert re.search("6 films.*5 with heart.*6 with lungs", cohort.summary())
        assert f"{FIRST}: its mask of the heart is empty" in cohort.warnings[0]


def test_a_film_without_a_mask_is_unlabelled_and_not_empty(site):
    (site / "heart" / f"{FIRST}.png").unlink()
    example = LabelledFolder(site).read(FIRST).example()
    assert example.labelled(("lungs", "heart")).tolist() == [1, 0]


def test_an_ambiguous_id_is_refused(site):
    shutil.copy(site / "lungs" / f"{FIRST}.png", site / "images")
    with pytest.raises(PleuraError, match="same id"):
        LabelledFolder(site)


def test_the_cache_is_private_and_follows_the_folder(site, monkeypatch):
    cache = site.parent / "cache"
    cohort_of(site)
    assert {path.stat().st_mode & 0o077 for path in [cache, *cache.iterdir()]} == {0}

    (site / "images" / f"{FIRST}.dcm").unlink()
    Image.open(site / "lungs" / f"{SECOND}.png").convert("RGB").save(site / "lungs" / f"{SECOND}.png")
    decoded, read = [], LabelledFolder.read
    monkeypatch.setattr(LabelledFolder, "read", lambda self, name: decoded.append(name) or read(self, name))
    cohort_of(site)
    assert decoded == [SECOND]
    assert len(list(cache.iterdir())) == 5

    monkeypatch.setattr(film_cache, "_reading_rules", lambda: "later rules")
    cohort_of(site)
    assert len(decoded) == 1 + 5
