"""Where an engine's error lies, and what it does to importance ratios."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from precision_lab.report import canvas
from precision_lab.report.colours import in_one_palette
from precision_lab.report.gallery import Chart
from precision_lab.report.markup import fill

_ERROR = "RMS error in log p (nats)"


@in_one_palette
def error_by_step(by_position: pd.DataFrame) -> Figure:
    figure, panels = canvas.panels(by_position, 3.0)
    for panel in panels:
        _errors(panel, by_position, panel.rows.step, "new tokens before the span")
        canvas.whole_numbers(panel.axes[0])
    return canvas.finish(figure, panels)


@in_one_palette
def error_by_probability(by_probability: pd.DataFrame) -> Figure:
    lows = np.unique(by_probability.probability)
    figure, panels = canvas.panels(by_probability, 3.0)
    for panel in panels:
        places = panel.rows.probability.map(lows.searchsorted)
        _errors(panel, by_probability, places, "the token's probability in fp32")
        panel.axes[0].set_xticks(range(len(lows)), [f"from {low:g}" for low in lows])
    return canvas.finish(figure, panels)


@in_one_palette
def ratio_tails(tokens: pd.DataFrame) -> Figure:
    figure, panels = canvas.panels(tokens, 3.0)
    sizes = np.geomspace(1e-4, 10, 101)
    for panel in panels:
        (axes,) = panel.axes
        logprobs = panel.rows.pivot(index=["rollout", "step"], columns="regime", values="logprob")
        canvas.log_axis(axes, "x", sizes[[1, -2]])
        axes.set_ylim(0, 102)
        canvas.name_axes(axes, "distance of the ratio from 1", "tokens beyond it (%)")
        for name in panel.rows.regime[panel.rows.regime != "engine"].unique():
            distances = np.sort(abs(np.expm1(np.minimum(logprobs[name] - logprobs["engine"], 700))))  # NaN goes last
            canvas.line(axes, sizes, 100 * (1 - distances.searchsorted(sizes, "right") / len(distances)), name)
    return canvas.finish(figure, panels)


def _errors(panel: canvas.Panel, table: pd.DataFrame, places: pd.Series, label: str) -> None:
    (axes,) = panel.axes
    canvas.log_axis(axes, "y", table.logprob_rmse)
    canvas.name_axes(axes, label, _ERROR)
    for name, rows in canvas.without_reference(panel.rows, "logprob_rmse").groupby("regime", sort=False):
        canvas.series(axes, places[rows.index], rows.logprob_rmse, str(name), marker="o", markersize=3.5)


def _as_html(worst_tokens: pd.DataFrame) -> str:
    runs = [(label, list(rows.head(8).itertuples())) for label, rows in worst_tokens.groupby("run", sort=False)]
    return fill(Path(__file__).with_name("worst_tokens.html"), runs=runs)


CHARTS = [
    Chart(
        error_by_step, "by_position", "regime step logprob_rmse", "Error along the rollouts",
        "Against FP32. If the engine's line climbs away from the others, suspect its positions, cache or attention.",
    ),
    Chart(
        error_by_probability, "by_probability", "regime probability logprob_rmse", "Error by the token's probability",
        "Rounding hurts unlikely tokens most, since a likely one's error cancels against the softmax's sum.",
    ),
    Chart(
        ratio_tails, "tokens", "regime rollout step logprob", "Importance ratios before any update",
        "Each line is a trainer's probability over the engine's. Read off the share of tokens beyond your clip range.",
    ),
    Chart(
        _as_html, "worst_tokens", "rollout step logprob logprob_fp32 token context", "The worst tokens",
        "Each is marked after the text that led to it, with the engine's log-probability and FP32's.", is_text=True,
    ),
]  # fmt: skip
