import math
from collections.abc import Sequence
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from precision_lab.report import canvas
from precision_lab.report.canvas import KL_LABEL, SIZE
from precision_lab.report.colours import INK, colour_of, in_one_palette
from precision_lab.report.gallery import Chart, Tables
from precision_lab.studies.find_mix.keys import MIX


@in_one_palette
def kl_of_mixes(summary: pd.DataFrame, mixes: Sequence[pd.DataFrame] = ()) -> Figure:
    """Mean KL against size, from the `summary` of `find_mix`, with a line through each run's table `mixes`."""
    table = canvas.checked(summary, "summary", ["regime", "kl_mean", "kl_mean_low", "kl_mean_high", "bytes"])
    shown = [*table.kl_mean_low, *table.kl_mean_high, *table.kl_mean, *(kl for curve in mixes for kl in curve.kl_mean)]
    figure, panels = canvas.panels(table, 3.6)
    for number, panel in enumerate(panels):
        (axes,) = panel.axes
        curves = mixes[number : number + 1]
        canvas.log_axis(axes, "y", shown)
        canvas.name_axes(axes, "size of the weights (MB)", f"mean {KL_LABEL}")
        axes.margins(x=0.15)
        for curve in curves:
            canvas.series(axes, curve.bytes / 1e6, curve.kl_mean, MIX, marker="o", markersize=3.5)
        rows: Any = panel.rows.itertuples()
        for row in rows:
            x, colour = row.bytes / 1e6, colour_of(row.regime)
            if not 0 < row.kl_mean < math.inf:  # which a log axis has no place for, so it is marked at the edge
                canvas.series(axes, [x], [row.kl_mean], row.regime)
                continue
            axes.plot([x, x], [row.kl_mean_low, row.kl_mean_high], color=colour, linewidth=1.8)
            axes.plot(x, row.kl_mean, "o", color=colour, markersize=6.5)
            offset, side = ((-7, -7), "right") if row.regime == MIX else ((7, 0), "left")
            look: dict[str, Any] = {"ha": side, "va": "center", "fontsize": SIZE, "color": INK}
            axes.annotate(canvas.text(row.regime, 32), (x, row.kl_mean), offset, textcoords="offset points", **look)
    return canvas.finish(figure, panels)


def _curves(runs: Sequence[Tables]) -> dict[str, Any]:
    return {"mixes": [tables["mixes"] for tables in runs]}


_CAPTION = (
    "Lower and further left is better. The line joins the best mixes of several sizes. All are measured on "
    "verify_text, and whiskers are 95% intervals."
)
CHARTS = [Chart(kl_of_mixes, "summary", "regime kl_mean bytes", "KL against size", _CAPTION, options=_curves)]
