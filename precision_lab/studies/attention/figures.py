"""How attention's error grows with its context."""

import pandas as pd
from matplotlib.figure import Figure

from precision_lab.report.colours import in_one_palette
from precision_lab.report.gallery import Chart
from precision_lab.studies.accumulation.figures import error_by_length


@in_one_palette
def attention_error(summary: pd.DataFrame) -> Figure:
    """Relative error against the context's length for each regime, from the `summary` of `fp8_attention`."""
    return error_by_length(summary, "regime", "tokens in the context")


_CAPTION = "One head on random values, with a line for each regime. Both axes are logarithmic."
CHARTS = [Chart(attention_error, "summary", "regime length relative_error", "Error by length of context", _CAPTION)]
