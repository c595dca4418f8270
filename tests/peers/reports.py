"""Opens a run's report and a comparison's in Chromium, with no network."""

import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

OVERFLOW = "document.documentElement.scrollWidth - innerWidth"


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
    assert {"Loss", "Gradient norm", "Loss scale", "<b>own</b>"} <= set(titles), titles
    for drawn in [".bars path", ".bars rect.out", ".map td.s6"]:
        assert page.locator(f"{drawn} >> visible=true").count() > 5, drawn
    shown = page.locator(".bars >> visible=true").count()
    page.locator("details:not([open]) > summary", has_text="forward").first.click()
    assert page.locator(".bars >> visible=true").count() > shown
    for width in [1200, 600]:
        page.set_viewport_size({"width": width, "height": 900})
        assert page.evaluate(OVERFLOW) <= 0, width


with sync_playwright() as playwright:
    path = shutil.which("chromium")
    assert path, "chromium is not on the PATH"
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", "--no-first-run"]
    browser = playwright.chromium.launch(executable_path=path, args=flags)
    for name in ["run", "comparison"]:
        check(browser, Path(sys.argv[1]) / name / "report.html")
