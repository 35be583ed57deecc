from functools import cache

import duckdb
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from neuroncat import NeuroncatError
from neuroncat.catalog.heuristics import Digits, Heuristic, OneOf, Range, Residues, Wave, term_from_row
from neuroncat.catalog.heuristics.families import FAMILIES, Family
from neuroncat.catalog.store import schema
from neuroncat.catalog.tasks.definitions import make_task
from neuroncat.catalog.tasks.variables import VARIABLES

TASKS = {
    "div": {"task": "div", "operands": (0, 150)},
    "long": {"task": "mul", "operands": (0, 999_999_999), "sample": 800},
    "negative": {
        "result": lambda a, b: a * b - 7,
        "operands": (-99_999, 99_999),
        "sample": 800,
        "moduli": [26],
        "variables": {"x10": lambda a, b: (a + 2 * b) % 41 - 20},
    },
    "months": {"task": "months"},
}
names = st.sampled_from(["a", "result", "a - b", "a + b", "x10", "a % 10 - b % 10", "abs(b) // 100"])
numbers = st.integers(-2, 2) | st.integers(-150, 400)
terms = st.one_of(
    st.builds(lambda name, ends: Range(name, *sorted(ends)), names, st.tuples(numbers, numbers)),
    st.builds(Range, names, st.none(), numbers),
    st.builds(Range, names, numbers, st.none()),
    st.builds(
        Digits, st.sampled_from(["a", "result"]), st.from_regex(r"[0-2_]{0,2}[0-9][0-9_]?", fullmatch=True)
    ),
    st.builds(OneOf, names, st.lists(numbers, min_size=1, max_size=4).map(tuple)),
    st.builds(Residues, names, st.just(10), st.sets(st.integers(0, 9), min_size=1, max_size=9).map(tuple)),
    st.builds(
        lambda name, modulus, start, length: Residues(
            name, modulus, tuple((start + i) % modulus for i in range(length))
        ),
        *(names, st.sampled_from([11, 15, 100]), st.integers(0, 99), st.integers(1, 10)),
    ),
    st.builds(
        lambda name, frequency, first, more: Wave(name, 19, frequency, first, (first + more) % 19),
        *(names, st.integers(1, 18), st.integers(0, 18), st.integers(1, 17)),
    ),
)


@cache
def grid(name):
    whole = make_task(**TASKS[name]).problems()
    problems = whole.take(np.sort(np.random.default_rng(0).permutation(len(whole))[:600]))
    database = duckdb.connect().execute(schema.text())
    own = problems["x10" if problems.task.variables else "a"]
    database.register("given", {"a": problems.a, "b": problems.b, "result": problems.result, "own": own})
    database.execute(
        "INSERT INTO prompts SELECT 'r', a, b, result, '', [], [], true, true, 0, '', MAP {'x10': own} FROM given"
    )
    return problems, database


def selected(database, query):
    return database.execute(f"SELECT a, b FROM {query} ORDER BY a, b").fetchall()


def pairs(problems, heuristic):
    chosen = problems.take(heuristic.mask(problems))
    return list(zip(chosen.a.tolist(), chosen.b.tolist(), strict=True))


def store(database, heuristics):
    database.execute("DELETE FROM stored_terms")
    columns = {name: [] for name in schema.columns()["stored_terms"]}
    for at, heuristic in enumerate(heuristics):
        for term in heuristic.terms:
            for name, values in columns.items():
                values.append((term.row | {"run": "r", "heuristic": str(at), "term": 0}).get(name))
    database.register("terms", pa.table(columns))
    database.execute("INSERT INTO stored_terms FROM terms")


def check_agreement(name, heuristics):
    problems, database = grid(name)
    store(database, heuristics)
    query = "SELECT heuristic::INTEGER, list((a, b) ORDER BY a, b) FROM prompt_heuristics GROUP BY 1"
    viewed = dict(database.execute(query).fetchall())
    for at, heuristic in enumerate(heuristics):
        assert selected(database, f"prompts WHERE {heuristic.sql}") == pairs(problems, heuristic), (
            heuristic.sql
        )
        assert viewed.get(at, []) == pairs(problems, heuristic), heuristic.sql
        assert [term_from_row(term.row).sql for term in heuristic.terms] == [
            term.sql for term in heuristic.terms
        ]


@settings(derandomize=True, deadline=None, max_examples=12)
@given(st.lists(st.lists(terms, min_size=1, max_size=2), min_size=8, max_size=8))
def test_sql_text_and_stored_terms_select_exactly_the_mask_on_either_side_of_zero(chosen):
    problems, database = grid("negative")
    written = [Heuristic(tuple(some)) for some in chosen]
    check_agreement("negative", Family("own", lambda _: written).on(problems))
    for heuristic in written:  # and as a user wrote it, before it was worded for this task
        if not any(isinstance(term, Digits) for term in heuristic.terms):
            assert selected(database, f"prompts WHERE {heuristic.sql}") == pairs(problems, heuristic)


