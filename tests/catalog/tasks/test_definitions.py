"""Tasks from names, files and keywords, against plain Python."""

import calendar
import tracemalloc
from datetime import date, timedelta

import numpy as np
import pytest

from neuroncat import NeuroncatError, make_task
from neuroncat.catalog.store.grids import Grid
from neuroncat.catalog.tasks.asking import find_problem, read_pair
from neuroncat.catalog.tasks.folds import folded
from neuroncat.catalog.tasks.templates import Template


def table(task):
    problems = task.problems()
    pairs = zip(task.a.texts(problems.a), task.b.texts(problems.b), strict=True)
    return dict(zip(pairs, problems.answers(), strict=True))


@pytest.mark.parametrize(
    ("name", "plain"),
    [
        ("+", lambda a, b: a + b),
        ("sub", lambda a, b: a - b if a >= b else None),
        ("times", lambda a, b: a * b),
        ("div", lambda a, b: a // b if a >= 0 < b else None),
        ("remainder", lambda a, b: a % b if a >= 0 < b else None),
        ("add-mod-19", lambda a, b: (a + b) % 19),
        ("larger", max),
    ],
)
def test_built_in_tasks_on_numbers(name, plain):
    pairs = [(a, b) for a in range(-12, 13) for b in range(-12, 13) if plain(a, b) is not None]
    assert table(make_task(name, operands="-12-12")) == {(str(a), str(b)): str(plain(a, b)) for a, b in pairs}


def test_weekdays_and_months_follow_the_calendar():
    days = [(date(2024, 1, first), later) for first in range(1, 8) for later in range(1, 31)]
    assert table(make_task("weekdays")) == {
        (f"{day:%A}", str(later)): f"{day + timedelta(later):%A}" for day, later in days
    }
    year = list(calendar.month_name)[1:]
    assert table(make_task("months", operands="1-5")) == {
        (month, str(later)): (year * 2)[at + later] for at, month in enumerate(year) for later in range(1, 6)
    }


@pytest.mark.parametrize(
    ("given", "values"),
    [
        ("3..5", [3, 4, 5]),
        ("-3 to -1", [-3, -2, -1]),
        ("-3--2", [-3, -2]),
        ("0-25 by 10", [0, 10, 20]),
        ("7, 2,10-11", [2, 7, 10, 11]),
        ((2, 4), [2, 3, 4]),
        ([4, 2], [2, 4]),
        (range(9, 0, -4), [1, 5, 9]),
    ],
)
def test_ways_to_give_values(given, values):
    assert make_task("add", operands=given).b.codes.tolist() == values


@pytest.mark.parametrize("given", ["1,000-9,999", "9-1", "0-9 by 0", "1.5-3", "2,2", [], [1, "x"], "0-9999"])
def test_values_that_are_refused(given):
    with pytest.raises(NeuroncatError):
        make_task("add", operands=given)


def test_moduli_follow_from_the_task():
    assert make_task("add").moduli == make_task(result=lambda a, b: a * b, operands="0-9").moduli == ()
    assert make_task("add-mod-113").moduli == (113,) and make_task("months").moduli == (12,)
    assert make_task(result=lambda a, b: (a - b) % 23, operands="0-22").moduli == (23,)


def test_a_file_as_windows_saves_it(tmp_path):
    lines = [
        'template = "{a} é {b}"',
        'a = ["x", "y"]',
        "b = [5, -5]",
        "result = 'if(b > 0 OR a = 1, a, NULL)'",
    ]
    (path := tmp_path / "add.toml").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    task = make_task(path)
    assert table(task) == {("x", "5"): "0", ("y", "-5"): "1", ("y", "5"): "1"}
    assert task.templates == ("{a} é {b}",) and task.name == "add" and task.operator is None


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('a = "0-3"\nresult = "a"', "the key 'b' is missing"),
        ('a = "0-3"\nb = "0-3"\nresults = "a"', "unknown key 'results': did you mean result"),
        ("a = 0-3", "not a TOML file"),
        ('a = ["x", "x"]\nb = "0-3"\nresult = "a"', "a lists 'x' twice"),
        ('a = ["00", "01"]\nb = ["1", "2"]\nresult = "a + b"', "b lists numbers in quotes"),
        ('a = "0-3"\nb = "0-3"\nresult = 3', "result must be SQL in quotes"),
        ('a = "0-3"\nb = "0-3"\nresult = "a"\ntemplate = "{a}="', "has no {b}"),
        ('a = "0-3"\nb = "0-3"\nresult = "a + c"', "there is no column 'c'"),
        ("""a = "0-3"\nb = "0-3"\nresult = "(SELECT size FROM read_text('OWN'))" """, "disabled"),
    ],
)
def test_a_bad_file_gets_one_line(tmp_path, text, cause):
    (path := tmp_path / "task.toml").write_text(text.replace("OWN", path.as_posix()))
    with pytest.raises(NeuroncatError, match=cause) as refusal:
        make_task(path)
    assert str(refusal.value).startswith(str(path)) and "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"result": lambda a, b: a / 2}, "gives 0.5 for a = 1, b = 0"),
        ({"result": lambda a, b: a // b}, "fails for a = 0, b = 0"),
        ({"result": lambda a, b: "yes"}, "words belong in `answers`"),
        ({"result": lambda a, b: 10**19}, "too large"),
        ({"result": lambda a, b: None}, "fewer than two prompts"),
        ({"result": max, "answers": ["x", "y", "z"]}, "the result 3, of a = 0, b = 3, has no answer text"),
        ({"result": lambda a, b: -a, "answers": ["x", "y"]}, "the result -1"),
        ({"result": lambda a, b: a < b, "answers": ["x", " x"]}, "'x' twice"),
        ({"result": max, "variables": {"odd": lambda a, b: a % 2 or None}}, "odd has no value for a = 0"),
        ({"result": max, "variables": {"a'": max}}, "needs a name"),
    ],
)
def test_results_that_are_refused(keys, cause):
    with pytest.raises(NeuroncatError, match=cause):
        make_task(operands="0-3", **keys)


