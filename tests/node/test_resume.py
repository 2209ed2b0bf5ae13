"""Killed runs, changed inputs and shards."""

import json
import os
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import uid

from mishaps import faulty_decoder
from pleura_node.imaging.discovery import stamp
from pleura_node.png import from_png
from pleura_node.results.replacing import as_the_first_release_wrote
from pleura_node.results.segment import Shard, segment_folder
from pleura_shared.errors import PleuraError
from pleura_shared.model.file import Model
from support import phantom, pleura, radiograph, read_results, save, wait_for

FIRST_RELEASES_ROW = ("file", "status", "reasons", "notes", "ctr", "view", "outputs", "image_uid")


@pytest.fixture
def films(tmp_path):
    for number in range(12):
        save(radiograph(), tmp_path / "films" / f"{number}.dcm")
    return tmp_path / "films"


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    model, path = Model.load(), tmp_path_factory.mktemp("model") / "other"
    Model(model.card.model_copy(update={"origin": ("Another.",)}), model.network).save(path)
    return path


def children(command):
    return [path for path in Path("/proc").glob("[0-9]*") if status(path)[1] == str(command.process.pid)]


def is_alive(process):
    return status(process)[0] not in "XZ"


def status(process):
    """Its state and its parent, among other things."""
    try:
        return (process / "stat").read_text().rpartition(")")[2].split()
    except OSError:
        return "X", ""


def segs(out):
    """Each SEG has a new UID, so equal bytes show that it was not made again."""
    return {file: (out / row["seg"]).read_bytes() for file, row in read_results(out).items() if row["seg"]}


@pytest.mark.parametrize("cores", ["1", "3"])
def test_a_killed_run_keeps_its_work(films, tmp_path, start, monkeypatch, cores):
    monkeypatch.setenv("OMP_NUM_THREADS", cores)
    out = tmp_path / "out"
    for number in range(12, 40):
        shutil.copy(films / "0.dcm", films / f"{number}.dcm")
    run = start("segment", films, "--out", out)
    wait_for(lambda: len(list(out.glob("sr/*.dcm"))) >= 5)
    workers = children(run)
    assert len(workers) == {"1": 0, "3": 3}[cores]
    run.kill()
    wait_for(lambda: not any(map(is_alive, workers)), 20)
    done = {path.stem: (out / "seg" / f"{path.stem}.dcm").read_bytes() for path in out.glob("sr/*.dcm")}
    assert len(done) < 40
    (out / "seg" / ".0123.partial").touch()

    assert "40 ok" in pleura("segment", films, "--out", out)
    assert all((out / "seg" / f"{name}.dcm").read_bytes() == content for name, content in done.items())
    assert len(list((out / "seg").iterdir())) == 40


