import hashlib
import os
import shutil

import highdicom
import numpy as np
import pydicom
import pytest
from PIL import Image

from odd_dicom import assert_conformant
from pleura_node.evaluation.evaluate import evaluate
from pleura_node.results.segment import segment_folder
from pleura_node.segmentation.film_result import Findings
from pleura_node.translation import translate_folder
from pleura_shared.errors import PleuraError
from pleura_shared.model.card import STARTING_WEIGHTS
from support import overlap, phantom, radiograph, read_mask, read_results, save

GREY, TRUTH = phantom()
ODD_NAME = "=<img src=x onerror=alert(1)> 胸部.dcm"


def contents(folder):
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    plain = radiograph(patient="MARKER-ID")
    plain.SpecificCharacterSet, plain.PatientName = "ISO_IR 192", "MARKER^山田"
    for name in ("a/film", "b/film", ODD_NAME):
        save(plain, folder / name)
    turned = radiograph(np.rot90(GREY).copy(), inverse=True)
    turned.PatientOrientation = ["F", "R"]
    del turned.PatientID, turned.PatientName, turned.StudyInstanceUID, turned.ImagerPixelSpacing
    save(turned, folder / "turned.dcm")
    save(radiograph(1 - GREY), folder / "negative.dcm")
    save(radiograph(np.fliplr(GREY).copy()), folder / "mirrored.dcm")
    save(radiograph(np.random.default_rng(0).random((300, 300))), folder / "noise.dcm")
    Image.fromarray((GREY * 255).astype(np.uint8)).save(folder / "picture.png")
    (folder / "cut.dcm").write_bytes((folder / "a/film").read_bytes()[:5000])
    (folder / "empty").touch()
    return folder


@pytest.fixture(scope="module")
def results(export, tmp_path_factory):
    out, before = tmp_path_factory.mktemp("results"), contents(export)
    segment_folder(export, out)
    assert contents(export) == before
    return out


def test_every_file_gets_a_row_and_a_reason(results):
    rows = read_results(results)
    assert {file: row["status"] for file, row in rows.items()} == {
        **dict.fromkeys(["a/film", "b/film", f"./{ODD_NAME}", "turned.dcm", "picture.png"], "ok"),
        **dict.fromkeys(["negative.dcm", "mirrored.dcm"], "review"),
        **dict.fromkeys(["noise.dcm", "cut.dcm", "empty"], "skipped"),
    }
    assert all(bool(row["reason"]) == (row["status"] != "ok") for row in rows.values())
    assert "same SOPInstanceUID" in rows["a/film"]["notes"]
    assert rows["a/film"]["seg"] != rows["b/film"]["seg"]


@pytest.mark.parametrize(("file", "turns"), [("a/film", 0), ("picture.png", 0), ("negative.dcm", 0), ("turned.dcm", 1)])
def test_masks_and_ratio_match_the_phantom_on_the_stored_grid(results, file, turns):
    row = read_results(results)[file]
    assert overlap(read_mask(results / row["lungs_mask"]), np.rot90(TRUTH["lungs"], turns)) > 0.93
    assert overlap(read_mask(results / row["heart_mask"]), np.rot90(TRUTH["heart"], turns)) > 0.85
    heart, chest = (np.ptp(np.flatnonzero(TRUTH[name].any(0))) for name in ("heart", "lungs"))
    assert float(row["ctr"]) == pytest.approx(heart / chest, abs=0.03)


@pytest.mark.parametrize(("file", "turns"), [("a/film", 0), ("turned.dcm", 1)])
def test_seg_and_sr_read_back(results, export, file, turns):
    row, source = read_results(results)[file], pydicom.dcmread(export / file)
    seg = highdicom.seg.segread(results / row["seg"])
    assert [segment.SegmentLabel for segment in seg.SegmentSequence][:3] == ["Right lung", "Left lung", "Heart"]
    codes = [segment.segmented_property_type.value for segment in seg.SegmentSequence]
    assert codes[:3] == ["3341006", "44029006", "80891009"]
    right, left, heart, *_ = np.moveaxis(seg.get_pixels_by_source_instance([source.SOPInstanceUID])[0] > 0, -1, 0)
    assert np.array_equal(right | left, read_mask(results / row["lungs_mask"]))
    assert np.array_equal(heart, read_mask(results / row["heart_mask"]))
    assert np.nonzero(np.rot90(right, -turns))[1].max() < np.nonzero(np.rot90(left, -turns))[1].mean()
    assert seg.PatientName == source.get("PatientName", "")

    (group,) = highdicom.sr.srread(results / row["sr"]).content.get_image_measurement_groups()
    ratio, heart_width, _ = group.get_measurements()
    assert ratio.value == float(row["ctr"])
    assert heart_width.unit.value == ("mm" if "ImagerPixelSpacing" in source else "{pixels}")
    along = heart_width.referenced_coordinates[0].value[:, turns]
    edges = np.flatnonzero(heart.any(turns))
    assert sorted(along) == [edges[0], edges[-1] + 1]


def test_seg_and_sr_conform(results):
    assert_conformant(*results.glob("s[er]*/*"))


def test_the_table_and_report_hold_no_patient_detail_and_no_markup_of_the_users(results):
    table, page = ((results / name).read_text() for name in ("results.csv", "report.html"))
    assert "MARKER" not in table + page
    assert "<img src=x" not in page
    assert page.index("negative.dcm</h2>") < page.index("a/film</h2>") < page.index("empty</h2>")


