"""The app as `neuroncat app` serves it, in real Chromium."""

import csv
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import replace
from urllib.parse import urlencode, urlsplit

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from neuroncat import Catalog
from neuroncat.catalog import compose
from neuroncat.catalog.bags import designs, load_bag, save_bag
from neuroncat.catalog.export import export
from neuroncat.catalog.merge import merge

expect.set_options(timeout=60_000)
HOSTILE = "<img src=x id=injected> ![x](y.png) **bold** :red[x]"


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium and not os.environ.get("CI"):
        pytest.skip("needs chromium on PATH")
    assert chromium, "CI needs chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@contextmanager
def served(browser, path, *options):
    """A tab whose addresses are the app's. The app may listen, and the tab fetch, only on the loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = psutil.Popen(
        [sys.executable, "-m", "neuroncat", "app", "--db", path, "--port", str(port), *options],
        stdout=subprocess.DEVNULL,
    )
    try:
        while not (listening := [each.laddr for each in server.net_connections() if each.status == "LISTEN"]):
            assert server.poll() is None
            time.sleep(0.1)
        with browser.new_context(
            base_url=f"http://127.0.0.1:{port}", viewport={"width": 1400, "height": 1000}
        ) as context:
            tab, hosts = context.new_page(), set()
            tab.set_default_timeout(60_000)
            tab.on("request", lambda request: hosts.add(urlsplit(request.url).hostname))
            yield tab
        assert listening == [("127.0.0.1", port)] and hosts <= {"127.0.0.1", None}
    finally:
        with suppress(psutil.Error):
            server.kill()
        server.wait()


def settle(tab, title):
    expect(tab.locator(".nc-title h1")).to_have_text(title)
    tab.wait_for_selector("[data-test-script-state=notRunning]")
    expect(tab.locator("[data-stale=true]")).to_have_count(0)
    assert tab.locator("[data-testid=stException], .nc-error").all_inner_texts() == []


def downloaded(tab, button):
    with tab.expect_download() as download:
        button.click()
    return download.value.path().read_text(encoding="utf-8")


def test_filter_open_a_neuron_build_a_bag_and_download_it(browser, catalog):
    family = catalog.sql(
        "SELECT family FROM neuron_labels WHERE place = 0 AND layer = 1 AND is_top AND NOT is_echo"
        " GROUP BY ALL ORDER BY count(*) DESC, family"
    )[0]["family"]
    expected = compose.where(catalog, f"family = '{family}' AND layer = 1", place=0)
    _, layer, neuron = next(
        each for each in expected.neurons if len(catalog.grids(neurons=[each[1:]]).values)
    )
    with served(browser, catalog.path) as tab:
        tab.goto("/neurons")
        settle(tab, "Neurons")
        tab.get_by_role("textbox", name="Search").fill("L1")
        tab.keyboard.press("Enter")
        expect(tab.get_by_text("48 neurons")).to_be_visible()
        tab.get_by_role("combobox", name="Family").click()
        tab.get_by_role("option", name=family, exact=True).click()
        tab.keyboard.press("Escape")
        expect(tab.get_by_text(f"{len(expected)} neurons")).to_be_visible()
        settle(tab, "Neurons")

        tab.locator(".nc-card:has(img)").first.click()
        settle(tab, f"L{layer} N{neuron}")
        chart = tab.locator(".st-key-chart-measured-activation")
        cells = list(csv.DictReader(downloaded(tab, chart.get_by_role("button", name="CSV")).splitlines()))
        assert [float(cell["activation"]) for cell in cells] == pytest.approx(
            catalog.grid(layer, neuron).values.ravel()
        )
        chart.locator(".hm image").wait_for()
        assert downloaded(tab, chart.get_by_role("button", name="SVG").first).startswith("<svg")

        tab.go_back()
        expect(tab.get_by_text(f"{len(expected)} neurons")).to_be_visible()
        settle(tab, "Neurons")
        tab.get_by_role("button", name="Make a bag").click()
        tab.get_by_role("textbox", name="Bag name").fill("ranges é")
        tab.get_by_role("button", name="Save bag").click()
        settle(tab, "Bags")
        tab.reload()
        settle(tab, "Bags")
        text = downloaded(tab, tab.get_by_role("button", name="JSON"))
        assert text == export(catalog, load_bag(catalog, "ranges é"))
        assert [(0, row["layer"], row["neuron"]) for row in json.loads(text)["neurons"]] == list(
            expected.neurons
        )

        tab.get_by_role("button", name="Ablate").click()
        expect(tab.get_by_text("Accuracy after ablation")).to_be_visible(timeout=180_000)
        assert len(designs.list_ablations(catalog, "ranges é")) == 1


def test_a_run_appears_while_the_app_is_open_and_clicks_lead_on(browser, shared_catalog, tmp_path):
    path = tmp_path / "not yet.duckdb"
    with served(browser, path) as tab:
        tab.goto("/")
        expect(tab.get_by_text(f"neuroncat ingest --db '{path}'")).to_be_visible()
        merge(Catalog(path), shared_catalog.path)
        settle(tab, "tiny")

        cells = tab.locator(".st-key-chart-where-it-is-right .nsewdrag")
        cells.scroll_into_view_if_needed()
        box = cells.bounding_box()
        tab.mouse.move(
            box["x"] + box["width"] * 15.5 / 20, box["y"] + box["height"] * (1 - 3.5 / 20), steps=3
        )
        expect(tab.locator(".hovertext")).to_contain_text("3 + 15")
        tab.mouse.down()
        tab.mouse.up()
        expect(tab.get_by_role("textbox", name="Problem")).to_have_value("3 + 15")

        tab.goto("/neurons?as=Table&sort=position")
        settle(tab, "Neurons")
        tab.locator(".dvn-scroller").click(position={"x": 300, "y": 35 * 3.5})
        settle(tab, "L0 N2")


def test_a_strangers_catalog_stays_text_and_read_only_offers_no_change(browser, catalog):
    save_bag(catalog, HOSTILE, replace(compose.where(catalog, "true", limit=3), recipe=HOSTILE))
    with catalog.session(write=True) as connection:
        for change in (
            "runs SET model = $x, template = $x || template",
            "heuristics SET description = $x, family = $x",
            "tokens SET token = $x || token",
            "neuron_outputs SET promoted = list_transform(promoted, lambda token: $x)",
        ):
            connection.exec_driver_sql(f"UPDATE {change}", {"x": HOSTILE})
    with served(browser, catalog.path, "--read-only") as tab:
        tab.goto("/?" + urlencode({"run": HOSTILE}))
        expect(tab.locator(".nc-error")).to_contain_text(HOSTILE)
        tab.goto("/")
        titles = {"Overview": "tiny", "Neuron": re.compile(r"L\d N\d+")}
        for page in ("Overview", "Neurons", "Neuron", "Prompt", "Bags"):
            tab.get_by_test_id("stSidebar").get_by_text(page, exact=True).click()
            settle(tab, titles.get(page, page))
            expect(tab.get_by_test_id("stMain")).to_contain_text(HOSTILE)
            assert tab.locator("#injected, img[src$='y.png'], strong:text-is('bold')").count() == 0
            assert tab.get_by_role("button", name=re.compile("bag|Ablate|Delete|Record")).count() == 0
