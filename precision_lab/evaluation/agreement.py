"""Holding a staged model against the logits that its makers' own code gives, before anything is measured on it."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from precision_lab.data.windows import Window, pad
from precision_lab.devices.compiler import Backend
from precision_lab.evaluation.plan import Plan, even_slices
from precision_lab.evaluation.programs import Programs
from precision_lab.evaluation.streaming import run_stages
from precision_lab.models.staged import StagedModel
from precision_lab.numerics.presets import get_regime

_MOST_POSITIONS = 128


def distances_from(
    reference: Callable[[np.ndarray, np.ndarray], np.ndarray],
    model: StagedModel,
    window: Window,
    shape: tuple[int, ...],
    backend: Backend,
) -> tuple[np.ndarray, np.ndarray]:
    """‖z − z₀‖ / ‖z₀‖ in FP32 at evenly spaced positions, where z are a position's logits less their mean.

    `reference(tokens, positions)` gives z₀. The first figures are for the window in a batch of that `shape`. The
    second are for its first half, padded: those agree too only if the model is causal and padding changes nothing.
    """
    length, fp32, programs = len(window.tokens), get_regime("fp32"), Programs(model, backend)
    kept = np.unique(np.linspace(0, length - 1, _MOST_POSITIONS).round().astype(int))
    expected = reference(window.tokens, kept)
    half = replace(window, tokens=window.tokens[: (length + 1) // 2], first_scored=0)
    batches = [pad([each], [0], *shape) for each in (window, half)]
    *_, (_, streams) = run_stages(model, programs, [fp32], batches)
    hidden = np.stack([np.asarray(stream.hidden)[0, kept] for stream in streams[fp32]])
    slices = even_slices(model.head.weight.shape[0], Plan().head_tokens)
    head, rows = programs.head(fp32), hidden.reshape(2 * len(kept), -1)
    found = np.hstack([head(rows, model.read(model.head.weight, tokens)) for tokens in slices])
    whole, padded = ((own - expected).std(1) / expected.std(1) for own in np.split(found, 2))
    return whole, padded[kept < len(half.tokens)]
