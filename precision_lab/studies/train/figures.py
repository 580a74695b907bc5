"""Training: step by step, and where each regime ends."""

import math
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from precision_lab.report import canvas
from precision_lab.report.colours import ALARM, INK, MUTED, RULE, colour_of, in_one_palette
from precision_lab.report.dots import height, label
from precision_lab.report.gallery import TURNS, Chart
from precision_lab.studies.train.findings import GAP, signed

_POINTS = 250  # of a curve; a longer one is averaged over spans of steps
_DOTS = 40  # along a curve, for all regimes together
_BLOWN_UP = 2  # the loss axis ends at this many times FP32's highest loss


@in_one_palette
def loss_curves(steps: pd.DataFrame) -> Figure:
    """Training loss, its gap to `fp32` on the same seed, the loss scale and skipped steps, from `steps`.

    Each seed has a line. Runs of over 250 steps are averaged over equal spans, and one NaN makes its span NaN.
    """
    table = canvas.checked(steps, "steps", ["regime", "seed", "step", "loss", "loss_scale", "skipped"])
    width = math.ceil(table.step.max() / _POINTS)
    regimes = list(table.regime.unique())
    skippers = list(table.regime[table.skipped.astype(bool)].unique())
    figure, panels = canvas.panels(table, 2.2, 1.4, 1.1, *([0.15 + 0.2 * len(skippers)] if skippers else []))
    highest = table.loss[(table.regime == "fp32") & np.isfinite(table.loss)].abs().max()
    ceiling, is_cut = _BLOWN_UP * highest if highest > 0 else np.inf, False

    for panel in panels:
        losses, gaps, scales, *skips = panel.axes
        reference = panel.rows[panel.rows.regime == "fp32"].set_index(["seed", "step"]).loss
        for (regime, _), rows in panel.rows.groupby(["regime", "seed"], sort=False):
            name, step, loss = str(regime), rows.step.to_numpy(int), rows.loss.to_numpy(float)
            x, y = canvas.span_means(step - 1, step, width), canvas.span_means(step - 1, loss, width)
            dots = canvas.turns(regimes.index(regime), len(regimes), math.ceil(len(x) / _DOTS))
            canvas.series(losses, x, y, name, **dots)
            is_cut |= _mark_beyond(losses, x[np.isfinite(y) & (y > ceiling)], name)
            if name != "fp32":
                exact = reference.reindex(pd.MultiIndex.from_frame(rows[["seed", "step"]])).to_numpy(float)
                gap = canvas.span_means(step - 1, loss - exact, width)
                _mark_beyond(gaps, x[np.isfinite(y) & (y > ceiling)], name)
                canvas.line(gaps, x, np.where(np.isfinite(gap) & (y <= ceiling), gap, np.nan), name, **dots)
            dots = canvas.turns(regimes.index(regime), len(regimes), math.ceil(len(step) / _DOTS))
            canvas.line(scales, step, np.log2(rows.loss_scale.to_numpy(float)), name, drawstyle="steps-mid", **dots)
        gaps.axhline(0, color=colour_of("fp32"), linewidth=0.8)
        gaps.yaxis.set_major_locator(MaxNLocator(4))
        gaps.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{round(value, 14):+g}" if value else "0"))
        _scale_axis(scales, np.log2(table.loss_scale.to_numpy(float)))
        for axes, title in ((losses, "training loss"), (gaps, "gap to fp32"), (scales, "loss scale")):
            canvas.name_axes(axes, y=title)
        for axes in skips:
            _draw_skips(axes, panel.rows, skippers)
        canvas.whole_numbers(losses)
        losses.set_xlim(0, table.step.max() * 1.01 + 0.5)
        spans = f" (losses are means of {width:,} steps)" if width > 1 else ""
        canvas.name_axes(panel.axes[-1], f"step{spans}", panel.axes[-1].get_ylabel())
    if is_cut:  # one loss that blew up would flatten all the others
        lowest = table.loss[np.isfinite(table.loss)].min()
        panels[0].axes[0].set_ylim(lowest - 0.05 * (ceiling - lowest), ceiling)
    figure.align_ylabels()
    return canvas.finish(figure, panels, *([canvas.symbol("^", "off the scale")] if is_cut else []))


