"""A browser in which a script error or a network request fails the test."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

_GET_OVERFLOW = """() => [document.documentElement, ...document.querySelectorAll(".scroll")].map(
    (element) => element.scrollWidth - element.clientWidth)"""


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "these tests need chromium on the PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module")
def shared_page(browser):
    return browser.new_page(reduced_motion="reduce")


@pytest.fixture
def open_report(shared_page):
    """Yield a function that opens a directory's report, and checks that nothing overflows."""
    page, errors = shared_page, []
    listeners = {
        "pageerror": lambda error: errors.append(error),
        "request": lambda request: request.is_navigation_request() or errors.append(request.url),
    }
    for event, listener in listeners.items():
        page.on(event, listener)

    def open_page(output_directory, width=1200, color_scheme="light", media="screen"):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(media=media, color_scheme=color_scheme)
        page.goto((output_directory / "report.html").as_uri())
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert not any(page.evaluate(_GET_OVERFLOW))
        return page

    yield open_page
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    assert errors == []
