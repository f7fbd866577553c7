"""Opening a local page in the machine's Chromium, with no network."""

import contextlib
import shutil
from collections.abc import Iterator
from typing import Any

from playwright.sync_api import sync_playwright


@contextlib.contextmanager
def offline_page(width: int = 1100, height: int = 560) -> Iterator[Any]:
    """Give a Playwright page."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )
        with contextlib.closing(browser):
            yield browser.new_page(viewport={"width": width, "height": height}, offline=True)
