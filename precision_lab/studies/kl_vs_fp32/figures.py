from collections.abc import Sequence
from dataclasses import replace

import pandas as pd
from matplotlib.figure import Figure

from precision_lab.report import canvas
from precision_lab.report.canvas import KL_LABEL, without_reference
from precision_lab.report.colours import in_one_palette
from precision_lab.report.dots import dot_plot, regime_dot, with_run_labels
from precision_lab.report.gallery import TURNS, Chart, Tables
from precision_lab.studies.kl_vs_fp32 import by_bits, by_layer, by_position, by_size, passage


@in_one_palette
def kl_by_regime(summary: pd.DataFrame) -> Figure:
    """Mean KL with its 95% interval, from a `summary`. A run's `fp64`, if it has one, is shaded as its noise floor."""
    rows = with_run_labels(canvas.checked(summary, "summary", ["regime", "kl_mean"], marked_by="positions"))
    runs = [run for _, run in rows.groupby("run_label", sort=False)]
    rows = pd.concat(without_reference(run, "kl_mean") if len(run) > 1 else run for run in runs)
    rows = rows.iloc[pd.factorize(rows.regime)[0].argsort(kind="stable")]
    return dot_plot([regime_dot(row) for row in rows.to_dict("records")], f"mean {KL_LABEL}")


def _about_the_means(runs: Sequence[Tables]) -> str:
    is_verified = any("kl_mean_search" in tables["summary"] for tables in runs)
    text = " A found policy's run is measured on its verify_text, which the search did not see." if is_verified else ""
    if any((tables["summary"].regime == "fp64").any() for tables in runs):
        return f"{text} The shaded band is FP32's own rounding noise, measured against fp64."
    return text or " The noise floor was not measured: a run with fp64 among its regimes shows it."


MEANS = Chart(
    kl_by_regime, "summary", "regime kl_mean", "How far each regime lies from FP32",
    "Dots are means over all positions, and whiskers their 95% intervals.", aside=_about_the_means,
    unless="bits_per_value",
)  # fmt: skip
DETAILS = [
    Chart(
        by_position.kl_distribution, "positions", "regime kl", "How KL is spread over positions",
        "Further left is closer to FP32. A long run to the right at the top means that a few positions make the mean.",
        compares=True,
    ),
    Chart(
        by_position.kl_by_position, "positions", "regime position kl", "KL along the window",
        "Means over all windows. Where windows differ in length, the later positions rest on fewer of them.",
        compares=True,
    ),
    Chart(
        passage.as_html, "positions", " ".join(passage.COLUMNS), "The text, around its worst position",
        "Each token is shaded by the KL of the prediction made after reading it. Point at one for its value.",
        compares=True, is_text=True,
    ),
    Chart(
        by_layer.error_by_layer, "layers", "regime scope relative_error_mean", "Error by layer",
        "‖h − h₃₂‖ / ‖h₃₂‖ after each stage, averaged over positions. Each regime reads its own hidden states.",
        compares=True,
    ),
    Chart(
        by_layer.routing_by_layer, "routing", "regime scope rerouted_share", "Routing by layer",
        "Above, the tokens whose experts differ from FP32's. Below, FP32's margin for those tokens: the gap between "
        "the router's logits for the last expert that it takes and the first that it passes over.",
        compares=True,
    ),
    Chart(
        by_layer.peaks_by_layer, "layers", "regime scope max_abs", "Hidden-state peaks by layer",
        f"These are the values between layers. Those inside one can be far larger: activation_audit sees them. {TURNS}",
    ),
]  # fmt: skip
BY_SIZE = Chart(
    by_size.kl_by_size, "summary", "regime kl_mean bits_per_weight", "KL against size",
    "Lower and further left is better. Bits are over all weights, embeddings and scales included.",
)  # fmt: skip
BY_TENSOR = Chart(
    by_size.worst_tensors, "tensors", "regime scope relative_error", "The tensors that lost most",
    "‖W − W₀‖ / ‖W₀‖. A method that moves scale between tensors, as AWQ does, shows here though it loses little.",
)  # fmt: skip
BY_COST = Chart(
    by_size.costliest_tensors, "tensors", "regime scope kl_estimate", "The tensors that cost most",
    "Estimated from one backward pass over a batch of the text.",
)  # fmt: skip
LADDER = replace(
    MEANS, draw=by_bits.format_ladder, columns="regime kl_mean bits_per_value", title="The format ladder", unless=None
)
CHARTS = [LADDER, BY_SIZE, MEANS, BY_COST, BY_TENSOR, *DETAILS]
