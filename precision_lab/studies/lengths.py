"""The printed table of the studies that follow an error along the length of a sum."""

import numpy as np
import pandas as pd

from precision_lab.report.numbers import scientific

_MOST_LENGTHS = 5  # that fit across a terminal


def errors_by_length(summary: pd.DataFrame, name: str, title: str) -> pd.DataFrame:
    """A row for each value of the column `name`, from the least error in the longest sum to the most."""
    errors = summary.set_index([name, "length"]).relative_error.unstack(sort=False)
    spread = np.unique(np.linspace(0, errors.shape[1] - 1, _MOST_LENGTHS).round().astype(int))
    shown = errors.sort_values(errors.columns[-1], kind="stable").iloc[:, spread]
    return shown.map(scientific).rename(columns="{:,}".format).rename_axis(title)
