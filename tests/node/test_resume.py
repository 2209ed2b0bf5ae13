"""Killed runs, changed inputs and shards."""

import os
import shutil

import pytest

from pleura_node.results.segment import Shard, segment_folder
from pleura_shared.errors import PleuraError
from pleura_shared.model.file import Model
from support import phantom, pleura, radiograph, read_results, save, wait_for


@pytest.fixture
def films(tmp_path):
    for number in range(12):
        save(radiograph(), tmp_path / "films" / f"{number}.dcm")
    return tmp_path / "films"


def segs(out):
    """Each SEG has a new UID, so equal bytes show that it was not made again."""
    return {file: (out / row["seg"]).read_bytes() for file, row in read_results(out).items() if row["seg"]}


def test_a_killed_run_keeps_its_work(films, tmp_path, start):
    out = tmp_path / "out"
    for number in range(12, 40):
        shutil.copy(films / "0.dcm", films / f"{number}.dcm")
    run = start("segment", films, "--out", out)
    wait_for(lambda: len(list(out.glob(".receipts/*.json"))) >= 5)
    run.kill()
    done = {path.stem: (out / "seg" / f"{path.stem}.dcm").read_bytes() for path in out.glob(".receipts/*.json")}
    assert len(done) < 40
    (out / "seg" / ".0123.partial").touch()

    assert "40 ok" in pleura("segment", films, "--out", out)
    assert all((out / "seg" / f"{name}.dcm").read_bytes() == content for name, content in done.items())
    assert len(list((out / "seg").iterdir())) == 40


def test_what_changed_is_done_again_and_nothing_else(films, tmp_path):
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

    model = Model.load()
    Model(model.card.model_copy(update={"origin": ("Another.",)}), model.network).save(tmp_path / "other")
    segment_folder(films, out, tmp_path / "other")
    assert not set(segs(out).values()) & set(after.values())


def test_shards_that_run_at_once_make_one_report(films, tmp_path, start):
    shards = [start("segment", films, "--out", tmp_path / "out", "--shard", f"{i}/3") for i in (1, 2, 3)]
    assert [shard.wait() for shard in shards] == [0, 0, 0]
    assert len(segs(tmp_path / "out")) == 12
    assert "not complete" not in (tmp_path / "out" / "report.html").read_text()


def test_shards_in_their_own_folders_merge_without_new_work(films, tmp_path):
    save(radiograph(phantom(4)[0]), films / "other.dcm")
    parts = {}
    for index in range(2):
        segment_folder(films, tmp_path / str(index), shard=f"{index}/2")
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
