"""`compare`, `audit`, `find_policy` and `gradient_underflow`: the studies, for a function of the caller's own."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import pandas as pd

from precision_lab.analysis.budgets import HEADROOM, KL_BUDGET
from precision_lab.analysis.outputs import has_nan
from precision_lab.devices.compiler import jit
from precision_lab.errors import InputError, unknown, warn
from precision_lab.evaluation import audit as auditing
from precision_lab.evaluation.calls import Call
from precision_lab.evaluation.function_subject import FunctionSubject
from precision_lab.evaluation.references import Reference
from precision_lab.evaluation.search import Search
from precision_lab.gradients.backward import Backward, Share
from precision_lab.gradients.underflow import TABLES, as_flat_loss, measure_underflow
from precision_lab.numerics.dtypes import is_float
from precision_lab.numerics.formats import BF16, FP16, FP32, get_format
from precision_lab.numerics.presets import RegimeLike, get_regime
from precision_lab.numerics.regime import Regime
from precision_lab.profiling.costs import Costs
from precision_lab.records import listed
from precision_lab.transforms.autocast import survey_of
from precision_lab.transforms.taps import linear_role

AS_WRITTEN = "as_written"


def compare(
    fn: Callable[..., Any],
    *args: Any,
    regimes: Sequence[RegimeLike] = ("bf16", "fp16"),
    logits: bool | str | None = None,
    reference: Callable[..., Any] | None = None,
) -> pd.DataFrame:
    """How far each regime moves `fn(*args)` from FP32: a row for `fp32`, then one for each of `regimes`.

    `fn` is a pure function whose first argument holds its parameters, or an NNX model. The regime
    "as_written" runs it with its own casts and dtypes alone. The reference ignores those casts, or is
    `reference`, the caller's own FP32 twin of `fn`. Where a figure is in doubt, `reason` and a warning say why.

    `relative_error` is ‖y − y₃₂‖ / ‖y₃₂‖ over all float outputs. KL, in nats, and top-1 flips are over the last
    axis of the output that `logits` names, or else of the output where KL is largest; `logits=False` leaves
    them out. `worst_error` is the worst of each output's relative error, mean KL and share of changed integers.

    >>> import jax.numpy as jnp
    >>> compare(lambda x: x * 1000, jnp.array([1.0, 100.0]), logits=False)[["regime", "nonfinite"]]
      regime  nonfinite
    0   fp32          0
    1   bf16          0
    2   fp16          1
    """
    specs = listed(regimes)
    resolved = [regime for regime in dict.fromkeys(map(_resolve, specs)) if regime != get_regime("fp32")]
    reference_for = functools.cache(functools.partial(_reference, fn, args, reference, logits, KL_BUDGET))
    first = reference_for(any(regime.name == AS_WRITTEN for regime in resolved[:1]))
    rows = [("fp32", first, first.distance(first.fp32), first.about_fp32())]
    for regime in resolved:
        truth = reference_for(regime.name == AS_WRITTEN)
        measured = truth.run(regime)
        rows.append((regime.name, truth, measured.distance, measured.doubts))
    warn([doubt for *_, doubts in rows for doubt in doubts])
    return pd.DataFrame(
        {"regime": name, **distance.figures, "reference": truth.name, "reason": " ".join(doubts)}
        for name, truth, distance, doubts in rows
    )


def audit(
    fn: Callable[..., Any],
    *args: Any,
    regime: RegimeLike = "fp16",
    kl_budget: float = KL_BUDGET,
    headroom: float = HEADROOM,
    logits: bool | str | None = None,
    reference: Callable[..., Any] | None = None,
) -> pd.DataFrame:
    """The range of every operation of `fn(*args)` under `regime`, and what became of each overflow.

    `fn`, `regime`, `logits` and `reference` are as for `compare`, and `kl_budget` bounds its `worst_error`.
    Each row repeats the `verdict`. `.attrs` holds it too, with its `reason`, the peak, and the first fault or
    the scope where rounding costs most.

    >>> import jax.numpy as jnp
    >>> table = audit(lambda x: x / jnp.sqrt(jnp.mean(x * x)), jnp.array([1.0, 300.0]))
    >>> table.query("overflow != ''")[["op", "peak", "overflow", "verdict"]]
        op     peak overflow verdict
    0  mul  90000.0   zeroes  broken
    """
    resolved = _resolve(regime)
    truth = _sound(_reference(fn, args, reference, logits, kl_budget, resolved.name == AS_WRITTEN))
    (found,) = auditing.audit(FunctionSubject(truth, kl_budget), [resolved], kl_budget, headroom)
    table, reason = found.operations.assign(verdict=found.verdict), " ".join([*found.reasons, *found.about_fusion])
    table.attrs.update(regime=resolved.name, **found.judgement, reason=reason)
    table.attrs.update(found.measurement.figures, reference=truth.name)
    return table


def find_policy(
    fn: Callable[..., Any],
    *args: Any,
    base: RegimeLike = "fp16",
    kl_budget: float = KL_BUDGET,
    logits: bool | str | None = None,
    promote_to: Any = None,
    reference: Callable[..., Any] | None = None,
) -> Regime:
    """`base`, with rules that keep a cheap set of scopes in `promote_to`, so that `fn(*args)` meets `kl_budget`.

    That is FP32 by default, but a base such as `int4` leaves them unquantised, in its own compute format.
    The other arguments are as for `audit`. It warns if no set meets the budget, and then returns the best.

    >>> import jax.numpy as jnp
    >>> from precision_lab import scope
    >>> def model(x):
    ...     with scope("square"):
    ...         x = x * x / 1e4
    ...     return scope("shift")(jnp.add)(x, 1)
    >>> [str(rule) for rule in find_policy(model, jnp.array([1.0, 300.0]), base="fp16", logits=False).rules]
    ['square → fp32']
    """
    resolved = _resolve(base)
    to = resolved.wide_format if promote_to is None else get_format(promote_to)
    if resolved.name == AS_WRITTEN or to not in (FP32, BF16, FP16):
        raise InputError("find_policy takes a regime such as fp16 as its base, and promotes to fp32, bf16 or fp16.")
    truth = _sound(_reference(fn, args, reference, logits, kl_budget, False))
    subject, costs = FunctionSubject(truth, kl_budget), Costs.empty(tokens=1)
    truth.call.show(get_regime("fp32"), costs.count)
    search = Search(subject, resolved, to, kl_budget, costs.price)
    found = search.fixed(chosen := search.cheapest())
    (measured,) = subject.measure([found])
    doubts = [*truth.about_fp32(), *measured.doubts]
    if not measured.error <= kl_budget:
        doubts.append(f"No promotion meets the budget of {kl_budget:g}. {measured.statement} at best.")
    if len(tight := search.near_the_ceiling(chosen)):
        place = " in ".join(filter(None, [tight.op[0], tight.scope[0]]))
        doubts.append(f"Other inputs could still overflow {place}, whose headroom is {tight.headroom[0]:.2g}.")
    warn(doubts)
    return found


def gradient_underflow(
    loss: Callable[..., Any],
    params: Any,
    *args: Any,
    formats: Sequence[Any] = ("fp16", "bf16"),
    regimes: Sequence[RegimeLike] = ("fp16", "bf16"),
    loss_scales: Sequence[float] = (1, 2**8, 2**16),
    max_lost: float = 1e-3,
    table: str = "summary",
) -> pd.DataFrame:
    """What `formats` and `regimes` do to the gradients of the scalar `loss(params, *args)`, at each loss scale.

    `params` is a pytree or an NNX model. `table` is one of those of `exp=grad_underflow`: `summary`,
    `scopes`, `realised`, `realised_scopes`, `histogram` or `windows`.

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
    scales = list(dict.fromkeys(map(float, listed(loss_scales))))
    if not scales or not listed(formats) or not all(0 < scale < math.inf for scale in scales) or not 0 <= max_lost < 1:
        raise InputError("Give at least one format and one loss scale. Scales are positive, and max_lost is in [0, 1).")
    flat_loss, flat_params, arrays = as_flat_loss(loss, params, args)
    if getattr(result := jax.eval_shape(flat_loss, flat_params, *arrays), "shape", None) != () or not is_float(result):
        raise InputError("The loss must return one float and nothing else. Take its mean, and leave out any extras.")
    resolved = [] if table in ("histogram", "windows") else list(dict.fromkeys(map(get_regime, listed(regimes))))
    survey = survey_of(flat_loss, flat_params, *arrays)
    warn([doubt for regime in resolved for doubt in dataclasses.replace(survey, regime=regime).about_uncovered()])
    for regime in resolved:
        regime.check_rules(survey.sites)
    tables, _ = measure_underflow(
        Backward(flat_loss, linear_role(survey.sites), jit),
        flat_params,
        [Share(1.0, arrays)],
        formats=list(dict.fromkeys(map(get_format, listed(formats)))),
        regimes=resolved,
        scales=scales,
        max_lost=max_lost,
    )
    return tables[table]


def _resolve(spec: RegimeLike) -> Regime:
    is_as_written = isinstance(spec, str) and spec.lower() == AS_WRITTEN
    return get_regime({"name": AS_WRITTEN, "base": "fp32"} if is_as_written else spec)


def _reference(fn: Any, args: Sequence[Any], twin: Any, logits: Any, budget: float, as_written: bool) -> Reference:
    if not budget > 0:
        raise InputError(f"kl_budget must be positive, not {budget}.")
    call = Call.of(fn, args, as_written=as_written, stateful=twin is None)
    return Reference(call, None if twin is None else Call.of(twin, args, stateful=False), logits, budget)


def _sound(truth: Reference) -> Reference:
    if has_nan(truth.outputs):
        raise InputError("The function gives NaN in FP32 too, so no regime is to blame. Check its input.")
    return truth
