"""Why the model gave its answer to one prompt: what each neuron added directly to each answer token.

    direct_logit = activation * weight on the token / norm scale

Much of that raises every answer token alike, so neurons are ranked by their `lead`: the part that sets
the token above its rival. The rival is the average answer token or, for a wrong token, the right one.

When the model runs, the leading parts also get their total effect: the fall in the token's lead when that part
alone is set to its mean. It counts every path, and only what varies from prompt to prompt.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from neuroncat.catalog.errors import NeedsModelError, NeuroncatError, check_count, option
from neuroncat.catalog.places import name_places
from neuroncat.catalog.store.grids import decode
from neuroncat.catalog.store.reader import Catalog, RunName
from neuroncat.catalog.store.rows import Row, Rows, one_line, printable
from neuroncat.catalog.store.runs import Run, for_unit
from neuroncat.catalog.tasks.asking import find_problem
from neuroncat.catalog.tasks.task import Problems

COUNT = 5  # neurons shown that raised a token, and as many that lowered it
READING = (
    "These are direct paths to the logits only: a part that acts through later layers can be missing, or have the"
    " other sign."
)
READING_TOTALS = (
    "direct_logit and lead are direct paths to the logits. total counts every path: it is the measured fall in the"
    " lead when that part alone is set to its mean."
)
READING_LABELS = (
    "A label in brackets is not active on this prompt. BREAKS: here the neuron goes against that label."
)


@dataclass(frozen=True, eq=False)
class Contributions:
    """Neurons or heads, each an element of these arrays."""

    kind: str
    layer: np.ndarray
    index: np.ndarray
    activation: np.ndarray  # NaN for a head
    direct_logit: np.ndarray
    lead: np.ndarray
    total: np.ndarray | None = None  # NaN where it was not measured


@dataclass(frozen=True, eq=False)
class TokenExplanation:
    place: int
    token: str  # what the model predicts, given the right tokens before it
    right_token: str
    logit: float
    lead: float
    parts: list[Contributions]


@dataclass(frozen=True, eq=False)
class Explanation:
    run: Run
    problem: Problems
    answer: str  # the model's. The catalog knows it up to its first wrong token, and then has "..."
    correct: bool
    tokens: list[TokenExplanation]  # in reading order
    live: bool  # the model was run, so every neuron and head is covered

    @property
    def headline(self) -> str:
        [asked], [answer] = self.problem.questions(), self.problem.answers()
        verdict = "right" if self.correct else f"wrong, it is {answer}"
        return printable(f"{asked}: the model says {self.answer} ({verdict})")

    @property
    def place_names(self) -> list[str]:
        """Of this answer, which may be longer than any of the run's."""
        return name_places(self.problem.task, [[token.right_token] for token in reversed(self.tokens)])

    def __repr__(self) -> str:
        return one_line(f"Explanation of {self.headline}")

    def at(self, place: int) -> TokenExplanation:
        if not 0 <= place < len(self.tokens):
            raise NeuroncatError(f"this answer has places 0-{len(self.tokens) - 1}, not {place}")
        return self.tokens[-1 - place]

    def rows(self, catalog: Catalog, count: int = COUNT) -> Rows:
        """For each token: the parts that raised and lowered it most, then the rest. They add up to its logit.

        With total effects, there are also as many parts by those.
        """
        check_count(count, option("count"))
        columns = [name for name in _COLUMNS if self.live or name != "total"]
        rows = Rows(row for token in self.tokens for row in _token_rows(token, count)).select(*columns)
        _add_labels(catalog, self, [row for row in rows if row["part"] == "neuron"])
        return rows

    def describe(self, catalog: Catalog, count: int = COUNT) -> str:
        lines = [self.headline, READING_TOTALS if self.live else READING]
        lines.append(for_unit(READING_LABELS, self.run.unit))
        lines += filter(None, [printable(catalog.left_out(self.run))])
        rows = self.rows(catalog, count)
        for at, token in enumerate(self.tokens):
            if any(earlier.token != earlier.right_token for earlier in self.tokens[:at]):
                written = "".join(earlier.right_token for earlier in self.tokens[:at])
                lines.append(
                    f"\nThe model went wrong before this token, so it is fed the right {written!r} instead."
                )
            lines.append(
                f"\nThe {self.place_names[token.place]} (place {token.place}): {token.token!r} has logit {token.logit:.2f},"
                f" a lead of {token.lead:.2f} over {rival_of(token.token, token.right_token)}"
            )
            of_token = (
                row | {"part": for_unit(row["part"], self.run.unit), "labels": _shortened(row)}
                for row in rows
                if row["place"] == token.place
            )
            lines.append(Rows(of_token, rows.columns[2:-1]).to_table().rstrip())
        return "\n".join(lines) + "\n"


