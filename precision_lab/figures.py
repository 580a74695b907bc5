"""The report's figures. Each takes a stored table and returns a matplotlib `Figure`.

A table of several runs, as `load_results().table(name)` gives, sets them side by side. Nothing here
uses pyplot or changes matplotlib's settings.

>>> import pandas as pd
>>> figure = kl_by_regime(pd.DataFrame({"regime": ["bf16", "fp16"], "kl_mean": [2e-3, float("nan")]}))
>>> [label.get_text() for label in figure.axes[0].get_yticklabels()]
['bf16', 'fp16']
"""

from precision_lab.report.colours import colour_of
from precision_lab.studies.accumulation.figures import accumulation_error
from precision_lab.studies.attention.figures import attention_error
from precision_lab.studies.engine_mismatch.figures import error_by_probability, error_by_step, ratio_tails
from precision_lab.studies.find_mix.figures import kl_of_mixes
from precision_lab.studies.find_policy.figures import kl_by_part
from precision_lab.studies.grad_underflow.figures import gradient_histogram
from precision_lab.studies.kl_vs_fp32.by_bits import format_ladder
from precision_lab.studies.kl_vs_fp32.by_layer import error_by_layer, peaks_by_layer, routing_by_layer
from precision_lab.studies.kl_vs_fp32.by_position import kl_by_position, kl_distribution
from precision_lab.studies.kl_vs_fp32.by_size import costliest_tensors, kl_by_size, worst_tensors
from precision_lab.studies.kl_vs_fp32.figures import kl_by_regime
from precision_lab.studies.kl_vs_fp32.shaded_text import shaded_text
from precision_lab.studies.parity_figures import gap_by_depth
from precision_lab.studies.train.figures import loss_curves

__all__ = [
    "accumulation_error",
    "attention_error",
    "colour_of",
    "costliest_tensors",
    "error_by_layer",
    "error_by_probability",
    "error_by_step",
    "format_ladder",
    "gap_by_depth",
    "gradient_histogram",
    "kl_by_part",
    "kl_by_position",
    "kl_by_regime",
    "kl_by_size",
    "kl_distribution",
    "kl_of_mixes",
    "loss_curves",
    "peaks_by_layer",
    "ratio_tails",
    "routing_by_layer",
    "shaded_text",
    "worst_tensors",
]
