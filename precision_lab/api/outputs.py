"""What a regime does to a model's outputs, and where."""

from collections.abc import Callable, Sequence
from typing import Any

import pandas as pd

from precision_lab.analysis.budgets import HEADROOM, KL_BUDGET, Limits
from precision_lab.api import findings
from precision_lab.api.arguments import agreement, for_the_model, identity
from precision_lab.api.table import Study, Table
from precision_lab.errors import warn
from precision_lab.numerics.presets import RegimeLike, get_regime, regime_for_function, told_apart
from precision_lab.questions import audit as auditing
from precision_lab.questions import compare as comparing
from precision_lab.questions.judge import Judged
from precision_lab.records import comma_listed, validate_choice
from precision_lab.report.watching import logged
from precision_lab.runs.verdicts import AuditGate, trips, verdicts_of
from precision_lab.studies.base import Outcome
from precision_lab.subjects.long_sums import long_sums_among
from precision_lab.subjects.own_code import OwnCode
from precision_lab.subjects.own_model import Model
from precision_lab.transforms import explain as explaining
from precision_lab.wording.causes import about_cause
from precision_lab.wording.operations import as_stored, audit_columns
from precision_lab.wording.verdicts import about_fusion, about_verdict, in_words


def compare(
    fn: Callable[..., Any],
    *args: Any,
    regimes: Sequence[RegimeLike] | RegimeLike = ("bf16", "fp16"),
    logits: bool | str | None = None,
    reference: Callable[..., Any] | None = None,
    kl_budget: float = KL_BUDGET,
    headroom: float = HEADROOM,
    fail_on: str | None = None,
    **kwargs: Any,
) -> Table:
    """How far each regime moves `fn(*args, **kwargs)` from FP32: a row for `fp32`, then one for each of `regimes`.

    `fn` is a pure function whose first argument holds its parameters, an NNX model or a PyTorch module. The regime
    "as_written" runs it with its own casts and dtypes alone. The reference ignores those casts, or is
    `reference`, the same function written in FP32. Then `fp32_gap` is the relative error between the two in FP32.
    Where a figure is in doubt, `reason` and a warning say why.

    `relative_error` is ‖y − y₃₂‖ / ‖y₃₂‖ over all float outputs. KL, in nats, and top-1 flips are over the last
    axis of the output that `logits` names, or else of the output where KL is largest; `logits=False` leaves
    them out. `worst_error` is the worst of each output's relative error, mean KL and share of changed integers.
    `real_error` is the same of the witness, which is `fn` really run in 16 bits, or NaN where there is none.
    The `verdict` holds the worse of them against `kl_budget`, and is `tight` where a value comes within the factor
    `headroom` of overflow. One that is `fail_on` or worse raises `GateTripped`.
    Where `bf16` or `fp16` is broken and fused kernels would change that, the findings say so.

    >>> import jax.numpy as jnp
    >>> compare(lambda x: x * 1000, jnp.array([1.0, 100.0]), logits=False)[["regime", "nonfinite"]]
      regime  nonfinite
    0   fp32          0
    1   bf16          0
    2   fp16          1
    """
    gate, limits = _gate(fail_on), Limits(kl_budget, headroom)
    specs = comma_listed(regimes)
    resolved = told_apart([get_regime("fp32"), *map(regime_for_function, specs)])
    model = Model.of(fn, args, for_the_model(kwargs))
    with logged("pl.compare"):
        rows = comparing.compare(OwnCode(model, limits, reference, logits), resolved).rows
    warn(doubt for row in rows for doubt in row.verdict.doubts)
    summary = pd.DataFrame(map(_compared, rows))
    verdicts, options = verdicts_of({"summary": summary}), {"kl_budget": kl_budget, "logits": logits}
    call = findings.NextCall(model, specs, options, has_reference=reference is not None)
    outcome = Outcome(
        tables={"summary": summary},
        display=findings.display(summary),
        answer=[*(about_verdict(row, kl_budget) for row in rows if row.regime.name in verdicts), *about_fusion(rows)],
        next_steps=[*findings.about_fp32_gap(summary), *findings.after_compare(rows[1:], call)],
        identity=identity(fn),
        gate_tripped=trips(verdicts, gate),
        trains=bool(model.step),
    )
    return Table.of(Study("compare", outcome, resolved, options, outcome.display), **agreement(model))


