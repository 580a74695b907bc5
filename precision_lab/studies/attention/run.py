"""One head on random queries, keys and values. Its attention is spread out, so every term of the long sum counts."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from precision_lab.data.texts import PYDOC
from precision_lab.report.numbers import percent, scientific
from precision_lab.runs.findings import Finding
from precision_lab.studies.attention.keys import Config
from precision_lab.studies.base import Context, Outcome
from precision_lab.studies.commands import next_step
from precision_lab.studies.lengths import errors_by_length
from precision_lab.transforms.autocast import autocast, with_float64_for
from precision_lab.transforms.markers import as_cached, scope

_CAUTION = (
    "These are one head's results on random values. A chip's emulation is exact for each instruction alone, "
    "and a real kernel may add in another order."
)


def run(config: Config, context: Context) -> Outcome:
    rng, lengths = np.random.default_rng(0), sorted(config.lengths)
    q, k, v = (rng.standard_normal((n, config.head_size), np.float32) for n in (config.queries, *[lengths[-1]] * 2))
    v += config.value_mean
    exact = {length: _in_float64(q, k[:length], v[:length]) for length in lengths}
    rows = []
    for regime in config.regimes:
        program = context.backend.jit(autocast(_attend, regime, param_argnums=()))
        for length in lengths:
            with with_float64_for(regime):
                found = np.asarray(program(q[None], k[None], v[None], length)[0], np.float64)
            error = np.linalg.norm(found - exact[length]) / np.linalg.norm(exact[length])
            is_emulated = context.backend.emulates(regime)
            rows.append({"regime": regime.name, "length": length, "emulated": is_emulated, "relative_error": error})
        context.progress(1 / len(config.regimes))
    summary = pd.DataFrame(rows)
    purpose = "see FP8 attention in a model, along a long window"
    step = next_step(purpose, "kl_vs_fp32", config, text=PYDOC, seq_len=8192, max_tokens=8192, regimes="fp8_attention")
    return Outcome(
        tables={"summary": summary},
        display=_display(summary),
        brief=errors_by_length(summary, "regime", "relative error at context"),
        answer=_answer(summary),
        cautions=[_CAUTION],
        next_steps=[step],
    )


def _attend(q: jax.Array, k: jax.Array, v: jax.Array, length: jax.Array) -> jax.Array:
    """On [1, time, size]. Keys past `length` are masked, so that one program serves every length."""
    k, v = as_cached(k, is_key=True), as_cached(v)
    with scope("attention", kernel=True):
        with scope(role="scores"):
            scores = jnp.einsum("bqd,bkd->bqk", q, k) / math.sqrt(q.shape[-1])
        with scope(role="softmax"):
            weights = jax.nn.softmax(jnp.where(jnp.arange(k.shape[1]) < length, scores, -jnp.inf))
        return jnp.einsum("bqk,bkd->bqd", weights, v)


def _in_float64(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
    weights = np.exp(q.astype(np.float64) @ k.T / math.sqrt(q.shape[-1]))
    return weights @ v / weights.sum(-1, keepdims=True)


def _display(summary: pd.DataFrame) -> pd.DataFrame:
    errors = summary.set_index(["regime", "length"]).relative_error.unstack(sort=False)
    return errors.map(scientific).rename(columns="{:,}".format).rename_axis("relative error at context")


def _answer(summary: pd.DataFrame) -> list[str]:
    sentences: list[str] = []
    for regime, rows in summary[summary.regime != "fp32"].groupby("regime", sort=False):
        ends = rows.iloc[[0, -1]].drop_duplicates().itertuples()
        errors = " and by ".join(f"{percent(row.relative_error)} at {row.length:,} tokens" for row in ends)
        sentences.append(Finding(f"{regime} errs by {errors}.", row=str(regime)))
    return sentences
