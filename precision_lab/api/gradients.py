"""What a format does to a model's gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import pandas as pd

from precision_lab.analysis.budgets import LOSS_SCALES, MAX_LOST
from precision_lab.analysis.underflow import formats_and_scales
from precision_lab.api import findings
from precision_lab.api.arguments import agreement, for_the_model, identity
from precision_lab.api.table import Study, Table
from precision_lab.errors import InputError, unknown, warn
from precision_lab.gradients import tracking
from precision_lab.numerics.formats import BF16, FP16
from precision_lab.numerics.presets import RegimeLike, regime_for_function, told_apart
from precision_lab.questions.underflow import TABLES, underflow
from precision_lab.records import comma_listed
from precision_lab.report.watching import logged
from precision_lab.studies.base import Outcome
from precision_lab.subjects.own_loss import OwnLoss
from precision_lab.subjects.own_model import Model
from precision_lab.subjects.subject import Loss
from precision_lab.wording import underflow as wording

_NOT_GIVEN: Any = object()


def gradient_underflow(
    loss: Callable[..., Any],
    params: Any = _NOT_GIVEN,
    *args: Any,
    formats: Sequence[Any] | None = None,
    regimes: Sequence[RegimeLike] | RegimeLike = ("fp16", "bf16"),
    loss_scales: Sequence[float] = LOSS_SCALES,
    max_lost: float = MAX_LOST,
    table: str = "summary",
    has_aux: bool = False,
    **kwargs: Any,
) -> Table:
    """What `formats` and `regimes` do to the gradients of the scalar `loss(params, *args)`, at each loss scale.

    `params` is a pytree, an NNX model or a PyTorch module. A PyTorch module that returns its loss, alone or as
    the field `loss`, can itself be `loss`. `table` is one of those of `exp=grad_underflow`: `summary`,
    `scopes`, `realised`, `realised_scopes`, `histogram` or `windows`. With `has_aux`, as for `jax.grad`, `loss`
    returns a pair, of which the first is the loss.

    A regime may be `"as_written"`: the loss with its own dtypes and casts. `formats` are FP16 and BF16 by default,
    or with that regime alone those that the loss is written in. A scale is `usable` only if real backward passes
    bear it out, among them the caller's own code on 16-bit arrays, or their module in PyTorch itself.

    >>> import numpy as np
    >>> def loss(w, x):
    ...     return 1e-4 * (1e-4 * (x * w)).sum()
    >>> rows = gradient_underflow(loss, np.ones(4), np.ones(4), formats="fp16", regimes="fp16", loss_scales=[1, 256])
    >>> rows[["loss_scale", "to_zero_fraction", "realised_to_zero_fraction"]]
       loss_scale  to_zero_fraction  realised_to_zero_fraction
    0         1.0               1.0                        1.0
    1       256.0               0.0                        0.0
    """
    if table not in TABLES:
        raise unknown("table", table, TABLES)
    predicted, scales = formats_and_scales((FP16, BF16) if formats is None else formats, loss_scales)
    if not 0 <= max_lost < 1:
        raise InputError(f"max_lost is a share in [0, 1), not {max_lost}.")
    resolved = told_apart(map(regime_for_function, comma_listed(regimes)))
    written = [regime for regime in resolved if regime.as_written]
    model = Model.of(loss, args if params is _NOT_GIVEN else (params, *args), for_the_model(kwargs))
    own_loss = OwnLoss(model, has_aux=has_aux, as_written=bool(written))
    if formats is None and written and written == resolved:
        predicted = list(own_loss.written_formats) or predicted
    for survey in map(own_loss.survey, resolved):
        warn(survey.about_uncovered())
        survey.check_rules()
    subject = Loss(own_loss.step, own_loss.passes)
    with logged("pl.gradient_underflow"):
        tables = underflow(subject, formats=predicted, regimes=resolved, scales=scales, max_lost=max_lost).tables
    outcome = Outcome(
        tables=tables,
        display=wording.display(tables["summary"]),
        answer=wording.answer(tables, max_lost),
        details=wording.details(tables),
        identity=identity(loss),
        trains=True,
    )
    excerpt = outcome.display if table == "summary" else None
    study = Study("grad_underflow", outcome, resolved, {"loss_scales": scales, "max_lost": max_lost}, excerpt)
    return Table.of(study, table, **agreement(model))


def underflow_table(opt_state: Any, *, over: str = "all") -> Table:
    """What `track_underflow` has counted in `opt_state`, `over` "all" steps or the "last": a row for each format,
    loss scale and scope. Steps with a non-finite gradient are left out, and counted in `.attrs`.

    `to_zero_fraction`, `subnormal_fraction` and `overflow_fraction` are of the `nonzero` entries, as in
    `gradient_underflow`. `zero_fraction` is of all `elements`: those that arrived as zeros. Where they arrived
    `through_fp16`, whatever that format lost is among those, and in no other column.
    """
    table = tracking.read_counts(opt_state, over)
    if (table.through_fp16 & (table.zero_fraction > 0)).any():
        warn([
            "These gradients were computed in FP16, so those that it lost count in zero_fraction, with the true zeros, "
            "and not in to_zero_fraction. gradient_underflow tells them apart on a batch."
        ])  # fmt: skip
    said = findings.about_tracking(table, over, **table.attrs)
    outcome = Outcome({"summary": table}, pd.DataFrame(), said, trains=True)
    study = Study("underflow_table", outcome, options={"over": over}, excerpt=findings.shares_by_scale(table))
    return Table.of(study, **table.attrs)
