"""`report.html` in headless Chromium."""

from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

from pleura_node.results.report import to_html
from pleura_node.results.segment import segment_folder
from pleura_node.results.table import Row
from pleura_shared.model.file import Model
from support import phantom, radiograph, save, wait_for

ODD_NAME = "<img src=x onerror=alert(1)> #1 100% 胸部.dcm"


def shown(browser):
    return browser.execute_script("return [...document.querySelectorAll('article h2')].map((h) => h.textContent)")


def test_a_real_report_shows_its_pictures_and_fetches_nothing(browser, tmp_path):
    save(radiograph(), tmp_path / "films" / ODD_NAME)
    save(radiograph(1 - phantom()[0]), tmp_path / "films" / "negative.dcm")
    (tmp_path / "films" / "empty").touch()
    segment_folder(tmp_path / "films", tmp_path / "out")
    browser.get((tmp_path / "out" / "report.html").as_uri())
    assert shown(browser) == ["negative.dcm", ODD_NAME, "empty"]
    wait_for(lambda: browser.execute_script("return [...document.images].map((i) => i.naturalHeight)") == [512] * 2, 10)
    assert "phantoms alone" in browser.find_element(By.TAG_NAME, "header").text
    assert "http" not in browser.page_source
    assert browser.get_log("browser") == []


def test_ten_thousand_films_are_paged_sorted_and_filtered(browser, tmp_path):
    rows = [Row(f"{n}.dcm", "review" if n % 50 == 7 else "ok", ctr=0.3 + n / 30_000) for n in range(10_000)]
    (tmp_path / "report.html").write_bytes(to_html(rows, Model.load().card, "model"))
    browser.get((tmp_path / "report.html").as_uri())
    assert shown(browser) == [f"{n}.dcm" for n in range(7, 6000, 50)]
    browser.find_element(By.ID, "next").click()
    assert shown(browser)[0] == "6007.dcm"
    Select(browser.find_element(By.ID, "sort")).select_by_value("ctr")
    assert shown(browser)[:2] == ["9999.dcm", "9998.dcm"]
    browser.find_element(By.ID, "ok").click()
    assert shown(browser)[0] == "9957.dcm"
    browser.find_element(By.ID, "find").send_keys("507.DCM")
    assert shown(browser) == [f"{n}.dcm" for n in range(9507, 0, -1000)]
    assert browser.find_element(By.ID, "place").text == "1 to 10 of 10"
