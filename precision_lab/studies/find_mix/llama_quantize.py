"""The `llama-quantize` command that builds a mix of GGUF files from their unquantised original."""

import re
import shlex
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from precision_lab.models.stored.gguf.container import read_contents
from precision_lab.models.stored.source import GGUF_PART
from precision_lab.models.stored.tensors import UNQUANTISED
from precision_lab.studies.find_mix.menu import Choice, Menu

STAND_IN = "model.gguf"  # for the unquantised original, where that was given in another form

# Under any other type, llama-quantize has rules of its own, which in some builds win over a tensor's entry.
_DEFAULT = "Q8_0"
_IGNORE_IMPORTANCE = ("F32", "F16", "BF16", "Q8_0", "MXFP4")
_IMPORTANCE_KEYS = [f"quantize.imatrix.{key}" for key in ("dataset", "entries_count", "chunks_count")]


class Importance(NamedTuple):
    """An importance matrix, as far as a file's metadata tells one from another."""

    name: str
    made_from: tuple[Any, ...]


class Entry(NamedTuple):
    dtype: str
    importance: Importance | None  # with which it was rounded


def entries_of(menu: Menu, choice: Choice) -> dict[str, Entry]:
    """For each matrix of a mix of GGUF files, by its name in them."""
    contents = [read_contents(file.pretrained.source) for file in menu.files]
    entries = {}
    for group, file in enumerate(choice):
        importance = _importance_of(contents[file].metadata)
        for name in (name for tensor in menu.tensors(group, file).values() for name in tensor.stored_names):
            stored = contents[file].tensors[name]
            if len(stored.shape) > 1:
                entries[name] = Entry(stored.dtype, None if stored.dtype in _IGNORE_IMPORTANCE else importance)
    return entries


def importance_matrices(entries: Mapping[str, Entry]) -> list[Importance]:
    """A command can take only one."""
    return list(dict.fromkeys(entry.importance for entry in entries.values() if entry.importance))


def types_file(entries: Mapping[str, Entry]) -> str:
    """What `--tensor-type-file` reads."""
    lines = (f"^{re.escape(name)}$={entry.dtype.lower()}\n" for name, entry in entries.items())
    return "".join(lines)


def unquantised_file(menu: Menu) -> str:
    source = menu.original.source
    dtypes = {tensor.dtype for tensor in menu.original.tensors.values()}
    if not source.ggufs or not dtypes <= {*UNQUANTISED, "MXFP4"}:  # which is the form in which gpt-oss is published
        return STAND_IN
    name = GGUF_PART.sub(lambda part: f"-00001-of-{part['count']}.gguf", source.ggufs[0])
    return str(source.require(name, "Check the name."))


def command(entries: Mapping[str, Entry], types: Path, unquantised: str) -> str:
    words = ["llama-quantize", "--tensor-type-file", str(types)]
    for importance in importance_matrices(entries):
        words += ["--imatrix", importance.name, *_confining_importance(entries)]
    return shlex.join([*words, unquantised, "mix.gguf", _DEFAULT])


def _confining_importance(entries: Mapping[str, Entry]) -> list[str]:
    """The fewest flags that give the matrix to just the tensors that were rounded with it.

    Either flag takes in every name that contains its own, so `output.weight` would take each `attn_output.weight`.
    """
    rounded_with = [name for name, entry in entries.items() if entry.importance]
    without = [
        name for name, entry in entries.items() if not entry.importance and entry.dtype not in _IGNORE_IMPORTANCE
    ]
    ways = [("--exclude-weights", without, rounded_with), ("--include-weights", rounded_with, without)]
    exact = [(flag, named) for flag, named, rest in ways if not any(name in other for name in named for other in rest)]
    flag, names = min(exact, key=lambda way: len(way[1]))
    return [word for name in names for word in (flag, name)]


def _importance_of(metadata: Mapping[str, Any]) -> Importance | None:
    if not (path := metadata.get("quantize.imatrix.file")):
        return None
    # The path is that on the maker's machine, with either kind of slash.
    return Importance(PureWindowsPath(str(path)).name, tuple(str(metadata.get(key)) for key in _IMPORTANCE_KEYS))
