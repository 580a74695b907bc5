"""The verdicts in a run's tables, and how a gate ranks them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:  # keys name a gate, and must load at once
    import pandas as pd

# From best to worst. What is unverified may well be degraded, so it trips every gate but `broken`.
_RANKS = (
    ("safe", "within", "better", "explained"),
    ("tight", "unknown"),
    ("degraded", "worse", "unexplained"),
    ("unverified",),
    ("broken", "failed"),
)
SEVERITY = {verdict: rank for rank, verdicts in enumerate(_RANKS) for verdict in verdicts}
OVER_BUDGET = ("degraded", "broken")
FAR_OFF = "finite but far off"  # in words, a row that is `broken` by its KL alone, and has no NaN
AuditGate = Literal["tight", "degraded", "broken"]
GATE_TRIPPED = "The fail_on gate tripped."


def headline_table(names: Mapping[str, object] | list[str]) -> str:
    """The name of the table that has a row for each regime. In training, `summary` has one for each seed too."""
    return "seeds" if "seeds" in names else "summary"


def verdicts_of(tables: Mapping[str, "pd.DataFrame"]) -> dict[str, str]:
    """By name, and the worst where rows share one. The reference has one only where it is itself at fault."""
    table = tables.get(headline_table(tables))
    if table is None or not {"regime", "verdict"} <= set(table):
        return {}
    verdicts = table.verdict.mask(table.negligible, "within") if "negligible" in table else table.verdict
    found: dict[str, str] = {}
    for name, verdict in zip(table.regime, verdicts, strict=True):
        if verdict in SEVERITY and (name != "fp32" or SEVERITY[verdict] >= SEVERITY["degraded"]):
            found[name] = max(found.get(name, verdict), verdict, key=SEVERITY.__getitem__)
    return found


def tripping(verdicts: Mapping[str, str], fail_on: str | None) -> dict[str, str]:
    """Those that are `fail_on` or worse."""
    return {name: verdict for name, verdict in verdicts.items() if fail_on and SEVERITY[verdict] >= SEVERITY[fail_on]}


def trips(verdicts: Mapping[str, str], fail_on: str | None) -> bool:
    return bool(tripping(verdicts, fail_on))
