"""Verdicts and their reasons, in sentences."""

import math
from collections.abc import Iterable, Sequence

from precision_lab.analysis.outputs import Metric
from precision_lab.errors import Reason
from precision_lab.numerics.regime import Regime
from precision_lab.questions.judge import Judged
from precision_lab.runs.findings import Finding
from precision_lab.runs.verdicts import FAR_OFF


def in_words(reasons: Iterable[Reason | str]) -> str:
    """Each once."""
    return " ".join(dict.fromkeys(filter(None, map(str, reasons))))


def joined(names: Sequence[str]) -> str:
    """As in "a, b and c"."""
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]


def state_of(row: Judged) -> str:
    """Its verdict as a sentence has it. Tables call a large KL `broken` too, but a reader takes that for a NaN."""
    witness = row.measurement.witness
    distance = (witness if witness and row.verdict.by_witness else row.measurement).distance
    is_finite_kl = distance.metric is Metric.KL and "kl_mean" in distance.figures and math.isfinite(distance.error)
    return FAR_OFF if row.verdict.name == "broken" and is_finite_kl else row.verdict.name


def about_verdict(row: Judged, budget: float) -> Finding:
    sentences = [f"{row.regime.name} is {state_of(row)}."]
    if row.measurement.error <= budget and not row.verdict.is_over_budget:
        sentences.append(f"{row.measurement.distance.statement}, within the budget of {budget:g}.")
    return Finding(in_words([*sentences, *row.verdict.reasons]), row=row.regime.name)


def about_fusion(rows: Iterable[Judged]) -> list[str]:
    """A sentence for each whose verdict fused kernels would change."""
    return [_about_twin(row, row.fused_twin) for row in rows if row.fused_twin]


def about_caches(regimes: Iterable[Regime], names: Iterable[str]) -> list[str]:
    """`kv_cache=` leaves each row its name, so this says what else it holds."""
    held = [f"{regime.kv_cache} for {name}" for regime, name in zip(regimes, names, strict=True) if regime.kv_cache]
    return [f"These figures include an emulated KV cache: {', '.join(held)}."] if held else []


def _about_twin(row: Judged, twin: Judged) -> str:
    eager, fused = row.regime.name, twin.regime.name
    return (
        f"Which kernels you run decides: {eager} is {state_of(row)}, but {fused} is {state_of(twin)}. "
        f"{twin.measurement.distance.statement} there. Transformers by default, flash attention and "
        f'jax.nn.dot_product_attention run {fused}. Transformers with attn_implementation="eager", and Linen layers '
        f"with a 16-bit dtype, run {eager}."
    )
