"""Published pages and extracts, from one catalog that has a result of each kind."""

import base64
import gzip
import re
import shutil
from html import unescape

import numpy as np
import pytest
from playwright.sync_api import expect

import neuroncat
from neuroncat import NeuroncatError
from neuroncat.app.publishing.local_paths import without_paths
from neuroncat.catalog import compose, similar, summary, survey, usage
from neuroncat.catalog.bags import designs, load_bag, save_bag
from neuroncat.catalog.bags.editing import set_bag_note
from neuroncat.catalog.browsing import browse
from neuroncat.catalog.explain import explain
from neuroncat.catalog.export import export
from neuroncat.catalog.merge import merge
from neuroncat.catalog.neuron_notes import notes_of, set_note
from neuroncat.catalog.paper import paper_labels
from neuroncat.catalog.portrait import portrait
from neuroncat.catalog.store import schema
from neuroncat.catalog.studies import misfires
from neuroncat.catalog.traces import feeds
from neuroncat.ingest import Subject, ablate, ingest, replay, trace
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


@pytest.fixture(scope="module")
def small(whole, tmp_path_factory):
    return whole.extract(tmp_path_factory.mktemp("extract") / "small.duckdb", top=2)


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


def test_publishing_replaces_only_its_own_pages_and_only_if_asked(command, small, catalog, tmp_path):
    merge(catalog, small)
    (stale := tmp_path / "site" / "neuroncat-pages" / "stale.html").parent.mkdir(parents=True)
    mine, index = (stale.parent.with_name(name) for name in ("CNAME", "index.html"))
    for path in (stale, mine, index):
        path.write_text("mine")
    arguments = "publish", index.parent, "--top", 1, "--db", catalog.path
    code, _, err = command(*arguments)
    assert (code, "--overwrite" in err, index.read_text()) == (1, True, "mine")
    assert command(*arguments, "--overwrite")[0] == 0
    assert (mine.read_text(), stale.exists(), len(list(index.parent.iterdir()))) == ("mine", False, 3)
    runs = re.findall(r'href="(.+?run-\d.html)"', index.read_text(encoding="utf-8"))
    assert sorted("is an extract" in (index.parent / each).read_text(encoding="utf-8") for each in runs) == [
        0,
        1,
    ]


def test_an_extract_gives_the_whole_runs_figures(whole, small):
    for figures in (
        summary.coverage,
        usage.latest_replay,
        lambda catalog: summary.important_neurons(catalog, per_place=2),
        lambda catalog: catalog.sql("FROM heuristic_contributions ORDER BY place, heuristic"),
        lambda catalog: catalog.sql("FROM family_contributions ORDER BY place, family"),
        lambda catalog: sorted(browse.find_heuristics(catalog, browse.NeuronFilter(catalog.run())), key=str),
        lambda catalog: designs.results(catalog, designs.list_ablations(catalog, MARKUP)[0]["experiment"]),
        lambda catalog: catalog["tiny"].studies()[0].rows,
        lambda catalog: catalog.bag(MARKUP).rows,
    ):
        with small.session(), whole.session():
            assert figures(small) == [pytest.approx(row) for row in figures(whole)]
    assert summary.important_neurons(small) == summary.important_neurons(small, per_place=2)
    place, *neuron = next(iter(load_bag(small, MARKUP).neurons))
    np.testing.assert_array_equal(small.grid(*neuron, place).values, whole.grid(*neuron, place).values)

    kept, of = (len(catalog.sql("FROM neurons")) for catalog in (small, whole))
    assert kept < of / 5
    for text in (summary.summary(small), explain(small, "7 + 8").describe(small)):
        assert f"holds {kept} of the whole run's {of} neurons" in text
    assert "extract" in compose.where(small, "true").recipe


def test_an_extract_keeps_the_neurons_of_notes_and_edges(catalog, tmp_path):
    study(catalog, "edges", sample=8, top=16, progress=QUIET)
    [weakest] = catalog.sql("SELECT layer, neuron FROM neurons WHERE place = 0 ORDER BY effect LIMIT 1")
    set_note(catalog, *weakest.values(), "weak, but odd")
    small = neuroncat.open(catalog.path).extract(tmp_path / "small.duckdb", top=1)
    assert notes_of(small) == notes_of(catalog) and portrait(small, *weakest.values())
    fed = feeds.linked_nodes(catalog, "logit", "source")
    assert any(row["description"] for row in fed) and feeds.linked_nodes(small, "logit", "source") == fed
    assert feeds.heuristics_served(small) == feeds.heuristics_served(catalog)


def test_an_extract_refuses_what_needs_the_neurons_that_it_lacks(whole, small, model_folder):
    run, query = small.run(), "SELECT layer, neuron FROM neurons WHERE place = 0 AND has_grid"
    here = [tuple(row.values()) for row in small.sql(query)]
    absent = next(each for row in whole.sql(query) if (each := tuple(row.values())) not in here)
    for refused in (
        lambda: portrait(small, *absent),
        lambda: small.grid(*absent),
        lambda: compose.of_neurons(small, [(0, *absent)]),
        lambda: compose.for_prompts(small, "a < 5"),
        lambda: export(small, MARKUP, experiment=True),
        lambda: similar.similar(small, *here[0]),
        lambda: similar.clusters(small),
        lambda: paper_labels(small),
        lambda: survey.families_by_layer(small),
        lambda: misfires.suspects(small, run, 0, np.arange(2), np.arange(2, 4)),
        lambda: small.compare("tiny", "tiny"),
        lambda: small["tiny"].load(),
        lambda: ablate(small, MARKUP),
        lambda: replay(small),
        lambda: study(small, "patching"),
        lambda: ingest(model_folder, small.path, like="tiny"),
        lambda: small.extract(small.path.with_name("smaller.duckdb")),
    ):
        with pytest.raises(NeuroncatError, match="is an extract"):
            refused()


def test_an_extract_is_never_taken_for_its_run_and_replaces_no_whole_one(command, whole, small, tmp_path):
    def counts(catalog, run):
        with catalog.session():
            return [catalog.sql(f"SELECT count(*) FROM {name} WHERE run = $run", run=run) for name in tables]

    tables, path = schema.tables_with("run"), tmp_path / "sent.duckdb"
    shutil.copy(small.path, path)
    arguments = "extract", path, "--top", 1, "--db", whole.path
    assert command(*arguments)[0] == 1
    assert command(*arguments, "--overwrite")[0] == 0
    sent = neuroncat.open(path)
    assert "is an extract" in command("sql", "FROM neurons LIMIT 1", "--db", path)[2]
    before = counts(sent, "tiny")
    merge(sent, whole)
    assert (counts(sent, "tiny"), counts(sent, "tiny-2")) == (before, counts(whole, "tiny"))
    assert command(*arguments, "--overwrite")[0] == 1 and len(sent.runs()) == 2
