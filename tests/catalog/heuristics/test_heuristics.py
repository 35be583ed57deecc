from dataclasses import asdict

import duckdb
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from neuroncat import NeuroncatError
from neuroncat.catalog.heuristics import Digits, Heuristic, OneOf, Range, Residues, term_from_row
from neuroncat.catalog.heuristics.families import FAMILIES
from neuroncat.catalog.store import schema
from neuroncat.catalog.tasks.built_in import OPERATORS
from neuroncat.catalog.tasks.definitions import make_task
from neuroncat.catalog.tasks.variables import VARIABLES

any_variable = st.sampled_from(list(VARIABLES))
unsigned = st.sampled_from([name for name, variable in VARIABLES.items() if not variable.signed])
numbers = st.integers(-2, 2) | st.integers(-150, 400)
terms = st.one_of(
    st.builds(lambda name, ends: Range(name, *sorted(ends)), any_variable, st.tuples(numbers, numbers)),
    st.builds(Range, any_variable, st.none(), numbers),
    st.builds(Range, any_variable, numbers, st.none()),
    st.builds(Digits, unsigned, st.from_regex(r"[0-2_]{0,2}[0-9][0-9_]?", fullmatch=True)),
    st.builds(OneOf, any_variable, st.lists(numbers, min_size=1, max_size=4).map(tuple)),
    st.builds(Residues, unsigned, st.just(10), st.sets(st.integers(0, 9), min_size=1, max_size=9).map(tuple)),
    st.builds(
        lambda name, modulus, start, length: Residues(
            name, modulus, tuple((start + i) % modulus for i in range(length))
        ),
        *(unsigned, st.sampled_from([11, 15, 100]), st.integers(0, 99), st.integers(1, 10)),
    ),
)


@pytest.fixture(scope="module", params=OPERATORS)
def grid(request):
    whole = make_task(request.param, operands=(0, 150)).problems()
    problems = whole.take(np.sort(np.random.default_rng(0).permutation(len(whole))[:1500]))
    database = duckdb.connect().execute(schema.text())
    database.register("given", {"a": problems.a, "b": problems.b, "result": problems.result})
    database.execute("INSERT INTO prompts SELECT 'r', a, b, result, '', [], [], true, true, 0 FROM given")
    return problems, database


def selected(database, query):
    return database.execute(f"SELECT a, b FROM {query} ORDER BY a, b").fetchall()


def pairs(problems, heuristic):
    chosen = problems.take(heuristic.mask(problems))
    return list(zip(chosen.a.tolist(), chosen.b.tolist(), strict=True))


@settings(derandomize=True, deadline=None, max_examples=120)
@given(st.lists(terms, min_size=1, max_size=2))
def test_sql_text_and_stored_terms_select_exactly_the_mask(grid, chosen):
    (problems, database), heuristic = grid, Heuristic(tuple(chosen))
    database.execute("DELETE FROM stored_terms")
    for row in map(asdict, chosen):
        values = ", ".join(f"${key} AS {key}" for key in row)
        database.execute(
            f"INSERT INTO stored_terms BY NAME SELECT 'r' AS run, 'h' AS heuristic, 0 AS term, {values}", row
        )
    assert selected(database, f"prompts WHERE {heuristic.sql}") == pairs(problems, heuristic)
    assert selected(database, "prompt_heuristics") == pairs(problems, heuristic)
    assert [term_from_row(asdict(term)) for term in chosen] == chosen


def test_the_rules_of_every_family_select_their_masks(grid):
    problems, database = grid
    for family in FAMILIES:
        rules = [Heuristic.of(rule) for rule in family.rules(problems)]
        for heuristic in rules[:: len(rules) // 15 + 1]:
            assert selected(database, f"prompts WHERE {heuristic.sql}") == pairs(problems, heuristic)
            assert len(heuristic.english.split()) <= 24


def test_the_view_of_matching_heuristics_knows_every_variable():
    assert all(f"WHEN '{variable}' THEN {variable}\n" in schema.text() for variable in VARIABLES)


@pytest.mark.parametrize(
    ("rule", "sql", "english"),
    [
        (Residues("result", 10, (4, 2, 3)), "result % 10 IN (2, 3, 4)", "the result ends in 2, 3 or 4"),
        (Range("a", 150, 180), "a BETWEEN 150 AND 180", "a is from 150 to 180"),
        (Range("a - b", 0, 0), "a = b", "a equals b"),
        (Range("a % 10 - b % 10", None, -1), "a % 10 < b % 10", "a's units digit is below b's"),
        (
            Residues("a", 10, (6,)) & Residues("b", 2, (1,)),
            "a % 10 = 6 AND b % 2 = 1",
            "a ends in 6 and b is odd",
        ),
    ],
)
def test_how_rules_read(rule, sql, english):
    assert (rule.sql, rule.english) == (sql, english)


@pytest.mark.parametrize(
    "row",
    [
        {"variable": "a; DROP TABLE runs", "lo": 1},
        {"variable": "a", "lo": "1 OR true"},
        {"variable": "a", "lo": 5, "hi": 4},
        {"variable": "a", "pattern": "1' OR '"},
        {"variable": "a", "modulus": 10, "residues": [10]},
        {"variable": "a - b", "modulus": 10, "residues": [1]},
    ],
)
def test_terms_check_themselves(row):
    with pytest.raises(NeuroncatError, match="not a valid term"):
        term_from_row(row)
