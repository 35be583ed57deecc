"""The app as `neuroncat app` serves it, in real Chromium."""

import csv
import json
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import replace
from urllib.parse import parse_qsl, urlencode, urlsplit

import psutil
import pytest
from playwright.sync_api import expect

from neuroncat import Catalog
from neuroncat.catalog import compose
from neuroncat.catalog.bags import load_bag, save_bag
from neuroncat.catalog.export import export
from neuroncat.catalog.merge import merge
from neuroncat.catalog.writer import delete_run
from neuroncat.ingest import trace

expect.set_options(timeout=60_000)
HOSTILE = "<img src=x id=injected> ![x](y.png) **bold** :red[x]"


@contextmanager
def served(path, *options):
    """The address of an app, which may listen only on the loopback."""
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
        assert listening == [("127.0.0.1", port)]
        yield f"http://127.0.0.1:{port}"
    finally:
        with suppress(psutil.Error):
            server.kill()
        server.wait()


@contextmanager
def opened(browser, app):
    """A tab whose addresses are the app's. It may fetch only from the loopback."""
    with browser.new_context(base_url=app, viewport={"width": 1400, "height": 1000}) as context:
        tab, hosts = context.new_page(), set()
        tab.set_default_timeout(60_000)
        tab.on("request", lambda request: hosts.add(urlsplit(request.url).hostname))
        yield tab
    assert hosts <= {"127.0.0.1", None}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("served") / "not yet, é.duckdb"


@pytest.fixture(scope="module")
def shared_tab(browser, path):
    with served(path) as app, opened(browser, app) as tab:
        tab.goto("/")
        yield tab


@pytest.fixture
def catalog(shared_catalog, path):
    """The served catalog, as it was ingested."""
    shutil.copy(shared_catalog.path, path.with_suffix(".new")).replace(path)
    return Catalog(path)


@pytest.fixture
def tab(shared_tab, catalog):
    shared_tab.set_viewport_size({"width": 1400, "height": 1000})
    return shared_tab


def follow(tab, address, title):
    """As a link would, which is much cheaper than loading the app again."""
    tab.wait_for_function("window.neuroncat?.listening")
    tab.evaluate(
        "to => { history.pushState({}, '', to); dispatchEvent(new PopStateEvent('popstate')) }", address
    )
    tab.wait_for_url(lambda url: "visit=" not in url)
    settle(tab, title)


def sidebar(tab, page, title=None):
    tab.get_by_test_id("stSidebar").get_by_text(page, exact=True).click()
    settle(tab, title or page)


def has_address(tab, **expected):
    """Waits until the address has these parameters; None stands for one that is absent."""
    tab.wait_for_function(
        "wanted => Object.entries(wanted).every(([name, text]) => new URLSearchParams(location.search).get(name) === text)",
        arg=expected,
    )
    return dict(parse_qsl(urlsplit(tab.url).query))


def click_table(tab, x, row):
    """Row -1 is the headings. A new table measures its columns, and only then hears a click."""
    settle(tab, "Neurons")
    expect(tab.locator("[data-testid=glide-cell-1-0]")).to_be_attached()
    at = {"x": x, "y": 35 * (row + 1.5)}
    tab.locator(".dvn-scroller").hover(position=at)
    tab.evaluate("new Promise(later => setTimeout(() => requestAnimationFrame(later), 500))")
    tab.locator(".dvn-scroller").click(position=at, delay=50)


def fill(tab, name, text):
    tab.get_by_role("textbox", name=name).fill(text)
    tab.keyboard.press("Enter")


def settle(tab, title):
    expect(tab.locator(".nc-title h1")).to_have_text(title)
    tab.wait_for_selector("[data-test-script-state=notRunning]")
    expect(tab.locator("[data-stale=true]")).to_have_count(0)
    assert tab.locator("[data-testid=stException], .nc-error").all_inner_texts() == []


def downloaded(tab, button):
    with tab.expect_download() as download:
        button.click()
    return download.value.suggested_filename, download.value.path().read_text(encoding="utf-8")


def test_a_catalog_and_its_run_come_and_go_while_the_page_is_open(shared_tab, shared_catalog, path):
    tab, whole = shared_tab, shared_catalog.path.read_bytes()
    path.unlink(missing_ok=True)
    follow(tab, "/", "Make a catalog")
    expect(tab.get_by_text(f"neuroncat ingest --db '{path}'")).to_be_visible()
    path.write_bytes(whole[:5000])
    expect(tab.get_by_text(re.compile("still being written|is damaged"))).to_be_visible()
    path.write_bytes(whole)
    settle(tab, "tiny")
    delete_run(Catalog(path), "tiny")
    settle(tab, "Make a catalog")
    merge(Catalog(path), shared_catalog.path)
    settle(tab, "tiny")


