import duckdb
import numpy as np
import pandas as pd
import pytest

from neuroncat import NeuroncatError
from neuroncat.catalog.heuristics.families import FAMILIES
from neuroncat.catalog.tasks import phrases
from neuroncat.catalog.tasks.definitions import make_task

SIGNED = make_task("add", operands=(-12, 25))


def masks(task, texts):
    """[texts, problems], by DuckDB."""
    problems, conditions = task.problems(), [phrases.as_sql(text, task) for text in texts]
    assert [text for text, sql in zip(texts, conditions, strict=True) if not phrases.is_plain(sql)] == []
    with duckdb.connect() as connection:
        connection.register(
            "p", pd.DataFrame({name: problems[name] for name in ("a", "b", "result", *task.variables)})
        )
        own = ", ".join(f"'{name}': {name}" for name in task.variables)
        query = (
            f"SELECT {', '.join(conditions)} FROM (SELECT a, b, result, MAP {{{own}}} AS variables FROM p)"
        )
        return np.array(list(connection.execute(query).fetchnumpy().values()))


@pytest.mark.parametrize(
    "task",
    [
        SIGNED,
        make_task("add", operands="100-9999", sample=400),
        make_task("weekdays"),
        make_task("add-mod-19"),
        make_task(
            result=lambda a, b: a // 3,
            a="0-30",
            b="0-5",
            template="{a} {b}",
            variables={"gap": lambda a, b: a - b},
        ),
    ],
    ids=str,
)
def test_the_words_of_every_kind_of_rule_mean_its_prompts(task):
    problems, random = task.problems(), np.random.default_rng(0)
    listed = (family.on(problems) for family in FAMILIES)
    rules = [some[at] for some in listed for at in random.permutation(len(some))[:12]]
    found = masks(task, [f"High when {rule.describe(task)}" for rule in rules])
    wrong = [
        rule.describe(task)
        for rule, mask in zip(rules, found, strict=True)
        if (mask != rule.mask(problems)).any()
    ]
    assert len(rules) > 50 and wrong == []


def test_short_phrases_and_sql_however_spaced():
    a, b, result = (SIGNED.problems()[name] for name in ("a", "b", "result"))
    expected = {
        "ends in 7": abs(result) % 10 == 7,
        "The answer ENDS  IN 2, 6 or 17.": np.isin(abs(result) % 10, (2, 6)) | (abs(result) == 17),
        "last digit is 7": abs(result) % 10 == 7,
        "result%10=7": np.fmod(result, 10) == 7,
        "result mod 10 = 7": result % 10 == 7,
        "(a + 1) mod 3 = 0": (a + 1) % 3 == 0,
        "a and b are even": (a % 2 == 0) & (b % 2 == 0),
        "a is odd or b is above a and at most 3": (a % 2 == 1) | (b > a) & (b <= 3),
        "a does not end in 1 and is not negative": (abs(a) % 10 != 1) & (a >= 0),
        "b is 1,3, 100": np.isin(b, (1, 3, 100)),
        "b between -3 and 4": (b >= -3) & (b <= 4),
        "low unless a<b": a >= b,
        "Echo of the written tokens: high when the result is 3 or 4": np.isin(result, (3, 4)),
    }
    found = masks(SIGNED, list(expected))
    assert [text for text, mask in zip(expected, found, strict=True) if (mask != expected[text]).any()] == []


def test_other_sql_is_left_alone_and_an_impossible_phrase_is_refused():
    assert phrases.as_sql("result is 1,200", SIGNED) == "result is 1,200"
    for text in ("text LIKE '1 mod 2%'", "if(a > 3, b, a) = 2", "a is null", "len(range(a)) > 3"):
        assert phrases.as_sql(text, SIGNED) == text and not phrases.is_plain(text)
    with pytest.raises(NeuroncatError, match="12 cannot be the remainder of a division by 10"):
        phrases.as_sql("a mod 10 is 12", SIGNED)
