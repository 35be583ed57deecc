"""A bag as a file for other tools: JSON, a table, a Neuronpedia list, or a script that needs no neuroncat."""

import io
import json
from importlib.resources import files
from pathlib import Path
from pprint import pformat
from typing import Any

import numpy as np

from neuroncat.catalog import dictionaries
from neuroncat.catalog.bags import (
    Bag,
    Neuron,
    applied_run,
    as_bag,
    designs,
    neuron_rows,
    neuronpedia,
    saved_bag,
    with_notes,
)
from neuroncat.catalog.errors import NeedsModelError, NeuroncatError
from neuroncat.catalog.store.formats import ENDINGS, format_of
from neuroncat.catalog.store.reader import Catalog, RunName
from neuroncat.catalog.store.rows import Row, Rows
from neuroncat.catalog.store.runs import Run
from neuroncat.catalog.store.weights import known_logits

BAG_VERSION = 1
SCRIPTS = ("transformer-lens", "nnsight", "hooks")
SUFFIXES = {"json": ".json", "csv": ".csv", "neuronpedia": ".json"} | dict.fromkeys(SCRIPTS, ".py")
TABLES = ("csv", "parquet", "markdown", "latex")  # a row for each neuron
FORMATS = {"hooks": ".py"} | SUFFIXES | {form: ENDINGS[form] for form in TABLES}  # an ending names its first
RUN_FIELDS = (
    *("run", "identity", "weights", "commit", "adapter", "adapter_commit", "dtype", "origin", "tokenizer"),
    "untrained",
    *("operator", "operand_lo", "operand_hi", "template", "chat", "start_token", "checks_stop", "seed"),
    *("layers", "neurons_per_layer", "dictionary_weights"),
)


def export(
    catalog: Catalog, bag: str | Bag, form: str = "json", run: RunName = None, experiment: bool = False
) -> str:
    """The file's text. `experiment` adds the prompts, controls and accuracy of the bag's latest ablation."""
    if form == "parquet":
        raise NeuroncatError("Parquet is not text: use `export_bytes`, or `bag.rows.save` for its neurons")
    return export_bytes(catalog, bag, form, run, experiment).decode()


def format_for(path: Path, asked: str | None) -> str:
    """A file whose ending names no format gets JSON, unless that ending belongs to another kind of table."""
    if not asked and path.suffix.lower() in (".xlsx", ".xls", ".ods", ".tsv", ".feather", ".arrow", ".pq"):
        raise NeuroncatError(f"a bag cannot be written as {path.suffix}: use .csv or .parquet")
    return asked or format_of(path, None, FORMATS) or "json"


def export_bytes(
    catalog: Catalog, bag: str | Bag, form: str = "json", run: RunName = None, experiment: bool = False
) -> bytes:
    if form not in FORMATS:
        raise NeuroncatError(f"unknown format {form!r}: choose from {', '.join(FORMATS)}")
    if experiment and form in (*TABLES, "neuronpedia"):
        raise NeuroncatError(f"a {form} list cannot carry an experiment: use json or a script")
    with catalog.session():
        bag = as_bag(catalog, bag)
        run = applied_run(catalog, bag, run)
        if run.untrained and form not in ("json", *TABLES):
            raise NeuroncatError(
                f"run {run.run} has random weights, which no other tool can load: use json or csv"
            )
        if run.dictionary == dictionaries.IN_MEMORY and form in SCRIPTS:
            raise NeuroncatError(
                f"the dictionary of run {run.run} was in memory, where no script can find it: ingest it from a folder"
            )
        content = document(catalog, bag, run)
        if experiment:
            content["experiment"], values = _experiment(catalog, bag, run)
            for rows in (content["neurons"], *content["experiment"]["controls"].values()):
                for row in rows:
                    row["value"] = values.get(Neuron(row["place"], row["layer"], row["neuron"]), row["value"])
        elif form in SCRIPTS:
            content["experiment"] = {"mode": "mean", "prompts": _examples(catalog, bag, run), "controls": {}}
        if form in SCRIPTS:
            content["check"] = _with_positions(known_logits(catalog, run, 8))
    if form == "json":
        return (_json_lines(content) + "\n").encode()
    if form in TABLES:
        rows = Rows(row | {"heuristics": "; ".join(row["heuristics"])} for row in content["neurons"])
        rows.write(out := io.BytesIO(), form)
        return out.getvalue()
    if form == "neuronpedia":
        return neuronpedia.quick_list(catalog, bag, run).to_json().encode()
    del content["bag"]["target_pairs"]
    edit = ["dictionary", f"{form}-features"] if run.dictionary else [f"{form}-neurons"]
    parts = map(_script_part, ["head", f"{form}-wrap", *edit, "tail"])
    # pformat writes every string as a literal, so no name or template can become code.
    data = f"BAG = {pformat(content, width=200, compact=True, sort_dicts=False)}\n"
    return "\n\n".join([*parts, data, 'if __name__ == "__main__":\n    main()\n']).encode()


