"""The text itself: what each regime did at each of its tokens."""

from pathlib import Path

import numpy as np
import pandas as pd

from precision_lab.analysis.ranking import worst
from precision_lab.errors import plain
from precision_lab.report.canvas import without_reference
from precision_lab.report.markup import fill

COLUMNS = ("regime", "window", "position", "token", "kl", "flip")

# One fixed scale, so that a shade means the same KL under every regime and in every run.
EDGES = (1e-5, 1e-4, 1e-3, 1e-2, 1e-1)
SHADES = ("#ffffff", "#fff8e1", "#ffecb3", "#ffd470", "#ffab45", "#f57c4a", "#c9bdf0")
SHADE_NAMES = ("under 1e-5", "1e-5", "1e-4", "1e-3", "0.01", "0.1 and over", "NaN")


def worst_passage(positions: pd.DataFrame, length: int = 120) -> pd.DataFrame:
    """Each regime's rows for up to `length` tokens of one window, around the first NaN or else the largest KL.

    `shade` indexes `SHADES`, and `token` is made safe to show. A reference with no NaN is left out.
    """
    rows = without_reference(positions, "kl")
    if rows.empty:
        return rows.assign(shade=0)
    top = worst(rows, rows.kl).iloc[0]
    rows = rows[rows.window == top.window]
    start = max(rows.position.min(), min(top.position - length // 2, rows.position.max() + 1 - length))
    rows = rows[rows.position.between(start, start + length - 1)]
    gaps = np.where(rows.position.diff() > 1, " … ", "")  # the turns of a conversation that are not scored
    return rows.assign(
        token=[plain(token.replace("\n", "↵").replace("\t", "→")) for token in gaps + rows.token],
        shade=np.where(rows.kl.isna(), len(SHADES) - 1, np.searchsorted(EDGES, rows.kl, side="right")),
    )


def as_html(positions: pd.DataFrame) -> str:
    runs = [(label, worst_passage(rows)) for label, rows in positions.groupby("run", sort=False)]
    return fill(Path(__file__).with_name("passage.html"), runs=runs, shades=list(zip(SHADES, SHADE_NAMES, strict=True)))
