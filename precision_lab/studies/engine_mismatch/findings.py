import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import pandas as pd

from precision_lab.analysis.budgets import FEWEST_POSITIONS
from precision_lab.analysis.rollouts import ENGINE, REFERENCE, rms
from precision_lab.data.rollouts import NOT_GIVEN, PLACEHOLDER, Rollout
from precision_lab.report.numbers import count_of, percent, scientific
from precision_lab.report.tables import Cells, by_column, by_row
from precision_lab.studies.commands import TEXT_KEYS, check_the_weights, next_step
from precision_lab.studies.engine_mismatch.causes import FEW_TOKENS, likely_cause
from precision_lab.studies.engine_mismatch.judging import FP32_NOISE, Fit, Judgement
from precision_lab.studies.engine_mismatch.keys import Config


def method(fit: Fit, temperature: float) -> str:
    how = "in one pass" if temperature == 1 else f"in one pass at temperature {temperature:g}"
    return (
        f"Each regime and candidate scores the engine's tokens {how}, as a trainer would. The engine is explained "
        f"if it lies at most {fit.expectation.tolerance:g} times as far from the weights that it is meant to run as "
        "rounding takes them, so a fault that adds less goes unseen."
    )


def display(summary: pd.DataFrame, trainers: pd.DataFrame, clip: float) -> pd.DataFrame:
    columns: dict[str, Cells] = {
        row.regime: {
            "verdict": row.verdict if row.regime == ENGINE else "-",
            "log p from fp32's, RMS (nats)": scientific(row.logprob_rmse),
            "k3 (nats a token)": scientific(row.k3),
            "ratio p(fp32) / p, p99": _ratio(row.ratio_p99),
            ("ratio", "range"): f"{_ratio(row.ratio_min)} to {_ratio(row.ratio_max)}",
            "non-finite tokens": f"{row.nonfinite_tokens:,}",
        }
        for row in summary.itertuples()
    }
    for row in trainers.itertuples():
        columns[row.regime] |= {
            "as trainer: log p from engine's, RMS": scientific(row.logprob_rmse),
            ("trainer", "k3"): scientific(row.k3),
            ("trainer", f"tokens outside 1 ± {clip:g}"): percent(row.tokens_clipped),
            ("trainer", f"rollouts outside 1 ± {clip:g}"): percent(row.sequences_clipped),
        }
    return by_column(columns)


def brief(summary: pd.DataFrame) -> pd.DataFrame:
    def cells(row: Any) -> dict[str, str]:
        return {
            "from fp32, RMS (nats)": scientific(row.logprob_rmse),
            "k3 (nats)": scientific(row.k3),
            "non-finite": f"{row.nonfinite_tokens:,}",
        }

    closest_first = summary.sort_values("logprob_rmse", kind="stable")
    return by_row({row.regime: cells(row) for row in closest_first.itertuples()}, "log p of")


def answer(
    config: Config,
    logprobs: pd.DataFrame,
    judgement: Judgement,
    again: Callable[..., str],
    set_otherwise: Collection[str] = (),
    long_rope: str | None = None,
) -> tuple[list[str], str]:
    """The verdict with its likely cause, and the next step. `again` makes one that scores the same rollouts.

    The candidates that are `set_otherwise` differ from the original by more than their precision. `long_rope`
    is that cause in words, if it fits the error.
    """
    fit, broken = judgement.best, [name for name in logprobs if name != ENGINE and logprobs[name].isna().any()]
    opening, expectation = f"The engine is {judgement.verdict}:", fit.expectation
    if REFERENCE in broken:
        return (
            [f"{opening} fp32 itself gives non-finite logits, so the fault is in the checkpoint."],
            check_the_weights(config),
        )
    aside = [f"{name} gives non-finite logits on these tokens, and so explains nothing." for name in broken]
    if judgement.nans:
        sentences, step = of_nans(config, int(logprobs[ENGINE].isna().sum()), len(logprobs), judgement.nans)
        return [*sentences, *aside], step
    if expectation.exact in broken:
        step = next_step(
            "look for weights that are not finite", "checkpoint_audit", config, model=_file_of(config, fit)
        )
        return [f"{opening} no file that it is meant to run gives finite logits to hold it against.", *aside], step

    weights = expectation.row if expectation.is_of_candidate else REFERENCE
    gap = f"{opening} its log-probabilities lie {scientific(fit.distance)} nats (RMS) from those of {weights}"
    if judgement.verdict == "explained":
        doubt = f"The cause may not be rounding: {weights} explains it, but with other settings than the original's."
        cause = doubt if expectation.row in set_otherwise else _rounding(logprobs, fit)
        keys = _keys_of(config, expectation.row)
        step = next_step("see which layers lose most", "kl_vs_fp32", config, leaving=TEXT_KEYS, **keys)
        return [f"{gap}.", cause, *_if_finer(judgement), *aside], step
    if fit.holds:
        few = f"{gap}, but on only {count_of(len(logprobs), 'token')}, and a pass needs {FEWEST_POSITIONS}."
        return [few, *aside], "Next, score some hundreds of tokens: give more rollouts, or raise samples or new_tokens."
    if not config.names_a_precision:
        return [
            f"{gap}, and its precision was not named.",
            "None is assumed, since a gap that is rounding in BF16 is a fault in FP16.",
        ], again("add regimes=NAME to this for the regime that it runs in, or candidates=FILE for its file")
    if long_rope:
        step = "Next, score rollouts that stay on one side of that length."
        return [f"{gap}, {_against(fit)}.", long_rope, *aside], step
    cause_and_test = likely_cause(config, logprobs, fit)
    step = again(cause_and_test.purpose, **dict(cause_and_test.keys))
    return [f"{gap}, {_against(fit)}.", cause_and_test.sentence, *aside], step


