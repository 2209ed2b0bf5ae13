"""What a person does with the report and the review page."""

from selenium.webdriver import ActionChains
from selenium.webdriver.common.by import By

from support import wait_for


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