def test_processes_give_the_table_that_threads_give(films, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    (films / "notes.txt").write_text("No film.")
    pleura("segment", films, "--out", tmp_path / "forked")
    segment_folder(films, tmp_path / "threaded")
    assert list(read_results(tmp_path / "forked").items()) == list(read_results(tmp_path / "threaded").items())


def test_a_worker_that_dies_gets_one_clear_line(films, tmp_path, start, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    save(radiograph(patient="FATAL"), films / "9.dcm")
    run = start("segment", films, "--out", tmp_path / "out", prepare=faulty_decoder)
    assert run.wait() == 1
    assert run.err.startswith("Error: A worker process died") and run.err.count("\n") == 1
    assert list(tmp_path.glob("out/sr/*.dcm"))


def test_what_changed_is_done_again_and_nothing_else(films, tmp_path, other_model):
    out = tmp_path / "out"
    segment_folder(films, out)
    before, rows, was = segs(out), read_results(out), (films / "0.dcm").stat()
    content = bytearray((films / "0.dcm").read_bytes())
    content[-2] ^= 1
    (films / "0.dcm").write_bytes(content)
    os.utime(films / "0.dcm", ns=(was.st_atime_ns, was.st_mtime_ns))
    (out / rows["1.dcm"]["overlay"]).unlink()
    (out / rows["2.dcm"]["lungs_mask"]).write_bytes(b"")
    (films / "3.dcm").write_bytes(b"spoilt")
    segment_folder(films, out)
    after = segs(out)
    assert {file for file in before if before[file] != after.get(file)} == {"0.dcm", "1.dcm", "2.dcm", "3.dcm"}
    assert not (out / rows["3.dcm"]["seg"]).exists()
    assert [path.read_bytes() for path in out.glob("earlier/seg/*")] == [before["3.dcm"]]

    segment_folder(films, out, other_model)
    assert not set(segs(out).values()) & set(after.values())
    assert len(list(out.glob("seg/*"))) == 11


def correct(mask):
    Image.fromarray(np.roll(np.asarray(Image.open(mask)), 3, 0)).save(mask)
    return mask.read_bytes()


def test_a_corrected_mask_outlives_a_chmod_another_model_and_another_encoding(tmp_path, other_model):
    film, out = radiograph(), tmp_path / "out"
    path = save(film, tmp_path / "films" / "a.dcm")
    (first,) = segment_folder(path.parent, out)
    mask, before = out / first.outputs["lungs_mask"], segs(out)
    corrected = correct(mask)
    path.chmod(0o400)
    segment_folder(path.parent, out)
    assert (mask.read_bytes(), segs(out)) == (corrected, before)

    path.chmod(0o600)
    for model in (other_model, None):
        (row,) = segment_folder(path.parent, out, model)
        assert (row.outputs, mask.read_bytes()) == (first.outputs, corrected)
        assert "corrected by hand, and kept: lungs_mask " in row.notes[-1]
        assert segs(out) != before
        if model:
            film.compress(uid.RLELossless, generate_instance_uid=False)
            save(film, path)

    mask.unlink()
    assert segment_folder(path.parent, out)[0].notes == []
    assert mask.read_bytes() != corrected


def test_a_corrected_mask_is_set_aside_if_its_receipt_is_lost(tmp_path):
    path, out = save(radiograph(), tmp_path / "films" / "a.dcm"), tmp_path / "out"
    corrected = correct(out / segment_folder(path.parent, out)[0].outputs["lungs_mask"])
    shutil.rmtree(out / ".receipts")
    segment_folder(path.parent, out)
    assert [path.read_bytes() for path in out.glob("earlier/masks/lungs/*")] == [corrected]


def test_a_folder_of_the_first_release_loses_nothing(tmp_path):
    path, out = save(radiograph(), tmp_path / "films" / "a.dcm"), tmp_path / "out"
    (first,) = segment_folder(path.parent, out)
    old_row = {key: value for key, value in asdict(first).items() if key in FIRST_RELEASES_ROW}
    old_receipt = {"maker": f"0.1.0 {'0' * 64}", "stamp": stamp(path), "row": old_row}
    next(out.glob(".receipts/*")).write_text(json.dumps(old_receipt))
    (out / "seg").chmod(0o755)
    heart = out / first.outputs["heart_mask"]
    heart.write_bytes(as_the_first_release_wrote(from_png(heart.read_bytes())))
    corrected, old_seg = correct(out / first.outputs["lungs_mask"]), segs(out)["a.dcm"]
    path.chmod(0o400)

    (row,) = segment_folder(path.parent, out)
    assert (row.outputs, (out / row.outputs["lungs_mask"]).read_bytes()) == (first.outputs, corrected)
    assert "kept: lungs_mask " in row.notes[-1]
    assert [path.read_bytes() for path in out.glob("earlier/seg/*")] == [old_seg]
    assert (out / "seg").stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("folders", [("a", "b"), ("disc", "disc")])
def test_two_exports_with_one_file_name_keep_both_patients(tmp_path, folders):
    out, film = tmp_path / "out", radiograph()
    made = {}
    for patient, folder in (*zip("AB", folders, strict=True), ("A", folders[0])):
        film.PatientID = patient  # and even their UIDs are equal
        (row,) = segment_folder(save(film, tmp_path / folder / "IM1").parent, out)
        assert pydicom.dcmread(out / row.outputs["seg"]).PatientID == patient
        assert made.setdefault(patient, segs(out)) == segs(out)
    assert sorted(pydicom.dcmread(path).PatientID for path in out.glob("seg/*")) == ["A", "B"]


def test_two_pictures_with_one_name_keep_both_masks(tmp_path):
    (tmp_path / "films").mkdir()
    for seed in (3, 4):
        Image.fromarray(np.uint8(phantom(seed)[0] * 255)).save(tmp_path / "films" / "1.png")
        segment_folder(tmp_path / "films", tmp_path / "out")
    assert len(list(tmp_path.glob("out/masks/lungs/*"))) == 2


def test_films_that_are_offline_keep_their_outputs(tmp_path, other_model):
    drive, films, out = tmp_path / "drive", tmp_path / "films", tmp_path / "out"
    films.mkdir()
    (films / "a.dcm").symlink_to(save(radiograph(), drive / "a.dcm"))
    (films / "folder").symlink_to(drive)
    segment_folder(films, out)
    before = segs(out)
    drive.rename(tmp_path / "away")
    linked, folder = segment_folder(films, out, other_model)
    assert (segs(out), folder.status) == ({"a.dcm": before["a.dcm"]}, "skipped")
    assert "out of reach" in linked.notes[-1]
    (tmp_path / "away").rename(drive)
    segment_folder(films, out)
    assert segs(out) == before


def test_shards_that_run_at_once_make_one_report(films, tmp_path, start):
    shards = [start("segment", films, "--out", tmp_path / "out", "--shard", f"{i}/3") for i in (1, 2, 3)]
    assert [shard.wait() for shard in shards] == [0, 0, 0]
    assert len(segs(tmp_path / "out")) == 12
    assert "not complete" not in (tmp_path / "out" / "report.html").read_text()


def test_shards_with_their_own_folders_and_copies_of_the_input_merge_without_new_work(films, tmp_path):
    save(radiograph(phantom(4)[0]), films / "other.dcm")
    parts = {}
    for index in range(2):
        segment_folder(shutil.copytree(films, tmp_path / f"copy{index}"), tmp_path / str(index), shard=f"{index}/2")
        assert "not complete" in (tmp_path / str(index) / "report.html").read_text()
        assert not parts.keys() & segs(tmp_path / str(index)).keys()
        parts |= segs(tmp_path / str(index))
        shutil.copytree(tmp_path / str(index), tmp_path / "all", dirs_exist_ok=True)
    assert len(segment_folder(films, tmp_path / "all")) == 13
    assert segs(tmp_path / "all") == parts


@pytest.mark.parametrize("text", ["3", "5/4", "1/0", "0/0", "-1/4", "a/b"])
def test_a_bad_shard_is_explained(text):
    with pytest.raises(PleuraError, match="such as 2/8"):
        Shard.parse(text)
