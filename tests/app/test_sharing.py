"""Published pages and extracts, from one catalog that has a result of each kind."""

import base64
import gzip
import re
import shutil
from html import unescape

import pytest
from playwright.sync_api import expect

import neuroncat
from neuroncat.app.publishing.local_paths import without_paths
from neuroncat.catalog import compose
from neuroncat.catalog.bags import designs, save_bag
from neuroncat.catalog.bags.editing import set_bag_note
from neuroncat.catalog.neuron_notes import set_note
from neuroncat.ingest import Subject, ablate, replay, trace
from neuroncat.ingest.progress import QUIET
from neuroncat.ingest.studies import study

MARKUP = "</script><img src=x id=injected> {{ 7 * 7 }}"


@pytest.fixture(scope="module")
def whole(shared_catalog, model_folder, tmp_path_factory):
    catalog = neuroncat.open(shutil.copy(shared_catalog.path, tmp_path_factory.mktemp("whole")))
    given = {"subject": Subject(catalog, catalog.run()), "progress": QUIET}
    bag = save_bag(catalog, MARKUP, compose.where(catalog, "is_top", place=0, limit=3))
    set_bag_note(catalog, bag, f"from {model_folder} and C:\\Users\\ann\\list.csv {MARKUP}")
    set_note(catalog, *next(iter(bag.neurons))[1:], f"see /home/ann/notes.txt {MARKUP}")
    ablate(catalog, MARKUP, sample=5, **given)
    replay(catalog, place=0, labels=[5], sample=10, **given)
    trace(catalog, "7 + 8", place=0, nodes=4, subject=given["subject"])
    study(catalog, "patching", sample=8, top=2, **given)
    return catalog


@pytest.fixture(scope="module")
def index(whole, tmp_path_factory):
    return whole["tiny"].publish(tmp_path_factory.mktemp("pages") / "new", top=2)


def test_pages_lead_only_to_each_other_and_name_no_local_path(index, model_folder):
    pages = {path: path.read_text(encoding="utf-8") for path in index.parent.rglob("*.html")}
    reached = {
        (path.parent / address.partition("#")[0]).resolve()
        for path, text in pages.items()
        for address in re.findall(r' (?:href|src)="(?!data:|#)([^"]+)"', text)
    }
    assert reached == {path for path in index.parent.rglob("*") if path.is_file()}
    text = unescape("".join(pages.values()))
    text += str(
        [gzip.decompress(base64.b64decode(each)) for each in re.findall(r'data-figure="(.+?)"', text)]
    )
    assert str(model_folder.parent) not in text and "ann/" not in text and "Users" not in text
    assert f"from {model_folder.name} and list.csv {MARKUP}" in text


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("/home/ann/my models/ckpt", "ckpt"),
        ("read '~/lists/a.csv' again", "read 'a.csv' again"),
        ("model=/scratch/ann/x, see ../ann/b.txt", "model=x, see b.txt"),
        (r"\\lab\ann\x and D:/ann/y", "x and y"),
        ("file:///home/ann/x", "x"),
        *((same, same) for same in ("a / b / 2", "a // 10 % 10 + b // 10", "a /10 + b/10", "org/model")),
        *((same, same) for same in ("https://example.org/a/b", "</b></i>", "Q:\n{a}/{b}/2")),
    ],
)
def test_a_path_keeps_only_its_last_name(text, shown):
    assert without_paths(text) == shown


def test_pages_draw_and_search_from_a_disk(index, whole, browser):
    tab, complaints = browser.new_page(viewport={"width": 800, "height": 900}), []
    tab.on("pageerror", complaints.append)
    tab.on("console", lambda message: complaints.append(message.text))
    tab.goto(index.as_uri())
    tab.get_by_role("link", name="Bags").click()
    tab.get_by_role("link", name=MARKUP).click()
    expect(tab.locator("h1")).to_have_text(MARKUP)
    expect(tab.locator(".chart .plot-container")).to_have_count(2, timeout=60_000)
    [done] = designs.list_ablations(whole, MARKUP)
    drawn = tab.evaluate("document.querySelector('.chart').data.find((bars) => bars.name == 'bag').y")
    assert drawn == [
        row["after"] for row in designs.results(whole, done["experiment"]) if row["arm"] == "bag"
    ]
    assert (
        tab.evaluate("document.documentElement.scrollWidth") == 800 and not tab.locator("#injected").count()
    )

    tab.get_by_role("link", name="Neurons", exact=True).click()
    name = tab.locator("[data-item] strong").last.inner_text()
    tab.get_by_label("Search").fill(name.lower())
    tab.reload()
    assert set(tab.locator("[data-item]:visible strong").all_inner_texts()) == {name}
    rules = ["ends in 2, 6 or 7", "ends in 70 to 79", "ends in 05 to 19", "ends in 5 to 8"]
    assert tab.evaluate("(rules) => rules.map((rule) => says(rule, wordsOf('Ends in 7')))", rules) == [
        1,
        0,
        0,
        1,
    ]
    assert complaints == []
