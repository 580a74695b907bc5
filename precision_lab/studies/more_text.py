"""The next step where a text was too short to settle a verdict, or is the only one that was tried."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from precision_lab.analysis.intervals import is_settled, positions_to_settle
from precision_lab.data.texts import PYDOC
from precision_lab.data.windows import Window
from precision_lab.studies.commands import next_step

_OTHER_TOKENS = 4096  # eight windows


def unsettled(summary: pd.DataFrame, budget: float) -> pd.DataFrame:
    """The rows that are unverified for want of text."""
    rows = summary[(summary.verdict == "unverified") & (summary.kl_mean <= budget)]
    return rows.loc[[row.Index for row in rows.itertuples() if not is_settled(row.positions, row.kl_mean_high, budget)]]


def ask_on_more_text(experiment: str, config: Any, rows: pd.DataFrame, windows: Sequence[Window], **keys: Any) -> str:
    """The same question with a higher `max_tokens` if that cut the text, or else on the longest bundled one."""
    read, scored = sum(len(window.text) for window in windows), rows.positions.iloc[0]
    needed = max(
        positions_to_settle(scored, row.kl_mean, row.kl_mean_high, config.kl_budget) or 2 * scored
        for row in rows.itertuples()
    )
    # Not all that is read is scored. Twice as much leaves the mean room to move.
    keys["max_tokens"] = int(2 * needed * read / scored)
    if config.max_tokens and read >= config.max_tokens:
        return next_step("ask again on more text", experiment, config, **keys)
    purpose = "ask again on more text (a longer file of yours is best)"
    return next_step(purpose, experiment, config, leaving=("text_field", "encoding"), text=PYDOC, **keys)


def on_other_text(experiment: str, config: Any, **keys: Any) -> str:
    other = "bundled:passages" if config.text.lower() == PYDOC else PYDOC
    purpose = "confirm it on other text (a file of yours is best)"
    keys |= {"text": other, "max_tokens": config.max_tokens or _OTHER_TOKENS}
    return next_step(purpose, experiment, config, leaving=("text_field", "encoding"), **keys)


def on_a_third_text(experiment: str, config: Any, **keys: Any) -> str:
    """After a search on `text` and `verify_text`. A short `max_tokens` is raised, as it would settle nothing."""
    seen = {config.text.lower(), config.verify_text.lower()}
    third = next(text for text in ("bundled:passages", PYDOC, "bundled:long") if text not in seen)
    purpose = "verify it on a third text (a file of yours is best)"
    keys |= {"text": third, "max_tokens": max(config.max_tokens or 0, _OTHER_TOKENS)}
    return next_step(purpose, experiment, config, leaving=("text_field", "encoding"), **keys)
