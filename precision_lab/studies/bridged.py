"""Opening a checkpoint that no family covers, through PyTorch. It is measured only if it agrees with PyTorch."""

import importlib.util
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from precision_lab.data.windows import Window, make_batches
from precision_lab.devices.compiler import Backend
from precision_lab.errors import InputError
from precision_lab.evaluation.agreement import distances_from
from precision_lab.models.source import locate

if TYPE_CHECKING:
    from precision_lab.models.pytorch.causal.model import Bridged
    from precision_lab.models.pytorch.causal.skeleton import Skeleton

TOLERANCE = 1e-4
_TIES = 0.05  # the share of positions that may differ more, where FP32's noise can change a choice of experts


def can_bridge() -> bool:
    return all(map(importlib.util.find_spec, ("torch", "transformers")))


def open_skeleton(name: str) -> "Skeleton":
    from precision_lab.models.pytorch.causal.skeleton import build_skeleton

    return build_skeleton(locate(name))


def open_bridged(skeleton: "Skeleton", windows: Sequence[Window], backend: Backend) -> tuple["Bridged", dict[str, Any]]:
    """The model, and for the manifest its distance from PyTorch on the longest window."""
    from precision_lab.models.pytorch.causal.model import Bridged

    name, window = skeleton.source.name, max(windows, key=lambda window: len(window.tokens))
    shape = max((batch.tokens.shape for batch in make_batches(windows)), key=lambda shape: shape[1])
    model = Bridged(skeleton, shape)
    whole, padded = distances_from(model.reference_logits, model, window, shape, backend)
    distance, when_padded = (np.quantile(each, 1 - _TIES * model.makes_choices) for each in (whole, padded))
    if not distance <= TOLERANCE:
        raise InputError(
            f"{name} is not measured: in FP32 its logits lie {distance:.2g} from PyTorch's, relative to their spread, "
            f"and {TOLERANCE:g} is the limit. Look for values that are not finite with exp=checkpoint_audit, and "
            "hold its blocks against PyTorch with precision_lab.compare."
        )
    if not when_padded <= TOLERANCE:
        raise InputError(
            f"{name} is not causal: a token's logits move by {when_padded:.2g} of their spread with what follows it. "
            "Give model= a decoder, or study this module with precision_lab.compare."
        )
    return model, {"pytorch_distance": float(distance), "pytorch_distance_max": float(whole.max())}
