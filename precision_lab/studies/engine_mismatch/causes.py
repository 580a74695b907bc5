"""Guesses at what lies behind an unexplained error, from its size and its shape. They never decide a verdict."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from precision_lab.analysis.rollouts import ENGINE, REFERENCE, rms
from precision_lab.data.rollouts import Rollout
from precision_lab.numerics.formats import BF16
from precision_lab.report.numbers import scientific
from precision_lab.studies.engine_mismatch.judging import Fit
from precision_lab.studies.engine_mismatch.keys import Config

FEW_TOKENS = 100
_FOUR_BITS, _ANOTHER_MODEL = 0.2, 2.0  # rough sizes of an RMS error, in nats
_GROWTH = 3  # from the first quarter of the steps to the last, in the median error
_STANDS_OUT = 10  # one rollout's error over the median one's
_NEARLY_ALL = 0.9  # of the squared error
_UNCONFIRMED = "No cause was confirmed."


class Suspect(NamedTuple):
    sentence: str
    # The way to test it: what for, and the keys with which to score the same rollouts again.
    # What only the user knows is left for them to add, since a coarse regime that was guessed would explain any fault.
    purpose: str = "add candidates=FILE to this, if the engine serves a quantised file or another checkpoint"
    keys: tuple[tuple[str, Any], ...] = ()


def likely_cause(config: Config, logprobs: pd.DataFrame, fit: Fit) -> Suspect:
    if config.sampler and config.sampler not in config.rows:
        return Suspect(
            f"The likely cause is that the sampler's {config.sampler.name} is not among the regimes.",
            "add it",
            (("regimes", [*config.rows[1:], config.sampler]),),
        )
    errors = (logprobs[ENGINE] - logprobs[fit.expectation.exact]).abs()
    if fit.expectation.is_of_candidate:
        return _of_candidate(logprobs, errors, fit)
    if shape := _shape_of(errors):
        return Suspect(shape)
    if fit.distance >= _ANOTHER_MODEL:
        return Suspect(f"{_UNCONFIRMED} By its size, the likely causes are another checkpoint or a broken kernel.")
    if fit.distance >= _FOUR_BITS:
        return Suspect(
            f"{_UNCONFIRMED} By its size, the likely causes are weights of about 4 bits, a fine-tune, an adapter, or "
            "a setting that is far off, such as RoPE's base."
        )
    sentence = (
        f"{_UNCONFIRMED} By its size, the likely causes are a coarser format than was named, as in 8-bit weights or "
        "an 8-bit KV cache, which kv_cache= names, or a setting that is slightly off, such as RoPE's base."
    )
    if any(regime.compute_format == BF16 for regime in config.rows):
        return Suspect(sentence)
    return Suspect(sentence, "see whether BF16 or 8-bit weights would make this much", (("regimes", "bf16,int8"),))


def about_long_rope(logprobs: pd.DataFrame, fit: Fit, rollouts: Sequence[Rollout], switch: int) -> str | None:
    """LongRoPE as the cause, if the error lies in tokens that were sampled before their rollout outgrew `switch`."""
    numbers, steps = (logprobs.index.get_level_values(level) for level in ("rollout", "step"))
    prompts = np.take([len(each.prompt) for each in rollouts], numbers)
    lengths = prompts + np.take([len(each.tokens) for each in rollouts], numbers)
    is_early = (prompts + steps <= switch) & (lengths > switch)
    squares = (logprobs[ENGINE] - logprobs[fit.expectation.exact]) ** 2
    if not squares[is_early].sum() > _NEARLY_ALL * squares.sum():
        return None
    return (
        f"The likely cause is LongRoPE. Nearly all of the error lies in tokens that were sampled before their rollout "
        f"grew past {switch:,} tokens. One pass over a whole rollout, such as a trainer's, gives those the long "
        "factors, where the engine may still have had the short ones."
    )


def _of_candidate(logprobs: pd.DataFrame, errors: pd.Series, fit: Fit) -> Suspect:
    if (from_original := rms(logprobs[ENGINE] - logprobs[REFERENCE])) < fit.distance / 2:
        return Suspect(
            f"The likely cause is that it does not serve {fit.expectation.row}: it lies only "
            f"{scientific(from_original)} nats from the original.",
            "hold it against the original, and add regimes=NAME for the precision that it runs in",
            (("candidates", None),),
        )
    return Suspect(
        _shape_of(errors)
        or f"{_UNCONFIRMED} The file's weights are not to blame. The likely causes are a setting that is off, such as "
        "RoPE's base, a quantised KV cache, coarser activations, an adapter, or another file.",
        "add regimes=NAME or kv_cache=NAME to this, if the engine's activations or cache are coarser",
    )


def _shape_of(errors: pd.Series) -> str | None:
    steps = errors.index.get_level_values("step")
    early, late = errors[steps <= steps.max() / 4].median(), errors[steps >= steps.max() * 3 / 4].median()
    by_rollout = errors.groupby("rollout").apply(rms)
    if len(by_rollout) >= 4 and by_rollout.max() > _STANDS_OUT * by_rollout.median() > 0:
        return (
            f"{_UNCONFIRMED} The error lies in a few requests: rollout {by_rollout.idxmax()} has "
            f"{scientific(by_rollout.max())} nats, and the median one {scientific(by_rollout.median())}. The likely "
            "causes are prefix caching, batching, a prompt that was cut, or weights that changed between rollouts."
        )
    if len(errors) >= FEW_TOKENS and late > _GROWTH * early:
        return (
            f"{_UNCONFIRMED} The error builds up along the sequence: its median grows from {scientific(early)} to "
            f"{scientific(late)} nats. The likely causes are the KV cache, attention that sums in 16 bits, or RoPE "
            "settings or a sliding window that differ from config.json."
        )
    return None
