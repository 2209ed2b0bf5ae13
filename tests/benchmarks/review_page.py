"""How long a person waits for both pages, with 10,000 rows and a film of 3,000 pixels a side. It also takes the
picture in docs/reviewing.md. One film is segmented, and the other rows are copies of its row."""

import io
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from common import arguments, fresh
from PIL import Image
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

from pages import chromium, control, draw, open_film, press, shown
from pleura_node.imaging.likeness import Likeness
from pleura_node.outputs import RECEIPTS
from pleura_node.results.listing import Listing
from pleura_node.results.receipts import Receipts
from pleura_node.results.segment import segment_folder
from pleura_shared.phantom import Scanner, draw_chest, pose
from support import radiograph, save, wait_for

FILM, SIDE, ROWS = "DICOM/PA000000/IM000000", 3000, 10_000


def make_results(work):
    rng = np.random.default_rng(21)
    grey = Scanner().expose(pose(draw_chest(rng), rng, 768).attenuation, rng)
    save(radiograph(cv2.resize(grey, (SIDE, SIDE))), fresh(work / "export") / FILM)
    (row,) = segment_folder(work / "export", out := fresh(work / "results"))
    listing, receipts = Listing.load(out), Receipts(out / RECEIPTS)
    receipt = receipts.of(row)
    for number in range(1, ROWS):
        outputs = row.outputs | {"overlay": f"overlays/{number}.jpg"}
        (out / outputs["overlay"]).hardlink_to(out / row.outputs["overlay"])
        copy = replace(row, file=f"DICOM/PA{number:06}/IM000000", ctr=rng.uniform(0.3, 0.7), outputs=outputs)
        copy.image_uid, likeness = "", Likeness(str(number), rng.bytes(144).hex())
        receipts.write(str(number), replace(receipt, row=copy, checksum=str(number), likeness=likeness))
        listing.rows.append(copy)
    listing.publish(out)
    return out


@contextmanager
def timed(what):
    began = time.monotonic()
    yield
    print(f"{what}: {time.monotonic() - began:.1f} s", flush=True)


def read_report(browser, out):
    with timed("Open the report"):
        browser.get((out / "report.html").as_uri())
        wait_for(lambda: shown(browser))
    with timed("Sort it"):
        Select(control(browser, "sort")).select_by_value("ctr")
        shown(browser)


def correct_a_film(browser, address, picture):
    with timed("Open the review page, with its suggestions"):
        browser.get(address)
        wait_for(control(browser, "suggest").is_enabled)
    with timed("Open the film"):
        open_film(browser, FILM)
        wait_for(control(browser, "brush").is_enabled)
    with timed("Accept the lungs"):
        browser.find_element(By.CSS_SELECTOR, "[data-name=lungs] button").click()
        wait_for(lambda: control(browser, "message").text == "Saved.")
    browser.find_element(By.CSS_SELECTOR, "input[value=heart]").click()
    press(browser, "e")
    draw(browser, [(0.775 * SIDE, 0.47 * SIDE), (0.775 * SIDE, 0.6 * SIDE)])
    assert control(browser, "save").is_enabled(), "the eraser missed the heart"
    with timed("Save a corrected heart"):
        press(browser, "s")
        wait_for(lambda: control(browser, "message").text == "Saved.")
    if picture:
        Image.open(io.BytesIO(browser.get_screenshot_as_png())).convert("RGB").save(picture, quality=80)


def main():
    parser = arguments(__doc__)
    parser.add_argument("--picture", type=Path, help="a JPEG to write")
    options = parser.parse_args()
    out = make_results(options.work)
    command = [sys.executable, "-m", "pleura", "review", out, "--labels", fresh(options.work / "five"), "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            with timed("Start `pleura review`"):
                address = re.search(r"http\S+", server.stdout.readline())[0]
            with chromium() as browser:
                read_report(browser, out)
                correct_a_film(browser, address, options.picture)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
