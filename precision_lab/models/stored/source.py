"""Where a model's files come from: a local folder, or the Hugging Face hub by way of its cache."""

import contextlib
import json
import logging
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

from precision_lab.data.files import LFS_POINTER
from precision_lab.errors import InputError, naming

log = logging.getLogger(__name__)

GGUF_MAGIC = b"GGUF"
GGUF_PART = re.compile(r"-\d{5}-of-(?P<count>\d{5})\.gguf$")
ADAPTER_CONFIG, GENERATION_CONFIG = "adapter_config.json", "generation_config.json"
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"

_HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*(/[\w.-]+)?)(/(?P<gguf>[^@]+\.gguf))?(@(?P<revision>.+))?")
_PATIENCE = 10  # seconds for the hub to answer, where the cache can stand in for it
_ABSENT = (403, 404)  # what a mirror says of a file that a model lacks


class _Unconfirmed(InputError):
    """A mirror refused a model's first file. It says the same of a model that it does not know."""


@dataclass(frozen=True)
class Source:
    name: str  # as the user typed it
    folder: Path | None = None
    repo: str = ""
    revision: str | None = None
    cache_only: bool = False  # the hub gave no answer, and is not asked again
    ggufs: tuple[str, ...] = ()  # where it stands for GGUF models and no Transformers checkpoint, a file of each
    base: "Source | None" = None  # where it is an adapter whose weights lie elsewhere
    key: str = field(default="model", compare=False)  # under which the user gave it, for a refusal's way out
    # The client asks the hub again for a file that is not there, though it does not for one that is.
    _absent: set[str] = field(default_factory=set, init=False, compare=False, repr=False)

    @property
    def of_weights(self) -> "Source":
        """Where `config.json` and the weights that it describes lie."""
        return self.base or self

    def find(self, filename: str) -> Path | None:
        """The local path of one of the model's files, fetched if need be. None if it has no such file.

        An adapter's base stands in for what it lacks, though the files of two tokenizers are never mixed.
        """
        path = self._find_here(filename)
        if path or not self.base or (filename != GENERATION_CONFIG and self._find_here("tokenizer_config.json")):
            return path
        return self.base.find(filename)

    def _find_here(self, filename: str) -> Path | None:
        path = self.folder / filename if self.folder else self._download(filename)
        if path is None or not path.is_file():
            return None
        with path.open("rb") as file:
            if file.read(len(LFS_POINTER)) == LFS_POINTER:
                raise InputError(
                    f"{self.name}: {filename} is a Git LFS pointer, not the file. Run `git lfs pull` there."
                )
        return path

    def find_all(self, pattern: str) -> list[str]:
        """The names of the files that match a glob, in any subfolder that is not hidden. They are fetched."""
        root = self.folder or self._fetch(huggingface_hub.snapshot_download, allow_patterns=pattern)
        names = [path.relative_to(root) for path in root.rglob(pattern)] if root else []
        return sorted(name.as_posix() for name in names if not any(part.startswith(".") for part in name.parts))

    def keep(self, *filenames: str) -> None:
        """Fetches those of the files that exist, for a later run. This one does not depend on them."""
        for filename in filenames:
            with contextlib.suppress(InputError):
                self.find(filename)

    def may_hide(self, filename: str) -> bool:
        """Whether the model may have a file that `find` cannot give. The cache also records what is absent."""
        if self.base and self.base.may_hide(filename) and not self.find(filename):
            return True
        return self.cache_only and not huggingface_hub.try_to_load_from_cache(
            self.repo, filename, revision=self.revision
        )

    def require(self, filename: str, way_out: str) -> Path:
        if (path := self.find(filename)) is None:
            raise InputError(f"{self.name} has no {filename}{self.offline_caveat}. {way_out}")
        return path

    def read_json(self, path: Path) -> dict[str, Any]:
        try:
            fields = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{self.name}: {path.name} is not valid JSON ({error}). Mend it, or fetch it again."
            ) from None
        if not isinstance(fields, dict):
            raise InputError(f"{self.name}: {path.name} should hold a JSON object.")
        return fields

    def config_file(self) -> Path:
        return self.of_weights.require("config.json", f"Give {self.key}= a Transformers checkpoint.")

    @property
    def first_file(self) -> str:
        return self.ggufs[0] if self.ggufs else "config.json"

    @property
    def offline_caveat(self) -> str:
        return "" if self.folder else " in the cache or within reach on the hub"

    def _download(self, filename: str) -> Path | None:
        if filename in self._absent:
            return None
        if (path := self._fetch(huggingface_hub.hf_hub_download, filename=filename)) is None:
            self._absent.add(filename)
        return path

    def _fetch(self, download: Callable[..., Any], **wanted: str) -> Path | None:
        try:
            return Path(download(self.repo, revision=self.revision, local_files_only=self.cache_only, **wanted))
        except hub_errors.GatedRepoError:
            problem = f"is gated. Accept its terms at huggingface.co/{self.repo}, then run `hf auth login`"
        except hub_errors.RevisionNotFoundError:
            problem = f"has no revision {self.revision!r}. Name a branch, tag or commit, or leave it out"
        except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
            problem = "is no folder here and no model on the hub. Check the name; if it is private, run `hf auth login`"
        except hub_errors.LocalEntryNotFoundError as error:
            status, filename = _status(error.__cause__), wanted.get("filename", "weights")
            is_first = filename == self.first_file
            if self.cache_only or (status in _ABSENT and not is_first):
                return None
            lack = "is no folder here and is not" if is_first else f"has no {filename}"
            reason = f"refused it (HTTP {status})" if status else "cannot be reached"
            problem = (
                f"{lack} in the cache, and the hub {reason}. "
                f"Check the name, the network and HF_HUB_OFFLINE, or give {self.key}= a local folder"
            )
            if status in _ABSENT:
                raise _Unconfirmed(f"{self.name} {problem}.") from None
        except hub_errors.EntryNotFoundError:
            return None
        except Exception as error:  # the hub's HTTP client, and so its errors, differ by version
            problem = f"could not be downloaded ({str(error).partition(chr(10))[0]}). Try again"
        raise InputError(f"{self.name} {problem}.")


