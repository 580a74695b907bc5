"""Keeping the user's own text out of what is made to be passed on: the page, the Markdown and the JSON."""

import pandas as pd
import pyarrow.parquet

from precision_lab.runs.damage import UNREADABLE
from precision_lab.runs.results import Run

# All that `store_tokens=false` keeps out of the tables. A token's number, and what a model makes of it, give it away.
TEXT_COLUMNS = frozenset({"token", "token_id", "token_ids", "top1_id", "top1_id_fp32", "prompt", "text", "context"})

_BUNDLED = "bundled:"


class _Unquoted(Run):
    def table(self, name: str) -> pd.DataFrame:
        return super().table(name).drop(columns=list(TEXT_COLUMNS), errors="ignore")


def asked_to_quote(run: Run) -> bool:
    """For what a run writes and prints as it ends. A later report is asked anew, as it may go to other readers."""
    return run.config.get("quote") == "true"


def to_pass_on(run: Run, *, quote: bool) -> Run:
    """The run, with none of its text in its tables or findings, unless that is bundled or the user says `quote`."""
    if _may_quote(run, quote):
        return run
    findings = [{key: value for key, value in each.items() if key != "quoted"} for each in run.manifest["findings"]]
    return _Unquoted(run.path, run.manifest | {"findings": findings})


def stores_quotes(run: Run) -> bool:
    """For the findings of a run that is ending. Its terminal and notebook show them, so they too need leave."""
    return _may_quote(run, asked_to_quote(run))


def withholds_text(run: Run) -> bool:
    """Whether a run from `to_pass_on` has stored text that it does not show."""
    return isinstance(run, _Unquoted) and any(TEXT_COLUMNS & _stored_columns(run, name) for name in run.tables)


def _may_quote(run: Run, is_asked: bool) -> bool:
    return is_asked or run.manifest.get("text", {}).get("name", "").lower().startswith(_BUNDLED)


def _stored_columns(run: Run, table: str) -> set[str]:
    try:
        return set(pyarrow.parquet.read_schema(run.path / f"{table}.parquet").names)
    except UNREADABLE:
        return set()
