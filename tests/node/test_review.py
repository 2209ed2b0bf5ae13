"""`pleura review`, in a process of its own, as a person uses it in headless Chromium and as a program could."""

import json
import os
import re
import shutil
import socket
from contextlib import contextmanager
from functools import partial

import httpx
import numpy as np
import pydicom
import pytest
from PIL import Image
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

from mishaps import die_before_filing
from odd_dicom import assert_conformant
from pages import control, draw, open_film, press, shown
from pleura_node.adaptation.inputs import read_inputs
from pleura_node.datasets.cohort import load_cohort
from pleura_node.datasets.folder import LabelledFolder
from pleura_node.imaging.film import GREY
from pleura_node.imaging.likeness import Likeness
from pleura_node.results.listing import Listing
from pleura_node.results.report import film_id
from pleura_node.results.segment import segment_folder
from pleura_node.review.runs import from_runs, to_runs
from pleura_node.review.suggestions import Candidate, suggest
from pleura_shared.model.card import STARTING_WEIGHTS
from pleura_shared.model.file import Model
from support import phantom, pleura, radiograph, read_mask, read_results, save, wait_for

FIRST, TURNED, PICTURE = "PA0/IM000000", "PA1/IM000000", "picture.png"


@pytest.fixture(scope="module")
def segmented(tmp_path_factory):
    """An export in which both DICOM films have one name, and one of them is stored on its side."""
    root = tmp_path_factory.mktemp("review")
    save(radiograph(patient="first"), root / "export" / FIRST)
    turned = radiograph(phantom(4)[0].T.copy(), "second")
    turned.PatientOrientation = ["F", "L"]
    save(turned, root / "export" / TURNED)
    Image.fromarray((phantom(5)[0] * 255).astype(np.uint8)).save(root / "export" / PICTURE)
    segment_folder(root / "export", root / "results")
    return root


@pytest.fixture
def work(segmented, tmp_path):
    return shutil.copytree(segmented, tmp_path / "work")


class Server:
    def __init__(self, command, results):
        wait_for(lambda: "Review at" in command.out or not command.running)
        assert command.running, command.err
        self.command, self.address = command, re.search(r"http\S+", command.out)[0]
        self.origin = self.address.rsplit("/", 2)[0]
        self._films = {row.file: film_id(row) for row in Listing.load(results).rows}

    def ask(self, method, path, **options):
        options.setdefault("headers", {"Origin": self.origin})
        return httpx.request(method, self.address + path, timeout=60, **options)

    def masks(self, file):
        account = self.ask("GET", f"films/{self._films[file]}").json()
        shape = account["height"], account["width"]
        return {one["name"]: from_runs(one["saved"], shape) for one in account["structures"]}

    def decide(self, file, decision="labels", patient="", **masks):
        content = {"masks": {name: to_runs(mask) for name, mask in masks.items()}, "patient": patient}
        return self.ask("POST", f"films/{self._films[file]}/{decision}", json=content)

    def trim_the_heart(self, file=FIRST):
        heart = self.masks(file)["heart"]
        heart[:, np.flatnonzero(heart.any(0))[-10] :] = False
        assert self.decide(file, heart=heart).is_success
        return heart


@pytest.fixture
def review(work, start):
    def begin(results="results", labels="labels", films="export", opening="--no-browser", **options):
        arguments = [work / results, "--labels", work / labels, "--films", work / films, opening]
        return Server(start("review", *arguments, **options), work / results)

    return begin


def begin_on(browser, address, file):
    browser.get(address)
    wait_for(lambda: browser.title == "pleura review" and shown(browser), 20)
    wait_for(control(browser, "suggest").is_enabled, 20)
    open_film(browser, file)
    wait_for(control(browser, "brush").is_enabled, 20)


@contextmanager
def told(browser, message):
    yield
    wait_for(lambda: control(browser, "message").text not in ("", "Saving…"), 20)
    assert message in control(browser, "message").text


def shows_outlines(browser):
    pixels = "arguments[0].getContext('2d').getImageData(0, 0, arguments[0].width, arguments[0].height).data"
    return browser.execute_script(f"return {pixels}.includes(255)", control(browser, "outlines"))


def label(work, structure, folder="labels"):
    (path,) = (work / folder / structure).iterdir()
    return read_mask(path)


def result(work, file, structure, results="results"):
    return read_mask(work / results / read_results(work / results)[file][f"{structure}_mask"])


