"""From a dictionary's names for what it reads and writes to the model's modules.

sae-lens uses TransformerLens's hook names. sparsify names a transformers module: an autoencoder reads its output,
and a transcoder maps its input to its output.
"""

import re
from dataclasses import dataclass
from typing import Self

from torch import nn

from neuroncat.catalog.errors import NeuroncatError
from neuroncat.ingest.dictionaries.coders import Hooks
from neuroncat.ingest.model.architecture import Anatomy
from neuroncat.ingest.model.units import Stage

STAGES: dict[str, Stage] = {
    "hook_resid_pre": "block_input",
    "hook_in": "block_input",
    "hook_resid_mid": "norm_input",
    "hook_mlp_in": "norm_input",
    "ln2.hook_in": "norm_input",
    "ln2.hook_normalized": "normalised",
    "ln2.hook_out": "mlp_input",
    "mlp.hook_in": "mlp_input",
    "mlp.hook_out": "mlp_output",
    "hook_mlp_out": "mlp_joined",
    "ln2_post.hook_out": "mlp_joined",
    "hook_resid_post": "block_output",
    "hook_out": "block_output",
}
BEFORE_MLP, AFTER_MLP = ("norm_input", "normalised", "mlp_input"), ("mlp_output", "mlp_joined")
SERVED = "autoencoders on a block's input or output or on an MLP's output, and transcoders across one MLP, are served"


@dataclass(frozen=True)
class HookPoint:
    stage: Stage
    module: nn.Module
    path: str

    @property
    def is_input(self) -> bool:
        return self.stage in ("block_input", *BEFORE_MLP)

    @classmethod
    def named(cls, anatomy: Anatomy, name: str, module_input: bool = False) -> Self | None:
        layer = layer_of(name)
        if layer >= len(anatomy.layers):
            raise NeuroncatError(
                f"the dictionary is for {name}, and this model has layers 0-{len(anatomy.layers) - 1}"
            )
        parts = anatomy.layers[layer]
        block = f"{anatomy.neuron_module.partition('.{layer}')[0]}.{layer}"
        paths = {module: f"{block}.{inner}".rstrip(".") for inner, module in parts.block.named_modules()}
        if (stage := STAGES.get(name.removeprefix(f"blocks.{layer}."))) is None:
            module = next((each for each, path in paths.items() if f".{path}".endswith(f".{name}")), None)
            outputs: dict[nn.Module | None, Stage] = {parts.block: "block_output", parts.down: "mlp_output"}
            outputs |= {parts.mlp: "mlp_output", parts.mlp_norm: "mlp_joined"}
            inputs: dict[nn.Module | None, Stage] = {parts.mlp: "mlp_input"}
            stage = (inputs if module_input else outputs).get(module) if module else None
        stage = "mlp_output" if stage == "mlp_joined" and not parts.mlp_norm else stage
        modules: dict[Stage | None, nn.Module | None] = {
            "block_input": parts.block,
            "norm_input": parts.mlp_input_norm,
            "normalised": parts.mlp_input_norm,
            "mlp_input": parts.mlp,
            "mlp_output": parts.down,
            "mlp_joined": parts.mlp_norm,
            "block_output": parts.block,
        }
        module = modules.get(stage)
        return cls(stage, module, paths[module]) if stage and module else None


def hook_points(anatomy: Anatomy, hooks: Hooks) -> tuple[HookPoint, HookPoint]:
    """What a coder reads, and what it writes."""
    first, second = hooks
    reads = HookPoint.named(anatomy, first, module_input=second is not None)
    writes = HookPoint.named(anatomy, second) if second else reads
    if reads and writes:
        across = reads.stage in BEFORE_MLP and writes.stage in AFTER_MLP
        if (
            across and layer_of(first) == layer_of(second or first)
            if second
            else reads.stage not in BEFORE_MLP
        ):
            return reads, writes
    where = f"maps {first} to {second}" if second else f"is for {first}"
    raise NeuroncatError(f"the dictionary {where}, which cannot be read in this model: only {SERVED}")


def layer_of(name: str) -> int:
    if not (found := re.search(r"\.(\d{1,4})(\.|$)", name)):
        raise NeuroncatError(f"the dictionary is for {name}, which is in no layer: only {SERVED}")
    return int(found[1])
