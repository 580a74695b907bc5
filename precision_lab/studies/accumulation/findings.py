import pandas as pd

from precision_lab.report.numbers import scientific

DEVICE = "this device"
_ALIKE = 10


def display(summary: pd.DataFrame) -> pd.DataFrame:
    errors = summary.set_index(["accumulator", "length"]).relative_error.unstack(sort=False)
    return errors.map(scientific).rename(columns="{:,}".format).rename_axis("relative error at length")


def findings(summary: pd.DataFrame) -> list[str]:
    length = 4096 if 4096 in set(summary.length) else summary.length.max()
    rows = summary[summary.length == length].set_index("accumulator")
    firsts = ", ".join(f"{row.first_dot:.8g} ({name})" for name, row in rows[rows.emulated].iterrows())
    errors, own = rows.relative_error[rows.emulated], rows.relative_error[DEVICE]
    alike = errors[(errors <= _ALIKE * own) & (own <= _ALIKE * errors)].index
    likeness = f"within a factor of {_ALIKE} of {', '.join(alike)}" if len(alike) else "like none of those accumulators"
    return [
        f"This device's own matmul errs by {scientific(own)} at length {length:,}, {likeness}. The rest are emulated.",
        f"The first pair of length {length:,} has the product {rows.first_exact.iloc[0]:.8g}, and gives {firsts}.",
    ]
