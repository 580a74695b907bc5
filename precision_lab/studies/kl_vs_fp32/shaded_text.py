"""The text itself as a figure. The page sets it in HTML instead, where any script can be read."""

import unicodedata

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle

from precision_lab.errors import InputError
from precision_lab.report import canvas
from precision_lab.report.canvas import SIZE, WIDTH
from precision_lab.report.colours import INK, RULE, colour_of, in_one_palette
from precision_lab.studies.kl_vs_fp32 import passage

_LINE = 0.23  # inches
_CELL = 0.6021 * SIZE / 72  # the advance of DejaVu Sans Mono, in inches
_COLUMNS = int((WIDTH - 0.3) / _CELL)


@in_one_palette
def shaded_text(positions: pd.DataFrame, length: int = 120) -> Figure:
    """`length` tokens around the worst position, from `positions`, once for each regime.

    A token is shaded by the KL of the prediction made after it, and underlined if the top token flips there.
    """
    if "token" not in canvas.checked(positions, "positions", ["regime", "kl"]) or positions.token.isna().all():
        raise InputError("This table holds no tokens: its run was made with store_tokens=false.")
    if length < 1:
        raise InputError(f"length is a number of tokens, and so at least 1, not {length}.")
    table = canvas.checked(positions, "positions", passage.COLUMNS, marked_by="token")
    figure = canvas.blank(1)
    figure.set_layout_engine("none")
    axes, y = figure.add_axes((0, 0, 1, 1)), 1.6
    for run, of_run in canvas.by_run(table):
        for regime, rows in passage.worst_passage(of_run, length).groupby("regime", sort=False):
            title = " · ".join(canvas.text(part) for part in (regime, run) if part)
            axes.text(0, y + 0.5, title, va="center", fontsize=SIZE, color=colour_of(str(regime)), weight="bold")
            x, y = 0, y + 1
            for token, shade, flip in zip(rows.token, rows.shade, rows.flip, strict=True):
                width = max(1, sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in token[:_COLUMNS]))
                x, y = (0, y + 1) if x + width > _COLUMNS else (x, y)
                axes.add_artist(Rectangle((x, y + 0.06), width, 0.88, color=passage.SHADES[shade], linewidth=0))
                words = canvas.text(token, _COLUMNS)
                axes.text(x, y + 0.7, words, fontsize=SIZE, family="DejaVu Sans Mono", color=INK)
                if flip:
                    axes.add_artist(Rectangle((x, y + 0.84), width, 0.1, color=INK, linewidth=0))
                x += width
            y += 1.5
    margin = (WIDTH / _CELL - _COLUMNS) / 2
    axes.set(xlim=(-margin, _COLUMNS + margin), ylim=(y, 0))
    axes.set_axis_off()
    figure.set_size_inches(WIDTH, y * _LINE)
    shades = zip(passage.SHADES, passage.SHADE_NAMES, strict=True)
    keys = [Patch(facecolor=shade, edgecolor=RULE, label=name) for shade, name in shades]
    flipped = Line2D([], [], color=INK, linewidth=2, label="top token flips")
    look = {"frameon": False, "fontsize": SIZE - 0.5, "handlelength": 1.2, "columnspacing": 1.2}
    figure.legend(handles=[*keys, flipped], loc="upper left", ncols=len(keys) + 1, **look)
    return figure
