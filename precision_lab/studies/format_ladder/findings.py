import pandas as pd

from precision_lab.report.tables import RowKey
from precision_lab.studies.kl_vs_fp32.findings import column

_SHOWN: list[RowKey] = ["KL mean (nats)", ("KL mean (nats)", "95% interval"), "top-1 flips", "perplexity"]


def display(summary: pd.DataFrame) -> pd.DataFrame:
    """A row for each regime, widest first."""
    rows = {
        row.regime: [
            row.verdict,
            f"{row.bits_per_value:.4g}",
            *map(column(row).get, _SHOWN),
            "emulated" if row.emulated else "natively",
        ]
        for row in summary.sort_values("bits_per_value", ascending=False, kind="stable").itertuples()
    }
    names = ["verdict", "bits a weight", "KL mean (nats)", "95% interval", "top-1 flips", "perplexity", "ran"]
    return pd.DataFrame.from_dict(rows, orient="index", columns=names)
