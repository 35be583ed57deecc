"""A run's measurements as the catalog's tables."""

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from neuroncat.catalog.tasks.task import Problems
from neuroncat.ingest.arrow import blobs, ragged, table
from neuroncat.ingest.interventions.gradients import LeadGradients
from neuroncat.ingest.labels.rules import Rulebook
from neuroncat.ingest.model.network import Network
from neuroncat.ingest.prompts.scoring import Answers
from neuroncat.ingest.prompts.spans import GROUPS
from neuroncat.ingest.prompts.tokens import STOP, Prompts, token_texts
from neuroncat.ingest.run.ranking import Attribution
from neuroncat.ingest.run.sweep import Sweep
from neuroncat.ingest.run.top_neurons import Encoded, neighbours

TERM_COLUMNS = (
    "heuristic",
    "term",
    "variable",
    "lo",
    "hi",
    "modulus",
    "residues",
    "frequency",
    "pattern",
    "among",
)


def prompt_table(answers: Answers, correct: np.ndarray, held_out: np.ndarray) -> pa.Table:
    prompts, following = answers.prompts, answers.predicted[:, STOP]
    assert prompts.origin
    depth, problems = prompts.depth, prompts.problems
    in_prompt = depth < prompts.starts[:, None]
    return table(
        a=problems.a,
        b=problems.b,
        result=problems.result,
        text=pa.array(prompts.origin.texts(), pa.large_string()),
        token_ids=ragged(prompts.tokens, in_prompt),
        answer_ids=ragged(prompts.tokens, ~in_prompt & (depth < prompts.lengths[:, None])),
        correct=correct,
        held_out=held_out,
        next_id=pa.array(following, mask=following < 0),
        answer=pa.array(problems.answers(), pa.large_string()),
        variables=_own_variables(problems),
    )


def _own_variables(problems: Problems) -> pa.Array:
    names, count = list(problems.task.variables), len(problems)
    if not names:
        return pa.nulls(count)
    values = np.column_stack([problems[name] for name in names]).ravel()
    return pa.MapArray.from_arrays(np.arange(count + 1, dtype=np.int32) * len(names), names * count, values)


def prediction_table(swept: Sweep, place: int) -> pa.Table:
    answers, prompts = swept.answers, swept.answers.prompts
    having = prompts.having(place)
    return table(
        place=place,
        a=prompts.problems.a[having],
        b=prompts.problems.b[having],
        answer_id=prompts.answer(having, place),
        predicted_id=answers.predicted[having, place],
        answer_logit=answers.answer_logit[having, place],
        predicted_logit=answers.predicted_logit[having, place],
        mean_answer_logit=answers.mean_answer_logit[having, place],
        norm_scale=swept.norm_scale[having, place],
    )


def token_table(network: Network, swept: Sweep, weighted: np.ndarray) -> pa.Table:
    predicted = swept.answers.predicted
    ids = np.concatenate([weighted, np.setdiff1d(predicted[predicted >= 0], weighted)])
    index = np.arange(len(ids))
    return table(
        token_id=ids,
        token=token_texts(network.tokenizer, ids),
        is_answer=np.isin(ids, swept.answers.answer_tokens),
        weight_index=pa.array(index, mask=index >= len(weighted)),
    )


def head_table(network: Network, attribution: Attribution) -> pa.Table:
    place, layer, head = np.meshgrid(
        np.arange(len(attribution.head_direct)),
        network.attention_layers,
        np.arange(network.heads),
        indexing="ij",
    )
    return table(
        place=place,
        layer=layer,
        head=head,
        direct_logit=attribution.head_direct,
        effect=attribution.head_effect[0],
        held_out_effect=attribution.head_effect[1],
        **{f"attention_to_{group}": attribution.attention[..., at] for at, group in enumerate(GROUPS)},
    )


def grid_table(encoded: Encoded, top: Tensor, prompts: Prompts, place: int) -> pa.Table:
    size = prompts.problems.task.defined.size
    square = encoded.codes
    if square.shape[1] < size:
        cells = prompts.problems.cells[prompts.having(place)]
        square = square.new_zeros(len(square), size).index_copy_(
            1, torch.as_tensor(cells, device=top.device), square
        )
    layer, neuron = top.nonzero().T
    return table(
        place=place,
        layer=layer,
        neuron=neuron,
        low=encoded.low,
        step=encoded.step,
        cells=blobs(square.cpu().numpy()),
    )


def gradient_tables(sample: LeadGradients, prompts: Prompts, top: Tensor, place: int) -> dict[str, pa.Table]:
    reads = slice(*np.searchsorted(sample.place, [place, place + 1]))
    problems, values = (
        prompts.problems.take(sample.prompt[reads]),
        sample.values[reads][:, top].T.float().cpu().numpy(),
    )
    layer, neuron = top.nonzero().T
    return {
        "stored_samples": table(place=place, position=np.arange(len(problems)), a=problems.a, b=problems.b),
        "stored_gradients": table(
            place=place, layer=layer, neuron=neuron, gradients=ragged(values, np.ones(values.shape, bool))
        ),
    }


def similar_table(encoded: Encoded, top: Tensor, place: int, seed: int) -> pa.Table:
    others, correlation = neighbours(encoded.codes, seed)
    layer, neuron = top.nonzero().T
    row = torch.arange(len(others), device=top.device)[:, None].expand_as(others)
    rows = table(
        place=place,
        layer=layer[row],
        neuron=neuron[row],
        other_layer=layer[others],
        other_neuron=neuron[others],
        correlation=correlation,
    )
    return rows.filter((correlation != 0).flatten().cpu().numpy())  # a constant grid is like no other


def name_heuristics(book: Rulebook, tables: dict[str, pa.Table]) -> dict[str, pa.Table]:
    """Replace rulebook indices by text, and describe the heuristics that are used."""
    indices = {
        name: rows["heuristic"].to_numpy()
        for name, rows in tables.items()
        if "heuristic" in rows.column_names
    }
    used = np.unique(np.concatenate(list(indices.values())))
    rules = [book.rules[index] for index in used]
    texts = pa.array([rule.heuristic.sql for rule in rules], pa.string())
    named = {
        name: tables[name]
        .drop_columns("heuristic")
        .append_column(
            "heuristic", pa.DictionaryArray.from_arrays(np.searchsorted(used, column).astype(np.int32), texts)
        )
        for name, column in indices.items()
    }
    terms = [
        {"heuristic": rule.heuristic.sql, "term": at, **term.row}
        for rule in rules
        for at, term in enumerate(rule.heuristic.terms)
    ]
    described = table(
        heuristic=texts,
        family=[rule.family for rule in rules],
        variable=[rule.heuristic.variable for rule in rules],
        description=[rule.heuristic.describe(book.problems.task) for rule in rules],
        prompts=[rule.prompts for rule in rules],
    )
    stored_terms = table(**{column: [term.get(column) for term in terms] for column in TERM_COLUMNS})
    return tables | named | {"heuristics": described, "stored_terms": stored_terms}
