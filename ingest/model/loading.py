"""Finding a model, and loading it.

No code from a repository is ever run: weights are read as safetensors, or by torch's weights-only loader.
"""

import copy
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import transformers

from neuroncat.catalog.errors import NeuroncatError, option
from neuroncat.catalog.store.runs import Run, twin_weights
from neuroncat.ingest.dictionaries.features import Features
from neuroncat.ingest.dictionaries.lookup import Dictionary
from neuroncat.ingest.model import adapters, devices, fingerprints
from neuroncat.ingest.model.architecture import auto_class, dissect
from neuroncat.ingest.model.modes import plain_torch
from neuroncat.ingest.model.network import Network
from neuroncat.ingest.model.repository import Files, reading
from neuroncat.ingest.model.wrappers import unwrap

CONFIG = "config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
TOKENIZER_FILES = (TOKENIZER_CONFIG, "tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")


@dataclass
class Source:
    """A model that has been identified, and is loaded only on request."""

    name: str
    origin: str  # hub, folder or memory
    weights: str
    dtype: str
    device: torch.device
    config: Any
    tokenizer: Any
    tokenizer_name: str | None = None  # if the user named one
    revision: str | None = None
    files: Files | None = None
    adapter: Files | None = None
    spread: bool = False  # over every GPU, then the CPU's memory, then the disk
    max_memory: dict[int | str, str] | None = None
    reserved: int = 0  # bytes that a spread model must leave free on `device`, where the sums live
    twin_seed: int | None = None  # if the weights are to be drawn at random, and not read
    dictionary: Dictionary | None = None  # whose features are the units
    model: Any = field(default=None, repr=False)

    @property
    def commit(self) -> str | None:
        return self.files.commit if self.files else None

    def skeleton(self) -> Any:
        """The model without its weights: enough to refuse it, or to say what it will cost."""
        if self.model is not None:
            return self.model
        with reading(self.name), torch.device("meta"):
            return auto_class(self.config).from_config(self.config, trust_remote_code=False)

    def load(self) -> Network:
        if self.model is None:
            dissect(self.skeleton())
            with plain_torch(self.device):
                placement = devices.placement(self.device, self.spread, self.max_memory, self.reserved)
                self.model = (self._read_weights if self.twin_seed is None else self._draw_weights)(placement)
        network = Network(self.model, self.tokenizer)
        if self.dictionary:
            network.units = Features.of(network, self.dictionary.coders)
        return network

    def twin(self, seed: int) -> "Source":
        """The same architecture and tokenizer, as they might have been before training."""
        if self.adapter:
            raise NeuroncatError(f"an untrained twin has no adapter: give {self.name} alone")
        return replace(self, weights=twin_weights(self.weights, seed), twin_seed=seed, model=None)

    def _draw_weights(self, placement: dict[str, Any]) -> Any:
        """On the CPU and in float32, so that a seed means the same weights on any device."""
        with reading(self.name), torch.random.fork_rng([]), devices.CPU:
            torch.default_generator.manual_seed(self.twin_seed or 0)
            config = copy.deepcopy(self.config)
            drawn = auto_class(config).from_config(config, dtype=torch.float32, trust_remote_code=False)
            return type(drawn).from_pretrained(
                None,
                config=config,
                state_dict=drawn.state_dict(),
                dtype=devices.DTYPES[self.dtype],
                **placement,
            )

    def _read_weights(self, placement: dict[str, Any]) -> Any:
        assert self.files
        os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")  # or a bot is asked to convert a .bin
        with reading(self.name):
            if pickled := not self.files.has_weights("model.safetensors"):
                self.files.check_pickles_allowed()
                if self.files.asked_for:
                    self.files.has_weights("pytorch_model.bin")
            model, report = auto_class(self.config).from_pretrained(
                self.name,
                revision=self.commit,
                dtype=devices.DTYPES[self.dtype],
                use_safetensors=None if pickled else True,
                local_files_only=pickled and not self.files.asked_for,
                weights_only=True,
                trust_remote_code=False,
                output_loading_info=True,
                **placement,
            )
        if missing := sorted(report["missing_keys"]):  # transformers would fill them at random
            raise NeuroncatError(f"{self.name} lacks {len(missing)} of its weights, such as {missing[0]}")
        return adapters.apply(self.adapter, model) if self.adapter else model