_COLUMNS = (
    *("place", "token", "part", "layer", "index"),
    *("activation", "direct_logit", "lead", "total", "labels", "breaks_label"),
)


def explain(catalog: Catalog, text: str, run: RunName = None) -> Explanation:
    """From the stored grids of the top neurons. Raises `NeedsModelError` if they cannot answer."""
    with catalog.session():
        run, problem = find_problem(catalog, text, run)
        at = {"run": run.run, **problem.operands}
        prompt = catalog.sql("FROM prompts WHERE run = $run AND a = $a AND b = $b", **at)
        if not prompt or not run.linear_writes:
            raise NeedsModelError(f"the stored grids of run {run.run} do not cover {text.strip()!r}")
        predictions = catalog.sql(
            "FROM predictions WHERE run = $run AND a = $a AND b = $b ORDER BY place DESC", **at
        )
        tokens = {row["token_id"]: row for row in catalog.sql("FROM tokens WHERE run = $run", run=run.run)}
        explained = [_stored_token(catalog, run, problem, prediction, tokens) for prediction in predictions]

    def unfinished(token: TokenExplanation) -> bool:
        if problem.task.answers:
            return token.place > 0
        return run.checks_stop and bool(re.fullmatch(r"-|-?\d+", token.token.strip()))

    said = ""
    for token in explained:
        said += token.token
        if token.token != token.right_token:
            said += "..." if unfinished(token) else ""
            break
    else:
        said += "" if prompt[0]["correct"] else tokens[prompt[0]["next_id"]]["token"] + "..."
    return Explanation(run, problem, said.strip(" "), prompt[0]["correct"], explained, live=False)


def stored_or_live(
    catalog: Catalog, text: str, run: RunName, live: bool, from_model: Callable[[], Explanation]
) -> Explanation:
    """From the stored grids where they can answer, unless `live`. Only `from_model` may import torch."""
    if not live:
        with suppress(NeedsModelError):
            return explain(catalog, text, run)
    return from_model()


def _stored_token(
    catalog: Catalog, run: Run, problem: Problems, prediction: Row, tokens: dict[int, Row]
) -> TokenExplanation:
    said, right = tokens[prediction["predicted_id"]], tokens[prediction["answer_id"]]
    if said["weight_index"] is None:
        raise NeedsModelError(f"run {run.run} stores no weights on the token {said['token']!r}")
    answers = sum(token["is_answer"] for token in tokens.values())
    rival = (
        f"list_avg(weights[:{answers}])" if said is right else f"weights[{int(right['weight_index']) + 1}]"
    )
    found = catalog.arrays(
        f"""
        SELECT layer, neuron, code, low, step, weights[$index + 1] AS weight, weight - {rival} AS lead
        FROM (FROM neuron_outputs WHERE run = $run) JOIN ({_cell_of_each_grid(run, problem)}) USING (layer, neuron)
        ORDER BY layer, neuron
        """,
        run=run.run,
        place=prediction["place"],
        index=said["weight_index"],
    )
    codes = np.frombuffer(b"".join(found["code"]), np.uint8)
    found["activation"] = decode(codes[:, None], found["low"], found["step"])[:, 0]
    scaled = found["activation"] / prediction["norm_scale"]
    neurons = Contributions(
        "neuron",
        found["layer"],
        found["neuron"],
        found["activation"],
        scaled * found["weight"],
        scaled * found["lead"],
    )
    logit = prediction["predicted_logit"]
    lead = logit - prediction["mean_answer_logit" if said is right else "answer_logit"]
    return TokenExplanation(prediction["place"], said["token"], right["token"], logit, lead, [neurons])


