"""The manual's commands, queries and Python run as written, on a tiny model."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import nbformat
import numpy as np
import pytest
import tiny
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient
from typer.main import get_command

from neuroncat import Catalog, make_task
from neuroncat.app.cli import cli
from neuroncat.catalog.heuristics import families
from neuroncat.ingest import Subject, ingest
from neuroncat.ingest.interventions import activations, edits
from neuroncat.ingest.progress import QUIET
from neuroncat.ingest.studies import context, estimates, head_knockouts, running

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
RUN = "SmolLM2-360M-add"
RELEASED = "tests/fixtures/examples-0.2.0.md"
SMALL = {"operands": "0-11", "template": "bare", "top": 4, "progress": QUIET}
# What the examples name, and what stands in for it. The tiny model has 2 layers of 48 neurons and 4 heads.
STAND_INS = {
    "31, 855": "1, 5",
    "31:855": "1:5",
    "31:12": "1:12",
    "30, 7": "0, 7",
    "30:7": "0:7",
    "24.2,24.9": "1.2,1.3",
    "top=5": "top=2",
    '["base", "tuned"]': f'["{RUN}", "{RUN}"]',
    '"0-39"': '"0-11"',
    '"0-49"': '"0-11"',
    '0: "60GB", ': "",
    "/data/checkpoints": "checkpoints",
    "../neuroncat.duckdb": "neuroncat.duckdb",
}
# Options that are added to a command to make it cheap. The last of a repeated option counts.
CHEAP = {
    "ingest": ["--operands", "0-11", "--template", "bare", "--top", 4],
    "publish": ["--top", 4],
    **{name: ["--sample", 8] for name in ("study", "replay", "ablate", "steer")},
}


def shrunk(text):
    for named, stand_in in STAND_INS.items():
        text = text.replace(named, stand_in)
    return text


def blocks(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert found
    return [shrunk(block) for block in found]


def lines(page):
    """The words of each line of a page's shell examples."""
    words = (shlex.split(line, comments=True) for line in "".join(blocks(page, "bash")).splitlines())
    return list(filter(None, words))


def unmentioned(names, *pages):
    text = "".join((ROOT / f"docs/{page}.md").read_text(encoding="utf-8") for page in pages)
    return [name for name in names if f"`{name}" not in text]


def run_python(examples, **names):
    """Runs them as one program, and gives its variables."""
    Path("page.py").write_text("\n".join(examples), encoding="utf-8")
    return runpy.run_path("page.py", names)


@pytest.fixture(scope="module")
def small_demo(tmp_path_factory):
    """A model that has half learnt to add, so that it has units-digit neurons and makes mistakes."""
    folder = tmp_path_factory.mktemp("demo")
    model = tiny.save(folder / "model", tiny.trained(operands=40, steps=500, batch=64))
    ingest(model, folder / "c.duckdb", operands="0-39", template="bare", top=48, name=RUN, progress=QUIET)
    return folder


@pytest.fixture
def demo(small_demo, tmp_path, monkeypatch):
    """The demo catalog in the working folder, beside copies of its model under the names that the examples use."""
    monkeypatch.chdir(tmp_path)
    for name in ("HuggingFaceTB/SmolLM2-360M", "meta-llama/Llama-3.1-70B", "gpt2", "checkpoints/step-4000"):
        shutil.copytree(small_demo / "model", name)
    return Catalog(shutil.copy(small_demo / "c.duckdb", "neuroncat.duckdb"))


@pytest.fixture
def succeed(command):
    def run(*arguments):
        code, out, err = command(*arguments)
        assert code == 0, (arguments, err)
        return out

    return run


@pytest.fixture
def follow(succeed):
    """Runs the commands of some pages of docs/ in order."""

    def run(*pages):
        for page in pages:
            for _, name, *arguments in lines(f"docs/{page}.md"):
                succeed(name, *arguments, *CHEAP.get(name, []))

    return run


def test_the_tutorial_and_then_the_sql_recipes(demo, succeed):
    for program, *arguments in lines("docs/tutorial.md"):
        if program == "python":
            assert "(expected" in subprocess.check_output([sys.executable, *arguments], text=True)
        elif program == "neuroncat":
            succeed(*arguments)
    for query in [*blocks("docs/sql.md", "sql"), *blocks("docs/findings.md", "sql")]:
        assert demo.sql(query), query


def test_the_pages_on_reading_a_run(demo, follow):
    follow("commands", "schema", "families", "explain")


def test_the_pages_on_bags(demo, follow):
    follow("bags", "conditions", "interventions", "export")
    assert demo.sql("FROM ablations") and demo.sql("FROM steering_results")
    chosen = "SELECT a, b FROM bag_prompts WHERE bag = $bag ORDER BY ALL"
    assert demo.sql(chosen, bag="in-words") == demo.sql(chosen, bag="in-sql") != []


def test_the_pages_on_studies(demo, follow):
    pairs = (f"{a}+12=,{a}+23=,{a + 12},{a + 23}\n" for a in range(10, 30))
    Path("pairs.csv").write_text("prompt,counterfactual,answer,counterfactual_answer\n" + "".join(pairs))
    follow("studies", "errors", "pairs")
    assert Path("neuroncat-report.html").exists()
    assert run_python(blocks("docs/studies.md", "py"))["result"].rows
    follow("comparing")  # last, since it adds a run and the other pages name none
    assert run_python(blocks("docs/comparing.md", "py"))["comparison"].notes


