"""`report.html` in headless Chromium."""

from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

from pages import control, open_film, picture_box, press, shown
from pleura_node.results.report import Heading, to_html
from pleura_node.results.segment import segment_folder
from pleura_node.results.table import Row
from support import phantom, radiograph, save, wait_for

ODD_NAME = "<img src=x onerror=alert(1)> #1 100% 胸部.dcm"


@pytest.fixture(scope="module")
def large_report(tmp_path_factory):
    rows = [Row(f"{n}.dcm", "ok", ctr=0.3 + n // 10 / 1000, notes=["seen in 507.dcm"]) for n in range(10_000)]
    for row in rows[7::50]:
        row.status, row.reasons = "review", ["no heart found"]
    rows[57].reasons.append("</script><b>odd</b>")
    path = tmp_path_factory.mktemp("large") / "report.html"
    path.write_bytes(to_html(rows, Heading(["model"])))
    return path.as_uri()


@pytest.fixture
def large(browser, large_report):
    browser.get("about:blank")
    browser.get(large_report)
    return browser


def test_a_real_report_shows_its_films_one_after_another_and_fetches_nothing(browser, tmp_path):
    save(radiograph(), tmp_path / "films" / ODD_NAME)
    save(radiograph(1 - phantom()[0]), tmp_path / "films" / "0 negative.dcm")
    (tmp_path / "films" / "empty").touch()
    segment_folder(tmp_path / "films", tmp_path / "out")
    browser.get_log("browser")
    browser.get((tmp_path / "out" / "report.html").as_uri())
    assert shown(browser) == ["0 negative.dcm", ODD_NAME, "empty"]
    heights = "return [...document.querySelectorAll('article img')].map((picture) => picture.naturalHeight)"
    wait_for(lambda: browser.execute_script(heights) == [512] * 2, 10)
    control(browser, "about").click()
    assert "phantoms" in browser.find_element(By.TAG_NAME, "header").text

    open_film(browser, "0 negative.dcm")
    assert "negative" in control(browser, "facts").text
    press(browser, Keys.RIGHT)
    assert control(browser, "name").text == ODD_NAME
    assert "heart width" in control(browser, "facts").text
    links = {link.text: link.get_attribute("href") for link in browser.find_elements(By.CSS_SELECTOR, "#links a")}
    assert links.keys() >= {"lungs mask", "heart mask", "SEG", "SR"}
    assert all(Path(url2pathname(urlsplit(link).path)).is_file() for link in links.values())

    fitted = picture_box(browser)
    assert fitted["height"] > 600
    press(browser, "+")
    zoomed = picture_box(browser)
    assert zoomed["height"] == pytest.approx(1.4 * fitted["height"], abs=1)
    ActionChains(browser, 0).drag_and_drop_by_offset(control(browser, "stage"), 40, 0).perform()
    assert picture_box(browser)["left"] == pytest.approx(zoomed["left"] + 40, abs=1)
    plain = control(browser, "stage").screenshot_as_png
    control(browser, "level").send_keys(Keys.PAGE_UP)
    assert control(browser, "stage").screenshot_as_png != plain

    press(browser, Keys.ESCAPE)
    assert not control(browser, "viewer").is_displayed()
    assert "http" not in browser.page_source
    assert browser.get_log("browser") == []


def test_ten_thousand_films_are_paged_sorted_and_filtered(large):
    assert shown(large) == [f"{n}.dcm" for n in range(7, 6000, 50)]
    control(large, "next").click()
    assert shown(large)[0] == "6007.dcm"
    large.execute_script("scrollTo(0, 2000)")
    Select(control(large, "sort")).select_by_value("ctr")
    assert shown(large)[:2] == ["9990.dcm", "9991.dcm"]
    assert large.execute_script("return document.querySelector('article').getBoundingClientRect().top") > 0

    control(large, "over").send_keys("0.5")
    assert control(large, "place").text == "1 to 120 of 7990"
    control(large, "ok").click()
    assert shown(large)[0] == "9957.dcm"
    control(large, "find").send_keys("507.DCM")  # every film's notes say so too
    assert shown(large) == [f"{n}.dcm" for n in range(9507, 2000, -1000)]


def test_reasons_are_tallied_and_choose_their_films(large):
    tally = large.find_elements(By.CSS_SELECTOR, "#reasons button")
    assert [button.text for button in tally] == ["200 no heart found", "1 </script><b>odd</b>"]
    tally[1].click()
    assert shown(large) == ["57.dcm"]


def test_back_and_a_reload_keep_the_choices_and_the_page(large):
    control(large, "ok").click()
    Select(control(large, "sort")).select_by_value("ctr")
    control(large, "next").click()
    before = shown(large)
    open_film(large, before[3])
    large.back()
    wait_for(lambda: not control(large, "viewer").is_displayed(), 10)
    assert shown(large) == before

    large.get("about:blank")
    large.back()
    large.refresh()
    assert shown(large) == before
    assert control(large, "place").text == "121 to 200 of 200"
    assert not control(large, "ok").is_selected()
    assert control(large, "sort").get_attribute("value") == "ctr"


def test_a_telephone_keeps_its_screen_for_the_films(large):
    metrics = {"width": 380, "height": 700, "deviceScaleFactor": 1, "mobile": False}
    large.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    try:
        assert large.find_element(By.TAG_NAME, "nav").size["height"] < 60
        assert large.execute_script("return document.documentElement.scrollWidth") <= 380
    finally:
        large.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
