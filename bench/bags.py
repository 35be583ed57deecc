"""Whether bags do what their labels say: ablate one for each units digit, and steer the digit. Works on a copy."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import typer

from neuroncat import Catalog
from neuroncat.catalog import compose
from neuroncat.catalog.bags import designs, save_bag
from neuroncat.catalog.store.rows import Rows
from neuroncat.ingest import Subject, steer
from neuroncat.ingest.interventions.ablation import knock_out


def main(db: Path = Path("neuroncat.duckdb"), limit: int = compose.DEFAULT_LIMIT, sample: int = 40) -> None:
    with tempfile.TemporaryDirectory() as folder:
        catalog = Catalog(shutil.copy(db, folder))
        subject = Subject(catalog, catalog.run())
        bags = [compose.for_prompts(catalog, f"result % 10 = {digit}", limit=limit) for digit in range(10)]
        accuracy = []
        for digit, bag in enumerate(bags):
            plan = designs.design(catalog, bag, sample=sample, seed=digit)
            other = bags[(digit + 1 + 3 * digit % 9) % 10]  # near and far digits in turn
            sets = [*plan.arms.values(), list(other.neurons)]
            correct = knock_out(subject, plan, sets)[0]
            accuracy.append([correct[:, side].mean(1) for side in (plan.matches, ~plan.matches)])
        arms = ("intact", *designs.ARMS, "another digit's bag")
        print(
            f"Accuracy without a digit's {limit} neurons, over ten digits and {10 * sample} prompts of each kind:"
        )
        rows = zip(("its digit", "other digits"), np.mean(accuracy, axis=0).tolist(), strict=True)
        print(Rows({"prompts": name, **dict(zip(arms, row, strict=True))} for name, row in rows).to_table())

        for size in (50, 200):
            units = save_bag(
                catalog, "units", compose.where(catalog, "place = 0", limit=size), overwrite=True
            )
            for mode in ("clamp", "shift"):
                steered = steer(catalog, units, range(10), mode=mode, sample=sample // 2, subject=subject)
                followed = [row["followed"] for row in steered]
                print(
                    f"Steering {size} neurons by {mode}: {np.mean(followed):.1%}, at worst {min(followed):.0%}"
                )


if __name__ == "__main__":
    typer.run(main)
