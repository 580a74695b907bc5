import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import pandas as pd

from precision_lab.analysis.rollouts import ENGINE, REFERENCE, TOLERANCE, rms
from precision_lab.data.rollouts import NOT_GIVEN, Rollout
from precision_lab.report.numbers import count_of, percent, scientific
from precision_lab.report.tables import Cells, by_column
from precision_lab.studies.commands import check_the_weights, next_step
from precision_lab.studies.engine_mismatch.causes import FEW_TOKENS, likely_cause
from precision_lab.studies.engine_mismatch.keys import Config

METHOD = (
    "Each regime and candidate scores the engine's tokens in one pass, as a trainer would. The engine is explained if "
    f"its RMS error is at most {TOLERANCE} times the largest of theirs, so a fault that adds less goes unseen."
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


def answer(
    config: Config,
    logprobs: pd.DataFrame,
    summary: pd.DataFrame,
    again: Callable[..., str],
    set_otherwise: Collection[str] = (),
) -> tuple[list[str], str]:
    """The verdict with its likely cause, and the next step. `again` makes one that scores the same rollouts.

    The candidates that are `set_otherwise` differ from the original by more than their precision.
    """
    engine, rows = next(summary.itertuples()), summary.set_index("regime").drop(ENGINE)
    errors, broken = rows.logprob_rmse.dropna().sort_values(), rows.index[rows.nonfinite_tokens > 0]
    opening = f"The engine is {engine.verdict}:"
    if REFERENCE in broken:
        return (
            [f"{opening} fp32 itself gives non-finite logits, so the fault is in the checkpoint."],
            check_the_weights(config),
        )
    aside = [f"{name} gives non-finite logits on these tokens, and so explains nothing." for name in broken]
    if engine.nonfinite_tokens:
        return [
            f"{opening} it gives NaN for {engine.nonfinite_tokens:,} of {count_of(engine.tokens, 'token')}.",
            "The likely cause is an overflow, as FP16 has in a model that was trained in BF16.",
            *aside,
        ], next_step("find where", "activation_audit", model=config.model, regimes=[config.sampler or "fp16"])
    gap = f"{opening} its log-probabilities lie {scientific(engine.logprob_rmse)} nats (RMS) from fp32's"
    if engine.verdict == "explained":
        enough = errors.index[TOLERANCE * errors >= engine.logprob_rmse][0]
        doubt = f"The cause may not be rounding: {enough} explains it, but with other settings than the original's."
        return (
            [gap + ".", doubt if enough in set_otherwise else _rounding(config, logprobs, enough), *aside],
            next_step("see which layers lose most", "kl_vs_fp32", model=config.model, **_keys_of(config, enough)),
        )
    widest, most, cause = errors.index[-1], errors.iloc[-1], likely_cause(config, logprobs)
    against = f"{engine.logprob_rmse / most:,.1f} times as far as those of {widest}" if most else "and no row's do"
    return [f"{gap}, {against}.", cause.sentence, *aside], again(cause.purpose, **dict(cause.keys))


def details(trainers: pd.DataFrame, worst_tokens: pd.DataFrame, clip: float) -> list[str]:
    """Of the first trainer after FP32, which is the one that the user named first."""
    trainer, token = trainers.iloc[min(1, len(trainers) - 1)], worst_tokens.iloc[0]
    if math.isnan(trainer.logprob_rmse):
        return []
    spelling = f", {token.token!r}," if "token" in token else ""
    return [
        f"A trainer in {trainer.regime} would start with importance ratios of {_ratio(trainer.ratio_min)} to "
        f"{_ratio(trainer.ratio_max)} a token, and {_ratio(trainer.sequence_ratio_min)} to "
        f"{_ratio(trainer.sequence_ratio_max)} a rollout. That puts {percent(trainer.tokens_clipped)} of tokens and "
        f"{percent(trainer.sequences_clipped)} of rollouts outside 1 ± {clip:g} before any update.",
        f"The worst token{spelling} is at step {token.step:.0f} of rollout {token.rollout:.0f}: its log-probability "
        f"is {token.logprob:.4f} to the engine and {token.logprob_fp32:.4f} to fp32.",
    ]


def omissions(rollouts: Sequence[Rollout], scored: int) -> list[str]:
    sentences = []
    if missing := sum(int((each.logprobs == NOT_GIVEN).sum()) for each in rollouts):
        sentences.append(
            f"Left out: {count_of(missing, 'token')} with null or a placeholder such as -9999 for a log-probability."
        )
    if cut := [each.cut_tokens for each in rollouts if each.cut_tokens]:
        sentences.append(
            f"Left out: the last {count_of(sum(cut), 'token')} of {count_of(len(cut), 'rollout')}, from one that the "
            "server did not identify, as happens with a part of a multi-byte character."
        )
    if scored < FEW_TOKENS:
        sentences.append(f"On only {count_of(scored, 'token')}, the verdict may be chance. Score some hundreds.")
    return sentences


def _rounding(config: Config, logprobs: pd.DataFrame, row: str) -> str:
    """Stored weights err alike in every engine, where rounded activations do not."""
    own, apart = (rms(logprobs[row] - logprobs[other]) for other in (REFERENCE, ENGINE))
    sentence = f"The likely cause is rounding: {row} alone lies {scientific(own)} nats from fp32."
    if apart < own / 2:
        return f"{sentence} The engine makes the same errors, to within {scientific(apart)}."
    if row in [each.label for each in config.candidates]:
        return (
            f"{sentence} But it lies {scientific(apart)} from the engine, which thus rounds activations too, "
            "or may serve another file."
        )
    return sentence


def _keys_of(config: Config, row: str) -> dict[str, Any]:
    for each in config.candidates:
        if each.label == row:
            keys = each.model_dump(mode="json", exclude_defaults=True)
            return {"regimes": "fp32", "candidates": [keys if len(keys) > 1 else each.model]}
    return {"regimes": [regime for regime in config.regimes if regime.name == row]}


def _ratio(value: float) -> str:
    return f"{value:.3f}" if 0.01 <= value < 100 else scientific(value)
