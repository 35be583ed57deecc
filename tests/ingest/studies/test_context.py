import naive


def test_choosing_and_judging_use_separate_prompts_that_the_model_gets_right(context, shared_adding):
    rows = shared_adding.sql("SELECT token_ids || answer_ids AS ids, held_out, correct FROM prompts")
    stored = {tuple(row["ids"]): (row["held_out"], row["correct"]) for row in rows}
    for held_out, half in enumerate(context("patching", sample=20).halves):
        examples = naive.examples(half)
        assert len(examples) == 20 and all(x.answer != x.other.answer for x in examples)
        assert {stored[tuple(y.ids)] for x in examples for y in (x, x.other)} == {(held_out, True)}
