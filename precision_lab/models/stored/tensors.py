"""Reading safetensors files, a tensor or a few rows at a time. Nothing else is ever loaded as weights."""

import contextlib
import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import ClassVar

import ml_dtypes
import numpy as np
import safetensors

from precision_lab.errors import InputError
from precision_lab.models.stored.source import INDEX, SINGLE, Source
from precision_lab.numerics.formats import BF16, E4M3, E5M2, FP16, FP32, FP64

# What a model can be run from as it stands, and what can be read at all.
DTYPES = {"F32": FP32.dtype, "F16": FP16.dtype, "BF16": BF16.dtype}
UNQUANTISED = ("F64", *DTYPES)
FLOATS = DTYPES | {
    "F64": FP64.dtype,
    "F8_E4M3": E4M3.dtype,
    "F8_E5M2": E5M2.dtype,
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}
_INTEGERS = {"U8": "u1", "I8": "i1", "I32": "<i4", "I64": "<i8"}
_READABLE: dict[str, np.dtype] = FLOATS | {name: np.dtype(code) for name, code in _INTEGERS.items()}

_VARIANT = re.compile(r"model\.[^.]+\.safetensors")  # such as model.fp16.safetensors, read only when asked for
_ALIGNMENT = 64  # bytes. JAX on a CPU takes an array that starts at such an address without copying it


@dataclass(frozen=True)
class Tensor:
    """An entry of a file's header."""

    name: str
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    bytes: int
    is_decoded: ClassVar[bool] = False

    @property
    def stored_bytes(self) -> int:
        """All that the file spends on it, scales and zero points included."""
        return self.bytes

    @property
    def stored_names(self) -> tuple[str, ...]:
        """Those of the files' entries that it is made from."""
        return (self.name,)

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Rows `start` to `stop`, in the stored dtype. They are copied: mapped pages would stay resident."""
        dtype, row = _READABLE[self.dtype], math.prod(self.shape[1:])
        rows = (self.shape[0] if stop is None else stop) - start
        values = np.fromfile(self.path, dtype, rows * row, offset=self.offset + start * row * dtype.itemsize)
        return values.reshape(rows, *self.shape[1:])

    def chunks(self, size: int = 2**21) -> Iterator[np.ndarray]:
        """The elements as they lie in the file, `size` at a time."""
        dtype, count = _READABLE[self.dtype], math.prod(self.shape)
        for start in range(0, count, size):
            yield np.fromfile(self.path, dtype, min(size, count - start), offset=self.offset + start * dtype.itemsize)

    def take(self, rows: np.ndarray) -> np.ndarray:
        distinct, places = np.unique(rows, return_inverse=True)
        return np.concatenate([self.read(row, row + 1) for row in distinct.tolist()])[places]

    def rows(self, which: slice | np.ndarray) -> np.ndarray:
        return self.read(which.start or 0, which.stop) if isinstance(which, slice) else self.take(which)

    def check_floats(self, model: str) -> None:
        if self.dtype not in DTYPES and not self.is_decoded:
            raise InputError(f"{model}: {self.name} is {self.dtype}. Use {', '.join(DTYPES)} or FP8 weights.")

    def check_shape(self, implied: tuple[int, ...], model: str, settings: str = "config.json") -> None:
        if self.shape != implied:
            raise InputError(f"{model}: {self.name} has shape {self.shape}, but its {settings} implies {implied}.")


@dataclass(frozen=True)
class Decoded(Tensor):
    """A weight in a stored format, which `dtype` names. A subclass's `read` gives its rows as float32."""

    is_decoded = True

    def chunks(self, size: int = 2**21) -> Iterator[np.ndarray]:
        rows = max(1, size // math.prod(self.shape[1:]))
        return (self.read(i, min(i + rows, self.shape[0])).ravel() for i in range(0, self.shape[0], rows))


Tensors = Mapping[str, Tensor]


def aligned_array(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = int(np.prod(shape)) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def are_equal(first: Tensor, second: Tensor) -> bool:
    """Bit for bit."""
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return all(a.tobytes() == b.tobytes() for a, b in zip(first.chunks(), second.chunks(), strict=True))


def read_header(path: Path, model: str) -> dict[str, Tensor]:
    try:
        safetensors.safe_open(path, "np")  # checks the header against itself and the file's length
    except safetensors.SafetensorError as error:
        raise InputError(
            f"{model}: {path.name} is truncated or damaged ({error}). Delete it and fetch it again."
        ) from None
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        start, stop = entry["data_offsets"]
        tensors[name] = Tensor(name, path, entry["dtype"], tuple(entry["shape"]), 8 + length + start, stop - start)
    return tensors


def list_tensors(source: Source) -> dict[str, Tensor]:
    """Every tensor of a checkpoint, single or sharded."""
    if single := source.find(SINGLE):
        tensors = read_header(single, source.name)
        _check_only_set(source, tensors)
        return tensors
    if not (index := source.find(INDEX)):
        raise InputError(
            f"{source.name} has no {SINGLE}{source.offline_caveat}. Pickled weights (.bin, .pt) can run code and "
            "are never loaded: if you trust them, convert them with Transformers' save_pretrained."
        )
    return _sharded(source, index)


def _check_only_set(source: Source, single: Tensors) -> None:
    """Transformers reads the single file, while vLLM follows an index or else reads every file. They must agree."""
    for name, tensors in _other_files(source):
        is_rival = not single.keys().isdisjoint(tensors)
        if is_rival and not all(key in single and are_equal(single[key], tensor) for key, tensor in tensors.items()):
            raise InputError(
                f"{source.name} is ambiguous: it holds two sets of weights that differ, in {SINGLE} and in {name}. "
                "Keep only the one that you mean in a folder."
            )


def _other_files(source: Source) -> Iterator[tuple[str, Tensors]]:
    """Those that can be read. An index that has outlived its shards, or a Git LFS pointer, holds no weights."""
    with contextlib.suppress(InputError):
        if index := source.find(INDEX):
            shards = {name: tensor for name, tensor in _sharded(source, index).items() if tensor.path.name != SINGLE}
            yield f"the shards of {INDEX}", shards
            return
    for path in sorted(source.folder.glob("[!.]*.safetensors")) if source.folder else ():
        if path.name != SINGLE and path.is_file() and not _VARIANT.fullmatch(path.name):
            with contextlib.suppress(InputError):
                yield path.name, read_header(path, source.name)


def _sharded(source: Source, index: Path) -> dict[str, Tensor]:
    weight_map = source.read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(shard, str) for shard in weight_map.values()):
        raise InputError(f"{source.name}: {INDEX} has no weight_map from tensors to files. Fetch it again.")
    shards = sorted(set(weight_map.values()))
    for shard in shards:
        if PureWindowsPath(shard).name != shard or not shard.endswith(".safetensors"):  # either kind of slash
            raise InputError(f"{source.name}: {INDEX} names {shard!r}, which is no safetensors file beside it.")
    headers = {shard: read_header(source.require(shard, "Fetch it again."), source.name) for shard in shards}
    for name, shard in weight_map.items():
        if name not in headers[shard]:
            raise InputError(f"{source.name}: {INDEX} puts {name} in {shard}, which lacks it. Fetch both again.")
    return {name: headers[shard][name] for name, shard in weight_map.items()}
