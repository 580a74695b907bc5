"""What happens from layer to layer."""

import re
from collections.abc import Sequence
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from precision_lab.numerics.formats import BY_NAME, Format, get_format
from precision_lab.records import listed
from precision_lab.report import canvas
from precision_lab.report.canvas import SIZE, without_reference
from precision_lab.report.colours import INK, in_one_palette
from precision_lab.report.numbers import magnitude

_CEILING: dict[str, Any] = {"color": INK, "linewidth": 0.9, "dashes": (4, 3)}
_ALL_TOKENS: dict[str, Any] = _CEILING | {"marker": "_"}
_IN_REACH = 1e6  # a ceiling this many times the highest peak would flatten the picture


@in_one_palette
def error_by_layer(layers: pd.DataFrame) -> Figure:
    """The hidden state's mean relative error after each stage, ‖h − h₃₂‖ / ‖h₃₂‖, from `layers`."""
    error = "relative_error_mean"
    table = without_reference(canvas.checked(layers, "layers", ["regime", "scope", error]), error)
    figure, panels = canvas.panels(table, 2.4)
    for panel in panels:
        (axes,) = panel.axes
        canvas.log_axis(axes, "y", table[error])
        places = _lay_out(axes, panel.rows, "scope", len(panels), "relative error of the hidden state")
        for regime, rows in panel.rows.groupby("regime", sort=False):
            canvas.series(axes, rows.scope.map(places), rows[error], str(regime))
    return canvas.finish(figure, panels)


@in_one_palette
def routing_by_layer(routing: pd.DataFrame) -> Figure:
    """The share of tokens whose experts differ from FP32's, and FP32's margins, from a mixture's `routing`."""
    columns = ["regime", "scope", "rerouted_share", "margin_median", "rerouted_margin_median"]
    figure, panels = canvas.panels(canvas.checked(routing, "routing", columns), 2.0, 1.8)
    margins = routing[["margin_median", "rerouted_margin_median"]]
    for panel in panels:
        above, below = panel.axes
        canvas.log_axis(below, "y", margins)
        places = _lay_out(below, panel.rows, "scope", len(panels), "median margin (logits)")
        canvas.name_axes(above, y="tokens rerouted (%)")
        everyone = panel.rows.drop_duplicates("scope")
        below.plot(everyone.scope.map(places), everyone.margin_median, **_ALL_TOKENS)
        for regime, rows in without_reference(panel.rows, "rerouted_share").groupby("regime", sort=False):
            canvas.series(above, rows.scope.map(places), 100 * rows.rerouted_share, str(regime))
            rerouted = rows.rerouted_margin_median.where(rows.rerouted_margin_median > 0)
            canvas.line(below, rows.scope.map(places), rerouted, str(regime), marker="o", markersize=3.5)
    panels[0].axes[0].set_ylim(bottom=0)
    return canvas.finish(figure, panels, Line2D([], [], label="margin of all tokens", **_ALL_TOKENS))


@in_one_palette
def peaks_by_layer(table: pd.DataFrame, formats: Sequence[Any] = ("fp16", "bf16")) -> Figure:
    """The largest magnitude in each layer, against the ceilings of `formats` and of those that the table names.

    It takes the `peaks` of `activation_audit`, which sees every operation, or the `layers` of
    `kl_vs_fp32`, which sees only the hidden state between them.
    """
    if "max_abs" in getattr(table, "columns", ()):
        table = canvas.checked(table, "layers", ["regime", "scope", "max_abs"])
        table, title = table.assign(layer=table.scope, peak=table.max_abs), "largest hidden value"
    else:
        table, title = canvas.checked(table, "peaks", ["regime", "layer", "peak"]), "peak of the tightest operation"
    named = [BY_NAME[name] for name in dict.fromkeys(table.get("format", ())) if name in BY_NAME]
    ceilings = list(dict.fromkeys([*map(get_format, listed(formats)), *named]))
    reach = _IN_REACH * max([1.0, *table.peak[table.peak < float("inf")]])
    near = [fmt for fmt in ceilings if fmt.max <= reach]

    figure, panels = canvas.panels(table, 2.6)
    for panel in panels:
        (axes,) = panel.axes
        canvas.log_axis(axes, "y", [*table.peak, *(1.6 * fmt.max for fmt in near)])
        places = _lay_out(axes, panel.rows, "layer", len(panels), title)
        regimes = list(panel.rows.groupby("regime", sort=False))
        for number, (regime, rows) in enumerate(regimes):
            rows = rows.assign(x=rows.layer.map(places)).sort_values("x")
            canvas.series(axes, rows.x, rows.peak, str(regime), **canvas.turns(number, len(regimes)))
        for fmt in near:
            _ceiling(axes, fmt)
    keys = [Line2D([], [], label=f"{fmt} ceiling: {fmt.max:,g}", **_CEILING) for fmt in near]
    far = ", ".join(f"{fmt} {magnitude(fmt.max)}" for fmt in ceilings if fmt not in near)
    keys += [canvas.symbol("^", f"far above: {far}")] if far else []
    return canvas.finish(figure, panels, *keys)


def _ceiling(axes: Axes, fmt: Format) -> None:
    axes.axhline(fmt.max, **_CEILING)
    place: dict[str, Any] = {"xycoords": axes.get_yaxis_transform(), "textcoords": "offset points"}
    axes.annotate(fmt.name, (1, fmt.max), (4, 0), va="center", fontsize=SIZE, color=INK, **place)


def _abridged(scope: str) -> str:
    """Without the word before a number, and with other leading words cut short: `enc.4`."""
    return re.sub(r"([^\W\d]{3})\w*\.", r"\1.", re.sub(r"\w+\.(?=\d)", "", scope))


def _lay_out(axes: Axes, rows: pd.DataFrame, column: str, panels: int, title: str) -> dict[str, int]:
    """Puts the stages along x in the model's order, labelling as many as fit. Returns the place of each."""
    fullest = rows.regime.value_counts().idxmax() if len(rows) else None
    stages = list(dict.fromkeys([*rows[column][rows.regime == fullest], *rows[column]]))
    labels = [canvas.text(_abridged(stage) or "(none)", 16) for stage in stages]
    room = (100 if panels == 1 else 44) / max(len(stages), 1)  # characters that fit from one stage to the next
    ticks: list[int] = []
    step = next(step for step in (1, 2, 5, 10, 20, 50, 10**9) if step * room >= 4)
    numbered = [i for i, label in enumerate(labels) if (n := re.search(r"\d+$", label)) and int(n[0]) % step == 0]
    for i in [0, len(stages) - 1, *numbered, *(i for i, label in enumerate(labels) if not label[-1].isdigit())]:
        if stages and all(abs(i - j) * room >= (len(labels[i]) + len(labels[j])) / 2 + 1 for j in ticks):
            ticks.append(i)
    axes.set_xticks(ticks, [labels[i] for i in ticks])
    axes.set_xlim(-0.5, len(stages) - 0.5)
    canvas.name_axes(axes, "layer", title)
    return {stage: i for i, stage in enumerate(stages)}
