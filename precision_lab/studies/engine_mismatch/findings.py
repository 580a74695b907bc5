import math
import shlex
from collections.abc import Sequence

import numpy as np
import pandas as pd

from precision_lab.analysis.rollouts import ENGINE, REFERENCE, TOLERANCE, rms
from precision_lab.data.rollouts import NOT_GIVEN, Rollout
from precision_lab.report.numbers import count_of, percent, scientific
from precision_lab.report.tables import Cells, by_column
from precision_lab.studies.engine_mismatch.keys import Config

# Rough sizes of an RMS error, in nats. They choose a hint, and never a verdict.
_FP32_NOISE, _FOUR_BITS, _ANOTHER_MODEL = 1e-4, 0.25, 2.0
_FEW_TOKENS = 100
_GROWTH = 3  # from the first quarter of the steps to the last, in the median error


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


def verdict(config: Config, logprobs: pd.DataFrame, summary: pd.DataFrame, rerun: str) -> list[str]:
    """What was found, its likely cause, and what to do next. `rerun` is the command that scores these rollouts."""
    engine, rows = next(summary.itertuples()), summary.set_index("regime").drop(ENGINE)
    errors, broken = rows.logprob_rmse.dropna().sort_values(), rows.index[rows.nonfinite_tokens > 0]
    audit = _command("activation_audit", config)
    if REFERENCE in broken:
        return [
            "Unexplained: fp32 itself gives non-finite logits, so the fault is in the checkpoint.",
            f"Next: {audit}",
        ]
    aside = [f"{name} gives non-finite logits on these tokens, and so explains nothing." for name in broken]
    if engine.nonfinite_tokens:
        return [
            f"Unexplained: the engine gives NaN for {engine.nonfinite_tokens:,} of {count_of(engine.tokens, 'token')}.",
            "The likely cause is an overflow, as FP16 has in a model that was trained in BF16.",
            f"Next, find where: {audit} regimes=fp16",
            *aside,
        ]
    gap = f"The engine's log-probabilities lie {scientific(engine.logprob_rmse)} nats (RMS) from fp32's"
    if engine.verdict == "explained":
        enough = errors.index[TOLERANCE * errors >= engine.logprob_rmse][0]
        return [
            f"Explained: precision accounts for the gap. {gap}, and {enough} alone makes {scientific(errors[enough])}.",
            f"The likely cause is rounding, as in {enough}. A fault that adds less than that would not show here.",
            f"Next, see which layers lose most: {_command('kl_vs_fp32', config)} {_row_key(config, enough)}",
            *aside,
        ]
    widest, most = errors.index[-1], errors.iloc[-1]
    against = f"{engine.logprob_rmse / most:,.1f} times the {scientific(most)} of {widest}" if most else ""
    return [
        f"Unexplained: the precision that you named does not account for the gap. {gap}, "
        + (f"which is {against}. Up to {TOLERANCE} times would pass." if most else "and nothing named makes any."),
        *_cause(config, logprobs, rerun),
        *aside,
    ]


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
    if scored < _FEW_TOKENS:
        sentences.append(f"On only {count_of(scored, 'token')}, the verdict may be chance. Score some hundreds.")
    return sentences


def _cause(config: Config, logprobs: pd.DataFrame, rerun: str) -> list[str]:
    errors = (logprobs[ENGINE] - logprobs[REFERENCE]).abs()
    steps, size = errors.index.get_level_values("step"), rms(errors)
    early, late = errors[steps <= steps.max() / 4].median(), errors[steps >= steps.max() * 3 / 4].median()
    by_rollout = errors.groupby("rollout").apply(rms)
    other_file = f"Next, name the file that it serves: {rerun} candidates=FILE"
    if config.sampler and config.sampler not in config.regimes:
        return [
            f"The likely cause is that the sampler's {config.sampler.name} is not among the regimes.",
            f"Next: {rerun} {shlex.quote(f'regimes={config.sampler.name}')}",
        ]
    if size < _FP32_NOISE:
        return [
            "The likely cause is harmless: FP32 differs from itself by this much when its sums go in another order.",
            f"Next, measure that noise: {rerun} regimes=fp64",
        ]
    if len(by_rollout) >= 4 and by_rollout.max() > 10 * by_rollout.median() > 0:
        return [
            f"The likely cause lies in a few requests: rollout {by_rollout.idxmax()} has "
            f"{scientific(by_rollout.max())} nats, and the median one {scientific(by_rollout.median())}. Suspect "
            "prefix caching, batching, a prompt that was cut, or weights that changed between rollouts.",
            f"Next, look at them in the table `tokens`. If the engine may serve other weights: {rerun} candidates=FILE",
        ]
    if len(errors) >= _FEW_TOKENS and late > _GROWTH * early:
        return [
            f"The likely cause builds up along the sequence: the median error grows from {scientific(early)} to "
            f"{scientific(late)} nats. Suspect RoPE's base or scaling, a sliding window, or the KV cache.",
            f"Next, hold those settings against config.json. Or {other_file.removeprefix('Next, ')}",
        ]
    if size >= _ANOTHER_MODEL:
        return [
            "The likely cause is another checkpoint, or a broken kernel: rounding is seldom this coarse.",
            other_file,
        ]
    if size >= _FOUR_BITS:
        return ["The likely cause, by its size, is weights of about 4 bits, a fine-tune or an adapter.", other_file]
    if not any(regime.name.startswith("bf16") for regime in config.regimes) and not config.candidates:
        other_file = f"Next, name the file that it serves, or try BF16: {rerun} regimes=bf16"
    return [
        "The likely cause, by its size, is a coarser format than was named, as in 8-bit weights or an 8-bit KV cache, "
        "or a setting that is slightly off, such as RoPE's base.",
        other_file,
    ]


def _command(experiment: str, config: Config) -> str:
    return f"python -m precision_lab run exp={experiment} {shlex.quote(f'model={config.model}')}"


def _row_key(config: Config, name: str) -> str:
    file = next((each.model for each in config.candidates if each.label == name), None)
    return shlex.quote(f"candidates={file}" if file else f"regimes={name}")


def _ratio(value: float) -> str:
    return f"{value:.3f}" if np.isfinite(value) and 0.01 <= value < 100 else scientific(value)