@pytest.mark.parametrize("name", TASKS)
def test_the_rules_of_every_family_select_their_masks(name):
    problems = grid(name)[0]
    lists = (family.on(problems) for family in FAMILIES)
    some = [rule for rules in lists for rule in rules[:: len(rules) // 12 + 1]]
    check_agreement(name, some)
    assert max(len(rule.describe(problems.task).split()) for rule in some) <= 30


@pytest.mark.parametrize("name", ["long", "negative"])
def test_every_variable_has_one_value_in_numpy_in_sql_and_in_the_view(name):
    problems = grid(name)[0]
    exact = [int(problems[variable][7]) for variable in VARIABLES]
    check_agreement(name, [Heuristic.of(Range(*each, None)) for each in zip(VARIABLES, exact, strict=True)])


def test_a_residue_carries_on_below_zero_and_digits_ignore_the_sign():
    problems = grid("negative")[0]
    odd, three, ends = Family(
        "own", lambda _: [Residues("a", 2, (1,)), Residues("a", 10, (3,)), Digits("a", "3")]
    ).on(problems)
    values = problems.a.tolist()
    assert odd.mask(problems).tolist() == [value % 2 == 1 for value in values]
    assert three.mask(problems).tolist() == [value % 10 == 3 for value in values]
    assert ends.mask(problems).tolist() == [str(value).endswith("3") for value in values]
    assert (three.sql, three.english) == ("(a % 10 + 10) % 10 = 3", "a mod 10 is 3")


def test_a_wave_holds_where_its_words_say():
    wave, values = Wave("a", 113, 17, 100, 30), np.arange(113)
    assert wave.sql == "(17 * a) % 113 NOT BETWEEN 31 AND 99"
    assert wave.english == "a is in the top 39% of a wave of period 113/17 that peaks at 0.5"
    highest = np.argsort(-np.cos(2 * np.pi * (values - 0.5) * 17 / 113))[:44]
    assert sorted(highest) == values[wave.holds(values)].tolist()


def test_descriptions_use_the_tasks_words():
    days, months = make_task("weekdays"), make_task("months")
    assert (OneOf("a", (0, 1)) & Range("b", 0, 1)).describe(
        days
    ) == "a is Monday or Tuesday and b is from 0 to 1"
    assert Residues("result", 6, (1,)).describe(months) == "the result is February or August"
    assert Range("a", 1, 8).describe(months) == "a is from February to September"


def test_words_have_no_digits_and_no_carries():
    problems = make_task("weekdays").problems()
    rules = {family.name: family.on(problems) for family in FAMILIES}
    assert not [
        name for name in ("carry", "borrow", "comparison", "both_operands", "either_order") if rules[name]
    ]
    assert {rule.variable for rule in rules["digit_pattern"] + rules["modulo"]} == {"b"}
    assert {rule.variable for rule in rules["word_set"]} == {"a", "result"}


def test_rules_reach_every_digit_and_every_carry():
    problems = make_task("add", operands=(0, 999_999), sample=600).problems()
    masks = {
        rule.mask(problems).tobytes()
        for family in FAMILIES
        if not family.fine
        for rule in family.on(problems)
    }
    texts = [[f"{value:07}" for value in values] for values in (problems.a, problems.b, problems.result)]
    a, b, result = (np.array([list(map(int, text[::-1])) for text in some]).T for some in texts)
    for column in range(6):
        for digits in (a, b, result):
            assert (digits[column] == 7).tobytes() in masks
        carried = (a[column + 1] + b[column + 1]) % 10 != result[column + 1]
        assert carried.tobytes() in masks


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
        {"variable": "x'] OR true", "lo": 1},
        {"variable": "a - b", "pattern": "1"},
        {"variable": "a", "modulus": 19, "residues": [1, 2], "frequency": 5},
        {"variable": "a", "modulus": 19, "residues": [1], "frequency": "1 OR true"},
    ],
)
def test_terms_check_themselves(row):
    with pytest.raises(NeuroncatError, match="not a valid term"):
        term_from_row(row)


@pytest.mark.parametrize(("task", "operand_only"), [("add", True), ("larger", False)])
def test_the_result_by_another_name_is_no_operand(task, operand_only):
    problems, smaller = make_task(task, operands="0-9").problems(), Range("least(a, b)", 0, 3)
    assert (smaller & Range("a", 0, 5)).reads_only_operands(problems)
    assert (smaller & Range("greatest(a, b)", 5, 9)).reads_only_operands(problems) == operand_only