def test_what_a_person_draws_becomes_the_label_and_the_result(browser, work, review):
    lungs, heart = (result(work, TURNED, name).T for name in ("lungs", "heart"))
    before = read_results(work / "results")[TURNED]
    browser.get_log("browser")
    begin_on(browser, review().address, TURNED)
    assert control(browser, "picture").get_property("naturalHeight") == 400
    assert not control(browser, "whose").is_displayed()

    press(browser, "b")
    draw(browser, [(20, 380), (60, 380)])
    draw(browser, [(300, 20), (340, 20)])
    ActionChains(browser).key_down(Keys.CONTROL).send_keys("z").key_up(Keys.CONTROL).perform()
    browser.find_element(By.CSS_SELECTOR, "input[value=heart]").click()
    edge = int(np.flatnonzero(heart.any(0))[-1])
    control(browser, "eraser").click()
    draw(browser, [(edge - 2, 5), (edge - 2, 395)], "pen")
    with told(browser, "kind of file"):
        control(browser, "new-name").send_keys("masks", Keys.ENTER)
    control(browser, "new-name").clear()
    control(browser, "new-name").send_keys("Pace maker", Keys.ENTER)
    wait_for(lambda: "Draw round" in control(browser, "message").text, 20)
    draw(browser, [(250, 60), (300, 60), (300, 100), (250, 100)], "pen")
    assert not (work / "labels" / "lungs").exists()
    with told(browser, "Saved."):
        press(browser, "s")

    saved = {name: label(work, name).T for name in ("lungs", "heart", "pace_maker")}
    added = saved["lungs"] & ~lungs
    assert added[380, 20:60].all() and added.sum() == added[370:390, 10:70].sum()
    assert not (lungs & ~saved["lungs"]).any()
    assert not saved["heart"][:, edge - 6 :].any() and (saved["heart"] == heart)[:, : edge - 12].all()
    assert saved["pace_maker"][61:99, 251:299].all() and saved["pace_maker"].sum() == pytest.approx(2000, abs=100)

    row = read_results(work / "results")[TURNED]
    assert row["reviewed"] == "lungs corrected; heart corrected; pace_maker drawn"
    assert all((mask == result(work, TURNED, name).T).all() for name, mask in saved.items())
    widths = {name: np.ptp(np.flatnonzero(mask.any(0))) + 1 for name, mask in saved.items()}
    assert float(row["ctr"]) == pytest.approx(widths["heart"] / widths["lungs"], abs=0.001)
    assert float(row["heart_area_cm2"]) < float(before["heart_area_cm2"])
    assert float(row["pace_maker_area_cm2"]) == pytest.approx(saved["pace_maker"].sum() / 100, abs=0.1)
    assert f"{float(row['heart_area_cm2']):g} cm²" in control(browser, "facts").text
    assert row["reviewed"] in control(browser, "facts").text

    seg, sr = (pydicom.dcmread(work / "results" / row[column]) for column in ("seg", "sr"))
    assert [one.SegmentAlgorithmType for one in seg.SegmentSequence] == ["SEMIAUTOMATIC"] * 3 + ["MANUAL"]
    assert (saved["heart"] == seg.pixel_array[2].T).all()
    values = [element.value for element in sr.iterall() if element.keyword in ("CodeMeaning", "NumericValue")]
    assert "Heart corrected" in values and float(row["ctr"]) in values
    assert [one for one in browser.get_log("browser") if "name=masks" not in one["message"]] == []
    assert_conformant(work / "results" / row["seg"], work / "results" / row["sr"])


