"""The studies, for a JAX function or a PyTorch module of the caller's own."""

import dataclasses
import difflib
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
from precision_lab.evaluation.function_subject import FunctionSubject
from precision_lab.evaluation.module_calls import Bridged, required_invocation
from precision_lab.evaluation.own_model import Model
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
from precision_lab.transforms import explain as explaining
from precision_lab.transforms.autocast import survey_of
from precision_lab.transforms.taps import linear_role

AS_WRITTEN = "as_written"

_NOT_GIVEN: Any = object()


def compare(
    fn: Callable[..., Any],
    *args: Any,
    regimes: Sequence[RegimeLike] = ("bf16", "fp16"),
    logits: bool | str | None = None,
    reference: Callable[..., Any] | None = None,
    **kwargs: Any,
) -> pd.DataFrame:
    """How far each regime moves `fn(*args, **kwargs)` from FP32: a row for `fp32`, then one for each of `regimes`.

    `fn` is a pure function whose first argument holds its parameters, an NNX model or a PyTorch module. The regime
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
    model = Model.of(fn, args, _for_the_model(kwargs))
    reference_for = functools.cache(functools.partial(_reference, model, reference, logits, KL_BUDGET))
    first = reference_for(any(regime.name == AS_WRITTEN for regime in resolved[:1]))
    rows = [("fp32", first, first.distance(first.fp32), first.about_fp32())]
    for regime in resolved:
        truth = reference_for(regime.name == AS_WRITTEN)
        measured = truth.run(regime)
        rows.append((regime.name, truth, measured.distance, measured.doubts))
    warn([doubt for *_, doubts in rows for doubt in doubts])
    table = pd.DataFrame(
        {"regime": name, **distance.figures, "reference": truth.name, "reason": " ".join(doubts)}
        for name, truth, distance, doubts in rows
    )
    return _with_attrs(table, model)


def explain(fn: Callable[..., Any], *args: Any, regime: RegimeLike, **kwargs: Any) -> pd.DataFrame:
    """The format of each operation of `fn(*args, **kwargs)` under `regime`, in order. The regime is not run.

    A row holds the `scope`, `roles` and `op`, its `format`, the `reason` for that, and a `note` on
    constants that the cast destroys. Operations that only move values or hold no floats are left out.

    >>> import jax.numpy as jnp
    >>> explain(lambda x: x + 1e-8, jnp.ones(3), regime="fp16")[["op", "format", "note"]]
        op format                      note
    0  add   fp16  constant 1e-08 becomes 0
    """
    resolved, model = get_regime(regime), Model.of(fn, args, _for_the_model(kwargs))
    return _with_attrs(explaining.explain(model.fn, *model.args, regime=resolved), model)


def audit(
    fn: Callable[..., Any],
    *args: Any,
    regime: RegimeLike = "fp16",
    kl_budget: float = KL_BUDGET,
    headroom: float = HEADROOM,
    logits: bool | str | None = None,
    reference: Callable[..., Any] | None = None,
    **kwargs: Any,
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
    resolved, model = _resolve(regime), Model.of(fn, args, _for_the_model(kwargs))
    truth = _sound(_reference(model, reference, logits, kl_budget, resolved.name == AS_WRITTEN))
    (found,) = auditing.audit(FunctionSubject(truth, kl_budget), [resolved], kl_budget, headroom)
    table, reason = found.operations.assign(verdict=found.verdict), " ".join([*found.reasons, *found.about_fusion])
    table.attrs.update(regime=resolved.name, **found.judgement, reason=reason)
    table.attrs.update(found.measurement.figures, reference=truth.name)
    return _with_attrs(table, model)


def find_policy(
    fn: Callable[..., Any],
    *args: Any,
    base: RegimeLike = "fp16",
    kl_budget: float = KL_BUDGET,
    logits: bool | str | None = None,
    promote_to: Any = None,
    reference: Callable[..., Any] | None = None,
    **kwargs: Any,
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
    truth = _sound(_reference(Model.of(fn, args, _for_the_model(kwargs)), reference, logits, kl_budget, False))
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
    params: Any = _NOT_GIVEN,
    *args: Any,
    formats: Sequence[Any] = ("fp16", "bf16"),
    regimes: Sequence[RegimeLike] = ("fp16", "bf16"),
    loss_scales: Sequence[float] = (1, 2**8, 2**16),
    max_lost: float = 1e-3,
    table: str = "summary",
    **kwargs: Any,
) -> pd.DataFrame:
    """What `formats` and `regimes` do to the gradients of the scalar `loss(params, *args)`, at each loss scale.

    `params` is a pytree, an NNX model or a PyTorch module. A PyTorch module that returns its loss, alone or as
    the field `loss`, can itself be `loss`. `table` is one of those of `exp=grad_underflow`: `summary`,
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
    model = Model.of(loss, args if params is _NOT_GIVEN else (params, *args), _for_the_model(kwargs))
    flat_loss, flat_params, arrays = as_flat_loss(*model.as_loss())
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
    return _with_attrs(tables[table], model)