def test_a_template_must_suit_its_task():
    modular = make_task("add-mod-7")
    assert Template.find("bare", modular).fill(modular.problems())[-2] == "(6+5)%7="
    assert Template.find("few-shot", make_task("larger")).text.startswith(
        "max(27, 61) = 61\nmax(73, 38) = 73\n"
    )
    with pytest.raises(NeuroncatError, match="no sign"):
        Template("{a}{op}{b}=").check_suits(modular)
    with pytest.raises(NeuroncatError, match="cannot ask"):
        Template.find("bare", make_task(result=max, operands="0-3"))


@pytest.mark.parametrize("digits", [4, 9])
def test_a_sample_covers_every_digit_and_residue_in_little_memory(digits):
    tracemalloc.start()
    task = make_task("add", operands=(10 ** (digits - 1), 10**digits - 1), sample=10_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    values = task.a.codes.tolist()
    assert peak < 50e6 and 9_500 < len(task.problems()) < 10_500 and len(values) < 150
    for column, written in enumerate(zip(*map(str, values), strict=True)):
        counts = [written.count(digit) for digit in "0123456789"[column == 0 :]]
        assert min(counts) >= 0.75 * np.mean(counts)
    for modulus in (*range(2, 14), 15, 20, 25, 50, 100):
        assert len({value % modulus for value in values}) == modulus


def test_a_sample_follows_its_seed_and_leaves_a_short_axis_whole():
    first, again, other = (
        make_task("weekdays", operands="1-9999", sample=700, seed=seed) for seed in (0, 0, 1)
    )
    assert first.identity == again.identity != other.identity and first.defined.shape == (7, 100)
    assert make_task("add", sample=10**6).identity == make_task("add").identity


def test_folding_takes_means():
    problems = make_task("add", operands="100-999", sample=2000).problems()
    grid = Grid.of(problems, problems.result)
    for fold, group in (("last digit", lambda x: x % 10), ("size", lambda x: x - x % 50)):
        found = folded(grid, fold)
        for (row, column), value in np.ndenumerate(found.values):
            members = problems.result[
                (group(problems.a) == found.a[row]) & (group(problems.b) == found.b[column])
            ]
            assert value == pytest.approx(members.mean()) if len(members) else np.isnan(value)
    days = make_task("weekdays").problems()
    assert folded(Grid.of(days, days.b), "last digit").values[6].tolist() == [20, *range(11, 20)]


@pytest.mark.parametrize(
    ("name", "text", "pair"),
    [
        ("add", "36+59", (36, 59)),
        ("add", " 36 + -59 =", (36, -59)),
        ("add", "2 plus 3", (2, 3)),
        ("mul", "6X7=?", (6, 7)),
        ("sub", "9 − 2", (9, 2)),
        ("sub", "-9--2", (-9, -2)),
        ("div", "45 divided by 8", (45, 8)),
        ("larger", "MAX(3,4)", (3, 4)),
        ("add-mod-7", "3, 4", (3, 4)),
        ("weekdays", "friday + 12", (4, 12)),
        *(("add", text, None) for text in ("1.5 + 2", "1 + 2 + 3", "3 6 + 5", "2 - 3", "")),
    ],
)
def test_problems_as_people_type_them(name, text, pair):
    assert read_pair(make_task(name), text) == pair


def test_a_built_in_task_reaches_beyond_its_grid(shared_catalog):
    assert find_problem(shared_catalog, "1200 + -34")[1].result.tolist() == [1166]
    with pytest.raises(NeuroncatError, match="no run with the operator mul"):
        find_problem(shared_catalog, "6 x 7")