def locate(name: str, *, needs_config: bool = True, key: str = "model") -> Source:
    """The source that `name` stands for.

    That is a folder, a GGUF file, or else `owner/model` or `owner/model/file.gguf`, with an optional `@revision`.
    """
    path = Path(name).expanduser()
    if path.is_dir():
        return Source(name, folder=path, ggufs=_gguf_models(file.name for file in path.iterdir()), key=key)
    if is_gguf(path):
        return Source(name, folder=path.parent, ggufs=(path.name,), key=key)
    if path.exists():
        raise InputError(f"{name} is a file. Give {key}= the folder that holds config.json, or a GGUF file.")
    match = _HUB_NAME.fullmatch(name)
    if path.suffix == ".gguf" and (path.parent.is_dir() or not match or not match["gguf"] or "/" not in match["repo"]):
        raise InputError(f"There is no file {name}. Name a GGUF file, or one on the hub as owner/model/file.gguf.")
    if not match:
        raise InputError(f"There is no folder {name}. Give {key}= a folder, or a hub name such as owner/model.")
    ggufs = (match["gguf"],) if match["gguf"] else ()
    source = Source(name, repo=match["repo"], revision=match["revision"], ggufs=ggufs, key=key)
    if (snapshot := _cached_snapshot(source)) and not _hub_answers(source):
        cached = (file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*"))
        return replace(source, revision=snapshot.name, cache_only=True, ggufs=source.ggufs or _gguf_models(cached))
    first = _first_file(source)
    # Listing costs a request. Many a repository of GGUF files has a config.json too, and then says so in its name.
    if not source.ggufs and (not first or "gguf" in source.repo.lower()) and (listed := _listed(source)).ggufs:
        return listed
    if not first and (needs_config or source.ggufs):
        way_out = "Check the name." if source.ggufs else "Name a Transformers checkpoint."
        raise InputError(f"{name} has no {source.first_file}{source.offline_caveat}. {way_out}")
    # The cache's folder is named after the commit. Pinning it keeps every file of one revision.
    return replace(source, revision=first.parents[source.first_file.count("/")].name) if first else source


def locate_model(name: str, *, key: str = "model") -> Source:
    """`locate`, with the base that an adapter names.

    As in Transformers, weights in an adapter's folder come before that. On the hub, they are often the merged model.
    """
    source = locate(name, key=key)
    if source.ggufs or not (file := source.find(ADAPTER_CONFIG)):
        return source
    settings = source.read_json(file)
    base, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    if (source.folder or not base) and has_model_files(source):
        return source
    if not base or not isinstance(base, str):
        raise InputError(
            f"{name} is an adapter with no weights beside it, and its {ADAPTER_CONFIG} names no base. "
            "Set base_model_name_or_path there."
        )
    with naming(f"{name} is an adapter, and the base_model_name_or_path in its {ADAPTER_CONFIG} cannot be used"):
        found = locate(f"{base}@{revision}" if revision and not Path(base).is_dir() else base, key=key)
        if found.ggufs or found.find(ADAPTER_CONFIG):
            raise InputError(f"{base} is a GGUF file or has an adapter itself. Name a plain Transformers checkpoint.")
    return replace(source, base=found)


def has_model_files(source: Source) -> bool:
    """Whether the weights are named as Transformers names them."""
    return bool(source.find(SINGLE) or source.find(INDEX))


def ggufs_beside(source: Source) -> tuple[str, ...]:
    """The GGUF models in a folder that stands for its safetensors."""
    if source.ggufs or not source.folder:
        return ()
    return _gguf_models(file.name for file in source.folder.iterdir() if file.suffix != ".safetensors")


def warn_of_ggufs(source: Source) -> None:
    """llama.cpp's converter writes into the original's folder, which must still serve as the original."""
    if ggufs := ggufs_beside(source):
        log.warning(
            "warning: %s holds two sets of weights. Its safetensors are the model. To read %s instead, name that file.",
            source.name,
            ggufs[0],
        )


def is_gguf(path: Path) -> bool:
    """By its name, or by its first bytes: Ollama keeps its files without a suffix."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix.lower() == ".gguf" or file.read(len(GGUF_MAGIC)) == GGUF_MAGIC


def _first_file(source: Source) -> Path | None:
    """A repository that holds an adapter alone has no `config.json`."""
    if source.ggufs:
        return source.find(source.first_file)
    try:
        return source.find(source.first_file) or source.find(ADAPTER_CONFIG)
    except _Unconfirmed:
        if adapter := source.find(ADAPTER_CONFIG):
            return adapter
        raise


def _gguf_models(files: Iterable[str]) -> tuple[str, ...]:
    """A file of each GGUF model, unless there are safetensors. An `mmproj` is the image encoder of another file."""
    names = [name for name in files if not name.startswith(".") and "mmproj" not in name]
    if any(name.endswith(".safetensors") for name in names):
        return ()
    firsts = {GGUF_PART.sub(r"-00001-of-\g<count>.gguf", name) for name in names if name.lower().endswith(".gguf")}
    return tuple(sorted(firsts))


def _listed(source: Source) -> Source:
    try:
        info = huggingface_hub.HfApi().model_info(source.repo, revision=source.revision, timeout=_PATIENCE)
    except Exception:  # a mirror may list no files; and the hub's HTTP client, and so its errors, differ by version
        return source
    return replace(source, revision=info.sha, ggufs=_gguf_models(file.rfilename for file in info.siblings or ()))


def _cached_snapshot(source: Source) -> Path | None:
    """The folder of the commit that the revision last stood for, if the cache holds a model of it."""
    try:
        # With no pattern that matches, it does not ask that all the repository's files be there.
        found = huggingface_hub.snapshot_download(
            source.repo, revision=source.revision, allow_patterns=[], local_files_only=True
        )
    except (hub_errors.LocalEntryNotFoundError, hub_errors.HFValidationError):
        return None
    snapshot = Path(str(found))
    has_weights = any(file.suffix in (".safetensors", ".gguf") for file in snapshot.rglob("*"))
    return snapshot if has_weights or (snapshot / "config.json").is_file() else None


def _hub_answers(source: Source) -> bool:
    """Asked once. The client itself would try again for 23 seconds over each file that is not in the cache."""
    try:
        url = huggingface_hub.hf_hub_url(source.repo, source.first_file, revision=source.revision)
        huggingface_hub.get_hf_file_metadata(url, timeout=_PATIENCE)
    except Exception as error:  # the hub's HTTP client, and so its errors, differ by version
        return isinstance(error, hub_errors.EntryNotFoundError | hub_errors.RevisionNotFoundError)
    return True


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)
