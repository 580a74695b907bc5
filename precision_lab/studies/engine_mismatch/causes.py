"""A guess at what lies behind an unexplained error, from its size and its shape. It never decides a verdict."""

from typing import Any, NamedTuple

import pandas as pd

from precision_lab.analysis.rollouts import ENGINE, REFERENCE, rms
from precision_lab.numerics.formats import BF16
from precision_lab.report.numbers import scientific
from precision_lab.studies.engine_mismatch.keys import Config

FEW_TOKENS = 100
_FP32_NOISE, _FOUR_BITS, _ANOTHER_MODEL = 1e-4, 0.2, 2.0  # rough sizes of an RMS error, in nats
_GROWTH = 3  # from the first quarter of the steps to the last, in the median error
_STANDS_OUT = 10  # one rollout's error over the median one's


class Cause(NamedTuple):
    sentence: str
    # The way to test it: what for, and the keys with which to score the same rollouts again.
    purpose: str = "name the quantised file or other checkpoint that the engine serves, if it has one"
    keys: tuple[tuple[str, Any], ...] = (("candidates", "YOUR_FILE"),)


def likely_cause(config: Config, logprobs: pd.DataFrame) -> Cause:
    errors = (logprobs[ENGINE] - logprobs[REFERENCE]).abs()
    steps, size = errors.index.get_level_values("step"), rms(errors)
    early, late = errors[steps <= steps.max() / 4].median(), errors[steps >= steps.max() * 3 / 4].median()
    by_rollout = errors.groupby("rollout").apply(rms)
    if config.sampler and config.sampler not in config.regimes:
        return Cause(
            f"The likely cause is that the sampler's {config.sampler.name} is not among the regimes.",
            "add it",
            (("regimes", [*config.regimes[1:], config.sampler]),),
        )
    if size < _FP32_NOISE:
        return Cause(
            "The likely cause is harmless: FP32 differs from itself by this much when its sums go in another order.",
            "measure that noise",
            (("regimes", "fp64"),),
        )
    if len(by_rollout) >= 4 and by_rollout.max() > _STANDS_OUT * by_rollout.median() > 0:
        return Cause(
            f"The likely cause lies in a few requests: rollout {by_rollout.idxmax()} has "
            f"{scientific(by_rollout.max())} nats, and the median one {scientific(by_rollout.median())}. Suspect "
            "prefix caching, batching, a prompt that was cut, or weights that changed between rollouts."
        )
    if len(errors) >= FEW_TOKENS and late > _GROWTH * early:
        return Cause(
            f"The likely cause builds up along the sequence: the median error grows from {scientific(early)} to "
            f"{scientific(late)} nats. Suspect the KV cache, or attention that sums in 16 bits, and hold the "
            "engine's RoPE settings and sliding window against config.json."
        )
    if size >= _ANOTHER_MODEL:
        return Cause("The likely cause is another checkpoint, or a broken kernel: rounding is seldom this coarse.")
    if size >= _FOUR_BITS:
        return Cause(
            "The likely cause, by its size, is weights of about 4 bits, a fine-tune, an adapter, or a setting that is "
            "far off, such as RoPE's base."
        )
    sentence = (
        "The likely cause, by its size, is a coarser format than was named, as in 8-bit weights or an 8-bit KV cache, "
        "or a setting that is slightly off, such as RoPE's base."
    )
    if config.candidates or any(regime.compute_format == BF16 for regime in config.regimes):
        return Cause(sentence)
    return Cause(sentence, "see whether BF16 or 8-bit weights would make this much", (("regimes", "bf16,int8"),))
