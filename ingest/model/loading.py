"""Finding a model, telling its weights apart from all others, and loading it.

Only safetensors are read, and no code from a repository is ever run.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
import transformers
import xxhash
from huggingface_hub import errors as hub_errors
from huggingface_hub import hf_hub_download
from safetensors import SafetensorError

from neuroncat.catalog.errors import NeuroncatError, first_line
from neuroncat.catalog.store.runs import Run
from neuroncat.ingest.model import devices
from neuroncat.ingest.model.architecture import dissect
from neuroncat.ingest.model.network import Network

ADAPTER_CONFIG = "adapter_config.json"
DEFINING_FILES = ("config.json", ADAPTER_CONFIG, "tokenizer", "vocab", "merges")


@dataclass(frozen=True)
class Files:
    """A hub repository at one commit, or a folder."""

    name: str
    commit: str | None
    folder: Path

    @classmethod
    def find(cls, name: str, revision: str | None, marker: str) -> Self:
        folder = Path(name).expanduser()
        if folder.is_dir():
            if revision:
                raise NeuroncatError(f"{name} is a folder, which has no revision {revision!r}")
            if not (folder / marker).is_file():
                raise NeuroncatError(f"the folder {name} has no {marker}")
            return cls(str(folder.resolve()), None, folder)
        try:
            snapshot = Path(hf_hub_download(name, marker, revision=revision)).parent
        except hub_errors.GatedRepoError as error:
            raise NeuroncatError(f"{name} is gated: accept its licence, then run `hf auth login`") from error
        except hub_errors.RevisionNotFoundError as error:
            raise NeuroncatError(f"{name} has no revision {revision!r}") from error
        except hub_errors.LocalEntryNotFoundError as error:
            raise NeuroncatError(f"{name} is not downloaded, and the model hub did not provide it") from error
        except (OSError, ValueError, hub_errors.EntryNotFoundError) as error:
            at = f" at revision {revision!r}" if revision else ""
            raise NeuroncatError(
                f"{name!r} is neither a folder nor on the hub with a {marker}{at}"
            ) from error
        return cls(name, snapshot.name, snapshot)

    @property
    def fingerprint(self) -> str:
        if self.commit:
            return self.commit
        digest = xxhash.xxh3_128()
        for path in sorted(self.folder.iterdir()):
            if path.suffix == ".safetensors" or path.name.startswith(DEFINING_FILES):
                with path.open("rb") as opened:
                    while block := opened.read(1 << 24):
                        digest.update(block)
        return digest.hexdigest()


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
    revision: str | None = None
    commit: str | None = None
    adapter: Files | None = None
    spread: bool = False  # over every GPU, then the CPU's memory, then the disk
    max_memory: dict[int | str, str] | None = None
    reserved: int = 0  # bytes that a spread model must leave free on `device`, where the sums live
    model: Any = field(default=None, repr=False)

    def skeleton(self) -> Any:
        """The model without its weights: enough to refuse it, or to say what it will cost."""
        if self.model is not None:
            return self.model
        with _loading(self.name), torch.device("meta"):
            return transformers.AutoModelForCausalLM.from_config(self.config, trust_remote_code=False)

    def load(self) -> Network:
        if self.model is None:
            dissect(self.skeleton())
            self.model = self._read_weights()
        return Network(self.model, self.tokenizer)

    def _read_weights(self) -> Any:
        placement = devices.placement(self.device, self.spread, self.max_memory, self.reserved)
        with _loading(self.name):
            model, report = transformers.AutoModelForCausalLM.from_pretrained(
                self.name,
                revision=self.commit,
                dtype=devices.DTYPES[self.dtype],
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
                **placement,
            )
            if missing := sorted(report["missing_keys"]):  # transformers would fill them at random
                raise NeuroncatError(f"{self.name} lacks {len(missing)} of its weights, such as {missing[0]}")
            return _merge_adapter(model, self.adapter) if self.adapter else model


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
    """A hub name, a folder, or a transformers model, PEFT model or TransformerLens bridge in memory."""
    if not isinstance(model, str | Path):
        if revision or adapter or device or dtype or max_memory:
            raise NeuroncatError(
                "a model in memory is used as it is: give no revision, adapter, device or dtype"
            )
        return _in_memory(model, tokenizer)
    where, dtype = devices.find_device(device), dtype and devices.find_dtype(dtype)
    if (Path(model) / ADAPTER_CONFIG).is_file() and not (Path(model) / "config.json").is_file():
        with _loading(str(model)):
            adapter = model
            model = json.loads((Path(adapter) / ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"]
    files = Files.find(str(model), revision, "config.json")
    lora = Files.find(str(adapter), adapter_revision, ADAPTER_CONFIG) if adapter else None
    with _loading(files.name):
        base = _with_tokenizer(files.fingerprint, tokenizer) if tokenizer else files.fingerprint
        options: dict[str, Any] = {"revision": files.commit, "trust_remote_code": False}
        config = transformers.AutoConfig.from_pretrained(files.name, **options)
        tokenizer = tokenizer or transformers.AutoTokenizer.from_pretrained(files.name, **options)
    return Source(
        name=files.name,
        origin="hub" if files.commit else "folder",
        weights=f"{base}+{lora.fingerprint}" if lora else base,
        dtype=dtype or devices.default_dtype(config.dtype, where),
        device=where,
        config=config,
        tokenizer=tokenizer,
        revision=revision or files.commit,
        commit=files.commit,
        adapter=lora,
        spread=device == "auto" or max_memory is not None,
        max_memory=max_memory,
    )


def model_of(run: Run, model: Any = None, tokenizer: Any = None, device: str | None = None) -> Source:
    """The very model that a run was made from. Pass `model` if it was in memory or has moved."""
    if model is None and run.origin == "memory":
        raise NeuroncatError(
            f"run {run.run} was made from a model in memory: pass it as `model=` from Python"
        )
    if model is None or isinstance(model, str | Path):
        commit = None if model and Path(model).is_dir() else run.commit
        source = find_model(
            model or run.model, tokenizer, commit, run.adapter, device, run.dtype, None, run.adapter_commit
        )
    else:
        source = find_model(model, tokenizer, device=device)
    if source.weights != run.weights:
        raise NeuroncatError(f"{source.name} does not have the weights that run {run.run} was made from")
    return source


def _in_memory(model: Any, tokenizer: Any) -> Source:
    if hasattr(model, "original_model"):  # a TransformerLens bridge
        model, tokenizer = model.original_model, tokenizer or model.tokenizer
    if hasattr(model, "get_base_model"):  # a PEFT model, whose adapted layers stay in place
        model = model.get_base_model()
    if not isinstance(model, transformers.PreTrainedModel):
        raise NeuroncatError(
            f"a {type(model).__name__} is not a transformers model or a TransformerLens bridge"
        )
    if tokenizer is None:
        raise NeuroncatError("a model in memory needs its tokenizer: pass `tokenizer=`")
    name = model.config.name_or_path or type(model).__name__
    dtype = devices.dtype_name(model.dtype)
    return Source(
        name,
        "memory",
        _with_tokenizer(_fingerprint(model), tokenizer),
        dtype,
        model.device,
        model.config,
        tokenizer,
        model=model,
    )


def _fingerprint(model: Any) -> str:
    """A hash of the row and column sums of each weight's bits, which leaves the weights on their device."""
    from accelerate.utils import align_module_device

    settings = {key: value for key, value in model.config.to_dict().items() if not key.startswith("_")}
    digest = xxhash.xxh3_128(repr(sorted((settings | {"transformers_version": None}).items())).encode())
    for module in model.modules():
        adapter_state = [getattr(module, name, None) for name in ("active_adapters", "disable_adapters")]
        if hasattr(module, "lora_A"):
            digest.update(repr([*adapter_state, module.scaling]).encode())
        with align_module_device(module):
            for weight in module.parameters(recurse=False):
                integer = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[weight.itemsize]
                bits = torch.atleast_2d(weight.detach().view(integer)).flatten(1)
                sums = torch.cat([bits.sum(0, dtype=torch.int32), bits.sum(1, dtype=torch.int32)])
                digest.update(sums.cpu().numpy().tobytes())
    return digest.hexdigest()


def _with_tokenizer(fingerprint: str, tokenizer: Any) -> str:
    """A tokenizer that does not come with the weights is part of what identifies a run."""
    sample = tokenizer([f"What is {number} + {number * 7}= {number}" for number in range(1100)])["input_ids"]
    return xxhash.xxh3_128_hexdigest(repr([fingerprint, tokenizer.bos_token_id, sample]).encode())


def _merge_adapter(model: Any, adapter: Files) -> Any:
    from peft import PeftModel

    try:
        if adapter.commit:
            hf_hub_download(adapter.name, "adapter_model.safetensors", revision=adapter.commit)
        (adapter.folder / "adapter_model.safetensors").stat()
    except (OSError, hub_errors.EntryNotFoundError) as error:
        raise NeuroncatError(f"the adapter {adapter.name} has no adapter_model.safetensors") from error
    return PeftModel.from_pretrained(model, str(adapter.folder)).merge_and_unload()


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
        raise NeuroncatError(f"cannot load {name}: {first_line(error)[:300]}") from error
