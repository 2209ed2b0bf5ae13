"""What a site declares, and what stops it from joining."""

import os
import re
import shutil
import signal
import time

import pydicom
import pytest

from faults import read_films_slowly
from pleura.phantom_sites import PhantomSite
from pleura_node.federation.site_films import read_site
from pleura_shared.phantom import Scanner
from support import pleura, save, wait_for


@pytest.fixture
def site(tmp_path):
    return PhantomSite(Scanner(), ("heart", "lungs"), side=128).write(tmp_path / "site", range(2))


def test_the_only_patient_with_a_heart_mask_does_not_show_in_what_is_declared(site, tmp_path):
    (site / "heart" / "phantom-0000.png").unlink()
    with_patient = read_site(site, tmp_path / "cache")
    for path in site.glob("*/phantom-0001.*"):
        path.unlink()
    without = read_site(site, tmp_path / "cache")
    assert with_patient.declared == without.declared == ("heart", "lungs")
    assert not without.errors
    assert "No film has a label for: heart" in "\n".join(without.report)


def test_a_site_with_no_mask_folder_declares_the_default_structures_or_what_it_is_told(site, tmp_path):
    for name in ("heart", "lungs"):
        shutil.rmtree(site / name)
    films = read_site(site, tmp_path / "cache")
    assert (films.declared, films.errors) == (("heart", "lungs"), [])
    assert "it labels: nothing" in pleura("node", "check", site, "--structures=none", "--home", tmp_path / "home")


def test_one_film_under_two_patients_stops_the_site_until_its_operator_vouches(site, tmp_path):
    dataset = pydicom.dcmread(site / "images" / "phantom-0000.dcm")
    dataset.PatientID = "another"
    save(dataset, site / "images" / "twin.dcm")
    assert "different-people.txt" in pleura("node", "check", site, "--home", tmp_path / "home", status=1)
    (site / "different-people.txt").write_text("phantom-0000\ntwin\n")
    assert "3 films of 3 patients" in pleura("node", "check", site, "--home", tmp_path / "home")


@pytest.mark.skipif(signal.getsignal(signal.SIGHUP) is signal.SIG_IGN, reason="under nohup, a hangup stops nothing")
def test_a_hangup_leaves_no_decoded_film_behind(site, tmp_path, start):
    (home := tmp_path / "home").mkdir()
    command = start("node", "check", site, "--home", home, prepare=read_films_slowly)
    wait_for(lambda: list(home.glob("*/*")))
    for _ in range(2):  # from the terminal, and again from the shell
        os.kill(command.process.pid, signal.SIGHUP)
        time.sleep(0.1)
    assert command.wait() != 0
    assert not list(home.iterdir())


def test_a_bare_export_joins_and_declares_nothing(site, tmp_path):
    export = tmp_path / "export"
    shutil.copytree(site / "images", export / "STUDIES" / "2024")
    films = read_site(export, tmp_path / "cache")
    assert (films.declared, len(films.cohort.films), films.errors) == ((), 2, [])
    (site / "images").rename(site / "films")
    assert "has no images/ folder" in pleura("node", "check", site, "--home", tmp_path / "home", status=1)


def test_whole_lungs_filed_as_lungs_stop_a_site_until_renamed_or_overruled(tmp_path):
    site = PhantomSite(Scanner(), ("whole_lungs",), side=192).write(tmp_path / "site", range(6))
    assert not read_site(site, tmp_path / "cache").errors
    (site / "whole_lungs").rename(site / "lungs")
    assert "Rename the folder lungs/ to whole_lungs/" in pleura("simulate", site, "--out", tmp_path / "model", status=1)
    report = pleura("node", "check", site, "--keep-names", "--home", tmp_path / "home")
    assert re.search(r"labels of lungs agree .* whole_lungs 9\d, lungs \d\d", report)


def test_public_sites_pass_but_for_the_one_whose_lungs_are_whole(public_data, tmp_path):
    for name, is_stopped in {"hannover": True, "wingspan-f": False, "covid-anatomy": False}.items():
        assert bool(read_site(public_data / "cxr" / name, tmp_path / name).errors) == is_stopped
