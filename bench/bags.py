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
            sets = [np.array(neurons) for neurons in (*plan.arms.values(), list(other.neurons))]
            with subject.running() as runner:
                prompts = subject.prompts(plan.problems.take(plan.matches))
                accuracy.append(knock_out(runner, prompts, sets, plan.mean)[0].mean(1))
        arms = ("intact", *designs.ARMS, "another digit's bag")
        print(
            f"Accuracy on the bag's digit without {limit} neurons, over ten digits and {10 * sample} prompts:"
        )
        print(Rows([dict(zip(arms, np.mean(accuracy, axis=0).tolist(), strict=True))]).to_table())

        units = save_bag(catalog, "units", compose.where(catalog, "place = 0", limit=200), overwrite=True)
        steered = steer(catalog, units, range(10), sample=sample, subject=subject)
        print(
            f"Steering {len(units)} neurons: followed on {np.mean([row['followed'] for row in steered]):.1%}"
        )
        print(steered.to_table())


if __name__ == "__main__":
    typer.run(main)
