"""Two implementations of one function, held against each other."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import pandas as pd

from precision_lab.api.arguments import for_the_model, identity
from precision_lab.api.table import Study, Table
from precision_lab.errors import InputError
from precision_lab.numerics.presets import RegimeLike, regime_for_function
from precision_lab.numerics.regime import Regime
from precision_lab.questions.parity import saved, traced
from precision_lab.records import validate_choice
from precision_lab.report.numbers import scientific
from precision_lab.report.tables import by_column
from precision_lab.report.watching import logged
from precision_lab.runs.findings import with_code
from precision_lab.studies.base import Outcome
from precision_lab.subjects.implementations import Implementation, saved_tensors
from precision_lab.transforms.steps import Place
from precision_lab.wording.parity import about_parity, about_saved

Candidate = Callable[..., Any] | Mapping[str, Any] | str | os.PathLike[str]

_COLUMNS = (
    *("scope", "op", "line", "iteration", "shape", "reference_scope", "reference_op", "reference_line"),
    *("gap", "gap_without_rounding", "expected_gap", "verdict"),
)
_LARGE = 0.05  # a gap that rounding explains, and that is still worth mending


class _Answer(NamedTuple):
    summary: dict[str, Any]
    rows: list[dict[str, Any]]
    findings: Sequence[str]
    next_steps: Sequence[str] = ()


def parity(
    reference: Callable[..., Any],
    candidate: Candidate,
    *inputs: Any,
    regime: RegimeLike | None = None,
    fail_on: str | None = None,
    **kwargs: Any,
) -> Table:
    """Whether rounding explains the gap between two implementations, and if not, where they part.

    Each is a JAX function of `inputs` and `kwargs`, an NNX or Equinox model, or a PyTorch module. Both are run with
    their rounding taken out, so no tolerance is needed, and their values are matched whatever their names and layouts.
    `candidate` may instead be a mapping, or an `.npz` or safetensors file, of tensors that another system saved.
    `regime` then says what that was meant to run in.

    There is a row for each of the candidate's values that was matched. `.attrs` has the `verdict`, the `gap` between
    the outputs as they run, their `gap_without_rounding`, the `first_scope`, `first_op` and `first_line` at which the
    candidate parts from the reference, and the `reference_scope`. `fail_on="unexplained"` raises `GateTripped`.

    >>> import jax.numpy as jnp
    >>> def norm(eps):
    ...     return lambda x: x / jnp.sqrt(jnp.mean(x * x) + eps)
    >>> found = parity(norm(1e-5), norm(1e-6), jnp.array([1.0, 2.0, 3.0]))
    >>> found.attrs["verdict"], found.attrs["first_op"]
    ('unexplained', 'add')
    """
    gate = fail_on and validate_choice("fail_on", fail_on, Literal["unexplained"])
    resolved = None if regime is None else regime_for_function(regime)
    if not callable(reference):
        raise InputError("The reference must be a function or a model. Saved tensors go second, as the candidate.")
    if not inputs and not for_the_model(kwargs):
        raise InputError("Give the inputs too, as in parity(reference, candidate, tokens).")
    if callable(candidate):
        sides = (Implementation.of(fn, inputs, for_the_model(kwargs)) for fn in (reference, candidate))
        with logged("pl.parity"):
            answer = _of_traced(traced.parity(next(sides), next(sides), resolved), resolved)
    elif not isinstance(candidate, Mapping | str | os.PathLike):
        raise InputError('Give saved tensors in a mapping or a file, as in {"logits": logits}.')
    elif not resolved:
        raise InputError('Say what the saved tensors were meant to run in, as in regime="bf16" or regime="fp32".')
    else:
        tensors = saved_tensors(candidate)
        with logged("pl.parity"):
            found = saved.saved_parity(Implementation.of(reference, inputs, for_the_model(kwargs)), tensors, resolved)
        answer = _of_saved(found, resolved)

    values = pd.DataFrame(answer.rows, columns=_COLUMNS).astype({"iteration": "Int64"})
    summary = pd.DataFrame([{"regime": "candidate", **answer.summary}]).astype({"first_iteration": "Int64"})
    outcome = Outcome(
        tables={"summary": summary, "values": values},
        display=_display(answer.summary),
        answer=answer.findings,
        next_steps=answer.next_steps,
        identity=identity(reference),
        gate_tripped=answer.summary["verdict"] == gate,
    )
    study = Study("parity", outcome, [resolved] if resolved else [], excerpt=_excerpt(values))
    return Table.of(study, "values", **answer.summary)


def _of_traced(found: traced.Parity, regime: Regime | None) -> _Answer:
    summary = {"verdict": _verdict(found.is_explained), "gap": found.gap}
    summary |= {"gap_without_rounding": found.gap_without_rounding, "allowance": found.allowance}
    summary |= _parting(found.candidate.parting.first, found.candidate.parting.last, found.reference.parting.first)
    rows = [
        _row(row.place, row.shape, row.reference, math.nan, row.gap_without_rounding, row.expected_gap, row.agrees)
        for row in found.rows
    ]
    next_steps = []
    if found.is_explained and not found.gap <= _LARGE:
        call = f'pl.audit(candidate, *inputs, regime="{regime.name if regime else "as_written"}")'
        next_steps.append(with_code("Next, find the rounding that does the most harm:", call))
    return _Answer(summary, rows, about_parity(found), next_steps)


def _of_saved(found: saved.SavedParity, regime: Regime) -> _Answer:
    def named(name: str | None) -> Place | None:
        return None if name is None else Place(name, "", "")

    wrong = next((row.reference for row in found.rows if row.name == found.first), None)
    summary = {"verdict": _verdict(found.is_explained), "gap": found.gap}
    summary |= {"gap_without_rounding": math.nan, "allowance": math.nan}
    summary |= _parting(named(found.first), named(found.last), wrong)
    rows = [
        _row(Place(row.name, "", ""), row.shape, row.reference, row.gap, math.nan, row.expected_gap, row.agrees)
        for row in found.rows
    ]
    return _Answer(summary, rows, about_saved(found, regime))


def _verdict(is_explained: bool) -> str:
    return "explained" if is_explained else "unexplained"


def _parting(first: Place | None, last: Place | None, reference: Place | None) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    for name, place in {"first": first, "last": last, "reference": reference}.items():
        columns[f"{name}_scope"] = place.scope if place else None
        columns[f"{name}_op"] = place.op or None if place else None
        columns[f"{name}_line"] = place.line or None if place else None
    return columns | {"first_iteration": first.iteration if first else None}


def _row(
    place: Place, shape: Sequence[int], reference: Place, gap: float, wide_gap: float, expected: float, agrees: bool
) -> dict[str, Any]:
    cells = place.scope, place.op, place.line, place.iteration, "×".join(map(str, shape))
    others = reference.scope, reference.op, reference.line, gap, wide_gap, expected, _verdict(agrees)
    return dict(zip(_COLUMNS, [*cells, *others], strict=True))


def _display(summary: Mapping[str, Any]) -> pd.DataFrame:
    cells: dict[Any, str] = {"verdict": summary["verdict"], "gap": scientific(summary["gap"])}
    if not math.isnan(summary["allowance"]):
        cells["gap without rounding"] = scientific(summary["gap_without_rounding"])
    return by_column({"candidate": cells})


def _excerpt(values: pd.DataFrame) -> pd.DataFrame:
    """The rows around the first that does not agree, or else the last ones."""
    wrong = values.index[values.verdict == "unexplained"]
    shown = values.iloc[max(wrong[0] - 3, 0) : wrong[0] + 3] if len(wrong) else values.tail(5)
    columns = ["scope", "op", "reference_scope", "gap", "gap_without_rounding", "expected_gap", "verdict"]
    return shown[columns].dropna(axis=1, how="all")