def test_accepted_films_make_a_labelled_folder_with_its_patients(browser, work, review, tmp_path):
    server = review(prepare=partial(os.umask, 0))
    browser.get(server.address)
    wait_for(control(browser, "suggest").is_enabled, 20)
    control(browser, "suggest").click()
    for _ in range(3):
        wait_for(control(browser, "brush").is_enabled, 20)
        with told(browser, "Saved."):
            if control(browser, "name").text == PICTURE:
                control(browser, "patient").send_keys("first")
                browser.find_element(By.CSS_SELECTOR, "[data-name=lungs] button").click()
            else:
                control(browser, "accept-all").click()
        press(browser, Keys.RIGHT)

    cohort = load_cohort(LabelledFolder(work / "labels"), tmp_path / "cache")
    assert (cohort.errors, cohort.warnings) == ([], [])
    assert cohort.summary() == "3 films of 2 patients (2 with heart, 3 with lungs)."
    assert len(read_inputs(work / "labels", None, GREY, 1)[0]) == 3  # as `adapt` reads it
    scores = json.loads(pleura("evaluate", work / "labels", "--json"))
    assert scores["structures"]["lungs"]["jaccard"]["mean"] > 95  # they are the model's own masks
    made = [work / "labels", *(work / "labels").rglob("*"), *(work / "results").rglob("*")]
    assert {path.stat().st_mode & 0o077 for path in made} == {0}

    press(browser, Keys.ESCAPE)
    Select(control(browser, "only")).select_by_value("reviewed")
    open_film(browser, PICTURE)
    wait_for(control(browser, "brush").is_enabled, 20)
    with told(browser, "Rejected."):
        control(browser, "reject").click()
    assert len(LabelledFolder(work / "labels").images) == 2
    assert LabelledFolder(work / "labels").listed_patients() == ({}, [])
    segment_folder(work / "export", work / "results")
    row = read_results(work / "results")[PICTURE]
    assert [row[column] for column in ("status", "reviewed", "ctr", "lungs_mask")] == ["skipped", "rejected", "", ""]
    press(browser, Keys.ESCAPE)
    wait_for(lambda: control(browser, "progress").text.startswith("2 labelled"), 20)
    assert shown(browser)[-1] == PICTURE


def test_unsaved_strokes_outlive_a_closed_tab_and_a_kill(browser, work, review, monkeypatch):
    monkeypatch.setenv("DISPLAY", "none")
    monkeypatch.setenv("BROWSER", "true")
    server, door = review(opening="--browser"), work / "results" / ".reviews" / "open.html"
    wait_for(door.exists, 20)
    begin_on(browser, door.as_uri(), FIRST)
    press(browser, "b")
    draw(browser, [(20, 380), (60, 380)])
    wait_for(lambda: list(work.glob("results/.reviews/drafts/*.json")), 20)
    browser.get("about:blank")
    server.command.kill()
    assert read_results(work / "results")[FIRST]["reviewed"] == ""

    begin_on(browser, review().address, FIRST)
    assert "unsaved" in control(browser, "facts").text
    assert "unsaved changes are back" in control(browser, "message").text
    wait_for(lambda: shows_outlines(browser), 20)
    press(browser, "h")
    wait_for(lambda: not shows_outlines(browser), 20)
    for name in ("clear", "undo", "cut"):
        control(browser, name).click()
    draw(browser, [(35, 365), (45, 365), (45, 395), (35, 395)])
    for name in ("undo", "redo", "save"):
        control(browser, name).click()
    wait_for(lambda: control(browser, "message").text == "Saved.", 20)
    assert label(work, "lungs")[380, [25, 40, 55]].tolist() == [True, False, True]
    assert not (work / "labels" / "heart").exists()
    assert not list(work.glob("results/.reviews/drafts/*.json"))


def test_a_correction_outlives_another_model_lost_receipts_and_new_results(work, review):
    server = review()
    heart = server.trim_the_heart()
    model = Model.load()
    Model(model.card.model_copy(update={"origin": ("Another.",)}), model.network).save(work / "other.safetensors")
    segment_folder(work / "export", work / "results", work / "other.safetensors")
    assert (server.masks(FIRST)["heart"] == heart).all()
    server.command.kill()
    shutil.rmtree(work / "results" / ".receipts")
    segment_folder(work / "export", work / "results", STARTING_WEIGHTS)
    assert (result(work, FIRST, "heart") == heart).all()
    assert read_results(work / "results")[FIRST]["reviewed"] == "heart corrected"

    (work / "export" / "PA0").rename(work / "export" / "PA7")
    segment_folder(work / "export", work / "new")
    own, moved = result(work, "PA7/IM000000", "heart", "new"), "PA7/IM000000"
    server = review("new")
    assert (result(work, moved, "heart", "new") == heart).all()
    assert server.decide(moved, "withdrawal").is_success
    assert (result(work, moved, "heart", "new") == own).all()
    assert read_results(work / "new")[moved]["reviewed"] == ""
    assert [path.name for path in work.glob("labels/[!.]*/**/*")] == []


