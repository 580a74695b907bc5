"""KL against the bits that each regime spends on a value."""

import pandas as pd
from matplotlib.figure import Figure

from precision_lab.report import canvas
from precision_lab.report.canvas import KL_LABEL, SIZE
from precision_lab.report.colours import INK, in_one_palette
from precision_lab.report.dots import draw, height, name_rows, regime_dot, with_run_labels


@in_one_palette
def format_ladder(summary: pd.DataFrame) -> Figure:
    """Bits a value beside mean KL, widest format first, from the `summary` of `format_ladder`."""
    columns = ["regime", "kl_mean", "bits_per_value"]
    rows = with_run_labels(canvas.checked(summary, "summary", columns, marked_by="bits_per_value"))
    rows = rows.assign(order=pd.factorize(rows.regime)[0])
    rows = rows.sort_values(["bits_per_value", "order"], ascending=[False, True])
    dots = [regime_dot(row) for row in rows.to_dict("records")]
    figure = canvas.blank(height(len(rows)))
    left, right = figure.subplots(1, 2, width_ratios=[1, 3.2])
    draw(right, dots, f"mean {KL_LABEL}")
    right.set_yticks([])
    name_rows(canvas.styled(left, "x"), dots)
    bits = rows.bits_per_value.astype(float)
    bars = left.barh(range(len(dots)), bits.fillna(0), height=0.5, color=[dot.colour for dot in dots])
    left.bar_label(bars, [f"{each:.4g}" for each in bits], padding=4, fontsize=SIZE, color=INK)
    left.set(xticks=[], xlim=(0, 1.3 * bits.max()))
    left.spines["bottom"].set_visible(False)
    canvas.name_axes(left, "bits a value")
    figure.align_xlabels()
    return figure
