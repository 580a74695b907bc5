"""KL at single positions: how it is spread, and how it runs along the window."""

import math

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from precision_lab.report import canvas
from precision_lab.report.canvas import KL_LABEL, SIZE, without_reference
from precision_lab.report.colours import ALARM, in_one_palette

_POINTS = 160  # of a curve; more would only swell the page
_SPANS = 64


@in_one_palette
def kl_distribution(positions: pd.DataFrame) -> Figure:
    """The share of positions at or under each KL, from `positions`. A curve with NaN stops short of 100%."""
    table = without_reference(canvas.checked(positions, "positions", ["regime", "kl"]), "kl")
    figure, panels = canvas.panels(table, 2.4)
    # A few positions with next to no error would stretch the axis over many empty decades.
    positive = table.kl[table.kl > 0]
    ends = [positive.groupby(table.regime).quantile(0.005, "lower").min(), positive.max()]
    for panel in panels:
        (axes,), notes = panel.axes, []
        canvas.log_axis(axes, "x", ends)
        left, right = axes.get_xlim()
        for regime, rows in panel.rows.groupby("regime", sort=False):
            kl = np.sort(rows.kl.to_numpy(float))
            finite = kl[np.isfinite(kl)]
            x = np.geomspace(left, right, _POINTS)
            x = np.union1d(x, finite[np.linspace(0, len(finite) - 1, _POINTS).astype(int)] if len(finite) else [])
            x = x[x >= left]
            canvas.line(axes, x, np.searchsorted(finite, x, side="right") / len(kl), str(regime), clip_on=False)
            if lost := len(kl) - len(finite):
                notes.append(f"{canvas.text(regime, 24)}: NaN at {lost:,} of {len(kl):,}")
        for number, note in enumerate(notes):
            backing = {"facecolor": "white", "linewidth": 0, "pad": 1.5, "alpha": 0.85}
            axes.text(0.01, 0.89 - 0.085 * number, note, transform=axes.transAxes, c=ALARM, size=SIZE, bbox=backing)
        axes.set(ylim=(0, 1), yticks=[0, 0.25, 0.5, 0.75, 1])
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        canvas.name_axes(axes, KL_LABEL, "positions at or under it")
    return canvas.finish(figure, panels)


@in_one_palette
def kl_by_position(positions: pd.DataFrame) -> Figure:
    """Mean KL along the window, from `positions`, in at most 64 equal spans. One NaN makes its span NaN."""
    table = without_reference(canvas.checked(positions, "positions", ["regime", "position", "kl"]), "kl")
    width = math.ceil((positions.position.max() + 1) / _SPANS)
    figure, panels = canvas.panels(table, 2.4)
    curves = [
        (panel.axes[0], str(regime), rows.position, canvas.span_means(rows.position, rows.kl, width))
        for panel in panels
        for regime, rows in panel.rows.groupby("regime", sort=False)
    ]
    for panel in panels:
        canvas.log_axis(panel.axes[0], "y", [mean for *_, means in curves for mean in means])
        canvas.whole_numbers(panel.axes[0])
        spans = f", in spans of {width:,}" if width > 1 else ""
        canvas.name_axes(panel.axes[0], f"position in the window{spans}", f"mean {KL_LABEL}")
        panel.axes[0].set_xmargin(0.01)
    for axes, regime, places, means in curves:
        canvas.series(axes, canvas.span_means(places, places, width), means, regime)
    return canvas.finish(figure, panels)
