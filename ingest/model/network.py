"""A loaded model, with named sites to read or rewrite during a forward pass.

A hook gets the site's tensor as [slots, width], one slot for each token of the batch, and may return a
replacement. The exception is "pattern", which is [rows, heads, queries, keys] and can only be read.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from neuroncat.catalog.errors import NeuroncatError
from neuroncat.ingest.model import attention
from neuroncat.ingest.model.architecture import dissect
from neuroncat.ingest.model.attention import Hook as Hook

Inner = Literal["queries", "keys", "values", "scores"]
Kind = Literal["residual", "heads", "pattern", "attention", "neurons", "mlp", "final"] | Inner


class UnservedError(NeuroncatError):
    """The method cannot be applied to this model."""


class Site(NamedTuple):
    """residual: a block's input. heads, attention: the input and output of the attention's projection.
    neurons, mlp: the same for the down projection. final: the last block's output.
    queries, keys, values, scores: inside attention, head by head; they need `Network.opened`."""

    kind: Kind
    layer: int = -1


@dataclass(frozen=True)
class Output:
    logits: Tensor  # [reads, vocabulary]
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
        self.widths: dict[Site, int] = {}
        self._span = 0  # how many positions the scores cover, while attention is opened
        with self.borrowed():
            output = self.forward(*self.probe(), {site: self._measure(site) for site in self.sites()})
        self.vocabulary, self.d_model = output.logits.shape[-1], output.unembedded.shape[-1]
        self.width = self.widths[Site("neurons", 0)]
        if any(self.widths.get(Site("neurons", layer)) != self.width for layer in range(self.layers)):
            raise NeuroncatError(
                f"the MLPs of {type(model).__name__} differ in width, which a run cannot hold"
            )

    def sites(self) -> list[Site]:
        """Every site but those inside attention."""
        every: tuple[Kind, ...] = ("residual", "neurons", "mlp")
        attending: tuple[Kind, ...] = ("heads", "attention")
        return [
            *(Site(kind, layer) for kind in every for layer in range(self.layers)),
            *(Site(kind, layer) for kind in attending for layer in self.attention_layers),
            Site("final"),
        ]

    def probe(self) -> tuple[dict[str, Any], Tensor]:
        """The inputs and reads of a tiny forward pass, for measuring the model itself."""
        slots = torch.arange(4, device=self.device)
        return {"input_ids": slots[None] + 5, "use_cache": False}, slots

    def forward(self, inputs: Mapping[str, Any], reads: Tensor, hooks: Mapping[Site, Hook]) -> Output:
        """Run the model with hooks, and unembed only the slots in `reads`."""
        unembedded = []

        def keep_reads(stream: Tensor) -> Tensor:
            unembedded.append(stream.flatten(0, -2)[reads.to(stream.device)])
            return unembedded[0][None]

        with ExitStack() as stack:
            inner: dict[tuple[nn.Module | None, str], Hook] = {}
            for site, hook in hooks.items():
                if self._span and site.kind in attention.KINDS:
                    inner[self.anatomy.layers[site.layer].attention, site.kind] = hook
                else:
                    stack.enter_context(self._attach(site, hook))
            stack.enter_context(attention.tapped(inner, inputs.get("position_ids"), self._span))
            stack.enter_context(self.anatomy.unembed.register_forward_pre_hook(lambda _, x: keep_reads(x[0])))
            logits = self.model(**inputs).logits[0]
        return Output(logits.to(self.device), unembedded[0].to(self.device))

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """No dropout and no weight gradients inside the block; afterwards the model is as it was."""
        training = [module for module in self.model.modules() if module.training]
        learning = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.model.eval().requires_grad_(False)
        try:
            with torch.no_grad():
                yield
        finally:
            for module in training:
                module.training = True
            for parameter in learning:
                parameter.requires_grad_(True)

    @contextmanager
    def attention_implementation(self, name: str) -> Iterator[None]:
        """Only "eager" computes the attention patterns."""
        before = self.model.config._attn_implementation
        if name != before:
            self.model.set_attn_implementation(name)
        try:
            yield
        finally:
            if name != before:
                self.model.set_attn_implementation(before)

    @contextmanager
    def opened(self, sites: Iterable[Site], span: int) -> Iterator[None]:
        """Make these sites usable, for sequences of up to `span` tokens."""
        if not any(site.kind in attention.KINDS for site in sites):
            yield
            return
        if self._closed_because:
            raise UnservedError(
                f"the queries, keys, values and scores of {type(self.model).__name__} are out of reach:"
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
            own = self.forward(inputs, reads, {}).unembedded.float()
        with self._opened(len(reads)):
            ours = self.forward(inputs, reads, hooks).unembedded.float()
        tolerance = 1e-3 if torch.finfo(self.dtype).bits >= 32 else 0.08
        if len(seen) != len(hooks) or not (ours - own).norm() <= tolerance * own.norm():
            return "its attention is more than a softmax of queries times keys"
        return None

    def _measure(self, site: Site) -> Hook:
        return lambda tensor: self.widths.__setitem__(site, tensor.shape[-1])

    def _attach(self, site: Site, hook: Hook) -> Any:
        layer = self.anatomy.layers[site.layer]
        modules: dict[Kind, nn.Module | None] = {
            "residual": layer.block,
            "final": layer.block,
            "heads": layer.out,
            "attention": layer.out,
            "pattern": layer.attention,
            "neurons": layer.down,
            "mlp": layer.down,
        }
        module = modules[site.kind]
        if module is None:
            raise NeuroncatError(f"layer {site.layer} has no attention heads")

        # Not recursive: a closure that names itself is a cycle, and would keep each batch's tensors alive.
        def flattened(value: Tensor | tuple[Any, ...]) -> Any:
            first = value[0] if isinstance(value, tuple) else value
            if (new := hook(first.flatten(0, -2))) is None:
                return value
            return (new.view(first.shape), *value[1:]) if isinstance(value, tuple) else new.view(first.shape)

        if site.kind == "pattern":
            return module.register_forward_hook(lambda _, __, output: hook(output[1]))
        if site.kind in ("residual", "heads", "neurons"):
            return module.register_forward_pre_hook(lambda _, inputs: flattened(inputs))
        return module.register_forward_hook(lambda _, __, output: flattened(output))
