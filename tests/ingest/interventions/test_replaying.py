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


def test_each_arm_matches_plain_hooks(adder, trained):
    found = {
        (row["place"], row["arm"], row["labels"]): row for row in replay(trained, labels=8, progress=QUIET)
    }
    operands_only = "NOT regexp_matches(heuristic, 'result| [-+] |^a( % 10)? [<>=]+ b')"
    whole = {}
    for place in (0, 1):
        rows = trained.sql(f"FROM prompts WHERE held_out AND len(answer_ids) > {place} ORDER BY a, b")
        with trained.session():
            arms = {
                ("intact", None): [None] * len(rows),
                ("means", None): predictions(trained, place, rows, "false"),
                ("labels", 8): predictions(trained, place, rows, limit=8),
                ("labels", None): predictions(trained, place, rows),
                ("operand_labels", None): predictions(trained, place, rows, operands_only),
            }
        for arm, values in arms.items():
            right = [
                says(adder[0], row, place, own) == row["answer_ids"][-1 - place]
                for row, own in zip(rows, values, strict=True)
            ]
            assert (found[place, *arm]["accuracy"], found[place, *arm]["prompts"]) == (
                pytest.approx(np.mean(right)),
                len(rows),
            )
            whole.setdefault(arm, set()).update(
                (row["a"], row["b"]) for row, hit in zip(rows, right, strict=True) if not hit
            )
    for arm, wrong in whole.items():
        assert found[None, *arm]["accuracy"] == pytest.approx(1 - len(wrong) / 50)
    assert found[0, "means", None]["high"] < found[0, "intact", None]["low"]
    assert (1, "other_prompt", None) not in found  # every tens digit here is 1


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
        (["nothing"], "no bag named"),
    ],
)
def test_bad_input_gets_one_line(trained, command, arguments, cause):
    code, out, err = command("replay", *arguments, "--db", trained.path)
    assert (code, out, err.count("\n")) == (1, "", 1) and cause in err