def from_torch(module: Any, *args: Any, **kwargs: Any) -> tuple[Callable[..., Any], dict[str, jax.Array]]:
    """`fn` and `params`, such that `fn(params, *args, **kwargs)` is that call of a PyTorch module, in FP32 JAX.

    `fn` takes arrays of the example's shapes, and its scopes are the module's paths. `params` holds the parameters
    by those paths. A dataclass comes back as a dict. A module whose output `fn` does not match is refused.
    """
    fn = Bridged.of(required_invocation("from_torch", module, args, kwargs)).fn
    return fn, dict(fn.params)


def apply_to_torch(module: Any, regime: RegimeLike, *args: Any, **kwargs: Any) -> Any:
    """A copy of a PyTorch module whose weights and activations have the dtypes that `regime` gives them.

    `args` and `kwargs` are an example of its input. The copy keeps the module's class, and takes any shape. A recipe
    or a format that PyTorch has no dtype for is refused, and it warns of a rule that would split one of its kernels.
    """
    invocation = required_invocation("apply_to_torch", module, args, kwargs)
    from precision_lab.models.pytorch.applying import in_regime

    applied, doubts = in_regime(invocation, get_regime(regime))
    warn(doubts)
    return applied


def _for_the_model(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Many models take any keyword and ignore it, so a misspelt option would go unnoticed."""
    options = [
        name for study in (compare, audit, find_policy, gradient_underflow) for name in study.__kwdefaults__ or ()
    ]
    for name, value in kwargs.items():
        if difflib.get_close_matches(name, options, cutoff=0.85) and not hasattr(value, "shape"):
            raise InputError(
                f"{name}= is no option of this function, but looks like one, so it was not passed on. "
                "Check its spelling. If it is meant for the model, give it in a function that calls the model."
            )
    return kwargs


def _with_attrs(table: pd.DataFrame, model: Model) -> pd.DataFrame:
    table.attrs.update({"pytorch_distance": model.bridged.distance} if model.bridged else {})
    return table


def _resolve(spec: RegimeLike) -> Regime:
    is_as_written = isinstance(spec, str) and spec.lower() == AS_WRITTEN
    return get_regime({"name": AS_WRITTEN, "base": "fp32"} if is_as_written else spec)


def _reference(model: Model, twin: Any, logits: Any, budget: float, as_written: bool) -> Reference:
    if not budget > 0:
        raise InputError(f"kl_budget must be positive, not {budget}.")
    return Reference(*model.calls(twin, as_written=as_written), logits, budget)


def _sound(truth: Reference) -> Reference:
    if has_nan(truth.outputs):
        raise InputError("The function gives NaN in FP32 too, so no regime is to blame. Check its input.")
    return truth
