"""How a sum's error grows with its length."""

import pandas as pd
from matplotlib.figure import Figure

from precision_lab.report import canvas
from precision_lab.report.colours import in_one_palette
from precision_lab.report.gallery import Chart


@in_one_palette
def accumulation_error(summary: pd.DataFrame) -> Figure:
    """Relative error against length for each accumulator, on log axes, from the `summary` of `accumulation`."""
    return error_by_length(summary, "accumulator", "length of the sum")


def error_by_length(summary: pd.DataFrame, key: str, length_label: str) -> Figure:
    """A line for each value of the column `key`."""
    table = canvas.checked(summary, "summary", [key, "length", "relative_error"], marked_by=key)
    figure, panels = canvas.panels(table, 3.0)
    for panel in panels:
        (axes,) = panel.axes
        canvas.log_axis(axes, "x", table.length)
        canvas.log_axis(axes, "y", table.relative_error)
        canvas.name_axes(axes, length_label, "relative error")
        for name, rows in panel.rows.groupby(key, sort=False):
            rows = rows.sort_values("length")
            # Several rows at one length are no curve, and a line through them would zigzag.
            joined = {"linewidth": 0} if rows.length.duplicated().any() else {}
            canvas.series(axes, rows.length, rows.relative_error, str(name), marker="o", markersize=3.5, **joined)
    return canvas.finish(figure, panels)


_CAPTION = "A line for each accumulator. Both axes are logarithmic."
CHARTS = [Chart(accumulation_error, "summary", "accumulator length relative_error", "Error by length of sum", _CAPTION)]