def test_the_traces_page(demo, succeed):
    for _, name, *arguments in lines("docs/traces.md"):
        assert succeed(name, *arguments, *(["--sample", 4, "--top", 8] if name == "study" else []))
    assert run_python(blocks("docs/traces.md", "python"))["stored"]
    assert all(demo.sql(query) for query in blocks("docs/traces.md", "sql"))


def test_the_usage_and_sharing_pages(demo, follow):
    follow("usage", "sharing")
    found = run_python(blocks("docs/sharing.md", "python"))
    assert found["first_page"].is_file() and Path("activations.parquet").is_file()


def test_the_tasks_page(demo, monkeypatch):
    Path("days.toml").write_text(*blocks("docs/tasks.md", "toml"))
    assert make_task("days.toml").problems().answers()[0] == "Tuesday"
    monkeypatch.setattr("neuroncat.ingest.ingest", partial(ingest, top=4, progress=QUIET))
    run_python([block.replace("1-40", "1-9") for block in blocks("docs/tasks.md", "python")])
    assert Catalog("tasks.duckdb").run().operator == "gcd"


def test_the_models_page(demo, follow):
    follow("models")
    assert demo.sql("FROM replay_results") and not Catalog("checkpoint.duckdb").run().start_token


def test_every_command_in_the_manual_parses():
    """That covers those that are too large to run."""
    pages = [page for page in PAGES if "```bash" in page.read_text(encoding="utf-8")]
    found = [words[1:] for page in pages for words in lines(page) if words[0] == "neuroncat"]
    assert found
    for words in found:
        command = get_command(cli)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context(command.name, words)


def test_the_python_page(demo):
    assert "def ablated_logits" in run_python(blocks("docs/python.md", "python"))["script"]


def test_the_python_of_the_other_pages(demo):
    assert len(run_python(blocks("docs/app.md", "python"))["table"]) == 40 * 40
    assert run_python(blocks("docs/functions.md", "python"))["bag"].neurons
    labels = run_python(blocks("docs/custom-labels.md", "python"))["found"].labels
    assert "result % 5 = 2" in [row["heuristic"] for row in labels]


def test_the_python_of_the_last_release(demo):
    _, study_example = blocks(RELEASED, "py")
    found = run_python([*blocks(RELEASED, "python"), study_example])
    assert "def ablated_logits" in found["script"]


def test_the_ingest_examples(demo, monkeypatch):
    monkeypatch.setattr("neuroncat.ingest.ingest", partial(ingest, **SMALL))
    for example in {*blocks("docs/python.md", "py"), blocks(RELEASED, "py")[0]}:
        demo.path.unlink()
        run_python([example], model=tiny.model(), tokenizer=tiny.tokenizer())
        assert [run.operator for run in demo.runs()] == ["sub", "add", "add"]


def test_the_page_on_extending(demo, monkeypatch):
    monkeypatch.setattr(families, "FAMILIES", [])
    modules = families, activations, edits, context, estimates, head_knockouts
    names = {name: value for module in modules for name, value in vars(module).items() if name[0] != "_"}
    subject, problems = Subject(demo, demo.run()), demo.problems()[0]
    with subject.running() as runner:
        prompts = subject.prompts(problems.take(np.arange(10)))
        found = run_python(blocks("docs/extending.md", "py"), **names, runner=runner, prompts=prompts)
    assert (found["intact"] != found["doubled"]).any()
    assert all(families.FAMILIES[0].rules(problems))
    monkeypatch.setitem(running.METHODS, "head-knockout", found["silence"])
    [result] = running.study(demo, "head-knockout", top=2, sample=8, subject=subject)
    assert [row["measure"] for row in result.rows] == ["accuracy"]


def test_the_example_notebook(demo, tmp_path_factory, monkeypatch):
    notebook = nbformat.read(ROOT / "docs/example.ipynb", as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in code)
    for cell in code:
        cell.source = shrunk(cell.source)
    sockets = tmp_path_factory.mktemp("k")  # a socket's path must be short
    monkeypatch.setenv("IPYTHONDIR", str(sockets))
    kernel = AsyncKernelManager(transport="ipc", ip=str(sockets / "s"))
    NotebookClient(notebook, kernel, timeout=300).execute(cleanup_kc=True)
    for cell in code:
        # A failing `_repr_html_` would not stop the notebook: it would add an error, and fall back on plain text.
        assert "error" not in [output.output_type for output in cell.outputs], cell.source
        assert {"text/html", "application/vnd.plotly.v1+json"} & set(cell.outputs[-1].data), cell.source


def test_every_command_and_ingest_option_is_documented():
    commands = get_command(cli).commands
    names = [*commands, *(f"bag {name}" for name in commands["bag"].commands)]
    options = [option.opts[0] for option in commands["ingest"].params if option.opts[0].startswith("--")]
    assert unmentioned(names, "commands") + unmentioned(options, "commands", "ingest") == []


def test_every_public_table_is_documented(shared_catalog):
    names = [row["name"] for row in shared_catalog.sql("SHOW TABLES")]
    assert (
        unmentioned([f"{name}`" for name in names if not name.startswith(("stored_", "grids"))], "schema")
        == []
    )


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(
            r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")
        ):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
                assert anchor in [
                    re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings
                ], (page, anchor)
