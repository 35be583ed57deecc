import json

import numpy as np
import pytest
import tiny
import torch

from neuroncat.catalog.merge import merge
from neuroncat.catalog.store.reader import Catalog
from neuroncat.ingest import replay
from neuroncat.ingest.progress import QUIET

DIGITS = tiny.tokenizer().encode("0123456789")


def predictions(catalog, place, rows, condition="true", limit=None):
    """[prompts, layers, neurons], by SQL on each label's own text."""
    means = catalog.arrays(f"FROM neurons WHERE place = {place} ORDER BY layer, neuron")["fitting_mean"]
    values = np.tile(means.reshape(2, -1), (len(rows), 1, 1))
    query = (
        f"FROM neuron_labels WHERE place = {place} AND NOT is_echo AND {condition} ORDER BY contribution DESC"
    )
    for label in catalog.sql(query)[:limit]:
        holds = f"({label['heuristic']})::INT"
        found = catalog.arrays(
            f"SELECT {holds} - avg({holds}) FILTER (NOT held_out) OVER () AS swing, held_out FROM prompts"
            f" WHERE len(answer_ids) > {place} ORDER BY a, b"
        )
        values[:, label["layer"], label["neuron"]] += label["coefficient"] * found["swing"][found["held_out"]]
    return torch.as_tensor(values)


def says(model, row, place, values):
    def edit(layer, neurons):
        neurons[-2 - place] = values[layer]

    logits = tiny.plain_pass(model, row["token_ids"] + row["answer_ids"], None if values is None else edit)[0]
    return DIGITS[logits[-2 - place, DIGITS].argmax()]


@pytest.mark.parametrize("tens_vary", [False, True])
def test_each_arm_matches_plain_hooks(adder, trained, catalog, tens_vary):
    """On 0-9 every tens digit is 1, so that place is left intact."""
    model, catalog = (tiny.model(), catalog) if tens_vary else (adder[0], trained)
    found = {
        (row["place"], row["arm"], row["labels"]): row for row in replay(catalog, labels=8, progress=QUIET)
    }
    operands_only = "NOT regexp_matches(heuristic, 'result| [-+] |^a( % 10)? [<>=]+ b')"
    whole = {}
    for place in (0, 1) if tens_vary else (0,):
        rows = catalog.sql(f"FROM prompts WHERE held_out AND len(answer_ids) > {place} ORDER BY a, b")
        with catalog.session():
            arms = {
                ("intact", None): [None] * len(rows),
                ("means", None): predictions(catalog, place, rows, "false"),
                ("labels", 8): predictions(catalog, place, rows, limit=8),
                ("labels", None): predictions(catalog, place, rows),
                ("operand_labels", None): predictions(catalog, place, rows, operands_only),
            }
        for arm, values in arms.items():
            right = [
                says(model, row, place, own) == row["answer_ids"][-1 - place]
                for row, own in zip(rows, values, strict=True)
            ]
            assert (found[place, *arm]["accuracy"], found[place, *arm]["prompts"]) == (
                pytest.approx(np.mean(right)),
                len(rows),
            )
            whole.setdefault(arm, set()).update(
                (row["a"], row["b"]) for row, hit in zip(rows, right, strict=True) if not hit
            )
    held_out = catalog.sql("FROM prompts WHERE held_out")
    if not tens_vary:
        assert {place for place, *_ in found} == {0, None}
        assert found[0, "means", None]["high"] < found[0, "intact", None]["low"]
        for row in (row for row in held_out if row["result"] >= 10):
            if tiny.plain_pass(model, row["token_ids"])[0][-1].argmax() != row["answer_ids"][0]:
                whole = {arm: wrong | {(row["a"], row["b"])} for arm, wrong in whole.items()}
    for arm, wrong in whole.items():
        assert found[None, *arm]["accuracy"] == pytest.approx(1 - len(wrong) / len(held_out))


def test_the_command_stores_its_rows_once_and_they_merge(trained, command, tmp_path):
    for _ in range(2):
        code, out, _ = command(
            "replay", "--place", 0, "--labels", "3,9", "--format", "json", "--db", trained.path
        )
    rows, merged = json.loads(out), Catalog(tmp_path / "merged.duckdb")
    merge(merged, trained)
    assert code == 0 and [row["labels"] for row in rows if row["arm"] == "labels"] == [3, 9, None]
    assert len(merged.sql("FROM replay_results")) == len(rows)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--labels", "0"], "--labels must be"),
        (["--place", "4"], "places 0-1"),
        (["--place", "1"], "the same token at place 1"),
        (["nothing"], "no bag named"),
    ],
)
def test_bad_input_gets_one_line(trained, command, arguments, cause):
    code, out, err = command("replay", *arguments, "--db", trained.path)
    assert (code, out, err.count("\n")) == (1, "", 1) and cause in err


def test_it_says_when_no_prompt_has_a_partner(trained, command):
    code, out, err = command("replay", "--sample", 1, "--labels", 1, "--db", trained.path)
    assert code == 0 and "other_prompt" not in out and "The units digit has no other_prompt arm" in err
