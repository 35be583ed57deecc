"""Places, units and refusals in plain words."""

from dataclasses import replace

import pytest

from neuroncat.catalog import compose
from neuroncat.catalog.errors import NeuroncatError
from neuroncat.catalog.places import name_places, place_names, readable
from neuroncat.catalog.store import console
from neuroncat.catalog.store.rows import Rows


@pytest.mark.parametrize(
    ("tokens", "words", "names"),
    [
        ([["1", "2"], ["3", " 4"]], None, ["units digit", "tens digit"]),
        ([["1"], ["3", " -", " "], [" -"]], None, ["units digit", "tens digit or sign", "sign"]),
        ([["1", "23"], ["4"], ["5"]], None, ["last token", "2nd-last token", "3rd-last token"]),
        ([["1"], ["23"], ["4"]], None, ["units digit", "2nd-last token", "3rd-last token"]),
        ([["0", "1"], ["1"]], ("0", "1", "10"), ["last token", "2nd-last token"]),  # in binary
        ([[" 17", " 18"]], None, ["answer"]),
    ],
)
def test_a_place_is_called_a_digit_only_where_it_is_one(shared_catalog, tokens, words, names):
    assert name_places(replace(shared_catalog.task(), answers=words), tokens) == names


def test_a_table_names_places_and_units_and_other_formats_do_not(command, shared_catalog):
    names = place_names(shared_catalog, shared_catalog.run())
    shown = readable(Rows([{"place": 1, "neuron": 7}, {"place": None, "neuron": 8}]), names, "feature")
    assert shown == [{"place": "1: tens digit", "feature": 7}, {"place": None, "feature": 8}]
    table, as_csv = (
        command("heuristics", "--place", 0, "--format", form, "--db", shared_catalog.path)[1].splitlines()
        for form in ("table", "csv")
    )
    assert table[2].startswith("0: units digit ") and as_csv[1].startswith("0,")


@pytest.mark.parametrize(
    ("use", "refusal"),
    [
        (
            lambda catalog: catalog.matching("ends in seven"),
            "on prompts, such as 'ends in 3' .* no column 'seven'$",
        ),
        (lambda catalog: catalog.matching("text::INT > 3"), "on prompts, .*: Could not convert"),
        (lambda catalog: compose.where(catalog, "famly = 3"), "on neuron_labels, .* did you mean 'family'"),
        (
            lambda catalog: console.try_condition(catalog, "ends in seven", "prompts", "tiny"),
            "on prompts, .* 'seven'$",
        ),
    ],
)
def test_a_bad_condition_is_refused_in_plain_words(shared_catalog, use, refusal):
    with shared_catalog.session(), pytest.raises(NeuroncatError, match=f"^'.*' is not a condition {refusal}"):
        use(shared_catalog)
