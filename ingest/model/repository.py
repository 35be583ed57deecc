"""A model's, adapter's or tokenizer's files, in a folder or on the hub."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from pickle import UnpicklingError
from typing import Self

import xxhash
from huggingface_hub import errors as hub_errors
from huggingface_hub import hf_hub_download
from safetensors import SafetensorError

from neuroncat.catalog.errors import NeuroncatError, first_line, option
from neuroncat.ingest.progress import DownloadBar

DEFINING = ("config.json", "adapter_config.json", "tokenizer", "vocab", "merges")
PICKLED = ("pytorch_model*.bin", "adapter_model.bin")


@dataclass(frozen=True)
class Files:
    """A hub repository at one commit, or a folder."""

    name: str
    commit: str | None
    folder: Path
    asked_for: bool = True  # by the user, and not only by a catalog, which may be a stranger's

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

    def has(self, *names: str) -> bool:
        """Whether one of these files is here. From the hub, the first that exists is downloaded."""
        if any((self.folder / name).is_file() for name in names):
            return True
        for name in names if self.commit else ():
            with suppress(hub_errors.EntryNotFoundError):
                return bool(hf_hub_download(self.name, name, revision=self.commit, tqdm_class=DownloadBar))
        return False

    def has_weights(self, name: str) -> bool:
        """The same for weights, which are one file or else an index and its shards."""
        if not self.has(f"{name}.index.json", name):
            return False
        if (index := self.folder / f"{name}.index.json").is_file():
            for shard in sorted(set(json.loads(index.read_bytes())["weight_map"].values())):
                self.has(shard)
        return True

    @property
    def pickles(self) -> list[Path]:
        return [path for pattern in PICKLED for path in self.folder.glob(pattern)]

    def check_pickles_allowed(self) -> None:
        if self.commit and not self.asked_for and not self.pickles:
            raise NeuroncatError(
                f"found no safetensors for {self.name}, and .bin files are not downloaded just because a"
                f" catalog names them: if you trust it, give its name as {option('model')}"
            )

    @property
    def fingerprint(self) -> str:
        if self.commit:
            return self.commit
        digest, weights = xxhash.xxh3_128(), list(self.folder.glob("*.safetensors")) or self.pickles
        for path in sorted(self.folder.iterdir()):
            if path in weights or (path.name.startswith(DEFINING) and path.is_file()):
                with path.open("rb") as opened:
                    while block := opened.read(1 << 24):
                        digest.update(block)
        return digest.hexdigest()


@contextmanager
def reading(name: str) -> Iterator[None]:
    """The libraries' many ways of failing on a file, as one line."""
    try:
        yield
    except (UnpicklingError, EOFError) as error:
        raise NeuroncatError(
            f"cannot load {name}: its .bin file is damaged, or holds more than weights"
        ) from error
    except (
        *(OSError, ValueError, TypeError, KeyError, RuntimeError, ImportError),
        *(SafetensorError, hub_errors.StrictDataclassError),
    ) as error:
        raise NeuroncatError(f"cannot load {name}: {first_line(error)[:300]}") from error
