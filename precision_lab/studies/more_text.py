"""The next step where a text was too short to settle a verdict."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from precision_lab.analysis.intervals import is_settled, positions_to_settle
from precision_lab.data.windows import Window
from precision_lab.studies.commands import next_step


def unsettled(summary: pd.DataFrame, budget: float) -> pd.DataFrame:
    """The rows that are unverified for want of text."""
    rows = summary[(summary.verdict == "unverified") & (summary.kl_mean <= budget)]
    return rows.loc[[row.Index for row in rows.itertuples() if not is_settled(row.positions, row.kl_mean_high, budget)]]


def ask_on_more_text(experiment: str, config: Any, rows: pd.DataFrame, windows: Sequence[Window], **keys: Any) -> str:
    """The same question with a higher `max_tokens` if that cut the text, or else on a longer one."""
    read, scored = sum(len(window.text) for window in windows), rows.positions.iloc[0]
    needed = max(
        positions_to_settle(scored, row.kl_mean, row.kl_mean_high, config.kl_budget) or 2 * scored
        for row in rows.itertuples()
    )
    if config.max_tokens and read >= config.max_tokens:
        # Not all that is read is scored. Twice as much leaves the mean room to move.
        keys["max_tokens"] = int(2 * needed * read / scored)
    else:
        config, keys["text"] = config.model_copy(update={"max_tokens": None}), "A_LONGER_FILE"
    return next_step("ask again on more text", experiment, config, **keys)
