"""What moved between two stored runs of one study."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from precision_lab.errors import InputError
from precision_lab.report.differences import TEXTS, cautions, differences
from precision_lab.report.numbers import scientific
from precision_lab.runs.results import Run
from precision_lab.runs.verdicts import SEVERITY, headline_table

_ROW_KEYS = ("regime", "format", "loss_scale", "kind", "scope", "accumulator", "length")
# The figures that are compared, of which more is always worse. Below its floor, a figure is FP32's own noise.
_FIGURES = {
    "kl_mean": ("mean KL", 1e-7),
    "top1_flip_rate": ("share of top-1 flips", 0),
    "worst_error": ("error", 1e-5),
    "logprob_rmse": ("error in log-probability", 1e-4),
    "difference": ("held-out loss less fp32's", 1e-5),
    "to_zero_fraction": ("share of gradients that become zero", 1e-5),
    "overflow_fraction": ("share of gradients that overflow", 0),
    "realised_to_zero_fraction": ("share of gradients that its backward pass zeroes", 1e-5),
    "realised_overflow_fraction": ("share of gradients that overflow in its backward pass", 0),
    "nonfinite": ("number of values that are not finite", 0),
    "overflow": ("number of weights that overflow", 0),
    "to_zero": ("number of weights that become zero", 0),
    "relative_error": ("relative error", 1e-5),
    "step_seconds": ("time of a step", 0),
}
_COLUMNS = ["row", "figure", "old", "new", "change", "statement"]


@dataclass(frozen=True)
class Changes:
    """`table` has a row for each figure and verdict. Its `change` is `worse`, `better`, `same`, `lost` or `added`."""

    old: Run
    new: Run
    table: pd.DataFrame

    @property
    def is_worse(self) -> bool:
        """A row that the new run lacks counts, or a gate could be passed by measuring less."""
        return bool(self.table.change.isin(["worse", "lost"]).any())

    def check_same_text(self) -> None:
        """An easier text would pass a gate whatever had become of the model."""
        for key in TEXTS:
            old, new = (run.manifest.get(key) or {} for run in (self.old, self.new))
            # The tokens move with the tokenizer and the windows. Without the content's hash, the name must do.
            content = "content_sha256" if "content_sha256" in old.keys() & new.keys() else "name"
            if old and new and all(old.get(each) != new.get(each) for each in ("sha256", content)):
                other = "that after it had changed" if old.get("name") == new.get("name") else new.get("name")
                raise InputError(
                    f"fail_on needs two runs on one text, but {self.old.path} read {old.get('name')} and "
                    f"{self.new.path} read {other}. Name the runs' own folders, or make the baseline anew."
                )

    @property
    def has_changed(self) -> bool:
        return bool((self.table.change != "same").any())

    @property
    def findings(self) -> list[str]:
        by_change = self.table.groupby("change").statement.agg(list)
        moved = [sentence for change in ("worse", "lost", "better", "added") for sentence in by_change.get(change, [])]
        return moved or ["Nothing moved beyond its interval, and no verdict changed."]

    @property
    def cautions(self) -> list[str]:
        runs = {"old": self.old, "new": self.new}
        return [*differences(runs), *(f"Of the {age} run: {each}" for age in runs for each in cautions(runs[age]))]


def compare_runs(old: Run, new: Run, tolerance: float) -> Changes:
    """A figure with 95% intervals has moved if the gap exceeds their margins, added in quadrature.

    One without has moved if the larger value exceeds the smaller by more than the share `tolerance`.
    """
    if old.path.resolve() == new.path.resolve():
        raise InputError(f"The old run and the new are both {old.path}. Keep the old one in a folder of its own.")
    if len({study := old.manifest.get("study"), other := new.manifest.get("study")}) > 1:
        raise InputError(f"{old.path} is a run of {study}, and {new.path} of {other}. Name two runs of one study.")
    before, after = _rows(old), _rows(new)
    rows = [row for name in before | after for row in _changes(name, before.get(name), after.get(name), tolerance)]
    if not rows:
        raise InputError(f"Runs of {study} have no figure that can get worse. `report` sets them side by side.")
    return Changes(old, new, pd.DataFrame(rows, columns=_COLUMNS))


def _rows(run: Run) -> dict[str, dict[str, Any]]:
    table, verdicts = run.table(headline_table(run.tables)), run.verdicts
    keys = [key for key in _ROW_KEYS if key in table and not (key == "regime" and "loss_scale" in table)]
    rows: dict[str, dict[str, Any]] = {}
    seen: Counter[str] = Counter()
    for row in table.to_dict("records"):
        seen[name := " ".join(str(row[key]) for key in keys)] += 1
        verdict = verdicts.get(name, row.get("verdict"))  # a sound fp32 is not among `verdicts`
        rows[name + f" ({seen[name]})" * (seen[name] > 1)] = row | {"verdict": verdict}
    return rows


def _changes(
    name: str, old: Mapping[str, Any] | None, new: Mapping[str, Any] | None, tolerance: float
) -> Iterator[tuple[Any, ...]]:
    if old is None or new is None:
        change, run = ("added", "new") if old is None else ("lost", "old")
        yield name, None, None, None, change, f"{name} is in the {run} run only."
        return
    if (was := old["verdict"]) in SEVERITY and (now := new["verdict"]) in SEVERITY:
        change = _direction(SEVERITY[now] - SEVERITY[was])
        yield name, "verdict", was, now, change, f"{name} went from {was} to {now}."
    for column, (label, floor) in _FIGURES.items():
        if column in old and column in new:
            change, grounds = _movement(column, old, new, floor, tolerance)
            span = f"from {scientific(old[column])} to {scientific(new[column])}"
            yield (
                name,
                column,
                old[column],
                new[column],
                change,
                f"{name} is {change}: its {label} went {span}{grounds}.",
            )


def _movement(
    column: str, old: Mapping[str, Any], new: Mapping[str, Any], floor: float, tolerance: float
) -> tuple[str, str]:
    was, now = old[column], new[column]
    if not (math.isfinite(was) and math.isfinite(now)):
        return _direction(math.isfinite(was) - math.isfinite(now)), ""
    lower, upper = sorted([old, new], key=lambda row: row[column])
    rising = lower.get(f"{column}_high", math.nan) - lower[column]
    falling = upper[column] - upper.get(f"{column}_low", math.nan)
    allowed, grounds = math.hypot(rising, falling), ", beyond the 95% intervals"
    if math.isnan(allowed):
        allowed, grounds = tolerance * min(abs(was), abs(now)), f", by more than {tolerance:.0%}"
    return _direction((now - was) * (abs(now - was) > max(allowed, floor))), grounds


def _direction(worsening: float) -> str:
    return "worse" if worsening > 0 else "better" if worsening < 0 else "same"