def test_filter_open_a_neuron_build_a_bag_and_download_it(tab, catalog):
    family = catalog.sql(
        "SELECT family FROM neuron_labels WHERE place = 0 AND layer = 1 AND is_top AND NOT is_echo"
        " GROUP BY ALL ORDER BY count(*) DESC, family"
    )[0]["family"]
    expected = compose.where(catalog, f"family = '{family}' AND layer = 1", place=0)
    _, layer, neuron = next(
        each for each in expected.neurons if len(catalog.grids(neurons=[each[1:]]).values)
    )
    follow(tab, "/neurons", "Neurons")
    fill(tab, "Search", "L1")
    expect(tab.get_by_text("48 neurons")).to_be_visible()
    tab.get_by_role("combobox", name="Family").click()
    tab.get_by_role("option", name=family, exact=True).click()
    tab.keyboard.press("Escape")
    expect(tab.get_by_text(f"{len(expected)} neurons")).to_be_visible()

    tab.locator(".nc-card:has(img)", has_text=re.compile(f"L{layer} N{neuron}[HL]")).click()
    settle(tab, f"L{layer} N{neuron}")
    chart = tab.locator(".st-key-chart-measured-activation")
    name, text = downloaded(tab, chart.get_by_role("button", name="CSV"))
    cells = list(csv.DictReader(text.splitlines()))
    assert name == f"tiny-place-0-L{layer}-N{neuron}-measured-activation.csv"
    assert {(cell["run"], cell["neuron"]) for cell in cells} == {("tiny", f"L{layer} N{neuron}")}
    assert [float(cell["activation"]) for cell in cells] == pytest.approx(
        catalog.grid(layer, neuron).values.ravel()
    )
    chart.locator(".hm image").wait_for()
    picture, text = downloaded(tab, chart.get_by_role("button", name="SVG"))
    assert picture == name.replace(".csv", ".svg") and text.startswith("<svg")
    assert "Measured activation" in text and f"run tiny, place 0, neuron L{layer} N{neuron}" in text

    tab.go_back()
    expect(tab.get_by_text(f"{len(expected)} neurons")).to_be_visible()
    settle(tab, "Neurons")
    tab.get_by_role("button", name="Make a bag").click()
    tab.get_by_role("textbox", name="Bag name").fill("🎒")
    tab.get_by_role("button", name="Save bag").click()
    settle(tab, "Bags")
    expect(tab.locator(".nc-done")).to_have_text(f"Saved bag 🎒, with {len(expected)} neurons.")
    name, text = downloaded(tab, tab.get_by_role("button", name="JSON"))
    assert name == "tiny-bag.json" and text == export(catalog, load_bag(catalog, "🎒"))
    assert [(0, row["layer"], row["neuron"]) for row in json.loads(text)["neurons"]] == list(expected.neurons)


def test_a_button_acts_on_what_is_on_the_screen(tab, catalog):
    save_bag(catalog, "shown", compose.where(catalog, "layer = 1", limit=3))
    follow(tab, "/bags", "Bags")
    has_address(tab, run="tiny", place="0", bag="shown")
    save_bag(catalog, "later", compose.where(catalog, "layer = 0", limit=3))
    tab.get_by_role("textbox", name="Matching prompts").fill("a is below 5")
    tab.get_by_role("button", name="Ablate").click()  # it follows at once on the change of the field
    expect(tab.get_by_text("Accuracy after ablation")).to_be_visible(timeout=180_000)
    assert catalog.sql("SELECT bag, matching FROM ablations") == [
        {"bag": "shown", "matching": "a is below 5"}
    ]


def test_back_the_sidebar_and_a_reload_keep_the_place(tab):
    follow(tab, "/neurons", "Neurons")
    start, entries = (
        has_address(tab, run="tiny", place="0", layers="0;1"),
        tab.evaluate("navigation.currentEntry.index"),
    )
    card = tab.locator(".nc-card").first
    title = card.locator("b").inner_text()
    # In one turn of the browser, so that the card is clicked before the script has heard of the filter.
    tab.get_by_role("switch", name="Primary labels only").evaluate(
        "box => { box.click(); setTimeout(() => document.querySelector('.nc-card').click()) }"
    )
    settle(tab, title)
    assert tab.evaluate("navigation.currentEntry.index") == entries + 2
    tab.go_back()
    settle(tab, "Neurons")
    expect(tab.get_by_role("switch", name="Primary labels only")).to_be_checked()
    tab.go_back()
    expect(tab.get_by_role("switch", name="Primary labels only")).not_to_be_checked()
    assert has_address(tab, visit=None) == start

    follow(tab, "/neurons?as=Table", "Neurons")
    click_table(tab, 44, row=-1)
    has_address(tab, sort="position")
    click_table(tab, 17, row=1)
    has_address(tab, ticked="0:1")
    click_table(tab, 300, row=2)
    settle(tab, "L0 N2")
    sidebar(tab, "SQL")
    tab.get_by_role("textbox", name="Query").fill("SELECT 7 AS seven")
    sidebar(tab, "Neurons")
    has_address(tab, sort="position", ticked="0:1")
    sidebar(tab, "SQL")
    tab.get_by_test_id("stMainMenuButton").click()
    tab.get_by_role("menuitemradio", name="Dark").click()
    tab.reload()
    settle(tab, "SQL")
    expect(tab.get_by_role("textbox", name="Query")).to_have_value("SELECT 7 AS seven")
    expect(tab.get_by_test_id("stApp")).to_have_css("color-scheme", "dark")


