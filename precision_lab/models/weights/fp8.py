"""FP8 weights, read together with their scales."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from precision_lab.errors import InputError
from precision_lab.models.weights.tensors import FLOATS, Decoded, Tensor

# What stands in place of `weight` in the name of its scale. Each is multiplied, even the one called `inv`.
_WEIGHT_SCALES = ("weight_scale", "weight_scale_inv", "scale_weight", "scale")
# These belong to a serving kernel's FP8 activations and cache, which here a regime's recipe decides.
_ACTIVATION_SCALES = ("input_scale", "scale_input", "k_scale", "v_scale", "kv_scale", "q_scale", "prob_scale")
_USUAL_BLOCK = 128


@dataclass(frozen=True)
class Scaled(Decoded):
    """An FP8 tensor that reads as float32. Each entry of `scale` covers a `block` of rows and columns."""

    scale: Tensor
    block: tuple[int, int]

    @property
    def stored_bytes(self) -> int:
        return self.bytes + self.scale.bytes

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        values = super().read(start, stop).astype(np.float32)
        rows, columns = np.arange(start, start + len(values)), np.arange(math.prod(self.shape[1:]))
        scales = np.concatenate(list(self.scale.chunks())).astype(np.float32)
        grid = scales.reshape(-(-self.shape[0] // self.block[0]), -1)
        return values * grid[rows // self.block[0]][:, columns // self.block[1]].reshape(values.shape)


def decode(tensors: dict[str, Tensor], raw: dict[str, Any], model: str) -> tuple[dict[str, Tensor], set[str]]:
    """Each FP8 weight, `Scaled`, and the names of the tensors that are only scales."""
    decoded: dict[str, Tensor] = {}
    scales = {name for name in tensors if name.rpartition(".")[2] in _ACTIVATION_SCALES}
    narrow = [name for name, tensor in tensors.items() if tensor.dtype.startswith(("F8_E4", "F8_E5"))]
    for name in narrow:
        stem = name.removesuffix("weight")
        wanted = [f"{name}_scale", f"{name}_scale_inv", *(stem + ending for ending in _WEIGHT_SCALES if stem != name)]
        found = [key for key in dict.fromkeys(wanted) if key in tensors and tensors[key].dtype in FLOATS]
        if len(found) != 1:
            problem = f"has two scales, {found[0]} and {found[1]}" if found else f"has no scale, such as {wanted[0]}"
            raise InputError(f"{model}: {name} is {tensors[name].dtype} and {problem}. Its values mean nothing alone.")
        scale = tensors[found[0]]
        decoded[name] = Scaled(**vars(tensors[name]), scale=scale, block=_block(tensors[name], scale, raw, model))
        scales.add(found[0])
    return decoded, scales if narrow else set()


def _block(weight: Tensor, scale: Tensor, raw: dict[str, Any], model: str) -> tuple[int, int]:
    size = (weight.shape[0], math.prod(weight.shape[1:])) if weight.shape else (0, 0)
    grid = (*scale.shape, 1, 1)[:2] if math.prod(scale.shape[2:]) == 1 else (0, 0)
    if all(size) and all(grid):
        for block in _stated_blocks(raw):
            if tuple(-(-n // k) for n, k in zip(size, block, strict=True)) == grid:
                return block
        # An edge block may be partial, so the shapes can fit two sizes of block. That is not guessed.
        rows, columns = map(_block_lengths, size, grid)
        if len(rows) == len(columns) == 1 and (len(weight.shape) == 2 or grid[1] == 1):
            return *rows, *columns  # type: ignore[return-value]
    raise InputError(
        f"{model}: cannot tell which parts of {weight.name} {list(weight.shape)} its scale {list(scale.shape)} covers. "
        "State weight_block_size under quantization_config in config.json."
    )


def _block_lengths(length: int, blocks: int) -> set[int]:
    if blocks == 1:
        return {length}
    return {
        k
        for k in (length // blocks, _USUAL_BLOCK)
        if k and -(-length // k) == blocks and (k == _USUAL_BLOCK or not length % k)
    }


def _stated_blocks(raw: dict[str, Any]) -> list[tuple[int, int]]:
    settings = raw.get("quantization_config") or {}
    try:
        groups = [group.get("weights") or {} for group in (settings.get("config_groups") or {}).values()]
        stated = [settings.get("weight_block_size"), *(group.get("block_structure") for group in groups)]
        stated += [(1, group["group_size"]) for group in groups if (group.get("group_size") or 0) > 0]
        return [(max(1, int(rows)), max(1, int(columns))) for rows, columns in filter(None, stated)]
    except (AttributeError, TypeError, ValueError):
        raise InputError("quantization_config should give a block as two numbers, such as [128, 128].") from None
