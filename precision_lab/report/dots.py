"""Mean KL on a log axis, a dot for each regime or part, with its value spelt out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from precision_lab.report import canvas
from precision_lab.report.canvas import SIZE
from precision_lab.report.colours import ALARM, INK, MUTED, RULE, colour_of
from precision_lab.report.numbers import scientific


@dataclass(frozen=True)
class Dot:
    label: str
    colour: str
    value: float
    instead: str  # the words for a value that a log axis cannot show
    low: float = math.nan
    high: float = math.nan
    floor: float = math.nan


def with_run_labels(summary: pd.DataFrame) -> pd.DataFrame:
    return pd.concat(
        rows.assign(run_label=run, floor=rows.kl_mean[rows.regime == "fp64"].max())
        for run, rows in canvas.by_run(summary)
    )


def label(name: str, run: str) -> str:
    return f"{canvas.text(name, 32)} · {canvas.text(run)}" if run else canvas.text(name)


def regime_dot(row: dict[str, Any]) -> Dot:
    name, value = str(row["regime"]), float(row["kl_mean"])
    if value == 0:
        instead = "0: the reference" if name == "fp32" else "0: the same as fp32"
    elif row.get("nonfinite_positions", 0) > 0 and "positions" in row:
        instead = f"NaN: non-finite at {row['nonfinite_positions']:,.0f} of {row['positions']:,.0f} positions"
    else:
        instead = scientific(value)
    low, high = (float(row.get(f"kl_mean_{end}", math.nan)) for end in ("low", "high"))
    return Dot(label(name, row["run_label"]), colour_of(name), value, instead, low, high, row["floor"])


def height(dots: int) -> float:
    return 0.75 + 0.32 * dots


def name_rows(axes: Axes, dots: Sequence[Dot]) -> None:
    axes.set_yticks(range(len(dots)), [dot.label for dot in dots])
    axes.tick_params(axis="y", labelcolor=INK, labelsize=SIZE, pad=8)
    axes.set_ylim(len(dots) - 0.4, -0.6)


def dot_plot(dots: Sequence[Dot], title: str) -> Figure:
    figure = canvas.blank(height(len(dots)))
    draw(figure.add_subplot(), dots, title)
    return figure


def draw(axes: Axes, dots: Sequence[Dot], title: str) -> None:
    canvas.log_axis(canvas.styled(axes, "x"), "x", [end for r in dots for end in (r.value, r.low, r.high)])
    canvas.name_axes(axes, title)
    name_rows(axes, dots)
    left, across = axes.get_xlim()[0], axes.get_yaxis_transform()
    for y, dot in enumerate(dots):
        if dot.floor > 0:
            axes.barh(y, dot.floor - left, height=1, left=left, color=RULE, linewidth=0)
        if not 0 < dot.value < math.inf:
            colour, backing = MUTED if dot.value == 0 else ALARM, {"facecolor": "white", "linewidth": 0, "pad": 2}
            axes.text(0.01, y, dot.instead, transform=across, va="center", fontsize=SIZE, color=colour, bbox=backing)
            continue
        axes.plot([left, dot.value], [y, y], color=dot.colour, linewidth=0.8, alpha=0.35)
        axes.plot([max(dot.low, left), dot.high], [y, y], "|-", color=dot.colour, linewidth=1.8, markersize=9)
        axes.plot(dot.value, y, "o", color=dot.colour, markersize=6.5)
        words = scientific(dot.value) + (", the noise floor" if dot.value == dot.floor else "")
        end = dot.high if dot.value < dot.high < math.inf else dot.value
        axes.annotate(words, (end, y), (8, 0), textcoords="offset points", va="center", fontsize=SIZE, color=INK)
