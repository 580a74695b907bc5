"""The padding that an `attention_mask` marks. What a model gives there is never read, so it is not judged."""

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from precision_lab.analysis.outputs import Outputs
from precision_lab.models.pytorch import is_module, is_tensor


@dataclass(frozen=True)
class Padding:
    """Each mask is [batch, time], and true at real tokens. A decoder's outputs have a mask of their own."""

    mask: np.ndarray | None = None
    decoder_mask: np.ndarray | None = None
    has_decoder: bool = False

    @classmethod
    def of(cls, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Padding":
        given = dict(kwargs)
        with contextlib.suppress(TypeError, ValueError):  # not every callable has a signature
            given |= inspect.signature(fn.forward if is_module(fn) else fn).bind(*args, **kwargs).arguments  # type: ignore[attr-defined]
        for batch in [arg for arg in (*args, *kwargs.values()) if isinstance(arg, Mapping)]:
            given = {**batch, **given}
        configs = [getattr(each, "config", None) for each in (fn, getattr(fn, "__self__", None), *args[:1])]
        has_decoder = any(str(name).startswith("decoder_") for name in given)
        has_decoder |= any(getattr(config, "is_encoder_decoder", False) for config in configs)
        return cls(_as_mask(given.get("attention_mask")), _as_mask(given.get("decoder_attention_mask")), has_decoder)

    def left_out(self, outputs: Outputs) -> Outputs:
        """`outputs`, with only the real tokens of each that is [batch, time, features]."""
        return {path: y if (mask := self._mask_of(path, y)) is None else y[mask] for path, y in outputs.items()}

    def remarks(self) -> list[str]:
        masks = [mask for mask in (self.mask, self.decoder_mask) if mask is not None]
        if not masks:
            return []
        padded, total = sum(int((~mask).sum()) for mask in masks), sum(mask.size for mask in masks)
        return [f"Outputs for each token count at real tokens alone: {padded:,} of {total:,} positions are padding."]

    def _mask_of(self, path: str, y: np.ndarray) -> np.ndarray | None:
        mask = self.decoder_mask if self.has_decoder and not path.startswith("encoder") else self.mask
        return mask if mask is not None and y.ndim == 3 and y.shape[:2] == mask.shape else None


def _as_mask(given: Any) -> np.ndarray | None:
    """None for one that marks no padding, or is not made of ones and zeros."""
    if getattr(given, "ndim", None) != 2:
        return None
    mask = np.array(given.tolist()) if is_tensor(given) else np.asarray(given)
    return mask == 1 if set(np.unique(mask).tolist()) == {0, 1} else None
