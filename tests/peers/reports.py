"""Opens a run's report and a comparison's in Chromium, with no network."""

import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

OVERFLOW = "document.documentElement.scrollWidth - innerWidth"
TEXT_OUTSIDE = """[...document.querySelectorAll("text")]
    .filter(x => x.getBoundingClientRect().right > document.documentElement.width.baseVal.value)
    .map(x => x.textContent)"""


def check(browser, file):
    page = browser.new_page(offline=True, viewport={"width": 1200, "height": 900})
    requests, messages = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: messages.append(message.text))
    page.goto(file.as_uri())
    assert (requests, messages) == ([file.as_uri()], [])
    assert page.title() == page.inner_text("h1") == "<script>"
    assert page.locator("script").count() == 0
    assert page.locator("h2").first.inner_text() == "Findings"
    assert "underflow in" in page.locator(".finding").first.inner_text()
    titles = page.locator("figure:has(svg polyline) figcaption").all_inner_texts()
    assert {"Loss", "Gradient norm", "<b>own</b>"} <= set(titles), titles
    for drawn in [".bars path", ".bars rect", ".map td[style*='#8f0a12']"]:
        assert page.locator(f"{drawn} >> visible=true").count() > 5, drawn
    shown = page.locator(".bars >> visible=true").count()
    page.locator("details:not([open]) > summary", has_text="forward").first.click()
    assert page.locator(".bars >> visible=true").count() > shown
    for width in [1200, 600, 360]:
        page.set_viewport_size({"width": width, "height": 900})
        assert page.evaluate(OVERFLOW) <= 0, width


def check_figures(browser, folder):
    """Each exported figure is well-formed SVG that draws something, and keeps its text inside."""
    page = browser.new_page(offline=True)
    files = sorted(folder.glob("*.svg"))
    assert len(files) > 10, files
    for file in files:
        page.goto(file.as_uri())
        assert page.evaluate("document.documentElement.localName") == "svg", file
        assert page.locator("parsererror, script").count() == 0, file
        assert page.locator("polyline, path, rect").count() > 5, file
        assert page.evaluate(TEXT_OUTSIDE) == [], file


with sync_playwright() as playwright:
    path = shutil.which("chromium")
    assert path, "chromium is not on the PATH"
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", "--no-first-run"]
    browser = playwright.chromium.launch(executable_path=path, args=flags)
    for name in ["run", "comparison"]:
        check(browser, Path(sys.argv[1]) / name / "report.html")
    check(browser, Path(sys.argv[1]) / "redrawn" / "report.html")
    check_figures(browser, Path(sys.argv[1]) / "redrawn" / "figures")
