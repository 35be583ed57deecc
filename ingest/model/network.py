"""A loaded model, with named sites to read or rewrite during a forward pass.

A hook gets the site's tensor as [slots, width], one slot for each token of the batch, and may return a
replacement. The exception is "pattern", which is [rows, heads, queries, keys] and can only be read.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor, nn

from neuroncat.catalog.errors import NeuroncatError, first_line
from neuroncat.ingest.model import attention, modes
from neuroncat.ingest.model.architecture import Hook as Hook
from neuroncat.ingest.model.architecture import alibi_once, by_slot, dissect, on_input, on_output
from neuroncat.ingest.model.unembedding import Unembedding
from neuroncat.ingest.model.units import Units

Inner = Literal["queries", "keys", "values", "scores"]
OfUnits = Literal["neurons", "target", "error", "scale"]
Kind = Literal["residual", "heads", "pattern", "attention", "mlp", "final"] | Inner | OfUnits
# Hooks on one tensor run in this order: units read a block's input after its edit, and an MLP's output before.
FIRST = ("residual", *get_args(OfUnits))


class UnservedError(NeuroncatError):
    """The method cannot be applied to this model."""


class Site(NamedTuple):
    """residual: a block's input. heads, attention: the input and output of the attention's projection.
    neurons, mlp: the same for the down projection. final: the last block's output.
    With a dictionary, `neurons` are its features instead, and target, error and scale are its own.
    queries, keys, values, scores: inside attention, head by head; they need `Network.opened`."""

    kind: Kind
    layer: int = -1


@dataclass(frozen=True)
class Output:
    logits: Tensor  # [reads, vocabulary], in float32
    unembedded: Tensor  # [reads, d_model]: what the final norm gave


class Network:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.anatomy = dissect(model)
        self.dtype: torch.dtype = model.dtype
        embedding = model.get_input_embeddings()
        offloaded_to = getattr(getattr(embedding, "_hf_hook", None), "execution_device", None)
        self.device = torch.device(embedding.weight.device if offloaded_to is None else offloaded_to)
        self.layers = len(self.anatomy.layers)
        self.heads = self.anatomy.heads
        self.attention_layers = [index for index, layer in enumerate(self.anatomy.layers) if layer.out]
        self._kind = type(model).__name__
        self._config = model.config.get_text_config()
        self._embedded = embedding.weight.shape[0]
        self._span = 0  # how many positions the scores cover, while attention is opened
        self.units = Units(self.anatomy, dict.fromkeys(range(self.layers), 0))  # widths come next
        with self.borrowed():
            output, self.widths = self._measure()
            self._check_causal(output)
        self.vocabulary, self.d_model = output.logits.shape[-1], output.unembedded.shape[-1]
        counts = {layer: self.widths[Site("neurons", layer)] for layer in range(self.layers)}
        if len(set(counts.values())) > 1:
            raise NeuroncatError(f"the MLPs of {self._kind} differ in width, which a run cannot hold")
        self.units = self.neurons = Units(self.anatomy, counts)

    @property
    def width(self) -> int:
        """Of `Site("neurons", layer)`."""
        return self.units.width

    def sites(self) -> list[Site]:
        """Every site but those inside attention."""
        every: tuple[Kind, ...] = ("residual", "mlp")
        attending: tuple[Kind, ...] = ("heads", "attention")
        return [
            *(Site(kind, layer) for kind in every for layer in range(self.layers)),
            *(Site("neurons", layer) for layer in self.units.layers),
            *(Site("scale", layer) for layer in self.units.rescaled),
            *(Site(kind, layer) for kind in attending for layer in self.attention_layers),
            Site("final"),
        ]

    def probe(self) -> tuple[dict[str, Any], Tensor]:
        """The inputs and reads of a tiny forward pass, for measuring the model itself."""
        slots = torch.arange(4, device=self.device)
        return {"input_ids": slots[None] + 5, "use_cache": False}, slots

    def forward(
        self,
        inputs: Mapping[str, Any],
        reads: Tensor,
        hooks: Mapping[Site, Hook],
        tokens: Tensor | None = None,
    ) -> Output:
        """Run the model with hooks, and unembed only the slots in `reads`: for all tokens, or for these distinct ones."""
        if (token := int(inputs["input_ids"].max())) >= self._embedded:
            raise NeuroncatError(
                f"the tokenizer is not this model's: it gives token {token:,}, and the model has {self._embedded:,}"
            )
        if any(site.kind == "pattern" for site in hooks) and not self.model._can_set_attn_implementation():
            inputs = {**inputs, "output_attentions": True}  # older code returns patterns only on request
        unembedded = []

        def keep_reads(stream: Tensor) -> Tensor:
            unembedded.append(stream.flatten(0, -2)[reads.to(stream.device)])
            stack.enter_context(Unembedding(tokens, 0 if tokens is None else self.vocabulary))
            return unembedded[0][None]

        with ExitStack() as stack:
            inner: dict[tuple[nn.Module | None, str], Hook] = {}
            for site, hook in sorted(hooks.items(), key=lambda item: _turn(item[0])):
                if self._span and site.kind in attention.KINDS:
                    inner[self.anatomy.layers[site.layer].attention, site.kind] = hook
                else:
                    stack.enter_context(self._attach(site, hook))
            stack.enter_context(attention.tapped(inner, inputs.get("position_ids"), self._span))
            stack.enter_context(on_input(self.anatomy.unembed, keep_reads))
            logits = self.model(**inputs)[0][0]
        return Output(logits.to(self.device, torch.float32), unembedded[0].to(self.device))

    def close(self, ours: Tensor, theirs: Tensor) -> bool:
        """Whether two computations differ by no more than this precision's rounding."""
        tolerance = 2e-3 if self.dtype == torch.float32 else 0.08
        ours, theirs = ours.to(self.device, torch.float32), theirs.to(self.device, torch.float32)
        return ours.shape == theirs.shape and bool((ours - theirs).norm() <= tolerance * theirs.norm())

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """The model is ready to be measured inside the block; afterwards it is as it was, and so is torch."""
        with (
            modes.plain_torch(self.device),
            modes.frozen(self.model),
            self.attention_implementation(self._maskable_attention()),
            # Training with checkpoints leaves a hook that has every embedding ask for gradients.
            on_input(self.anatomy.layers[0].block, Tensor.detach),
        ):
            yield

    @contextmanager
    def attention_implementation(self, name: str) -> Iterator[None]:
        """Only "eager" computes the attention patterns."""
        before = self._config._attn_implementation
        with ExitStack() as stack:
            if name != before:
                stack.callback(setattr, self._config, "_attn_implementation", before)
                self._config._attn_implementation = name
                for layer in self.anatomy.layers if name == "eager" else ():
                    if layer.attention:
                        stack.enter_context(alibi_once(layer.attention))
            yield

    @contextmanager
    def opened(self, sites: Iterable[Site], span: int) -> Iterator[None]:
        """Make these sites usable, for sequences of up to `span` tokens."""
        if not any(site.kind in attention.KINDS for site in sites):
            yield
            return
        if self._closed_because:
            raise UnservedError(
                f"the queries, keys, values and scores of {self._kind} are out of reach:"
                f" {self._closed_because}"
            )
        with self._opened(span):
            yield

    @contextmanager
    def _opened(self, span: int) -> Iterator[None]:
        with self.attention_implementation(attention.NAME):
            self._span = span
            try:
                yield
            finally:
                self._span = 0

    @cached_property
    def _closed_because(self) -> str | None:
        """Why our attention function cannot stand in for the model's own, if it cannot."""
        if not self.model._can_set_attn_implementation():
            return "it does not use transformers' attention interface"
        inputs, reads = self.probe()
        seen: list[Tensor] = []
        hooks = {Site("queries", layer): seen.append for layer in self.attention_layers}
        with self.attention_implementation("eager"):
            own = self.forward(inputs, reads, {}).unembedded
        with self._opened(len(reads)):
            ours = self.forward(inputs, reads, hooks).unembedded
        if len(seen) != len(hooks):
            return "it computes attention by itself, as a TransformerLens bridge does"
        if not self.close(ours, own):
            return "its attention is more than a softmax of queries times keys"
        return None

    def _maskable_attention(self) -> str:
        """Flash attention takes no mask of ours: given one, it ruins the process's CUDA context."""
        own = self._config._attn_implementation
        if own in (None, "eager", "sdpa", attention.NAME):
            return own
        if not self.model._can_set_attn_implementation():
            raise NeuroncatError(f"{self._kind} cannot leave {own}: load it with attn_implementation='eager'")
        return "sdpa" if self.model._supports_sdpa else "eager"

    def _measure(self) -> tuple[Output, dict[Site, int]]:
        """The probe's output, and the width of each site."""
        inputs, reads = self.probe()
        shapes: dict[Site, list[torch.Size]] = {site: [] for site in self.sites()}
        hooks = {site: partial(lambda seen, x: seen.append(x.shape), seen) for site, seen in shapes.items()}
        try:
            output = self.forward(inputs, reads, hooks)
        except (RuntimeError, ValueError, TypeError, IndexError, AttributeError) as error:
            raise NeuroncatError(f"{self._kind} fails on four tokens: {first_line(error)}") from error
        for site, seen in shapes.items():
            if [shape[0] for shape in seen] != [len(reads)]:
                raise NeuroncatError(
                    f"layer {site.layer % self.layers} of {self._kind} does not compute its {site.kind}"
                    " exactly once for each token"
                )
        return output, {site: shape[-1] for site, [shape] in shapes.items()}

    def _check_causal(self, probed: Output) -> None:
        """An answer's tokens are all read in one pass, so no token may depend on what follows it."""
        inputs, reads = self.probe()
        ids = inputs["input_ids"].clone()
        ids[0, -1] += 1
        # Half precision rounds differently at another length, by too much to tell.
        ids = ids[:, :-1] if self.dtype == torch.float32 else ids
        other = self.forward(inputs | {"input_ids": ids}, reads[:-1], {}).unembedded
        if probed.unembedded.isfinite().all() and not self.close(other, probed.unembedded[:-1]):
            raise NeuroncatError(
                f"what {self._kind} computes at a token depends on later ones: it is not causal, or has a"
                " hook that is random or counts positions from the end"
            )

    def _attach(self, site: Site, hook: Hook) -> Any:
        if site.kind in get_args(OfUnits):
            return self.units.attach(site.kind, site.layer, hook)
        layer = self.anatomy.layers[site.layer]
        modules: dict[Kind, nn.Module | None] = {
            "residual": layer.block,
            "final": layer.block,
            "heads": layer.out,
            "attention": layer.out,
            "pattern": layer.attention,
            "mlp": layer.down,
        }
        module = modules[site.kind]
        if module is None:
            raise NeuroncatError(f"layer {site.layer} has no attention heads")
        if site.kind == "pattern":
            return module.register_forward_hook(lambda _, __, output: hook(output[1]))
        return (on_input if site.kind in ("residual", "heads") else on_output)(module, by_slot(hook))


def _turn(site: Site) -> int:
    return FIRST.index(site.kind) if site.kind in FIRST else len(FIRST)