def find_model(
    model: Any,
    tokenizer: Any = None,
    revision: str | None = None,
    adapter: str | Path | None = None,
    device: str | None = None,
    dtype: str | None = None,
    max_memory: dict[int | str, str] | None = None,
    adapter_revision: str | None = None,
) -> Source:
    """A hub name, a folder or a model in memory. So may the tokenizer be, if it is not the model's own."""
    named = Files.find(str(tokenizer), None, TOKENIZER_CONFIG) if isinstance(tokenizer, str | Path) else None
    tokenizer = _read_tokenizer(named) if named else tokenizer
    if not isinstance(model, str | Path):
        if revision or adapter or device or dtype or max_memory:
            raise NeuroncatError(
                "a model in memory is used as it is: give no revision, adapter, device or dtype"
            )
        return replace(_in_memory(model, tokenizer), tokenizer_name=named.name if named else None)

    where, dtype = devices.find_device(device), dtype and devices.find_dtype(dtype)
    if alone := _kind_of(model) == "adapter":
        if adapter:
            raise NeuroncatError(f"{model} is an adapter itself, so it takes no {option('adapter')}")
        adapter = model
    lora = Files.find(str(adapter), adapter_revision, adapters.CONFIG) if adapter else None
    trained_on = adapters.read_config(lora) if lora else None
    if trained_on and alone:
        model, revision = trained_on.base_model_name_or_path, revision or trained_on.revision
        if not model:
            raise NeuroncatError(f"{adapter} names no base model: give that, and this as {option('adapter')}")
    files = Files.find(str(model), revision, CONFIG)
    with reading(files.name):
        base = fingerprints.with_tokenizer(files.fingerprint, tokenizer) if tokenizer else files.fingerprint
        config = transformers.AutoConfig.from_pretrained(
            files.name, revision=files.commit, trust_remote_code=False
        )
        tokenizer = tokenizer or _read_tokenizer(lora if lora and lora.has(TOKENIZER_CONFIG) else files)
    return Source(
        name=files.name,
        origin="hub" if files.commit else "folder",
        weights=f"{base}+{lora.fingerprint}" if lora else base,
        dtype=dtype or devices.default_dtype(config.dtype, where),
        device=where,
        config=config,
        tokenizer=tokenizer,
        tokenizer_name=named.name if named else None,
        revision=revision or files.commit,
        files=files,
        adapter=lora,
        spread=device == "auto" or max_memory is not None,
        max_memory=max_memory,
    )


def model_of(run: Run, model: Any = None, tokenizer: Any = None, device: str | None = None) -> Source:
    """The very model that a run was made from. Pass `model` if it was in memory, or if a folder has moved."""
    if run.origin == "memory":
        source = _from_memory(run, model, tokenizer, device)
    elif model is not None and not isinstance(model, str | Path):
        source = find_model(model, tokenizer or run.tokenizer, device=device)
    else:
        source = _from_files(run, None if model is None else str(model), tokenizer, device)
    source = source.twin(run.seed) if run.untrained else source
    weights = source.weights.partition("~")[0]
    if run.weights in (source.weights, weights):
        return source
    if run.weights.startswith(f"{weights}~"):
        raise NeuroncatError(
            f"{source.name} has the weights of run {run.run}, but other hooks, buffers or modules"
        )
    raise NeuroncatError(
        f"{source.name} does not have the weights and tokenizer that run {run.run} was made from"
    )


