import os
import shutil

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium and not os.environ.get("CI"):
        pytest.skip("needs chromium on PATH")
    assert chromium, "CI needs chromium on PATH"
    with sync_playwright() as playwright:
        # Without a real GPU, Chromium would draw each frame through a slow imitation of one.
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