def _compared(row: Judged) -> dict[str, Any]:
    """Its `reason` is what no figure shows."""
    verdict = row.verdict
    unshown = [*verdict.doubts, *long_sums_among(verdict.reasons)]
    reason = in_words(verdict.reasons if verdict.by_witness or verdict.name == "tight" else unshown)
    return {"regime": row.regime.name, **row.measurement.figures, "reason": reason, "verdict": verdict.name}


def explain(fn: Callable[..., Any], *args: Any, regime: RegimeLike, **kwargs: Any) -> Table:
    """The format of each operation of `fn(*args, **kwargs)` under `regime`, in order. The regime is not run.

    A row holds the `scope`, `roles` and `op`, its `format`, the `reason` for that, a `note` on
    constants that the cast destroys, and its `line`. Operations that only move values or hold no floats are left out.

    >>> import jax.numpy as jnp
    >>> explain(lambda x: x + 1e-8, jnp.ones(3), regime="fp16")[["op", "format", "note"]]
        op format                      note
    0  add   fp16  constant 1e-08 becomes 0
    """
    resolved, model = regime_for_function(regime), Model.of(fn, args, for_the_model(kwargs))
    explained, arrays = model.as_written() if resolved.as_written else (model.fn, model.args)
    table = explaining.explain(explained, *arrays, regime=resolved)
    outcome = Outcome({"summary": table}, pd.DataFrame(), findings.about_formats(table, resolved), identity(fn))
    return Table.of(Study("explain", outcome, [resolved]), **agreement(model))


def audit(
    fn: Callable[..., Any],
    *args: Any,
    regime: RegimeLike = "fp16",
    kl_budget: float = KL_BUDGET,
    headroom: float = HEADROOM,
    logits: bool | str | None = None,
    reference: Callable[..., Any] | None = None,
    fail_on: str | None = None,
    **kwargs: Any,
) -> Table:
    """The range of every operation of `fn(*args)` under `regime`, and what became of each overflow.

    `fn`, `regime`, `logits`, `reference`, `kl_budget` and `fail_on` are as for `compare`.
    Each row repeats the `verdict`. `.attrs` holds it too, with its `reason`, the peak, and the `cause`: the
    operation whose widening removes the fault, with its `first_scope`, `first_line`, `first_phase` and, in a loop,
    `first_iteration`. Where a witness does worse than the regime, the rows and the cause are of what that ran.

    >>> import jax.numpy as jnp
    >>> table = audit(lambda x: x / jnp.sqrt(jnp.mean(x * x)), jnp.array([1.0, 300.0]))
    >>> table.query("overflow != ''")[["op", "peak", "overflow", "verdict"]]
        op     peak overflow verdict
    0  mul  90000.0   zeroes  broken
    """
    resolved, gate, limits = regime_for_function(regime), _gate(fail_on), Limits(kl_budget, headroom)
    model = Model.of(fn, args, for_the_model(kwargs))
    with logged("pl.audit"):
        (found,) = auditing.audit(OwnCode(model, limits, reference, logits).sound_under(resolved), [resolved])
    verdict, fusion = found.verdict.name, about_fusion([found])
    row = {"regime": resolved.name, **audit_columns(found), **found.measurement.figures}
    row["reason"] = in_words([*found.verdict.reasons, *fusion])
    summary, options = pd.DataFrame([row]), {"kl_budget": kl_budget, "headroom": headroom, "logits": logits}
    call = findings.NextCall(model, [regime], options, has_reference=reference is not None)
    outcome = Outcome(
        tables={"summary": summary, "operations": as_stored(found.operations).assign(verdict=verdict)},
        display=findings.display(summary),
        answer=[about_verdict(found, kl_budget), *about_cause(found), *fusion],
        next_steps=[findings.after_audit(resolved, call)] if found.has_a_fix else [],
        identity=identity(fn),
        gate_tripped=trips({resolved.name: verdict}, gate),
        trains=bool(model.step),
    )
    study = Study("audit", outcome, [resolved], options, findings.telling_operations(found.operations))
    return Table.of(study, "operations", **row, **agreement(model))


def _gate(fail_on: str | None) -> str | None:
    return fail_on and validate_choice("fail_on", fail_on, AuditGate)