def test_a_click_on_a_cell_opens_its_prompt_and_a_double_click_does_not(tab):
    follow(tab, "/errors", "Errors")
    cells = tab.locator(".st-key-chart-where-it-is-wrong .nsewdrag")
    box = cells.bounding_box()
    x, y = box["x"] + box["width"] * 15.5 / 20, box["y"] + box["height"] * (1 - 3.5 / 20)
    tab.mouse.move(x, y, steps=3)
    expect(tab.locator(".hovertext")).to_contain_text("3 + 15")
    tab.mouse.dblclick(x, y)
    tab.evaluate("new Promise(later => setTimeout(later, 400))")  # after the page's own timer
    assert not tab.evaluate("window.neuroncat.leaving") and "/errors" in tab.url
    tab.mouse.move(x + 1, y, steps=2)
    expect(tab.locator(".hovertext")).to_contain_text("3 + 15")
    tab.mouse.click(x + 1, y)
    expect(tab.get_by_role("textbox", name="Problem")).to_have_value("3 + 15")


def test_no_grid_is_under_250_px_and_nothing_leaves_the_window(tab):
    measure = """() => {
        const main = document.querySelector('[data-testid=stMain]');
        const sides = [...main.querySelectorAll('.js-plotly-plot:has(.hm) .nsewdrag')]
            .flatMap(grid => [grid.getBoundingClientRect().width, grid.getBoundingClientRect().height]);
        return sides.length && Math.min(...sides) >= 250 && main.scrollWidth <= main.clientWidth;
    }"""
    for page, title in (
        ("neuron", re.compile(r"L\d N\d+")),
        ("heuristics", "Heuristics"),
        ("heads", "Heads"),
    ):
        follow(tab, f"/{page}", title)
        for width in (800, 1024, 1280):
            tab.set_viewport_size({"width": width, "height": 900})
            tab.evaluate("new Promise(drawn => requestAnimationFrame(() => setTimeout(drawn, 100)))")
            tab.wait_for_function(measure)


def test_a_strangers_catalog_stays_text_and_read_only_offers_no_change(browser, catalog):
    save_bag(catalog, HOSTILE, replace(compose.where(catalog, "true", limit=3), recipe=HOSTILE))
    traced = trace(catalog, "9 + 14", place=0, nodes=12)
    with catalog.session(write=True) as connection:
        for change in (
            "runs SET model = $x, template = $x || template",
            "heuristics SET description = $x, family = $x",
            "tokens SET token = $x || token",
            "traces SET tokens = list_transform(tokens, lambda token: $x)",
            "neuron_outputs SET promoted = list_transform(promoted, lambda token: $x)",
        ):
            connection.exec_driver_sql(f"UPDATE {change}", {"x": HOSTILE})
    with served(catalog.path, "--read-only") as app, opened(browser, app) as tab:
        tab.goto("/?" + urlencode({"run": HOSTILE}))
        expect(tab.locator(".nc-error")).to_contain_text(HOSTILE)
        expect(tab.locator(".nc-error")).not_to_contain_text(str(catalog.path.parent))
        tab.get_by_text("Open this page afresh").click()
        settle(tab, "tiny")
        titles = {"Overview": "tiny", "Neuron": re.compile(r"L\d N\d+")}
        for page in ("Neurons", "Overview", "Neuron", "Prompt", "Bags"):
            sidebar(tab, page, titles.get(page))
            expect(tab.get_by_test_id("stMain")).to_contain_text(HOSTILE)
            assert tab.locator("#injected, img[src$='y.png'], strong:text-is('bold')").count() == 0
            assert tab.get_by_role("button", name=re.compile("bag|Ablate|Delete|Record")).count() == 0

        tab.goto("/prompt?prompt=9%2B14")
        settle(tab, "Prompt")
        expect(tab.locator("svg.nc-trace")).to_contain_text(HOSTILE)
        assert tab.locator("#injected").count() == tab.get_by_role("button", name="bag").count() == 0
        graph = json.loads(downloaded(tab, tab.get_by_role("button", name="Neuronpedia graph"))[1])
        assert [link["weight"] for link in graph["links"]] == [edge["weight"] for edge in traced.edges]
        assert downloaded(tab, tab.locator(".st-key-trace-svg button"))[1].startswith("<svg")
        unit = next(node for node in traced.nodes if node.kind == "unit")
        tab.locator(".nc-node", has_text=f"{unit.node}, effect").click()
        settle(tab, f"L{unit.layer} N{unit.number}")