def of_nans(config: Config, placed: int, tokens: int, nans: int) -> tuple[list[str], str]:
    """Of the engine's `nans`, so many are `placed` at one of the scored `tokens`."""
    deeds = [f"gives NaN for {placed:,} of {count_of(tokens, 'token')}"] if placed else []
    if nans > placed:
        deeds.append(f"gives NaN at least {count_of(nans - placed, 'time')} in answers that could not be read whole")
    return [
        f"The engine is unexplained: it {', and '.join(deeds)}.",
        "No cause was confirmed. The likely cause is an overflow, as FP16 has in a model that was trained in BF16.",
    ], next_step("look for one", "activation_audit", config, leaving=TEXT_KEYS, regimes=[config.sampler or "fp16"])


def details(trainers: pd.DataFrame, worst_tokens: pd.DataFrame, clip: float) -> list[str]:
    """Of the first trainer after FP32, which is the one that the user named first."""
    trainer, token = trainers.iloc[min(1, len(trainers) - 1)], worst_tokens.iloc[0]
    if math.isnan(trainer.logprob_rmse):
        return []
    return [
        f"A trainer in {trainer.regime} would start with importance ratios of {_ratio(trainer.ratio_min)} to "
        f"{_ratio(trainer.ratio_max)} a token, and {_ratio(trainer.sequence_ratio_min)} to "
        f"{_ratio(trainer.sequence_ratio_max)} a rollout. That puts {percent(trainer.tokens_clipped)} of tokens and "
        f"{percent(trainer.sequences_clipped)} of rollouts outside 1 ± {clip:g} before any update.",
        f"The worst token is at step {token.step:.0f} of rollout {token.rollout:.0f}: its log-probability "
        f"is {token.logprob:.4f} to the engine and {token.logprob_fp32:.4f} to fp32.",
    ]


def omissions(rollouts: Sequence[Rollout], scored: int) -> list[str]:
    sentences = []
    if missing := sum(int((each.logprobs == NOT_GIVEN).sum()) for each in rollouts):
        sentences.append(f"Left out: {count_of(missing, 'token')} that the file masks, or marks with {PLACEHOLDER}.")
    if cut := [each.cut_tokens for each in rollouts if each.cut_tokens]:
        sentences.append(
            f"Left out: the last {count_of(sum(cut), 'token')} of {count_of(len(cut), 'rollout')}, from one that the "
            "server did not identify, as happens with a part of a multi-byte character."
        )
    if refused := sum(1 for each in rollouts if each.unplaced_nans and not (len(each.tokens) or each.cut_tokens)):
        sentences.append(
            f"In place of {count_of(refused, 'answer')}, the server gave the error with which vLLM and SGLang refuse "
            "to write a NaN. Its log should confirm that, with the words “Out of range float values”."
        )
    if failed := sum(each.failed_samples for each in rollouts):
        sentences.append(f"Drawn anew: {count_of(failed, 'sample')} that the server could not send as text.")
    if FEWEST_POSITIONS <= scored < FEW_TOKENS:
        sentences.append(f"On only {count_of(scored, 'token')}, the verdict may be chance. Score some hundreds.")
    return sentences


def _rounding(logprobs: pd.DataFrame, fit: Fit) -> str:
    expectation, from_fp32 = fit.expectation, rms(logprobs[fit.expectation.row] - logprobs[REFERENCE])
    if expectation.is_of_candidate:
        return (
            f"The likely cause is rounding: {expectation.rounding} alone move that file by {scientific(fit.expected)} "
            f"nats. The file itself lies {scientific(from_fp32)} from fp32."
        )
    if expectation.row == REFERENCE:
        return "The likely cause is harmless: FP32 differs from itself by this much when its sums go in another order."
    how = f"with an emulated {expectation.kv_cache} KV cache" if expectation.kv_cache else "alone"
    sentence = f"The likely cause is rounding: {expectation.row} {how} lies {scientific(from_fp32)} nats from fp32."
    if (apart := rms(logprobs[expectation.row] - logprobs[ENGINE])) < from_fp32 / 2:
        return f"{sentence} The engine makes the same errors, to within {scientific(apart)}."
    return sentence


def _if_finer(judgement: Judgement) -> list[str]:
    """Where a file may run in either of two precisions, and only the coarser explains the engine."""
    best = judgement.best.expectation
    return [
        f"With {fit.expectation.rounding} it would be unexplained. If it has those, name them in regimes=."
        for fit in judgement.fits
        if best.is_of_candidate and fit.expectation.row == best.row and not fit.holds and fit.expected > 0
    ]


def _against(fit: Fit) -> str:
    if not fit.expected > FP32_NOISE / fit.expectation.tolerance:
        return "and no rounding that was named accounts for any of that"
    times = f"{fit.distance / fit.expected:,.1f} times as far as"
    if fit.expectation.is_of_candidate:
        return f"{times} {fit.expectation.rounding} move that file"
    return f"{times} those of {fit.expectation.row}"


def _file_of(config: Config, fit: Fit) -> str:
    return next(each.model for each in config.candidates if each.label == fit.expectation.row)


def _keys_of(config: Config, row: str) -> dict[str, Any]:
    for each in config.candidates:
        if each.label == row:
            return {"candidates": [each]}
    return {"regimes": [regime for regime in config.rows if regime.name == row]}


def _ratio(value: float) -> str:
    return f"{value:.3f}" if 0.01 <= value < 100 else scientific(value)
