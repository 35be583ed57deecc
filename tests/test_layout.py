"""Which package may import which."""

import ast
import subprocess
import sys
from difflib import SequenceMatcher
from itertools import combinations
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MODEL_LIBRARIES = ("torch", "transformers", "transformer_lens", "peft", "accelerate")
FORBIDDEN = {
    "catalog": (*MODEL_LIBRARIES, "neuroncat.ingest", "neuroncat.app", "streamlit", "typer", "pickle"),
    "ingest": ("neuroncat.app", "streamlit", "typer", "pickle"),
    "app": (*MODEL_LIBRARIES, "pickle"),
}


def imports(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("package", FORBIDDEN)
def test_imports_go_one_way(package):
    paths = list((ROOT / package).rglob("*.py"))
    assert paths
    for path in paths:
        tree = ast.parse(path.read_text(encoding="utf-8"))
        banned = tuple(f"{name}." for name in FORBIDDEN[package])
        imported = set(imports(ast.walk(tree))) - {"pickle.UnpicklingError"}  # catching it unpickles nothing
        assert not [name for name in imported if f"{name}.".startswith(banned)], path
        if package == "app":  # only inside a function, when a model must run
            assert not [name for name in imports(tree.body) if name.startswith("neuroncat.ingest")], path


def a_letter_apart(one, other):
    edits = [op for op in SequenceMatcher(None, one, other).get_opcodes() if op[0] != "equal"]
    return sum(max(to - at, other_to - other_at) for _, at, to, other_at, other_to in edits) <= 1


def test_no_two_modules_or_classes_can_be_mistaken_for_each_other():
    paths = [path for package in FORBIDDEN for path in (ROOT / package).rglob("*.py")]
    trees = [ast.parse(path.read_text(encoding="utf-8")) for path in paths]
    modules = [path.stem for path in paths if path.stem != "__init__"]
    classes = [node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)]
    assert a_letter_apart("Bag", "Bags") and a_letter_apart("Filter", "Fitter")
    assert not [
        pair for names in (modules, classes) for pair in combinations(names, 2) if a_letter_apart(*pair)
    ]


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["--help"], {"duckdb", "numpy", "torch", "streamlit"}),
        (["sql", "FROM neuron_labels LIMIT 1"], {"torch", "streamlit"}),
        (["explain", "3 + 4"], {"torch", "streamlit"}),
        (["summary"], {"torch", "streamlit"}),
        (["clusters", "--below", "1"], {"torch", "sklearn"}),
        (["compare", "tiny", "tiny"], {"torch"}),
        (["bag", "create", "x", "--for", "a < 5"], {"torch", "streamlit"}),
    ],
)
def test_reading_a_catalog_waits_for_no_heavy_import(catalog, arguments, unwanted):
    db = ["--db", catalog.path] if arguments != ["--help"] else []
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "neuroncat", *arguments, *db],
        capture_output=True,
        text=True,
        check=True,
    )
    assert not {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()} & unwanted
