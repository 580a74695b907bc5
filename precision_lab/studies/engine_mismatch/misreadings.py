"""Gaps that come from what the engine reported, and not from what it computed. They are refused.

Each suspicion is tested by undoing it. It stands only if that takes the gap away.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from precision_lab.analysis.rollouts import ENGINE, REFERENCE, allowance, rms
from precision_lab.analysis.shaping import fit_shaping
from precision_lab.data.rollouts import Rollout
from precision_lab.errors import InputError
from precision_lab.report.numbers import count_of, scientific
from precision_lab.studies.engine_mismatch.scoring import Scores

Rescore = Callable[[Sequence[Rollout]], pd.DataFrame]  # the log-probabilities of other rollouts, with FP32's

FEWEST_TOKENS = 16  # on fewer, some setting or other fits by chance
_ENOUGH_TOKENS = 64  # on fewer, chance can still take much of a gap away
_MOST, _MUCH = 1 / 3, 3 / 4  # shares of a gap that are left once a suspicion is undone
_CHANCE = 0.75  # of log(vocabulary): a mean loss above this is that of random tokens
_UNRELATED = 1.5  # nats a token, by which a model finds another's tokens less likely than that one did
_RESCORED = 4  # rollouts


@dataclass(frozen=True)
class _Suspicion:
    fault: str
    way_out: str
    before: float  # the RMS gap in nats
    after: float
    tokens: int

    def stands(self, allowed: float) -> bool:
        """It takes most of the gap away, or much of it where precision then explains the rest."""
        is_enough = self.after <= allowed and self.tokens >= _ENOUGH_TOKENS
        return self.after < (_MUCH if is_enough else _MOST) * self.before

    def __str__(self) -> str:
        return f"allowing for that takes the gap from {scientific(self.before)} to {scientific(self.after)} nats"


def check_reading(scores: Scores, rollouts: Sequence[Rollout], rescore: Rescore, bos: int | None) -> list[str]:
    """Raises for a misreading. Returns a sentence for each that may be only a part of the gap."""
    logprobs = scores.logprobs.dropna(subset=[ENGINE, REFERENCE]).dropna(axis=1)
    if len(logprobs) < FEWEST_TOKENS:
        return []
    errors = logprobs.sub(logprobs[REFERENCE], axis=0).apply(rms)
    allowed, doubts = allowance(errors), []
    # Among the sources, the one that the engine really runs leaves the least noise to see through.
    nearest = logprobs.drop(columns=ENGINE).sub(logprobs[ENGINE], axis=0).apply(rms).idxmin()
    suspicions = [*_units_and_shifts(logprobs, nearest), *_shaping(logprobs, scores.logits[nearest], nearest)]
    for each in sorted(suspicions, key=lambda each: each.after / (each.before or 1)):
        doubts += _judge(each, allowed)
    _check_zeros(logprobs)
    if errors[ENGINE] > allowed and (unconfirmed := [n for n, each in enumerate(rollouts) if not each.is_confirmed]):
        numbers = sorted(set(unconfirmed) & set(logprobs.index.unique("rollout")))[:_RESCORED]
        few, theirs = [rollouts[number] for number in numbers], logprobs.loc[numbers]
        if len(theirs) >= FEWEST_TOKENS and not scores.logits.empty:
            _check_tokenizer(theirs, few, rescore, vocabulary=len(scores.logits.iloc[0, 0]))
            for each in _other_openings(theirs, few, rescore, bos):
                doubts += _judge(each, allowed)
    return doubts[:1]


def _judge(suspicion: _Suspicion, allowed: float) -> list[str]:
    if suspicion.stands(allowed):
        raise InputError(
            f"This is no mismatch to measure. It seems that {suspicion.fault}: {suspicion}. {suspicion.way_out}"
        )
    is_partial = suspicion.after < _MUCH * suspicion.before
    return [f"A part of the gap may be that {suspicion.fault}: {suspicion}. {suspicion.way_out}"] * is_partial


def _units_and_shifts(logprobs: pd.DataFrame, nearest: str) -> Iterator[_Suspicion]:
    reported, expected = logprobs[ENGINE], logprobs[nearest]
    before = rms(reported - expected)
    for base in (2, 10):
        after = rms(reported * math.log(base) - expected)
        yield _Suspicion(
            f"the logarithms are to base {base}", f"Multiply them by ln {base}.", before, after, len(logprobs)
        )
    for shift, whose in [(1, "next"), (-1, "previous")]:
        if len(gaps := (reported.groupby("rollout").shift(shift) - expected).dropna()) >= FEWEST_TOKENS:
            way_out = "Line logprobs up with token_ids."
            yield _Suspicion(f"each log-probability is the {whose} token's", way_out, before, rms(gaps), len(gaps))


def _shaping(logprobs: pd.DataFrame, logits: pd.Series, nearest: str) -> Iterator[_Suspicion]:
    if len(own := logprobs[logprobs.index.isin(logits.index)]) >= FEWEST_TOKENS:
        expected, reported = own[nearest].to_numpy(), own[ENGINE].to_numpy()
        shaping, after = fit_shaping(np.stack(logits[own.index]), expected, reported)
        yield _Suspicion(
            f"the log-probabilities were taken after sampling settings, about {shaping}",
            "Sample at temperature 1 with no top-p or top-k, or have the engine report raw log-probabilities."
            + " If it did, it scales its logits wrongly." * (shaping.temperature != 1),
            rms(reported - expected),
            after,
            len(own),
        )


def _check_zeros(logprobs: pd.DataFrame) -> None:
    """No rounding makes an engine certain of a token that every other source finds less likely than not."""
    is_filler = (logprobs[ENGINE] == 0) & (logprobs.drop(columns=ENGINE).max(axis=1) < math.log(0.5))
    if is_filler.any():
        rollout, step = is_filler.idxmax()
        raise InputError(
            f"The log-probability is exactly 0 for {count_of(sum(is_filler), 'token')} that the model finds "
            f"uncertain, first at step {step} of rollout {rollout}. Greedy or speculative decoding, padding and "
            "tools' turns leave such zeros. Sample without them, or write null for those tokens."
        )


def _check_tokenizer(logprobs: pd.DataFrame, rollouts: Sequence[Rollout], rescore: Rescore, vocabulary: int) -> None:
    """A broken engine writes nonsense too, but only another tokenizer makes nonsense of the prompts."""
    chance = -_CHANCE * math.log(vocabulary)
    prompts = [Rollout(r.prompt[:1], r.prompt[1:], np.zeros(len(r.prompt) - 1)) for r in rollouts if len(r.prompt) > 1]
    is_nonsense = logprobs[REFERENCE].mean() < min(chance, logprobs[ENGINE].mean() - _UNRELATED)
    if is_nonsense and prompts and rescore(prompts)[REFERENCE].mean() < chance:
        raise InputError(
            "The model finds these tokens, and their prompts too, little likelier than random ones, so they seem to "
            "come from another tokenizer. Give model= the one that the engine serves."
        )


def _other_openings(
    logprobs: pd.DataFrame, rollouts: Sequence[Rollout], rescore: Rescore, bos: int | None
) -> Iterator[_Suspicion]:
    if bos is None:
        return
    openings = {"read a BOS in front of the prompts": [np.insert(each.prompt, 0, bos) for each in rollouts]}
    if all(len(each.prompt) > 1 and each.prompt[0] == bos for each in rollouts):
        openings["did not read the BOS that opens the prompts"] = [each.prompt[1:] for each in rollouts]
    for deed, prompts in openings.items():
        again = rescore([replace(each, prompt=prompt) for each, prompt in zip(rollouts, prompts, strict=True)])
        before, after = (rms(each[ENGINE] - each[REFERENCE]) for each in (logprobs, again))
        yield _Suspicion(f"the engine {deed}", "Give in prompt_token_ids just what it read.", before, after, len(again))
