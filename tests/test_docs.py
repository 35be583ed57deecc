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
RUN = "SmolLM2-360M-add"
RELEASED = "tests/fixtures/examples-0.2.0.md"
SMALL = {"operands": "0-11", "template": "bare", "top": 4, "progress": QUIET}
# What the examples name, and what stands in for it. The tiny model has 2 layers of 48 neurons and 4 heads.
STAND_INS = {
    "31, 855": "1, 5",
    "30, 7": "0, 7",
    "24.2,24.9": "1.2,1.3",
    "top=5": "top=2",
    '["base", "tuned"]': f'["{RUN}", "{RUN}"]',
    '"0-49"': '"0-11"',
    '0: "60GB", ': "",
    "/data/checkpoints": "checkpoints",
    "../neuroncat.duckdb": "neuroncat.duckdb",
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


def test_the_tutorial_and_then_the_sql_recipes(demo, succeed):
    for program, *arguments in lines("docs/tutorial.md"):
        if program == "python":
            assert "(expected" in subprocess.check_output([sys.executable, *arguments], text=True)
        else:
            succeed(*arguments)
    for query in blocks("docs/sql.md", "sql"):
        assert demo.sql(query), query


def test_the_readme(demo, succeed):
    for program, *arguments in lines("README.md"):
        if program == "neuroncat" and arguments != ["app"]:  # the app serves until it is stopped
            succeed(*arguments)
    assert demo.sql("FROM ablations")


def test_the_studies_commands(demo, succeed):
    pairs = (f"{a}+12=,{a}+23=,{a + 12},{a + 23}\n" for a in range(10, 30))
    Path("ioi.csv").write_text("prompt,counterfactual,answer,counterfactual_answer\n" + "".join(pairs))
    for _, name, *arguments in lines("docs/studies.md"):
        if name == "compare":  # only now, since the studies name no run
            ingest("gpt2", demo, ops="sub", name="SmolLM2-360M-sub", **SMALL)
        assert succeed(name, *arguments, *(["--sample", 8] if name == "study" else []))
    assert Path("neuroncat-report.html").exists()


def test_the_traces_page(demo, succeed):
    for _, name, *arguments in lines("docs/traces.md"):
        assert succeed(name, *arguments, *(["--sample", 4, "--top", 8] if name == "study" else []))
    assert run_python(blocks("docs/traces.md", "python"))["stored"]
    assert all(demo.sql(query) for query in blocks("docs/traces.md", "sql"))


def test_the_usage_and_sharing_pages(demo, succeed):
    demo_model = demo.run().model, "--operands", "0-11", "--top", 4, "--name", "SmolLM2-360M-untrained-add"
    for _, name, *arguments in lines("docs/usage.md"):
        succeed(name, *arguments, *{"ingest": demo_model, "replay": ("--sample", 8)}.get(name, ()))
    succeed("delete", "SmolLM2-360M-untrained-add")
    for _, name, *arguments in lines("docs/sharing.md"):
        succeed(name, *arguments)
    found = run_python(blocks("docs/sharing.md", "python"))
    assert found["first_page"].is_file() and Path("activations.parquet").is_file()


def test_the_tasks_page(demo, monkeypatch):
    Path("days.toml").write_text(*blocks("docs/tasks.md", "toml"))
    assert make_task("days.toml").problems().answers()[0] == "Tuesday"
    monkeypatch.setattr("neuroncat.ingest.ingest", partial(ingest, top=4, progress=QUIET))
    run_python([block.replace("1-40", "1-9") for block in blocks("docs/tasks.md", "python")])
    assert demo.runs()[-1].operator == "gcd"


def test_the_models_commands(demo, succeed):
    succeed("bag", "create", "units", "--for", "result % 10 = 3", "--limit", 5)
    small = ["--operands", "0-11", "--template", "bare", "--top", 4, "--db", "other.duckdb"]
    for _, name, *arguments in lines("docs/models.md"):
        succeed(name, *arguments, *(small if name == "ingest" else []))


@pytest.mark.parametrize("page", ["commands", "gpu", "tasks"])
def test_the_commands_that_are_too_large_to_run_parse(page):
    commands = get_command(cli).commands
    found = [words[1:] for words in lines(f"docs/{page}.md") if words[0] == "neuroncat"]
    assert found
    for name, *arguments in found:
        commands[name].make_context(name, arguments)


def test_the_python_page(demo):
    assert "def ablated_logits" in run_python(blocks("docs/python.md", "python"))["script"]


def test_the_python_of_the_app_and_studies_pages(demo):
    found = run_python([*blocks("docs/app.md", "python"), *blocks("docs/studies.md", "py")])
    assert len(found["table"]) == 40 * 40
    assert found["result"].rows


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


def test_the_extensions_of_the_architecture_page(demo, monkeypatch):
    monkeypatch.setattr(families, "FAMILIES", [])
    modules = families, activations, edits, context, estimates, head_knockouts
    names = {name: value for module in modules for name, value in vars(module).items() if name[0] != "_"}
    subject, problems = Subject(demo, demo.run()), demo.problems()[0]
    with subject.running() as runner:
        prompts = subject.prompts(problems.take(np.arange(10)))
        found = run_python(blocks("docs/architecture.md", "py"), **names, runner=runner, prompts=prompts)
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
    page, commands = (ROOT / "docs/commands.md").read_text(encoding="utf-8"), get_command(cli).commands
    names = [*commands, *(f"bag {name}" for name in commands["bag"].commands)]
    options = [option.opts[0] for option in commands["ingest"].params if option.opts[0].startswith("--")]
    assert [name for name in names + options if f"`{name}" not in page] == []


def test_every_public_table_is_documented(shared_catalog):
    pages = "".join(
        (ROOT / "docs" / page).read_text(encoding="utf-8") for page in ("schema.md", "studies.md")
    )
    names = [row["name"] for row in shared_catalog.sql("SHOW TABLES")]
    assert [
        name for name in names if f"`{name}`" not in pages and not name.startswith(("stored_", "grids"))
    ] == []


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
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