def _script_part(name: str) -> str:
    return (files("neuroncat.catalog.bags") / "scripts" / f"{name}.txt").read_text(encoding="utf-8")


def document(catalog: Catalog, bag: Bag, run: Run) -> dict[str, Any]:
    neurons = with_notes(catalog, bag, _neurons(catalog, run, list(bag.neurons)))
    dictionary = run.dictionary and {
        "source": dictionaries.split_name(run.dictionary)[0],
        "layers": dictionaries.coders(catalog, run),
    }
    return {
        "version": BAG_VERSION,
        "model": run.model,
        "revision": run.revision,
        "run": {field: getattr(run, field) for field in RUN_FIELDS} | {"task": catalog.task(run).identity},
        **({"dictionary": dictionary} if dictionary else {}),
        "bag": {
            "name": bag.name,
            "chosen_on": bag.run.run,
            "recipe": bag.recipe,
            "note": bag.note,
            "target": bag.target,
            "target_pairs": [list(pair) for pair in sorted(bag.target_pairs)],
        },
        "neurons": [
            row | {"heuristics": list(texts)}
            for row, texts in zip(neurons, bag.neurons.values(), strict=True)
        ],
    }


def _neurons(catalog: Catalog, run: Run, neurons: list[Neuron]) -> list[Row]:
    coders = dictionaries.coders(catalog, run)

    def where(layer: int) -> Row:
        if coder := coders.get(layer):
            return {"hook": coder["write_hook"], "module": coder["write_module"]}
        return {
            "hook": f"blocks.{layer}.mlp.hook_post",
            "module": run.neuron_module.replace("{layer}", str(layer)),
        }

    return [
        {
            "layer": row["layer"],
            "neuron": row["neuron"],
            "place": row["place"],
            **where(row["layer"]),
            "mean_activation": row["mean_activation"],
            "value": row["fitting_mean"],
        }
        for row in neuron_rows(catalog, run, neurons)
    ]


def _experiment(catalog: Catalog, bag: Bag, run: Run) -> tuple[dict[str, Any], dict[Neuron, float]]:
    """The latest ablation, and the value that it gave each neuron."""
    if not (done := designs.list_ablations(catalog, saved_bag(catalog, bag).name, run.run)):
        raise NeedsModelError(f"bag {bag.name!r} has not been ablated on run {run.run}")
    latest = done[0]["experiment"]
    arms: dict[str, list[Neuron]] = {}
    values = {}
    for row in catalog.sql(
        "FROM ablation_neurons WHERE experiment = $latest ORDER BY arm DESC, priority", latest=latest
    ):
        arms.setdefault(row["arm"], []).append(Neuron(row["place"], row["layer"], row["neuron"]))
        values[arms[row["arm"]][-1]] = row["value"]
    prompts = catalog.sql(
        "SELECT DISTINCT a, b, text, token_ids, answer_ids, matches FROM ablation_results JOIN prompts USING (run, a, b)"
        " WHERE experiment = $latest ORDER BY matches DESC, a, b",
        latest=latest,
    )
    return {
        **{key: done[0][key] for key in ("mode", "matching", "seed")},
        "expected": list(designs.results(catalog, latest)),
        "controls": {arm: _neurons(catalog, run, neurons) for arm, neurons in arms.items() if arm != "bag"},
        "prompts": _with_positions(prompts),
    }, values


def _examples(catalog: Catalog, bag: Bag, run: Run) -> list[Row]:
    """A few prompts for a script to show itself on: those that the bag matches first, and held out if possible."""
    problems, held_out = catalog.problems(run)
    matching = designs.matching_prompts(catalog, bag, bag.run, problems)[1]
    order = np.random.default_rng(0).permutation(len(problems))
    chosen = order[np.lexsort((~held_out[order], ~matching[order]))[:10]]
    query = "SELECT a, b, text, token_ids, answer_ids FROM prompts WHERE run = $run AND a = $a AND b = $b"
    found = (
        catalog.sql(query, run=run.run, a=int(problems.a[at]), b=int(problems.b[at]))[0] for at in chosen
    )
    return _with_positions(
        Rows(row | {"matches": bool(matching[at])} for row, at in zip(found, chosen, strict=True))
    )


def _with_positions(prompts: Rows) -> list[Row]:
    """`positions[place]` is the index, in prompt and answer together, that predicts the place."""
    return [
        row
        | {
            "positions": [
                len(row["token_ids"]) + len(row["answer_ids"]) - 2 - place
                for place in range(len(row["answer_ids"]))
            ]
        }
        for row in prompts
    ]


def _json_lines(value: Any, indent: str = "") -> str:
    """JSON with a line for each neuron or prompt, rather than for each number."""
    inner = indent + "  "
    if isinstance(value, dict) and value:
        lines = [f"{inner}{json.dumps(str(key))}: {_json_lines(item, inner)}" for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return "[\n" + ",\n".join(inner + json.dumps(item) for item in value) + f"\n{indent}]"
    return json.dumps(value)