def _cell_of_each_grid(run: Run, problem: Problems) -> str:
    """SQL that reads a few layers at a time: in one scan DuckDB copies 2,048 whole grids at once."""
    cell, layers = int(problem.cells[0]) + 1, max(1, 2**25 // (run.top * problem.task.defined.size))
    return " UNION ALL ".join(
        f"SELECT layer, neuron, low, step, cells[{cell}:{cell}] AS code FROM grids"
        f" WHERE run = $run AND place = $place AND layer BETWEEN {first} AND {first + layers - 1}"
        for first in range(0, run.layers, layers)
    )


def rival_of(token: str, right_token: str) -> str:
    """What a predicted token's lead is over."""
    return "the average answer token" if token == right_token else f"the right token, {right_token!r}"


def extremes(values: np.ndarray, count: int) -> np.ndarray:
    """Where the largest so many positive values are, and the largest so many negative ones."""
    order = np.argsort(-values, kind="stable")
    return np.concatenate([order[values[order] > 0][:count], order[values[order] < 0][-count:]])


def _token_rows(token: TokenExplanation, count: int) -> list[Row]:
    rows: list[Row] = []
    for part in token.parts:
        order = np.argsort(-part.lead, kind="stable")
        total = part.lead * np.nan if part.total is None else part.total
        shown = order[np.isin(order, [*extremes(part.lead, count), *extremes(total, count)])]
        rows += [
            {
                "part": part.kind,
                "layer": int(part.layer[at]),
                "index": int(part.index[at]),
                "activation": None if np.isnan(part.activation[at]) else float(part.activation[at]),
                "direct_logit": float(part.direct_logit[at]),
                "lead": float(part.lead[at]),
                "total": None if np.isnan(total[at]) else float(total[at]),
            }
            for at in shown
        ]
        rest = {key: float(np.delete(getattr(part, key), shown).sum()) for key in ("direct_logit", "lead")}
        rows.append({"part": f"{len(order) - len(shown):,} other {part.kind}s", **rest})
    totals = {"direct_logit": token.logit, "lead": token.lead}
    rows.append(
        {"part": "remainder", **{key: total - sum(row[key] for row in rows) for key, total in totals.items()}}
    )
    return [{"place": token.place, "token": token.token} | row for row in rows]


def _add_labels(catalog: Catalog, explanation: Explanation, rows: Sequence[Row]) -> None:
    """Each label from its active side, in brackets if it does not call the neuron active on this prompt."""
    problem = explanation.problem
    rows = [
        row for row in rows if row["place"] < explanation.run.places
    ]  # a longer answer's first tokens have none
    fits = catalog.fits(explanation.run, [(row["place"], row["layer"], row["index"]) for row in rows])
    for row, fit in zip(rows, fits, strict=True):
        labels = fit.real or fit.labels
        row["labels"] = "; ".join(
            ("{}" if label.active(problem)[0] else "[{}]").format(label.describe(problem.task))
            for label in labels
        )
        row["breaks_label"] = bool(fit.broken(problem, row["activation"])[0])


def _shortened(row: Row) -> str:
    """For a table: the first two labels that are active here or, if none is or it is broken, the primary one."""
    every = (row["labels"] or "").split("; ")
    if row["breaks_label"]:
        return f"BREAKS {every[0]}"
    return "; ".join([label for label in every if not label.startswith("[")][:2] or every[:1])
