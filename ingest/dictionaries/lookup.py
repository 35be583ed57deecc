"""Finding a dictionary: in memory, in a folder, among sae-lens's releases, or on the hub.

After a colon, a name may choose some of what it holds, by patterns between commas: `gpt2-small-res-jb:blocks.8.*`.
"""

import io
import json
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import transformers
import xxhash
from huggingface_hub import snapshot_download

from neuroncat.catalog.dictionaries import IN_MEMORY, split_name
from neuroncat.catalog.errors import NeuroncatError, option
from neuroncat.catalog.store.runs import Run
from neuroncat.ingest.dictionaries.coders import Coder, SaeLensCoder, SparsifyCoder, coder_of
from neuroncat.ingest.dictionaries.hook_names import hook_points, layer_of
from neuroncat.ingest.model.architecture import dissect
from neuroncat.ingest.model.modes import plain_torch
from neuroncat.ingest.model.repository import reading

CONFIG, SPARSIFY_WEIGHTS = "cfg.json", "sae.safetensors"


@dataclass(frozen=True, eq=False)
class Dictionary:
    name: str  # finds it again
    coders: dict[int, Coder]  # by layer

    @cached_property
    def fingerprint(self) -> str:
        return xxhash.xxh3_128_hexdigest(" ".join(each.fingerprint for each in self.coders.values()).encode())

    @property
    def short_name(self) -> str:
        return "features" if self.name == IN_MEMORY else Path(split_name(self.name)[0]).name

    def check_suits(self, model: Any, name: str, from_hub: bool) -> Iterator[str]:
        """Refuses another model, hook or width, and yields what is only doubtful. The model needs no weights."""
        anatomy, config = dissect(model), model.config.get_text_config()
        for made_for in dict.fromkeys(each.model for each in self.coders.values() if each.model):
            theirs, ours = (Path(each).name.lower() for each in (made_for, name))
            family = re.split(r"[-_.]", theirs)[0]
            # A folder may have any name, but its architecture still tells.
            if (from_hub and theirs not in ours and ours not in theirs) or (
                family in transformers.CONFIG_MAPPING and not config.model_type.startswith(family)
            ):
                raise NeuroncatError(f"the dictionary {self.name} is for {made_for}, not for {name}")
            if theirs.removesuffix("-small") != ours:
                yield f"The dictionary says that it was trained on {made_for}."
        for coder in self.coders.values():
            hook_points(anatomy, coder.hooks)
            with plain_torch(coder.directions.device):
                coder.check(config.hidden_size)


def find_dictionary(given: Any, device: torch.device) -> Dictionary:
    """A name or folder; an sae-lens object, or a list of them; or a mapping from hooks to objects that encode."""
    found: Iterable[Coder]
    if isinstance(given, str | Path):
        source, patterns = split_name(str(given))
        name = str(given)
        if (folder := Path(source).expanduser()).is_dir():
            name, found = (
                f"{folder.resolve()}{name.removeprefix(source)}",
                _in_folder(folder, patterns, device),
            )
        else:
            found = _published(source, patterns, device)
    elif isinstance(given, Mapping):
        name, found = IN_MEMORY, (coder_of(module, _hooks(key)) for key, module in given.items())
    else:
        name, found = IN_MEMORY, map(coder_of, given if isinstance(given, list | tuple) else [given])
    coders: dict[int, Coder] = {}
    with reading(f"the dictionary {name}"), plain_torch(device):
        for coder in found:  # one at a time, since a release may hold hundreds for each layer
            if (other := coders.setdefault(layer := layer_of(coder.hooks[0]), coder)) is not coder:
                first, second = (each.item or each.hooks[0] for each in (other, coder))
                raise NeuroncatError(
                    f"{first} and {second} are both for layer {layer}, and a run takes one a layer"
                    + ("" if name == IN_MEMORY else f": choose as in {split_name(name)[0]}:{first}")
                )
        if not coders:
            raise NeuroncatError(f"{name} holds no dictionary of sae-lens or sparsify")
        dictionary = Dictionary(name, dict(sorted(coders.items())))
        assert dictionary.fingerprint  # now, so that an object without a decoder is refused at once
    return dictionary