def loss_differences(seeds: pd.DataFrame) -> Figure:
    """Each regime's held-out loss less FP32's, with its paired 95% interval and the tolerance, from `seeds`."""
    columns = ["regime", "difference", "difference_low", "difference_high", "tolerance", "negligible", "verdict"]
    table = canvas.checked(seeds, "seeds", columns, marked_by="negligible")
    ends = [(run, row) for run, rows in canvas.by_run(table) for row in rows[rows.regime != "fp32"].itertuples()]
    figure = canvas.blank(height(len(ends)))
    axes = canvas.styled(figure.add_subplot(), "x")
    axes.axvline(0, color=MUTED, linewidth=0.8)
    for y, (_, row) in enumerate(ends):
        colour, is_failed = colour_of(str(row.regime)), row.verdict == "failed"
        axes.fill_betweenx([y - 0.5, y + 0.5], -row.tolerance, row.tolerance, color=RULE, linewidth=0)
        if not is_failed:  # the seeds that survived would flatter it
            axes.plot([row.difference_low, row.difference_high], [y, y], "|-", color=colour, markersize=9)
            axes.plot(row.difference, y, "o", color=colour, markersize=6.5)
        has_figure = np.isfinite(row.difference) and not is_failed
        words = f"{row.verdict}, {signed(row.difference)}" if has_figure else row.verdict
        look: dict[str, Any] = {"va": "center", "fontsize": canvas.SIZE, "color": ALARM if is_failed else INK}
        axes.text(1.02, y, words, transform=axes.get_yaxis_transform(), **look)
    labels = [label(row.regime, run) for run, row in ends]
    axes.set_yticks(range(len(ends)), labels, color=INK)
    axes.set_ylim(len(ends) - 0.4, -0.6)
    canvas.name_axes(axes, GAP)
    return figure


def _mark_beyond(axes: Axes, x: np.ndarray, name: str) -> bool:
    if x.size:
        top = axes.get_xaxis_transform()
        axes.plot(x, np.ones(len(x)), "^", transform=top, color=colour_of(name), markersize=4, clip_on=False)
    return bool(x.size)


def _scale_axis(axes: Axes, exponents: np.ndarray) -> None:
    low, high = exponents[np.isfinite(exponents)].min(initial=0), exponents[np.isfinite(exponents)].max(initial=1)
    axes.set_ylim(low - 0.12 * (high - low), high + 0.12 * (high - low))
    canvas.exponent_axis(axes.yaxis, 4)


def _draw_skips(axes: Axes, rows: pd.DataFrame, regimes: list[str]) -> None:
    """A row for each regime that skipped a step on any seed."""
    for y, regime in enumerate(regimes):
        x = rows.step[(rows.regime == regime) & rows.skipped.astype(bool)].to_numpy()
        # Marks closer than a thousandth of the axis cannot be told apart.
        x = x[np.unique(x * 1000 // rows.step.max(), return_index=True)[1]]
        axes.plot(x, np.full(len(x), y), "|", color=colour_of(str(regime)), markersize=8, markeredgewidth=1.5)
    axes.set(ylim=(len(regimes) - 0.3, -0.7), yticks=[(len(regimes) - 1) / 2], yticklabels=["skipped"])
    axes.grid(False)


CHARTS = [
    Chart(
        loss_differences, "seeds", "regime difference_low", "Where each regime ends",
        "Dots are means of the differences from fp32 on the same seed, and whiskers their 95% intervals. The shaded "
        "band is the tolerance.",
        compares=True,
    ),
    Chart(
        loss_curves, "steps", "regime seed step loss loss_scale skipped", "Loss, scale and skipped steps",
        "A line for each seed. The loss is the regime's own, on its training batch; the gap is to fp32 on the same "
        f"seed and batch. {TURNS}",
    ),
]  # fmt: skip