def test_results_are_the_owners_alone_and_name_their_model(export, tmp_path):
    umask = os.umask(0)
    try:
        (row,) = segment_folder(export / "a", tmp_path / "new" / "results")
        translate_folder(export / "a", tmp_path / "new" / "translated", STARTING_WEIGHTS, "phantoms")
    finally:
        os.umask(umask)
    assert {(path.is_dir(), path.stat().st_mode & 0o777) for path in tmp_path.rglob("*")} == {
        (True, 0o700),
        (False, 0o600),
    }
    out, model = tmp_path / "new" / "results", hashlib.sha256(STARTING_WEIGHTS.read_bytes()).hexdigest()
    assert read_results(out)["film"]["model"] == model
    assert all(model in pydicom.dcmread(out / row.outputs[column]).SoftwareVersions for column in ("seg", "sr"))
    assert model in (out / "report.html").read_text()


def test_a_film_whose_work_fails_does_not_stop_the_rest(export, tmp_path, monkeypatch):
    films = shutil.copytree(export / "a", tmp_path / "films")
    shutil.copy(export / "picture.png", films)
    overlay = Findings.overlay
    monkeypatch.setattr(Findings, "overlay", lambda self: overlay(self) if self.tag("Modality") else {}["MARKER"])
    sound, failed = segment_folder(films, tmp_path / "out")
    assert (sound.status, failed.reasons) == ("ok", ["the work on it failed this time (KeyError)"])
    monkeypatch.undo()
    assert [row.status for row in segment_folder(films, tmp_path / "out")] == ["ok", "ok"]


def test_films_beside_the_results_are_not_hidden_by_them(export, tmp_path):
    shutil.copytree(export / "a", tmp_path / "archive" / "2024")
    shutil.copytree(export / "b", tmp_path / "new")
    segment_folder(tmp_path / "new", tmp_path / "archive")
    assert [row.file for row in segment_folder(tmp_path, tmp_path / "all")] == ["archive/2024/film", "new/film"]
    assert [row.file for row in segment_folder(tmp_path / "archive", tmp_path / "again")] == ["2024/film"]


def test_only_our_own_output_is_overwritten(export, tmp_path):
    (tmp_path / "results.csv").write_text("a year of work")
    for out in (tmp_path, export / "a"):
        with pytest.raises(PleuraError, match="another --out"):
            segment_folder(export / "a", out)
    assert (tmp_path / "results.csv").read_text() == "a year of work"

    films = shutil.copytree(export / "a", tmp_path / "films")
    assert [len(segment_folder(films, films / "results")) for _ in range(2)] == [1, 1]


def test_evaluate_agrees_with_plain_arithmetic_and_counts_misses(phantom_site, tmp_path):
    site = shutil.copytree(phantom_site, tmp_path / "site")
    (site / "images" / "phantom-0002.dcm").write_bytes(b"spoilt")
    expected = [
        overlap(
            read_mask(tmp_path / "out" / row.outputs["lungs_mask"]), read_mask(site / "lungs" / f"{row.file[:-4]}.png")
        )
        if row.outputs
        else 0
        for row in segment_folder(site / "images", tmp_path / "out")
    ]
    lungs = evaluate(site)["structures"]["lungs"]
    assert (lungs["films"], lungs["misses"], lungs["worst"][0]["id"]) == (6, 1, "phantom-0002")
    assert lungs["jaccard"]["mean"] == pytest.approx(100 * np.mean(expected), abs=0.5)
    assert lungs["jaccard"]["interval"][0] < lungs["jaccard"]["mean"] < lungs["jaccard"]["interval"][1]


def test_translate_keeps_each_films_grid_and_names_the_known_sites(export, tmp_path):
    with pytest.raises(PleuraError, match="sites are: phantoms"):
        translate_folder(export, tmp_path, STARTING_WEIGHTS, "nowhere")
    assert translate_folder(export, tmp_path, STARTING_WEIGHTS, "phantoms") == 8
    assert np.corrcoef(np.asarray(Image.open(tmp_path / "turned.png")).ravel(), np.rot90(GREY).ravel())[0, 1] > 0.9


def test_translate_replaces_only_a_films_own_picture(tmp_path):
    def translated(export):
        translate_folder(tmp_path / export, tmp_path / "out", STARTING_WEIGHTS, "phantoms")
        return {path.name: path.read_bytes() for path in tmp_path.glob("out/PA0/*")}

    for export, seed in (("first", 3), ("second", 4)):
        save(radiograph(phantom(seed)[0]), tmp_path / export / "PA0" / "IM000000")
    first, both = translated("first"), translated("second")
    assert len(set(both.values())) == 2 and both["IM000000.png"] == first["IM000000.png"]
    assert translated("first") == translated("second") == both
    Image.new("L", (64, 64)).save(edited := tmp_path / "out" / "PA0" / "IM000000.png")
    content = edited.read_bytes()
    assert len(translated("first")) == 3 and edited.read_bytes() == content


def test_vendor_files(public_data, tmp_path):
    rows = segment_folder(public_data / "dicom", tmp_path)
    for row in rows:
        assert (row.status == "skipped") == (not row.file.startswith(("chest/", "transcoded/"))), row
    assert [(row.status, row.ctr) for row in rows if "opaque_left_lung" in row.file] == [("review", None)]
    segmented = [row for row in rows if row.status != "skipped"]
    assert all({"seg", "sr"} <= row.outputs.keys() for row in segmented)
    assert all("no millimetres" in row.notes[0] for row in segmented if row.file.startswith(("chest/ph", "chest/fuji")))
    assert ["duplicate" in row.notes[-1] for row in rows if "fuji" in row.file] == [True, True]
    lossless = [row for row in rows if row.file.startswith("transcoded/") and "extended" not in row.file]
    assert len({(tmp_path / row.outputs["lungs_mask"]).read_bytes() for row in lossless}) == 1
    assert_conformant(*tmp_path.glob("s[er]*/*"))
