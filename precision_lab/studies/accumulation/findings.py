import pandas as pd

from precision_lab.report.numbers import scientific
from precision_lab.studies.lengths import errors_by_length

DEVICE = "this device"
_ALIKE = 10


def display(summary: pd.DataFrame) -> pd.DataFrame:
    errors = summary.set_index(["accumulator", "length"]).relative_error.unstack(sort=False)
    return errors.map(scientific).rename(columns="{:,}".format).rename_axis("relative error at length")


def brief(summary: pd.DataFrame) -> pd.DataFrame:
    """The rows that have the device's operands, by their error in the longest sum."""
    operands = summary.operands[summary.accumulator == DEVICE].iloc[0]
    return errors_by_length(summary[summary.operands == operands], "accumulator", "relative error at length")


def findings(summary: pd.DataFrame) -> tuple[list[str], list[str]]:
    """The answer, and the details."""
    length = 4096 if 4096 in set(summary.length) else summary.length.max()
    rows = summary[summary.length == length].set_index("accumulator")
    device = rows.loc[DEVICE]
    rows = rows[rows.emulated & (rows.operands == device.operands)]
    errors, its_error = rows.relative_error[rows.chip == ""], device.relative_error
    alike = errors[(errors <= _ALIKE * its_error) & (its_error <= _ALIKE * errors)].index
    likeness = f"within a factor of {_ALIKE} of {', '.join(alike)}" if len(alike) else "like none of those accumulators"
    firsts = ", ".join(f"{row.first_dot:.8g} ({name})" for name, row in rows.iterrows())
    answer = (
        f"This device's own matmul errs by {scientific(its_error)} at length {length:,}, {likeness}. "
        "The rest are emulated."
    )
    example = f"The first pair of length {length:,} has the product {device.first_exact:.8g}, and gives {firsts}."
    return [answer, *_about_chips(summary[summary.chip != ""])], [example]


def _about_chips(rows: pd.DataFrame) -> list[str]:
    if rows.empty:
        return []
    longest = rows[rows.length == rows.length.max()].sort_values("relative_error")
    ends = longest.iloc[[0, -1]].drop_duplicates()
    found = " to ".join(f"{scientific(row.relative_error)} ({row.accumulator})" for _, row in ends.iterrows())
    return [
        f"At length {rows.length.max():,} the chips err by {found}, each from the exact sum of its own operands. "
        "The emulation is exact for each instruction alone, and a library may add blocks in another order."
    ]
