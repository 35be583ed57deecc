import json
from dataclasses import astuple

import pytest

from neuroncat import NeuroncatError
from neuroncat.catalog.tasks.pairs import PairsFile

HEADER = "prompt,counterfactual,answer,counterfactual_answer"


@pytest.fixture
def read(tmp_path):
    def from_text(text):
        path = tmp_path / "mes données.csv"
        path.write_bytes(text.encode())
        return PairsFile.read(path)

    return from_text


def test_a_spreadsheets_file_is_the_same_pairs_with_their_spaces(read):
    plain = read(f'{HEADER},a\n"1, 2 = ","1, 3 = ", 3, 4,1\n"x\n5 =","x\n6 =",5,6,5\n')
    saved = read(
        "\ufeffMy pairs;;;;;\r\n\r\nPrompt;Counterfactual;ANSWER;Counterfactual answer;A;\r\n"
        '1, 2 = ;1, 3 = ; 3; 4;1;\r\n;;;;;\r\n"x\r\n5 =";"x\r\n6 =";5;6;5;\r\n'
    )
    assert saved.hash == plain.hash != read(f"{HEADER}\na,b,c,d\ne,f,g,h\n").hash
    assert [(pair.prompt, pair.answer) for pair in saved.pairs] == [("1, 2 = ", " 3"), ("x\n5 =", "5")]


def test_a_cell_names_the_last_whole_word_and_equal_cells_take_turns(read):
    sheet = read(
        f"{HEADER},a,b\n3 + 3 = 6; 3 + 36 =,x,39,1,3,36\n5 + 5 = 10; 5 + 5 =,y,10,1,5,5\nunhappy,z,a,b,happy,\n"
    )
    assert [pair.spans for pair in sheet.pairs] == [
        {"a": (11, 12), "b": (15, 17)},
        {"a": (12, 13), "b": (16, 17)},
        {"a": (2, 7)},
    ]


def test_a_column_of_remarks_is_set_aside(read):
    sheet = read(f"{HEADER},remarks,who\nJo is,b,1,2,checked,Jo\nAl is,b,1,2,,Al\n")
    assert (sheet.groups, sheet.ignored) == (["who"], ["remarks"])


@pytest.mark.parametrize(
    ("column", "cells"), [("ID", "12"), ("Unnamed: 0", "12"), ("n", "01"), ("carry", "10"), ("carry", "11")]
)
def test_row_numbers_and_flags_are_no_token_group(read, column, cells):
    assert read(f"{column},{HEADER}\n{cells[0]},1+20=,1+3=,21,4\n{cells[1]},10+2=,2+6=,12,8\n").groups == []


def test_operands_are_groups_even_as_zero_and_one_or_as_floats(read):
    sheet = read(f"{HEADER},a,b\n0+12=,x,12,4,0,12.0\n1+5=,y,6,8,1,\n")
    assert [pair.spans for pair in sheet.pairs] == [{"a": (0, 1), "b": (2, 4)}, {"a": (0, 1)}]


def test_json_is_taken_as_it_stands(read):
    rows = [("a\\n", "b\n", "4.0", 5.0), ("c", "d", "6.0", 7)]
    sheet = read("\n".join(json.dumps(dict(zip(HEADER.split(","), row, strict=True))) for row in rows))
    assert astuple(sheet.pairs[0])[1:5] == ("a\\n", "b\n", "4.0", "5")


def test_no_prompt_is_in_both_halves_even_as_a_mirror_image(read):
    lines = [f"p{n},q{n},1,2\nq{n},p{n},2,1\np{n},r{n},1,3\np{n},q{n},1,2\n" for n in range(10)]
    sheet = read(f"{HEADER}\n{''.join(lines)}")
    for seed in range(5):
        fitting, held_out = (
            {text for pair in half for text in (pair.prompt, pair.counterfactual)}
            for half in sheet.halves(seed)
        )
        assert len(fitting) == len(held_out) == 15 and not fitting & held_out
    assert len(sheet.pairs) == 30


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prompt,answer\na,b\n", "no header line"),
        (f"{HEADER}\n", "at least two"),
        (f"{HEADER}\na,b,1,2\nb,a,2,1\n", "at least two"),
        (f"{HEADER}\na,b,1,2\nc,d, ,2\n", "line 3: the answer is empty"),
        (f"{HEADER}\na,b,1,1\n", "line 2: the counterfactual needs"),
        (f"{HEADER},x\nJo,b,1,2,Jo\nAl,b,1,2,Jo\n", "line 3: the x 'Jo' is not in the prompt"),
        (f"{HEADER}\na, b, 1, 2\nc, d, 1, 2\n", "a space after each separator"),
        (f'{HEADER}\na, b, 1, 2\nc, d, 1, 2\ne,"f, g",1,2\n', "a space after each separator"),
        (f'{HEADER}\na,b,1,2\n"c,d,1,2\n"e",f,1,2\n', "line 3: check its quotes"),
        (f"{HEADER},x,y\na c,b,1,2,a,a\n", "not in the prompt 2 times"),
        (f"{HEADER}\na,b,1,2\nQ\\nA,d,1,2\n", "line 3: the prompt holds .n"),
        (f"{HEADER}\na,b,1,2.0\nc,d,1,3.0\n", "every counterfactual_answer has empty decimals"),
        (f"{HEADER},rest\na,b,1,2,a\n", "cannot be named 'rest'"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(read, text, message):
    with pytest.raises(NeuroncatError, match=message):
        read(text)


def test_no_held_out_pair_mirrors_a_fitting_one(tmp_path):
    rows = [f"{a}+1=,{b}+1=,{a + 1},{b + 1}" for a in range(12) for b in range(12) if a != b]
    (tmp_path / "all.csv").write_text(
        "\n".join(["prompt,counterfactual,answer,counterfactual_answer", *rows])
    )
    fitting, held_out = PairsFile.read(tmp_path / "all.csv").halves(0)
    assert held_out
    assert not {(pair.prompt, pair.counterfactual) for pair in held_out} & {
        (pair.counterfactual, pair.prompt) for pair in fitting
    }
