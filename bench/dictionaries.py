"""Train small dictionaries on a task's own activations, and set their features beside the neurons.

    python bench/dictionaries.py FOLDER [--model NAME] [--layers 24 25 26] [--operands 0-29] [--steps 200]

sae-lens trains an autoencoder on each MLP's output, and sparsify a transcoder across each MLP. Both see only the
fitting half, at the positions that predict the answer. FOLDER gets the dictionaries and the catalog.
"""

import argparse
import itertools
from pathlib import Path

import sparsify
import torch
import transformers
from sae_lens import TopKTrainingSAE, TopKTrainingSAEConfig
from sae_lens.config import LoggingConfig, SAETrainerConfig
from sae_lens.saes.sae import SAEMetadata
from sae_lens.training.sae_trainer import SAETrainer
from torch import nn

from neuroncat import Catalog
from neuroncat.catalog.compare import compare
from neuroncat.catalog.dictionaries import fit_report, fit_warnings
from neuroncat.catalog.store.rows import Rows
from neuroncat.ingest import ingest, replay

BATCH, RATE, SIZES = 256, 2e-3, (10, 30, 100, 300)


@torch.no_grad()
def mlp_activations(catalog, run, layers):
    """For each layer, its MLP's inputs and outputs where the answer of a fitting prompt is predicted."""
    model = transformers.AutoModel.from_pretrained(run.model, dtype=torch.float32)
    model.layers = model.layers[: max(layers) + 1]
    rows = catalog.sql("FROM prompts WHERE run = $run AND NOT held_out", run=run.run)
    ids = nn.utils.rnn.pad_sequence(
        [torch.tensor(row["token_ids"] + row["answer_ids"][:-1]) for row in rows], True
    )
    first, count = (torch.tensor([[len(row[name])] for row in rows]) for name in ("token_ids", "answer_ids"))
    depth = torch.arange(ids.shape[1])
    predicts = (depth >= first - 1) & (depth < first - 1 + count)
    seen = {layer: [] for layer in layers}
    for layer, kept in seen.items():
        model.layers[layer].mlp.register_forward_hook(
            lambda _, inputs, output, kept=kept: kept.append(torch.stack([inputs[0], output]))
        )
    for some in ids.split(64):
        model(some, use_cache=False)
    return {layer: torch.cat(kept, dim=1)[:, predicts] for layer, kept in seen.items()}


def train_autoencoders(seen, model, folder, options):
    for layer, (_, outputs) in seen.items():
        torch.manual_seed(0)
        hook = f"blocks.{layer}.hook_mlp_out"
        config = TopKTrainingSAEConfig(
            d_in=outputs.shape[1],
            d_sae=options.features,
            k=options.k,
            normalize_activations="expected_average_only_in",
            metadata=SAEMetadata(model_name=model, hook_name=hook),
        )
        schedule = SAETrainerConfig(
            total_training_samples=options.steps * BATCH,
            train_batch_size_samples=BATCH,
            lr=RATE,
            lr_end=RATE,
            n_batches_for_norm_estimate=8,
            logger=LoggingConfig(log_to_wandb=False),
        )
        batches = (outputs[torch.randint(len(outputs), (BATCH,))] for _ in itertools.count())
        SAETrainer(schedule, TopKTrainingSAE(config), batches).fit().save_inference_model(folder / hook)


class Recorded(nn.Module):
    """sparsify's trainer runs a model. In this one a token is a recorded activation, and the MLPs give their records."""

    device, dummy_inputs = torch.device("cpu"), {"input_ids": torch.zeros(1, 1, dtype=torch.long)}

    class Mlp(nn.Module):
        def forward(self, inputs, outputs):
            return outputs

    def __init__(self, seen):
        super().__init__()
        self.seen, self.base_model = seen, nn.Module()
        self.base_model.layers = nn.ModuleDict(
            {str(layer): nn.ModuleDict({"mlp": self.Mlp()}) for layer in seen}
        )

    def forward(self, input_ids):
        for layer, pair in self.seen.items():
            self.base_model.layers[str(layer)].mlp(*pair[:, input_ids])


def train_transcoders(seen, folder, options):
    torch.manual_seed(0)
    config = sparsify.TrainConfig(
        sparsify.TranscoderConfig(num_latents=options.features, k=options.k),
        hookpoints=[f"layers.{layer}.mlp" for layer in seen],
        batch_size=1,
        optimizer="adam",
        lr=RATE * 5,
        lr_warmup_steps=10,
        save_dir=str(folder.parent),
        run_name=folder.name,
        log_to_wandb=False,
    )
    tokens = torch.randint(next(iter(seen.values())).shape[1], (options.steps, BATCH))
    sparsify.Trainer(config, [{"input_ids": ids} for ids in tokens], Recorded(seen)).fit()
    torch.set_float32_matmul_precision("highest")  # the trainer lowers it


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M")
    parser.add_argument("--layers", type=int, nargs="+", default=[24, 25, 26])
    parser.add_argument("--operands", default="0-29")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--features", type=int, default=512)
    parser.add_argument("--k", type=int, default=16)
    parser.add_argument("--sample", type=int, default=100, help="held-out prompts for replay")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    catalog = Catalog(options.folder / "dictionaries.duckdb")
    folders = {name: options.folder / name for name in ("autoencoder", "transcoder")}

    [neurons] = ingest(options.model, catalog, operands=options.operands, template="spaced", name="neurons")
    if not all(folder.exists() for folder in folders.values()):
        seen = mlp_activations(catalog, neurons, options.layers)
        train_autoencoders(seen, options.model, folders["autoencoder"], options)
        train_transcoders(seen, folders["transcoder"], options)
        del seen
    replay(catalog, run=neurons, layers=options.layers, labels=SIZES, sample=options.sample)
    for name, folder in folders.items():
        [run] = ingest(options.model, catalog, like="neurons", dictionary=folder, name=name)
        print(*fit_warnings(catalog, run), *fit_report(catalog, run), sep="\n")
        print(f"False-label rate: {run.false_label_rate}")
        replay(catalog, run=run, labels=SIZES, sample=options.sample)
        print(compare(catalog, [name, "neurons"]).rows.to_table())
        print(Rows(compare(catalog, [name, "neurons"], "neurons").rows[:5]).to_table(), flush=True)


if __name__ == "__main__":
    main()
