"""The cheapest fix for the caller's own model, with the evidence for it."""

from collections.abc import Callable
from typing import Any

import pandas as pd
from pydantic import PrivateAttr

from precision_lab.analysis.budgets import KL_BUDGET, Limits
from precision_lab.api.arguments import agreement, for_the_model, held_out_arguments, identity
from precision_lab.api.findings import applying
from precision_lab.api.table import Study, Table
from precision_lab.errors import InputError, Reason, warn
from precision_lab.numerics.description import without_training
from precision_lab.numerics.formats import BF16, FP16, FP32, get_format
from precision_lab.numerics.presets import RegimeLike, abridge, regime_for_function
from precision_lab.numerics.regime import Regime
from precision_lab.questions.fixes import Fix, find_fix
from precision_lab.questions.judge import Judged
from precision_lab.questions.step_fixes import find_step_fix, mendable_base
from precision_lab.report.watching import logged
from precision_lab.runs.findings import with_code
from precision_lab.studies.base import Outcome
from precision_lab.subjects.own_code import OwnCode
from precision_lab.subjects.own_model import Model
from precision_lab.subjects.steps.subject import StepSubject
from precision_lab.wording import fixes as wording
from precision_lab.wording.operations import place_of
from precision_lab.wording.steps import changes
from precision_lab.wording.verdicts import about_verdict, in_words