def dictionary_of(run: Run, given: Any, model: Any, device: torch.device) -> Dictionary:
    """The very dictionary of a run. If its folder is lost, it is looked for beside `model`, the model's new one."""
    assert run.dictionary
    if given is None and run.dictionary == IN_MEMORY:
        raise NeuroncatError(
            f"run {run.run} was made from a dictionary in memory: pass it as `dictionary=` from Python"
        )
    source = split_name(run.dictionary)[0]
    if given is None and Path(source).is_absolute() and not Path(source).is_dir():
        if isinstance(model, str | Path) and run.origin == "folder":
            given = (Path(model).expanduser() / os.path.relpath(source, run.model)).resolve()
        if not holds_dictionary(given):
            raise NeuroncatError(
                f"the dictionary of run {run.run} is no longer in {source}: give its folder as {option('model')}"
            )
    if holds_dictionary(given):
        given = f"{given}{run.dictionary.removeprefix(source)}"
    found = find_dictionary(run.dictionary if given is None else given, device)
    if found.fingerprint != run.dictionary_weights:
        raise NeuroncatError(f"the dictionary {found.name} is not the one that run {run.run} was made from")
    return found


def holds_dictionary(folder: Any) -> bool:
    """And no model."""
    if not isinstance(folder, str | Path):
        return False
    folder = Path(folder).expanduser()
    return bool(_items(folder)) and not any(folder.glob("*model*.safetensors"))


def _hooks(key: Any) -> tuple[str, str | None]:
    names = key if isinstance(key, tuple) else (key,)
    if not 1 <= len(names) <= 2 or not all(isinstance(name, str) for name in names):
        raise NeuroncatError(f"{key!r} is neither a hook's name nor a pair of them, (reads, writes)")
    return names[0], names[1] if len(names) > 1 else None


def _chosen(items: Iterable[str], patterns: list[str], source: object) -> list[str]:
    items = list(items)
    for pattern in patterns:
        if items and not any(fnmatchcase(item, pattern) for item in items):
            raise NeuroncatError(f"{source} has nothing named {pattern!r}; it has, for example, {items[0]}")
    return [item for item in items if any(fnmatchcase(item, pattern) for pattern in patterns)]


def _items(folder: Path) -> list[str]:
    """Its subfolders that hold a coder, or "." if it does itself."""
    for depth in ("", "*/", "*/*/"):
        if found := sorted(folder.glob(f"{depth}{CONFIG}")):
            return [path.parent.relative_to(folder).as_posix() for path in found]
    return []


def _in_folder(folder: Path, patterns: list[str], device: torch.device) -> Iterator[Coder]:
    for item in _chosen(_items(folder), patterns, folder):
        path = (folder / item).absolute()
        if not (path / SPARSIFY_WEIGHTS).is_file():
            with _library("sae_lens") as library:
                coder: Coder = SaeLensCoder(library.SAE.load_from_disk(path, str(device)), item=item)
        else:
            with _library("sparsify") as library:
                module = library.SparseCoder.load_from_disk(path, device)
            # Only the folder's name says what it reads, and only the trainer's settings beside it, which model.
            hook = path.parent if re.fullmatch(r"seed\d+", path.name) else path
            coder, settings = SparsifyCoder(module, (hook.name, None), item), hook.parent / "config.json"
            coder.model = json.loads(settings.read_bytes()).get("model") if settings.is_file() else None
        yield coder


def _published(name: str, patterns: list[str], device: torch.device) -> Iterator[Coder]:
    with _library("sae_lens") as library:
        release = library.loading.pretrained_saes_directory.get_pretrained_saes_directory().get(name)
        for item in _chosen(release.saes_map, patterns, name) if release else ():
            coder = SaeLensCoder(library.SAE.from_pretrained(name, item, str(device)), item=item)
            coder.neuronpedia = release.neuronpedia_id[item]
            yield coder
    if release:
        return
    folders = [""] if patterns == ["*"] else [f"{pattern}/" for pattern in patterns]
    files = [f"{folder}*{ending}" for folder in folders for ending in (CONFIG, ".safetensors")]
    try:
        snapshot = snapshot_download(name, allow_patterns=["config.json", *files])
    except (OSError, ValueError) as error:
        raise NeuroncatError(
            f"the dictionary {name!r} is not a folder or a release of sae-lens, and the hub did not provide it"
        ) from error
    yield from _in_folder(Path(snapshot), patterns, device)


@contextmanager
def _library(name: str) -> Iterator[Any]:
    try:
        with redirect_stdout(io.StringIO()):  # sparsify prints which of its kernels it will use
            library = import_module(name)
    except ImportError as error:
        raise NeuroncatError(
            f"{option('dictionary')} needs the dictionaries extra: install neuroncat again, with [dictionaries]"
        ) from error
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"\s*This SAE has non-empty")  # those settings are applied here
        yield library
