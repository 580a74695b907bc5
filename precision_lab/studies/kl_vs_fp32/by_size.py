"""What candidates pay in KL for their size, and in which tensors."""

import math
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from precision_lab.analysis.ranking import worst
from precision_lab.report import canvas
from precision_lab.report.canvas import KL_LABEL, SIZE
from precision_lab.report.colours import ALARM, INK, colour_of, in_one_palette
from precision_lab.report.dots import Dot, dot_plot, label
from precision_lab.report.numbers import scientific

_TENSORS_SHOWN = 5  # of each candidate
_LINE = 0.08  # of text, as a share of a panel's height


@in_one_palette
def kl_by_size(summary: pd.DataFrame) -> Figure:
    """Mean KL, with its 95% interval, against bits per weight, from the `summary` of a run with candidates."""
    columns = ["regime", "kl_mean", "kl_mean_low", "kl_mean_high", "bits_per_weight"]
    table = canvas.checked(summary, "summary", columns, marked_by="bits_per_weight")
    table = canvas.without_reference(table[table.regime != "fp64"], "kl_mean")
    figure, panels = canvas.panels(table, max(3.0, 0.8 + 0.22 * table.regime.nunique()))
    for panel in panels:
        (axes,) = panel.axes
        canvas.log_axis(axes, "y", [*table.kl_mean, *table.kl_mean_low, *table.kl_mean_high])
        canvas.name_axes(axes, "bits a weight", f"mean {KL_LABEL}")
        axes.set_xlim(0, 1.1 * table.bits_per_weight.max())
        rows = panel.rows.sort_values("kl_mean")
        # Files of like size lie close together, so the names stand in a column, and a line leads to each dot.
        for row, y in zip(rows.itertuples(), _apart(rows.kl_mean.to_numpy(), *axes.get_ylim()), strict=True):
            x, colour = row.bits_per_weight, colour_of(row.regime)
            words = f"{canvas.text(row.regime, 32)}: {scientific(row.kl_mean)}"
            look: dict[str, Any] = {"va": "center", "fontsize": SIZE, "textcoords": "axes fraction"}
            if 0 < row.kl_mean < math.inf:
                axes.plot([x, x], [row.kl_mean_low, row.kl_mean_high], color=colour, linewidth=1.8)
                axes.plot(x, row.kl_mean, "o", color=colour, markersize=6.5)
                line = {"arrowstyle": "-", "color": colour, "linewidth": 0.8, "alpha": 0.35, "relpos": (0, 0.5)}
                axes.annotate(words, (x, row.kl_mean), (1.02, y), color=INK, arrowprops=line, **look)
            else:  # which a log axis has no place for
                colour = INK if row.kl_mean == 0 else ALARM
                axes.annotate(words, (1, y), (1.02, y), xycoords="axes fraction", color=colour, **look)
    return canvas.finish(figure, panels)


def _apart(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Heights from 0 to 1 for rising `values` on a log axis, moved until a line of text fits between each two."""
    heights = np.log(np.clip(np.nan_to_num(values, nan=high), low, high) / low) / math.log(high / low)
    steps = min(_LINE, 1 / len(values)) * np.arange(len(values))
    return np.minimum(np.maximum.accumulate(heights - steps), 1 - steps[-1]) + steps


@in_one_palette
def worst_tensors(tensors: pd.DataFrame) -> Figure:
    """For each candidate, the tensors with the largest ‖W − W₀‖ / ‖W₀‖, from `tensors`."""
    return _largest(tensors, "relative_error", "relative error of the tensor")


@in_one_palette
def costliest_tensors(tensors: pd.DataFrame) -> Figure:
    """For each candidate, the tensors that are estimated to cause the most KL, from `tensors`."""
    return _largest(tensors, "kl_estimate", f"estimated {KL_LABEL} with this tensor alone changed")


def _largest(tensors: pd.DataFrame, column: str, title: str) -> Figure:
    table = canvas.checked(tensors, "tensors", ["regime", "scope", "stored_dtype", "relative_error", column])
    is_unscored = table[column].isna() & np.isfinite(table.relative_error)  # and so not the worst
    table = table.assign(value=table[column])[~is_unscored]
    dots = [
        Dot(
            label(name, f"{run} {row.scope} ({row.stored_dtype})".strip()),
            colour_of(name),
            row.value,
            "0: the original's values" if row.value == 0 else scientific(row.value),
        )
        for run, of_run in canvas.by_run(table)
        for name, rows in of_run.groupby("regime", sort=False)
        for row in worst(rows, rows.value, _TENSORS_SHOWN if rows.value.any() else 1).itertuples()
    ]
    return dot_plot(dots, title)
