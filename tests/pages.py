"""What a person does with the report and the review page."""

import os
import shutil

from selenium import webdriver
from selenium.webdriver import ActionChains
from selenium.webdriver.common.actions.action_builder import ActionBuilder
from selenium.webdriver.common.actions.pointer_input import PointerInput
from selenium.webdriver.common.by import By

from support import wait_for


def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    for flag in [*flags.split(), "disable-sync", "window-size=1400,900", *["no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))


def control(browser, name):
    return browser.find_element(By.ID, name)


def shown(browser):
    return browser.execute_script("return [...document.querySelectorAll('article h2')].map((h) => h.textContent)")


def press(browser, *keys):
    ActionChains(browser).send_keys(*keys).perform()


def open_film(browser, file):
    browser.find_elements(By.CSS_SELECTOR, "article > a")[shown(browser).index(file)].click()
    wait_for(lambda: control(browser, "name").text == file, 10)


def picture_box(browser):
    wait_for(control(browser, "picture").is_displayed, 20)
    return browser.execute_script("return document.getElementById('picture').getBoundingClientRect().toJSON()")


def draw(browser, points, pointer="mouse"):
    """`points` are (column, row) on the upright film."""
    box = picture_box(browser)
    scale = box["width"] / control(browser, "picture").get_property("naturalWidth")
    actions = ActionBuilder(browser, mouse=PointerInput(pointer, pointer), duration=0)
    for index, (x, y) in enumerate(points):
        actions.pointer_action.move_to_location(round(box["left"] + x * scale), round(box["top"] + y * scale))
        if index == 0:
            actions.pointer_action.pointer_down()
    actions.pointer_action.pointer_up()
    actions.perform()
