"""What candidates pay in KL for their size, and in which tensors."""

import math
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from precision_lab.analysis.ranking import worst
from precision_lab.report import canvas
from precision_lab.report.canvas import KL_LABEL, SIZE
from precision_lab.report.colours import ALARM, INK, colour_of
from precision_lab.report.dots import Dot, draw, height, label
from precision_lab.report.numbers import scientific

_TENSORS_SHOWN = 5  # of each candidate


def kl_by_size(summary: pd.DataFrame) -> Figure:
    """Mean KL, with its 95% interval, against bits per weight, from the `summary` of a run with candidates."""
    columns = ["regime", "kl_mean", "kl_mean_low", "kl_mean_high", "bits_per_weight"]
    table = canvas.checked(summary, "summary", columns, marked_by="bits_per_weight")
    table = canvas.without_reference(table[table.regime != "fp64"], "kl_mean")
    figure, panels = canvas.panels(table, 3.0)
    for panel in panels:
        (axes,) = panel.axes
        canvas.log_axis(axes, "y", [*table.kl_mean, *table.kl_mean_low, *table.kl_mean_high])
        canvas.name_axes(axes, "bits a weight", f"mean {KL_LABEL}")
        axes.set_xlim(0, 1.3 * table.bits_per_weight.max())
        for row in panel.rows.itertuples():
            x, name = row.bits_per_weight, canvas.text(row.regime, 32)
            look: dict[str, Any] = {"textcoords": "offset points", "va": "center", "fontsize": SIZE}
            if 0 < row.kl_mean < math.inf:
                axes.plot([x, x], [row.kl_mean_low, row.kl_mean_high], color=colour_of(row.regime), linewidth=1.8)
                axes.plot(x, row.kl_mean, "o", color=colour_of(row.regime), markersize=6.5)
                axes.annotate(name, (x, row.kl_mean), (8, 0), color=INK, **look)
            else:  # which a log axis has no place for
                y, colour = (0.04, INK) if row.kl_mean == 0 else (0.96, ALARM)
                words, place = f"{name}: {scientific(row.kl_mean)}", axes.get_xaxis_transform()
                axes.annotate(words, (x, y), (0, 0), xycoords=place, color=colour, **look)
    return canvas.finish(figure, panels)


def worst_tensors(tensors: pd.DataFrame) -> Figure:
    """For each candidate, the tensors with the largest ‖W − W₀‖ / ‖W₀‖, from `tensors`."""
    table = canvas.checked(tensors, "tensors", ["regime", "scope", "stored_dtype", "relative_error"])
    dots = [
        Dot(
            label(name, f"{run} {row.scope} ({row.stored_dtype})".strip()),
            colour_of(name),
            row.relative_error,
            "0: the original's values" if row.relative_error == 0 else scientific(row.relative_error),
        )
        for run, own in canvas.by_run(table)
        for name, rows in own.groupby("regime", sort=False)
        for row in worst(rows, rows.relative_error, _TENSORS_SHOWN if rows.relative_error.any() else 1).itertuples()
    ]
    figure = canvas.blank(height(len(dots)))
    draw(figure.add_subplot(), dots, "relative error of the tensor")
    return figure