def test_a_save_that_a_kill_cut_short_is_finished_and_reaches_no_other_folder(work, review):
    server = review(prepare=die_before_filing)
    with pytest.raises(httpx.TransportError):
        server.trim_the_heart()
    server.command.wait()
    review(labels="held-out").command.kill()
    assert not list(work.glob("held-out/[!.]*/*"))
    assert read_results(work / "results")[FIRST]["reviewed"] == "heart corrected"
    review()
    assert (label(work, "heart") == result(work, FIRST, "heart")).all()


def test_films_of_a_labelled_folder_are_labelled_where_they_lie(work, review):
    (work / "own" / "heart").mkdir(parents=True)
    (work / "export").rename(work / "own" / "images")
    Image.fromarray(phantom(5)[1]["heart"]).save(theirs := work / "own" / "heart" / "picture_mask.png")
    content = theirs.read_bytes()
    server = review(labels="own", films="own/images")
    heart = server.trim_the_heart(PICTURE)
    assert (read_mask(work / "own" / "heart" / "picture.png") == heart).all()
    assert [path.read_bytes() for path in work.glob("own/.earlier/heart/*")] == [content]
    assert server.decide(PICTURE, "rejection").is_success
    assert len(LabelledFolder(work / "own").images) == 3


def test_only_its_own_page_is_answered_and_bad_labels_are_refused(work, review):
    (work / "export" / "patients.csv").write_text("id,patient\npicture,someone\n")
    server = review()
    port = int(server.origin.rpartition(":")[2])
    assert server.ask("GET", "results.csv", headers={}).is_success
    assert httpx.get(f"{server.origin}/").status_code == 403
    assert httpx.get(f"{server.origin}/{'x' * 43}/results.csv").status_code == 403
    assert server.ask("GET", "", headers={"Host": f"other.example:{port}"}).status_code == 403
    for headers in ({}, {"Origin": "null"}, {"Origin": "http://other.example"}, {"Origin": "http://127.0.0.1:1"}):
        assert server.ask("POST", "films/any/rejection", headers=headers).status_code == 403
    for path in (".listing.json", "masks/%2e%2e/%2e%2e/export/picture.png", "masks"):
        assert server.ask("GET", path).status_code == 404
    with socket.create_server(("127.0.0.2", port)):  # it would be taken, were the page served on every address
        pass

    lungs = server.masks(PICTURE)["lungs"]
    assert "inverted" in server.decide(PICTURE, lungs=~lungs).text
    assert "size" in server.decide(PICTURE, lungs=lungs[1:]).text
    assert server.decide(PICTURE, **{"../lungs": lungs}).status_code == 422
    assert server.decide(PICTURE, images=lungs).status_code == 409
    shutil.copy(work / "export" / TURNED, work / "export" / FIRST)
    assert "not the film that was segmented" in server.decide(FIRST, lungs=lungs).text
    assert not list(work.glob("labels/[!.]*/*"))

    assert server.decide(PICTURE, lungs=lungs).is_success
    assert list(LabelledFolder(work / "labels").listed_patients()[0].values()) == ["someone"]
    assert "Another `pleura review`" in pleura("review", work / "results", "--labels", work / "more", status=1)
    server.command.process.terminate()
    assert (server.command.wait(), server.command.err) == (0, "")


@pytest.mark.parametrize(
    ("results", "labels", "message"),
    [
        ("export", "labels", "not a results folder"),
        ("results", "export/labels", "would mix"),
        ("results", ".", "images/"),
    ],
)
def test_a_wrong_folder_gets_one_clear_line(segmented, results, labels, message):
    printed = pleura("review", segmented / results, "--labels", segmented / labels, status=1)
    assert message in printed and printed.count("\n") == 1


def test_suggestions_cover_each_kind_of_film_and_prefer_those_that_go_badly():
    rng = np.random.default_rng(0)
    kinds = rng.integers(20, 230, (3, 144))
    looks = [Likeness("", bytes((kinds[n % 3] + rng.integers(-9, 9, 144)).tolist()).hex()) for n in range(10_000)]
    candidates = [Candidate(look, (95, 60, 85)[n % 3]) for n, look in enumerate(looks)]
    assert [place % 3 for place in suggest(candidates, [], 3)] == [1, 2, 0]
    assert [place % 3 for place in suggest(candidates, [looks[1]], 2)] == [2, 0]
    assert sorted(suggest(candidates[:2], [], 5)) == [0, 1]