class FoundRegime(Regime):
    """A regime that `find_policy` found. It is equal to the plain one, and a copy or a pickle of it is that alone."""

    _summary: Table = PrivateAttr()
    _code: str = PrivateAttr()

    @classmethod
    def of(cls, regime: Regime, summary: Table, code: str) -> "FoundRegime":
        found = cls.model_construct(**dict(regime))
        found._summary, found._code = summary, code
        return found

    @property
    def summary(self) -> Table:
        """A row each for FP32, the base and the fix: its error in the search and on `held_out`, and its costs."""
        return self._summary

    @property
    def code(self) -> str:
        """Python that gives `model` this fix with no search. It is empty where PyTorch cannot take the fix."""
        return self._code

    def _plain(self) -> Regime:
        return Regime.model_construct(**dict(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Regime) and dict(self) == dict(other)

    def __hash__(self) -> int:
        return hash(self._plain())

    def __copy__(self) -> Any:
        return self._plain()

    def __deepcopy__(self, memo: Any = None) -> Any:
        return self._plain()

    def __reduce__(self) -> Any:
        return Regime.model_validate, (self.to_dict(),)

    def __str__(self) -> str:
        return f"{self.name}: {self.describe(training=self._summary.trains)}"

    def __repr__(self) -> str:
        return repr(self._plain())


def find_policy(
    fn: Callable[..., Any],
    *args: Any,
    base: RegimeLike = "fp16",
    kl_budget: float = KL_BUDGET,
    logits: bool | str | None = None,
    promote_to: Any = None,
    reference: Callable[..., Any] | None = None,
    held_out: Any = None,
    **kwargs: Any,
) -> FoundRegime:
    """`base`, with rules that keep a cheap set of scopes in `promote_to`, so that `fn(*args)` meets `kl_budget`.

    That is FP32 by default, but a base such as `int4` leaves them unquantised, in its own compute format.
    The other arguments are as for `audit`. It warns if no set meets the budget, and then returns the best.
    The fix holds with no role guessed from a name, and passes its witness. Its `widened_lines` are those of the
    caller's code that it widens. With `base="as_written"` its rules name lines, whose own narrow types they override.
    For a `train_step` it may also widen the optimizer, its state or the weights, or add a loss scale or Kahan's sum.
    Where 16-bit weights spoil its update `as_written`, the fix is built on `bf16_naive` or `fp16_naive`.
    Where a step's own narrow types fail, such as a Flax layer's `dtype`, the fix is built on `as_written`.

    `held_out` are arguments that the search does not see, and on which the fix is then checked: it warns if the fix
    fails there. They take the place of the last of `args`, and a closing dict that of the keywords that it names.
    The result's `summary` has that check and the costs, and its `code` applies the fix.

    >>> import jax.numpy as jnp
    >>> from precision_lab import scope
    >>> def model(x):
    ...     with scope("square"):
    ...         x = x * x / 1e4
    ...     return scope("shift")(jnp.add)(x, 1)
    >>> fix = find_policy(model, jnp.array([1.0, 300.0]), held_out=jnp.array([2.0, 500.0]), logits=False)
    >>> [str(rule) for rule in fix.rules]
    ['square → fp32']
    >>> fix.summary[["regime", "meets_budget"]]
           regime  meets_budget
    0        fp32          True
    1        fp16         False
    2  fp16_fixed          True
    """
    resolved, limits = regime_for_function(base), Limits(kl_budget)
    to = resolved.wide_format if promote_to is None else get_format(promote_to)
    if to not in ((FP32,) if resolved.as_written else (FP32, BF16, FP16)):
        raise InputError("find_policy promotes to fp32, bf16 or fp16, and from as_written only to fp32.")
    model, check = Model.of(fn, args, for_the_model(kwargs)), None
    own_code = OwnCode(model, limits, reference, logits)
    resolved = mendable_base(own_code.sound_under(resolved), resolved)
    if held_out is not None:
        unseen = OwnCode(Model.of(fn, *held_out_arguments(held_out, args, kwargs)), limits, reference, logits)
        unseen.sound_under(resolved)  # so that a fault in those arguments shows before the search
        check = unseen.compare
    subject = own_code.sound_under(resolved)
    with logged("pl.find_policy"):
        if isinstance(subject, StepSubject):
            fix = find_step_fix(subject, resolved, to, check)
        else:
            fix = find_fix(subject, resolved, to, check)

    cautions = [*subject.truth.about_fp32(), *_cautions(fix, kl_budget, model)]
    warn(cautions)
    can_be_applied = not model.bridged or _suits_pytorch(fix.regime)
    code = _code(fix, model) if can_be_applied else ""
    summary = wording.summary_of(fix, "worst_error")
    outcome = Outcome(
        tables={"summary": summary, "tight": fix.tight},
        display=wording.display(fix, summary, kl_budget, label="worst error", seen="arguments", unit="call"),
        answer=list(dict.fromkeys([_answer(fix, kl_budget), *map(str, cautions)])),
        next_steps=[with_code("Apply it:", code)] if code else [],
        identity=identity(fn),
        trains=bool(model.step),
    )
    regimes, options = [row.regime for row in fix.rows], {"kl_budget": kl_budget, "logits": logits}
    table = Table.of(Study("fix", outcome, regimes, options, outcome.display), **agreement(model))
    return FoundRegime.of(fix.regime, table, code)


def _answer(fix: Fix, budget: float) -> str:
    base, added = fix.base.regime.name, "; ".join(changes(fix.base.regime, fix.regime))
    sentences = [f"The fix adds to {base}: {added}." if added else f"The fix adds no rule to {base}."]
    if fix.fixed.held_out:
        sentences.append(f"On the held-out arguments, {about_verdict(fix.fixed.held_out, budget)}")
    else:
        sentences.append("It was checked only on the arguments that it was found on. Pass others as held_out=.")
    return in_words(sentences)


def _cautions(fix: Fix, budget: float, model: Model) -> list[Reason | str]:
    """What the caller must know of a fix, beside its rules."""
    assert fix.examined
    verdict, unseen = fix.examined.verdict, fix.fixed.held_out
    cautions: list[Reason | str] = list(verdict.doubts)
    if verdict.is_over_budget:
        cautions.append(f"No promotion meets the budget of {budget:g}. {_worst_statement(fix.examined)} at best.")
    elif fix.must_be_applied:
        how = applying(model)
        cautions.append(f"The fix needs no rule, but it has to be run with {how}: merely cast, the code fails.")
    elif fix.regime.as_written and fix.regime.widened_lines:
        cautions.append(f"The fix computes these lines in FP32: {', '.join(fix.regime.widened_lines)}.")
    if unseen and verdict.meets_budget and not unseen.verdict.meets_budget:
        cautions.append(
            f"The fix is {unseen.verdict.name} on the held-out arguments. {in_words(unseen.verdict.reasons)} "
            "Search on harder arguments, or with a lower kl_budget."
        )
    return [*cautions, *_about_ceiling(fix.tight)]


def _worst_statement(row: Judged) -> str:
    witness = row.measurement.witness
    return (witness if witness and row.verdict.by_witness else row.measurement).distance.statement


def _about_ceiling(tight: pd.DataFrame) -> list[str]:
    return [
        f"Other inputs could still overflow {place_of(row.op, row.scope)}, whose headroom is {row.headroom:.2g}."
        for row in tight.head(1).itertuples()
    ]


def _suits_pytorch(regime: Regime) -> bool:
    from precision_lab.models.pytorch.applying import check_expressible

    try:
        check_expressible(regime)
    except InputError:
        return False
    return True


def _code(fix: Fix, model: Model) -> str:
    """Where the base is a preset, it spells out only what the fix changes."""
    fields, base = fix.regime.to_dict(), fix.base.regime
    if isinstance(preset := abridge(base), str):
        inherited = base.to_dict()
        fields = {"base": preset} | {key: value for key, value in fields.items() if value != inherited.get(key)}
    if not model.step:
        fields = without_training(fields)
    lines = [
        "import precision_lab as pl",
        "fix = pl.get_regime({",
        *(f"    {key!r}: {value!r}," for key, value in fields.items()),
        "})",
        f"fixed = {applying(model)}",
    ]
    return "\n".join(lines)
