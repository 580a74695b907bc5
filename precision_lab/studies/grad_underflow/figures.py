"""Gradient magnitudes against the ranges that formats can hold."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.markers import CARETLEFTBASE, CARETRIGHTBASE
from matplotlib.ticker import MaxNLocator, PercentFormatter

from precision_lab.analysis.underflow import formats_and_scales, thresholds
from precision_lab.numerics.formats import Format
from precision_lab.report import canvas
from precision_lab.report.canvas import SIZE
from precision_lab.report.colours import INK, MUTED, colour_of, in_one_palette
from precision_lab.report.gallery import Chart, Tables

_TAIL = 1e-4  # the share of a kind's smallest gradients that may lie off the axis


@in_one_palette
def gradient_histogram(
    histogram: pd.DataFrame, formats: Sequence[Any] = ("fp16", "bf16"), loss_scales: Sequence[float] = (1, 2**16)
) -> Figure:
    """FP32 gradients by binary exponent, from the `histogram` of `grad_underflow`, over each format's range.

    A loss scale moves the range left by its exponent. Whatever lies left of a range becomes zero,
    and whatever lies right of it overflows.
    """
    table = canvas.checked(histogram, "histogram", ["kind", "exponent", "count"])
    spans = list(itertools.product(*formats_and_scales(formats, loss_scales)))
    kinds = list(table.kind.unique())
    figure, panels = canvas.panels(table, *[1.25] * len(kinds), 0.2 + 0.22 * len(spans))

    shares = [[_shares(panel.rows[panel.rows.kind == kind]) for kind in kinds] for panel in panels]
    drawn = [share for by_kind in shares for share in by_kind if len(share)]
    left, right = min(s.index[s.cumsum() > _TAIL][0] for s in drawn), table.exponent.max() + 1
    near = [edge for span in spans for edge in _edges(*span) if left - 24 <= edge <= right + 24]
    left, right = min([left, *near]) - 2, max([right, *near]) + 2
    for panel, by_kind in zip(panels, shares, strict=True):
        *above, below = panel.axes
        for axes, kind, share in zip(above, kinds, by_kind, strict=True):
            _draw_histogram(axes, str(kind), share, left, spans[0])
            axes.set_ylim(0, 1.25 * max(share.max() for share in drawn))
        _draw_spans(below, spans, left, right)
    colour = colour_of(spans[0][0].name)
    keys = [
        Line2D([], [], color=colour, linewidth=7, solid_capstyle="butt", label="normal"),
        Line2D([], [], color=colour, linewidth=7, solid_capstyle="butt", alpha=0.35, label="subnormal"),
        Line2D([], [], color=colour, dashes=(4, 2), label=f"where {_name(*spans[0])} rounds to zero"),
        canvas.symbol("d", "largest gradient"),
    ]
    return canvas.finish(figure, panels, *keys)


def _shares(rows: pd.DataFrame) -> pd.Series:
    counts = rows.groupby("exponent")["count"].sum()
    return counts / counts.sum()


def _edges(fmt: Format, scale: float) -> list[float]:
    """The exponents at which an unscaled gradient stops rounding to zero, turns normal, and overflows."""
    return list(map(math.log2, thresholds(fmt, scale)))


def _name(fmt: Format, scale: float) -> str:
    return f"{fmt} × {canvas.power_of_two(math.log2(scale))}"


def _draw_histogram(axes: Axes, kind: str, shares: pd.Series, left: float, span: tuple[Format, float]) -> None:
    hidden = shares[shares.index < left].sum()
    title = f"{canvas.text(kind)} gradients" + (f" ({100 * hidden:.1g}% lie further left)" if hidden else "")
    axes.text(0.005, 0.97, title, transform=axes.transAxes, va="top", fontsize=SIZE, color=INK)
    canvas.name_axes(axes, y="share")
    axes.yaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    if shares.empty:
        return
    edges = np.arange(shares.index.min(), shares.index.max() + 2)
    axes.stairs(shares.reindex(edges[:-1], fill_value=0), edges, fill=True, color="#8b949e", linewidth=0)
    axes.plot(edges[-1] - 0.5, 0, "d", color=MUTED, markersize=5, markerfacecolor="white", clip_on=False, zorder=3)
    axes.axvline(_edges(*span)[0], ymax=0.82, color=colour_of(span[0].name), linewidth=1.2, dashes=(4, 2))


def _draw_spans(axes: Axes, spans: Sequence[tuple[Format, float]], left: float, right: float) -> None:
    for y, (fmt, scale) in enumerate(spans):
        low, normal, high = _edges(fmt, scale)
        colour = colour_of(fmt.name)
        axes.barh(y, normal - low, height=0.55, left=low, color=colour, alpha=0.35, linewidth=0)
        axes.barh(y, high - normal, height=0.55, left=normal, color=colour, linewidth=0)
        for x, marker, runs_on in ((left, CARETLEFTBASE, low < left), (right, CARETRIGHTBASE, high > right)):
            if runs_on:
                axes.plot(x, y, marker=marker, color=colour, markersize=8, markeredgewidth=0, clip_on=False)
    axes.set_yticks(range(len(spans)), [_name(*span) for span in spans])
    axes.tick_params(axis="y", labelcolor=INK, pad=10)
    axes.set(xlim=(left, right), ylim=(len(spans) - 0.4, -0.6))
    axes.grid(False)
    canvas.exponent_axis(axes.xaxis, 9)
    axes.tick_params(axis="x", length=3, color=MUTED, labelsize=SIZE + 0.5)
    canvas.name_axes(axes, "magnitude in FP32, before scaling")


def _asked_about(runs: Sequence[Tables]) -> dict[str, Any]:
    summary = pd.concat([tables["summary"] for tables in runs])
    return {"formats": list(summary.format.unique()), "loss_scales": sorted(summary.loss_scale.unique())}


CHARTS = [
    Chart(
        gradient_histogram, "histogram", "kind exponent count", "Gradients against each format's range",
        "Shares are of the entries that are nonzero in FP32. A loss scale moves a range to the left. Gradients left "
        "of a range become zero, and those right of it overflow.",
        options=_asked_about,
    )
]  # fmt: skip