def _from_memory(run: Run, given: Any, tokenizer: Any, device: str | None) -> Source:
    """The model may have been saved since. It is then loaded, to be known as it was."""
    if given is None:
        raise NeuroncatError(
            f"run {run.run} was made from a model in memory: save that with its tokenizer, and give the folder as"
            f" {option('model')}. From Python, the model itself will do"
        )
    saved = isinstance(given, str | Path)
    source = find_model(given, tokenizer or run.tokenizer, device=device, dtype=run.dtype if saved else None)
    if saved or run.method == 1:
        source.weights = fingerprints.of_model(source.load().model, source.tokenizer, run.method)
    return source


def _from_files(run: Run, given: str | None, tokenizer: Any, device: str | None) -> Source:
    recorded = {"model": run.model, "adapter": run.adapter, "tokenizer": None if tokenizer else run.tokenizer}
    names = {kind: name for kind, name in recorded.items() if name}
    if given and given not in names.values():
        names = _after_move(names, given)
    for kind, name in names.items():
        if _is_lost(name) and name != given:
            raise NeuroncatError(
                f"the {kind} of run {run.run} is no longer in {name}: give its folder as {option('model')}"
            )

    def pinned(kind: str, commit: str | None) -> str | None:
        return commit if commit and not Path(names[kind]).expanduser().is_dir() else None

    source = find_model(
        names["model"],
        tokenizer or names.get("tokenizer"),
        revision=pinned("model", run.commit),
        adapter=names.get("adapter"),
        adapter_revision=pinned("adapter", run.adapter_commit),
        device=device,
        dtype=run.dtype,
    )
    source.files, source.adapter = (
        files and replace(files, asked_for=files.name == given) for files in (source.files, source.adapter)
    )
    return source


def _after_move(names: dict[str, str], given: str) -> dict[str, str]:
    """`given` is where the model, adapter or tokenizer is now. Other lost folders are looked for beside it."""
    moved = _kind_of(given) if _kind_of(given) in names else "model"
    beside = {
        kind: (Path(given).expanduser() / os.path.relpath(name, names[moved])).resolve()
        for kind, name in names.items()
        if _is_lost(name)
    }
    return names | {kind: str(folder) for kind, folder in beside.items() if folder.is_dir()} | {moved: given}


def _kind_of(name: str | Path) -> str:
    """What a folder holds. Anything else is taken for a model's name."""
    markers = {"model": CONFIG, "adapter": adapters.CONFIG, "tokenizer": TOKENIZER_CONFIG}
    folder = Path(name).expanduser()
    return next((kind for kind, marker in markers.items() if (folder / marker).is_file()), "model")


def _is_lost(name: str) -> bool:
    return Path(name).is_absolute() and not Path(name).is_dir()


def _read_tokenizer(files: Files) -> Any:
    with reading(f"the tokenizer of {files.name}"):
        if not files.has(*TOKENIZER_FILES):  # transformers would make an empty one
            raise NeuroncatError(f"{files.name} has no tokenizer: name one with {option('tokenizer')}")
        return transformers.AutoTokenizer.from_pretrained(
            files.name, revision=files.commit, trust_remote_code=False
        )


def _in_memory(lent: Any, tokenizer: Any) -> Source:
    model, bridged = unwrap(lent)
    tokenizer = tokenizer or bridged
    if tokenizer is None:
        raise NeuroncatError("a model in memory needs its tokenizer: pass `tokenizer=`")
    dissect(model)
    name, dtype = model.config.name_or_path or type(model).__name__, devices.dtype_name(model.dtype)
    if dtype not in devices.DTYPES:
        raise NeuroncatError(f"{name} is in {dtype}: convert it to one of {', '.join(devices.DTYPES)}")
    with reading(name):
        weights = fingerprints.of_model(model, tokenizer)
    return Source(name, "memory", weights, dtype, model.device, model.config, tokenizer, model=model)
