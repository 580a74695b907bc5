import pandas as pd
from matplotlib.figure import Figure

from precision_lab.analysis.ranking import worst
from precision_lab.report import canvas
from precision_lab.report.canvas import KL_LABEL
from precision_lab.report.colours import MUTED
from precision_lab.report.dots import Dot, dot_plot, label
from precision_lab.report.gallery import Chart
from precision_lab.studies.kl_vs_fp32.figures import MEANS

_MOST_PARTS = 12


def kl_by_part(ranking: pd.DataFrame) -> Figure:
    """The KL that each part causes with all else in FP32, from the `ranking` of `find_policy`. Worst first."""
    dots, left_out = [], 0
    for run, rows in canvas.by_run(canvas.checked(ranking, "ranking", ["part", "kl_alone"])):
        shown = worst(rows, rows.kl_alone, max(_MOST_PARTS, rows.kl_alone.isna().sum()))
        left_out += len(rows) - len(shown)
        dots += [
            Dot(label(part, run), MUTED, kl, "0: no effect" if kl == 0 else "NaN: non-finite outputs")
            for part, kl in zip(shown.part, shown.kl_alone, strict=True)
        ]
    rest = f" ({left_out:,} lesser parts are not shown)" if left_out else ""
    return dot_plot(dots, f"mean {KL_LABEL} with this part alone narrow{rest}")


_CAPTION = (
    "Each part is taken on the search text, with all other operations in FP32. The figure of a kind of linear layer is "
    "the sum of its tensors' estimates, where the table has is_estimate, and any other is measured."
)
CHARTS = [MEANS, Chart(kl_by_part, "ranking", "part kl_alone", "Where the error comes from", _CAPTION)]
